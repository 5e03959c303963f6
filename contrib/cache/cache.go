// Package cache serves GET responses from memory, including while the origin is unavailable.
//
// [New] returns a layer for roundtripper.Chain or roundtripper.WithCallLayers. It
// follows RFC 9111 and RFC 5861, makes one request for concurrent misses, and
// drops a URL's entries after a write to it.
//
// Two calls share a response only if they pass through the same transport with the
// same URL, Host, userinfo and headers (except trace and request ids), and their
// contexts match in every value that the layers under the cache read. If those
// layers add a credential from any other source, as oauth2.Transport does, the response
// is stored only when [Config.Identity] names the user.
//
// # Keys
//
// Every request header is in the key, which also satisfies Vary, except Cache-Control,
// Pragma, [Config.IgnoreHeaders], X-Request-Id, Request-Id, X-Correlation-Id and the trace
// headers of W3C, B3, AWS, Google Cloud, Jaeger, Sentry and Datadog. Baggage can name a user,
// so it is in the key. Context values are compared by content, except OpenTelemetry spans,
// httptrace hooks, holdfast's options, values that only an observer read, and a string sent
// as X-Request-Id or Traceparent, which are ignored.
//
// A response needs an Identity if a transport under the cache:
//   - added or changed a query parameter or a header in the key, unless the value is a
//     string from the context, or the header is Host, User-Agent, Accept, Accept-Encoding
//     or a framing header;
//   - changed the path, followed a redirect or presented a TLS client certificate; or
//   - read more than 32 context values, or one that exceeds 64 KiB or holds a pointer, map,
//     interface or function.
//
// # Directives
//
// In a response, s-maxage shortens a lifetime and never grants one, an invalid or repeated
// Expires has expired, and no-cache requires a validator. A response is not stored if Vary
// is * or names a header outside the key, or if its body is delimited by closing the
// connection, which makes truncation undetectable. Hop-by-hop, trace and request ID headers
// and Response.TLS are not stored.
//
// A request with no-cache, max-age or min-fresh is never served stale or coalesced. With
// only-if-cached a miss is a 504, and stale-if-error shortens [Config.StaleIfError].
//
// # Streaming and coalescing
//
// While a stale entry is available, a response is returned once its body is complete, except
// that a body of unknown length is streamed after at most 5s unless [Config.Patience] is set.
// Otherwise the body streams to the call that sent the request, and to coalesced calls if its
// length is known. If it is not, they wait up to 1s for EOF and then send their own requests.
// Closing an unread body waits up to 50ms for the rest, so that it can be stored.
//
// A key is not coalesced for 10s after a response that is not stored, or while its entry has
// no lifetime. A panic under the cache during a miss becomes the error of that request.
package cache

import (
	"net/http"
	"sync/atomic"

	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/roundtripper"
)

// New returns a caching layer, and panics if cfg is invalid. The layer is safe for concurrent use and
// needs no closing: its only goroutines are requests in flight.
//
// Transports that it is applied to share MaxBytes and invalidations, but never responses, since each
// may hold its own credentials.
func New(cfg Config) roundtripper.Layer {
	if err := cfg.Validate(); err != nil {
		panic(err)
	}
	cfg = cfg.withDefaults()
	c := &cache{Config: cfg, headerRoles: newHeaderRoles(cfg.IgnoreHeaders), store: newStore(cfg.MaxBytes)}
	return func(next http.RoundTripper) http.RoundTripper {
		return &transport{cache: c, id: c.transports.Add(1), next: roundtripper.Chain(next)}
	}
}

// cache is the state of one layer.
type cache struct {
	Config
	headerRoles headerRoles
	store       store
	flights     flightGroup
	transports  atomic.Uint64
}

// transport is a cache applied to one next transport.
type transport struct {
	*cache
	id   uint64
	next http.RoundTripper

	hasClientCertificate atomic.Bool
}

func (t *transport) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL == nil {
		return t.next.RoundTrip(req)
	}
	switch {
	case req.Method == http.MethodGet || req.Method == "":
		if q, ok := t.parseRequest(req); ok && !callopts.IsReconciliation(req.Context()) {
			return (&call{transport: t, cacheRequest: q}).getResponse()
		}
		return t.bypass(req)
	case httpsyntax.IsSafe(req.Method):
		return t.bypass(req)
	}
	return t.sendUnsafe(req)
}

func (t *transport) CloseIdleConnections() {
	(&http.Client{Transport: t.next}).CloseIdleConnections()
}

func (t *transport) bypass(req *http.Request) (*http.Response, error) {
	resp, err := t.next.RoundTrip(req)
	if resp != nil {
		addCacheStatus(resp, statusBypass)
	}
	return resp, err
}

// sendUnsafe sends a request with an unsafe method and invalidates its target (RFC 9111, section 4.4).
func (t *transport) sendUnsafe(req *http.Request) (*http.Response, error) {
	resp, err := t.bypass(req)
	switch {
	case err == nil && resp != nil && resp.StatusCode == http.StatusAccepted && roundtripper.ReportOf(resp, nil).Route > 0:
		// A route such as the outbox deferred the write. Keep the entries for the rest of the outage.
		t.store.markStale(hashResourceURL(req.URL))
	case err == nil && resp != nil && resp.StatusCode < http.StatusBadRequest:
		t.store.invalidate(hashResourceURL(req.URL))
		for _, name := range [...]string{"Location", "Content-Location"} {
			if value := resp.Header.Get(name); value != "" {
				if u, err := req.URL.Parse(value); err == nil && urlprefix.OriginOf(u) == urlprefix.OriginOf(req.URL) {
					t.store.invalidate(hashResourceURL(u))
				}
			}
		}
	case roundtripper.OutcomeUnknown(resp, err), resp != nil && contradictsStoredState(resp.StatusCode):
		t.store.markStale(hashResourceURL(req.URL))
	}
	return resp, err
}

// contradictsStoredState reports whether a write's status means that the stored response may be out of date.
func contradictsStoredState(code int) bool {
	return code == http.StatusConflict || code == http.StatusPreconditionFailed || code == http.StatusNotFound || code == http.StatusGone
}
