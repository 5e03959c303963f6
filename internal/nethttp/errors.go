package nethttp

import (
	"crypto/tls"
	"errors"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"unicode"
)

// These errors have no type. The patterns are anchored, because other errors quote
// the server. If a text changes, the outcome becomes unknown, which is safe.
var (
	unprocessedText = regexp.MustCompile(`^(http2: (client conn (could not be established|not usable)|` +
		`Transport(: cannot retry err \[| received (GOAWAY from server ErrCode:|Server's graceful shutdown GOAWAY)))|` +
		`stream error: stream ID \d+; REFUSED_STREAM|http: server closed idle connection$|net/http: cannot rewind body after connection loss$)`)
	unencodableText = regexp.MustCompile(`^(http2: )?(invalid (Host header|Trailer key|[\w-]+ request header|request :path)|` +
		`request header list larger than peer's)`)
	largeHeadersText = regexp.MustCompile(`^net/http: server response headers exceeded|http2: response header list larger than advertised limit$|` +
		`^connection error: (PROTOCOL|COMPRESSION)_ERROR$`)
)

func getRootText(err error) string {
	for inner := errors.Unwrap(err); inner != nil; inner = errors.Unwrap(err) {
		err = inner
	}
	return err.Error()
}

// ProvesUnprocessed reports an error that follows GotConn although the last send
// wrote nothing, or was rejected by GOAWAY or REFUSED_STREAM.
func ProvesUnprocessed(err error) bool { return unprocessedText.MatchString(getRootText(err)) }

// IsUnencodable reports a request that HTTP/2 rejects after GotConn, before it writes anything.
func IsUnencodable(err error) bool { return unencodableText.MatchString(getRootText(err)) }

// IsResponseHeaderTooLarge reports response headers over the transport's limit. Far over it,
// HTTP/2 reports only a violation of the protocol, which a retry would repeat too.
func IsResponseHeaderTooLarge(err error) bool { return largeHeadersText.MatchString(getRootText(err)) }

// IsUnwritable reports a request that HTTP/1.1 fails to write. The error may name only the closed connection.
func IsUnwritable(req *http.Request) bool {
	return strings.ContainsFunc(req.URL.RawQuery, unicode.IsControl)
}

// IsTunnelDenied reports a proxy's permanent 4xx response to CONNECT, of which net/http returns only the reason phrase.
func IsTunnelDenied(err error) bool {
	text := getRootText(err)
	for status := http.StatusBadRequest; status <= http.StatusUnavailableForLegalReasons; status++ {
		if phrase := http.StatusText(status); phrase != "" && strings.EqualFold(text, phrase) {
			return status != http.StatusRequestTimeout && status != http.StatusTooManyRequests
		}
	}
	return strings.HasPrefix(strings.ToLower(text), "proxy auth")
}

var errValid = errors.New("the request is valid")

// IsRejectedBeforeDial reports whether err is net/http rejecting req, or an error from
// the Proxy function of transport. It repeats those checks on a transport that cannot connect.
func IsRejectedBeforeDial(transport http.RoundTripper, req *http.Request, err error) bool {
	validator := &http.Transport{TLSNextProto: map[string]func(string, *tls.Conn) http.RoundTripper{}}
	validator.Proxy = func(req *http.Request) (*url.URL, error) {
		if direct, ok := transport.(*http.Transport); ok && direct.Proxy != nil {
			if _, err := direct.Proxy(req); err != nil {
				return nil, err
			}
		}
		return nil, errValid
	}
	_, expected := validator.RoundTrip((&http.Request{Method: req.Method, URL: req.URL, Header: req.Header, Trailer: req.Trailer}).WithContext(req.Context()))
	// Of several invalid headers, net/http names any one.
	prefix, _, _ := strings.Cut(expected.Error(), " field ")
	return !errors.Is(expected, errValid) && req.Context().Err() == nil && strings.Contains(err.Error(), prefix)
}

// IsSchemeMismatch reports the error that http.Client translates to http.ErrSchemeMismatch only if nothing wraps it.
func IsSchemeMismatch(err error) bool {
	record, ok := errors.AsType[tls.RecordHeaderError](err)
	return ok && string(record.RecordHeader[:]) == "HTTP/"
}
