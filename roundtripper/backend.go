package roundtripper

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"
	"unicode"

	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/internal/state"
	"github.com/holdfast/holdfast/internal/urlprefix"
)

// backend is an Endpoint with its load.
type backend = state.Backend[target]

// target is a validated Endpoint.
type target struct {
	balancer *balancer
	prefix   urlprefix.Prefix
	header   http.Header
	host     string
	number   atomic.Int32 // in the latest list that had it, from 1
}

func (b *balancer) newBackend(given Endpoint) (*backend, error) {
	prefix, err := urlprefix.Parse(given.URL)
	if err != nil {
		return nil, fmt.Errorf("URL %w", err)
	}
	header := http.Header{}
	for _, name := range slices.Sorted(maps.Keys(given.Header)) {
		if !httpsyntax.IsToken(name) {
			return nil, errors.New("a name in Header is not a valid header name") // it may be a misplaced secret
		}
		for _, value := range given.Header[name] {
			if strings.TrimSpace(strings.TrimPrefix(value, "Bearer ")) == "" || strings.ContainsFunc(value, func(r rune) bool { return unicode.IsControl(r) && r != '\t' }) {
				return nil, fmt.Errorf("the value of Header %s is empty or has a control character, such as a trailing newline", name)
			}
			header.Add(name, value)
		}
	}
	// The ID is the same in every process.
	digest := sha256.Sum256(fmt.Appendf(nil, "%q %q %q", b.service, prefix, header))
	created := &backend{ID: fmt.Sprintf("%x", digest[:8]), Value: target{balancer: b, prefix: prefix, header: header, host: header.Get("Host")}}
	header.Del("Host")
	return created, nil
}

// getEndpointNumber returns 0 for a nil backend.
func getEndpointNumber(b *backend) int {
	if b == nil {
		return 0
	}
	return int(b.Value.number.Load())
}

// newRequest returns req as the endpoint receives it. A URL outside the service is on the endpoint's origin already.
func (t *target) newRequest(req *http.Request) *http.Request {
	out := *req
	if path, ok := t.balancer.service.Cut(req.URL); ok && t.prefix != t.balancer.service {
		if out.URL = t.prefix.Join(path, req.URL); req.Host == req.URL.Host {
			out.Host = ""
		}
	}
	if out.Host = cmp.Or(t.host, out.Host); t.setsHeader(req) {
		out.Header = make(http.Header, len(req.Header)+len(t.header))
		for name, values := range req.Header {
			if t.header[http.CanonicalHeaderKey(name)] == nil {
				out.Header[name] = values
			}
		}
		for name, values := range t.header {
			out.Header[name] = slices.Clone(values) // a layer may edit them
		}
	}
	return &out
}

// setsHeader is false after a redirect by another origin, which could otherwise choose a path to call with the credential.
func (t *target) setsHeader(req *http.Request) bool {
	for ; len(t.header) > 0 && getPreviousHop(req) != nil; req = getPreviousHop(req) {
		o := getOutcome(req.Response)
		isServiceOrigin := urlprefix.OriginOf(getPreviousHop(req).URL) == t.balancer.service.Origin && (o.route == nil || !o.route.crossOrigin)
		if !isServiceOrigin && (o.backend == nil || o.backend.Value.balancer != t.balancer) {
			return false
		}
	}
	return len(t.header) > 0
}

var locationHeaders = [...]string{"Location", "Content-Location", "Operation-Location"}

// restoreResponse prepares the response to out for a client that addressed req to the service.
func (t *target) restoreResponse(resp *http.Response, out, req *http.Request) {
	if resp.Request == nil || resp.Request.Response == req.Response {
		resp.Request = req // an SDK may log it
	} else {
		resp.Request = filterHeaders(resp.Request, "") // the base followed a redirect
	}
	for _, name := range locationHeaders {
		if reference := getHeader(resp.Header, name); reference != "" && out.URL != req.URL {
			resp.Header.Set(name, t.resolveReference(out.URL, reference))
		}
	}
}

// resolveReference makes a reference in the response from endpointURL absolute, and reverses newRequest if it is under the endpoint's URL.
func (t *target) resolveReference(endpointURL *url.URL, reference string) string {
	resolved, err := endpointURL.Parse(reference)
	if err != nil {
		return reference
	}
	if path, ok := t.prefix.Cut(resolved); ok {
		resolved = t.balancer.service.Join(path, resolved)
	}
	return resolved.String()
}
