package cache

import (
	"crypto/sha256"
	"encoding/binary"
	"net/http"
	"net/url"
	"slices"

	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/internal/urlprefix"
)

// key is a digest, so that it has a fixed size and holds no credential.
type key [sha256.Size]byte

// headerRole is how the cache treats a request header. An unlisted header may be a credential or be
// named by Vary, so it is part of the key.
type headerRole int

const (
	roleKeyed     headerRole = iota
	roleIgnored              // differs on every request and does not select the response
	roleDirective            // holds cache directives
	roleBypass               // requests something other than the complete current response
)

type headerRoles map[string]headerRole

func newHeaderRoles(ignoreHeaders []string) headerRoles {
	r := headerRoles{"Cache-Control": roleDirective, "Pragma": roleDirective}
	for _, name := range slices.Concat(ignoreHeaders, []string{
		"Traceparent", "Tracestate", "X-Request-Id", "Request-Id", "X-Correlation-Id",
		"B3", "X-B3-Traceid", "X-B3-Spanid", "X-B3-Parentspanid", "X-B3-Sampled", "X-B3-Flags",
		"X-Amzn-Trace-Id", "X-Cloud-Trace-Context", "Uber-Trace-Id", "Sentry-Trace",
		"X-Datadog-Trace-Id", "X-Datadog-Parent-Id", "X-Datadog-Sampling-Priority", "X-Datadog-Tags",
	}) {
		if name = http.CanonicalHeaderKey(name); r[name] == roleKeyed {
			r[name] = roleIgnored
		}
	}
	for _, name := range []string{
		"Range", "If-Range", "If-Match", "If-None-Match", "If-Modified-Since", "If-Unmodified-Since", "Upgrade",
	} {
		r[name] = roleBypass
	}
	return r
}

// cacheRequest is a cacheable GET with its keys and directives.
type cacheRequest struct {
	req         *http.Request
	resource    key // digest of the URL, for all users
	variant     key // digest of the URL, transport, identity and headers
	identity    string
	transportID uint64
	control     directives
}

// parseRequest reports false for a request that bypasses the cache.
func (t *transport) parseRequest(req *http.Request) (cacheRequest, bool) {
	if req.Body != nil && req.Body != http.NoBody {
		return cacheRequest{}, false
	}
	q := cacheRequest{req: req, transportID: t.id, control: noDirectives}
	names := make([]string, 0, 16)
	for name, values := range req.Header {
		canonical := http.CanonicalHeaderKey(name)
		switch t.headerRoles[canonical] {
		case roleKeyed:
			names = append(names, name)
		case roleDirective:
			q.control.parse(values)
		case roleBypass:
			return cacheRequest{}, false
		}
		if canonical == "Accept" && slices.ContainsFunc(values, httpsyntax.IsStream) {
			return cacheRequest{}, false
		}
	}
	slices.Sort(names)

	q.resource = hashResourceURL(req.URL)
	text := append(make([]byte, 0, 512), q.resource[:]...)
	text = binary.AppendUvarint(text, t.id)
	text = appendText(text, req.Host)
	text = appendText(text, req.URL.User.String())
	if t.Identity != nil {
		q.identity = t.Identity(req)
		text = appendText(text, q.identity)
	}
	for _, name := range names {
		values := req.Header[name]
		text = binary.AppendUvarint(appendText(text, name), uint64(len(values)))
		for _, value := range values {
			text = appendText(text, value)
		}
	}
	q.variant = sha256.Sum256(text)
	return q, !q.control.noStore
}

// computePrincipalKey hashes the user of q at its origin, on its transport.
func (q *cacheRequest) computePrincipalKey() key {
	text := binary.AppendUvarint(appendText(nil, "principal"), q.transportID)
	return sha256.Sum256(appendText(appendText(text, urlprefix.OriginOf(q.req.URL).String()), q.identity))
}

func hashResourceURL(u *url.URL) key {
	origin := urlprefix.OriginOf(u)
	text := appendText(make([]byte, 0, 256), origin.Scheme)
	return sha256.Sum256(appendText(appendText(text, origin.Host), u.RequestURI()))
}

// appendText adds a length prefix, so that different lists of strings have different encodings.
func appendText(to []byte, text string) []byte {
	return append(binary.AppendUvarint(to, uint64(len(text))), text...)
}
