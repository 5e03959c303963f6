package cache

import (
	"iter"
	"net/http"
	"strings"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/httpsyntax"
)

// newEntry returns the shareable part of resp, without its body, or nil if resp is not shareable.
func (c *cache) newEntry(q *cacheRequest, resp *http.Response, requestedAt clock.Instant) *entry {
	control := noDirectives
	control.parse(resp.Header["Cache-Control"])
	if resp.Header["Cache-Control"] == nil {
		control.parsePragma(resp.Header["Pragma"])
	}
	switch {
	case control.noStore || c.variesBeyondKey(resp.Header):
		return nil
	case control.private && q.identity == "" && q.req.Header.Get("Authorization") == "":
		return nil // the origin identifies the user by a value that the key may not cover
	case resp.Header["Set-Cookie"] != nil && !control.public:
		return nil // a response that starts a session is usually specific to it
	case httpsyntax.IsStreamResponse(resp) || len(resp.Trailer) > 0 || isCloseDelimited(resp):
		return nil
	}
	e := &entry{
		requestedAt: requestedAt, status: resp.Status, code: resp.StatusCode,
		proto: resp.Proto, major: resp.ProtoMajor, minor: resp.ProtoMinor,
		header: c.filterHeader(resp.Header), length: resp.ContentLength, uncompressed: resp.Uncompressed,
	}
	if e.length == 0 && resp.Body != http.NoBody {
		e.length = -1 // a Response constructed by a layer may leave ContentLength unset
	}
	switch e.maxBodyBytes = c.MaxEntryBytes - int64(e.measureOverhead()); {
	case max(e.length, 0) > e.maxBodyBytes:
		return nil
	case isOutageStatus(resp.StatusCode):
		e.reusable = !control.noCache // only followers reuse it: a failure is never stored
	case !c.setLifetime(e, &control):
		return nil
	}
	return e
}

// variesBeyondKey reports whether Vary names a header that is not in the key.
func (c *cache) variesBeyondKey(header http.Header) bool {
	for name := range splitHeaderNames(header["Vary"]) {
		// A request with a roleBypass header is never served from the store.
		if role := c.headerRoles[name]; name == "*" || role == roleIgnored || role == roleDirective {
			return true
		}
	}
	return false
}

// isCloseDelimited reports whether the body ends when the connection closes, which makes truncation
// undetectable.
func isCloseDelimited(resp *http.Response) bool {
	return resp.ProtoMajor == 1 && resp.Close && resp.ContentLength < 0 && len(resp.TransferEncoding) == 0 && !resp.Uncompressed
}

// filterHeader returns header without the fields of one connection, request or session (RFC 9111,
// section 3.1).
func (c *cache) filterHeader(header http.Header) http.Header {
	stored := header.Clone()
	for name := range splitHeaderNames(header["Connection"]) {
		delete(stored, name)
	}
	for name := range stored {
		switch canonical := http.CanonicalHeaderKey(name); canonical {
		case "Set-Cookie", "Set-Cookie2", "Authentication-Info", "Proxy-Authenticate", "Proxy-Authentication-Info",
			"Connection", "Proxy-Connection", "Keep-Alive", "Te", "Transfer-Encoding", "Upgrade":
			delete(stored, name)
		default:
			if c.headerRoles[canonical] == roleIgnored {
				delete(stored, name)
			}
		}
	}
	return stored
}

func splitHeaderNames(lines []string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for name := range strings.SplitSeq(strings.Join(lines, ","), ",") {
			if !yield(http.CanonicalHeaderKey(strings.TrimSpace(name))) {
				return
			}
		}
	}
}
