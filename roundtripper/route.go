package roundtripper

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

// Route is another way to finish a call whose primary failed.
//
// A route on another origin that is not a Mirror is another provider. It receives no query and only
// these headers: Content-*, Accept*, Range, User-Agent, trace context, X-Request-Id and the idempotency
// key. Other headers that layers under the fallback add are removed, and its Set-Cookie is dropped.
type Route struct {
	// URL replaces the primary's part of the request URL. Its own query is added.
	URL string
	// Mirror marks the same service elsewhere, which receives the query and every header.
	Mirror bool
	// Transport replaces the base for this route and its redirects; the layers above the base still
	// apply. Another provider needs one unless the base is known to add no credentials: an
	// *http.Transport without a client certificate, or package chaos over one.
	Transport http.RoundTripper
	// After abandons the previous route when that has no headers by then, unless no
	// route may take a request that it has received. Zero is never.
	After time.Duration
	// When decides whether a call takes this route, from its last outcome: an error, or a
	// response with a status of 400 or more, retryable or not. By default any error or retryable
	// status does. It cannot permit a duplicate, and must read the body only with [PeekBody].
	When func(resp *http.Response, err error) bool
	// KeepHeaders names more headers that another provider receives, such as Anthropic-Version.
	KeepHeaders []string
	// Rewrite changes out before it is sent: its credentials, for example, or its Body,
	// GetBody and ContentLength. It must not change original, or read its body.
	Rewrite func(out, original *http.Request) error
	// Adapt converts the route's response to what the caller expects. It is not
	// called for a redirect or a retryable status.
	Adapt func(*http.Response) (*http.Response, error)
	// AcceptDuplicates uses this route even when an earlier one may have processed the request.
	AcceptDuplicates bool
	// Preempts, which requires Respond, reports a request that takes this route without
	// being sent anywhere, such as a write that must not overtake a stored one.
	Preempts func(*http.Request) bool
	// Respond responds locally, in place of all the above but After, When and Preempts, and is always
	// allowed. The request's body fails to read if it cannot be replayed.
	Respond func(*http.Request) (*http.Response, error)
}

// route is a validated Route.
type route struct {
	Route
	plan              *fallbackPlan
	number            int
	target            *url.URL
	origin            urlprefix.Origin
	crossOrigin       bool              // another origin that is not a mirror
	base              *transportAdapter // of Transport or Respond, or nil
	mayAddCredentials bool              // of Transport
	errAfter          *policies.LimitError
	isFailing         atomic.Bool // its last call failed
}

func newRoute(plan *fallbackPlan, number int, given Route) (*route, error) {
	r := &route{Route: given, plan: plan, number: number, errAfter: newLimit(policies.ErrAttemptTimeout, "Route.After", given.After)}
	r.KeepHeaders = slices.Clone(r.KeepHeaders)
	for i, name := range r.KeepHeaders {
		r.KeepHeaders[i] = http.CanonicalHeaderKey(name)
	}
	var problem string
	switch {
	case r.After < 0:
		problem = fmt.Sprintf("After is %v; it must not be negative", r.After)
	case clock.MissingUnit(r.After) != "":
		problem = "After " + clock.MissingUnit(r.After)
	case slices.ContainsFunc(r.KeepHeaders, isCredentialHeader):
		problem = fmt.Sprintf("KeepHeaders is %q, which includes a credential of the primary; set the route's own in Rewrite", given.KeepHeaders)
	case r.Respond != nil && (r.URL != "" || r.Mirror || r.Transport != nil || r.Rewrite != nil || r.Adapt != nil):
		problem = "Respond excludes URL, Mirror, Transport, Rewrite and Adapt"
	case r.Respond == nil && r.Preempts != nil:
		problem = "Preempts requires Respond"
	case r.Respond != nil:
		r.base = newTransportAdapter(transportFunc(r.respond))
	default:
		var err error
		if r.target, err = urlprefix.ParseURL(r.URL); err != nil {
			problem = "URL " + err.Error()
		}
		r.origin = urlprefix.OriginOf(r.target)
		if r.crossOrigin = !r.Mirror && r.origin != plan.primary.Origin; r.Transport != nil {
			r.base, r.mayAddCredentials = newTransportAdapter(r.Transport), r.crossOrigin && nethttp.MayAddCredentials(r.Transport)
		}
	}
	if problem != "" {
		return nil, fmt.Errorf("holdfast: fallback route %d: %s", number, problem)
	}
	return r, nil
}

// getNumber returns 0 for a nil route, which is the primary.
func (r *route) getNumber() int {
	if r == nil {
		return 0
	}
	return r.number
}

// respondsLocally reports whether Route.Respond takes the place of a server. r may be nil.
func (r *route) respondsLocally() bool { return r != nil && r.Respond != nil }

// accepts applies When to the last outcome of a call.
func (r *route) accepts(o *outcome, rules *retryRules) bool {
	if r.When != nil {
		return r.When(o.resp, o.getError())
	}
	return o.resp == nil || o.classify(rules).Retryable()
}

// sharesKey reports whether the server that deduplicates for the primary does so for r too.
func (r *route) sharesKey(c *call) bool {
	return r.Rewrite == nil && r.origin == r.plan.primary.Origin && (r.number == 0 || !c.hasBalancer(r.origin))
}

// respond fills in what a hand-built response tends to lack.
func (r *route) respond(req *http.Request) (*http.Response, error) {
	defer bodyio.CloseRequest(req)
	resp, err := r.Respond(req)
	if err != nil || resp == nil {
		return nil, err
	}
	if resp.Header == nil {
		resp.Header = http.Header{}
	}
	if resp.Body == nil {
		resp.Body = http.NoBody
	}
	return resp, nil
}

// newRequest returns req as this route should receive it. path is the escaped path after the primary's.
func (r *route) newRequest(req *http.Request, path, keyHeader string) *http.Request {
	out := r.copyRequest(req, keyHeader)
	out.URL = r.target.Clone()
	if path != "" {
		out.URL.RawPath = strings.TrimRight(r.target.EscapedPath(), "/") + path
		out.URL.Path, _ = url.PathUnescape(out.URL.RawPath) // both halves are escaped paths
	}
	if !r.crossOrigin && req.URL.RawQuery != "" {
		out.URL.RawQuery = strings.TrimPrefix(r.target.RawQuery+"&"+req.URL.RawQuery, "&")
	}
	if r.origin != urlprefix.OriginOf(req.URL) {
		out.Host = ""
	}
	if user := r.target.User; user != nil { // as http.Client would
		password, _ := user.Password()
		out.SetBasicAuth(user.Username(), password)
		out.URL.User = nil
	}
	return out
}

// copyRequest returns a copy of req with the headers that the route may receive.
func (r *route) copyRequest(req *http.Request, keyHeader string) *http.Request {
	if r.crossOrigin {
		out := filterHeaders(req, keyHeader)
		copyHeaders(out.Header, req.Header, func(name string) bool { return slices.Contains(r.KeepHeaders, name) })
		return out
	}
	out := *req
	out.Header = http.Header{}
	maps.Copy(out.Header, req.Header.Clone())
	return &out
}

// rewrite runs the user's function. If that replaces the body, the old one is
// returned to be closed later, since the new one may be reading from it.
func (r *route) rewrite(out, original *http.Request) (replacedBody io.Closer, err error) {
	if r.Rewrite == nil {
		return nil, nil
	}
	given, length := &givenBody{out.Body, out.GetBody}, out.ContentLength
	if nethttp.HasBody(out) {
		out.Body = given
	}
	if out.GetBody != nil {
		out.GetBody = given.reopen
	}
	defer closeOnPanic(&http.Request{Body: given.ReadCloser}, nil)
	if err = r.Rewrite(out, original); err != nil {
		err = fmt.Errorf("Route.Rewrite: %w", err)
	}
	if out.Body == io.ReadCloser(given) {
		out.Body = given.ReadCloser
		return nil, err
	}
	if given.ReadCloser == nil || given.ReadCloser == http.NoBody {
		return nil, err
	}
	// If unchanged, GetBody would make a retry send the old payload, and ContentLength would truncate the new one.
	if reflect.ValueOf(out.GetBody).Pointer() == reflect.ValueOf(given.reopen).Pointer() {
		out.GetBody = nil
	}
	if size, known := nethttp.SizeInMemory(out.Body); known || !nethttp.HasBody(out) {
		out.ContentLength = size
	} else if out.GetBody == nil && out.ContentLength == length {
		out.ContentLength = -1
	}
	return given.ReadCloser, err
}

// givenBody lets rewrite recognize the Body and the GetBody that it passed to the user's function.
type givenBody struct {
	io.ReadCloser
	getBody func() (io.ReadCloser, error)
}

func (g *givenBody) reopen() (io.ReadCloser, error) { return g.getBody() }

// sanitizeResponse prepares the route's response for a client that addressed the primary.
func (r *route) sanitizeResponse(resp *http.Response, out *http.Request) {
	if r.crossOrigin {
		resp.Header.Del("Set-Cookie")
	}
	if location := resp.Header.Get("Location"); location != "" {
		if absolute, err := out.URL.Parse(location); err == nil {
			resp.Header.Set("Location", absolute.String())
		}
	}
}

// adapt runs the user's function. The route's own body is closed with the result, or is left in resp after an error.
func (r *route) adapt(resp *http.Response) (*http.Response, error) {
	original := *resp
	defer closeOnPanic(nil, &original)
	adapted, err := r.Adapt(resp)
	if err != nil || adapted == nil {
		resp.Body = original.Body
		return nil, cmp.Or(err, errors.New("it returned no response"))
	}
	adapted.Request = original.Request
	bodyio.CloseWithResponse(adapted, original.Body)
	return adapted, nil
}
