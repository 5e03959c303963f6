package roundtripper

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

// pollClient sends the requests of one job. It is between http.Client and the
// user's transport, where it sees each hop of a redirect and can keep credentials with their origin.
type pollClient struct {
	original             *http.Client
	template             *http.Request
	crossOriginTransport http.RoundTripper
	// route has the job; nil is the primary.
	route *route
	// routeHeader is what the route's origin got with the submit.
	routeHeader http.Header
	// backend is the load balancer's endpoint that has the job, or nil.
	backend *backend
	// isSubmitted is whether a server has responded to the submit, or an earlier call sent it.
	isSubmitted bool
}

func newPollClient(client *http.Client, submit *http.Request, crossOriginTransport http.RoundTripper) *pollClient {
	return &pollClient{original: cmp.Or(client, http.DefaultClient), template: submit, crossOriginTransport: crossOriginTransport}
}

// restoreRoute finds the route of a job that an earlier call submitted.
func (c *pollClient) restoreRoute(job Job) error {
	c.isSubmitted = true
	if job.Route == 0 {
		return nil
	}
	if job.client == c.original && job.route != nil {
		return c.rebuildRouteHeader(job.route)
	}
	var plan *fallbackPlan
	if t, ok := c.original.Transport.(*Transport); ok {
		if fallback, ok := t.fallback.(*fallbackLayer); ok {
			plan, _ = fallback.byPrefix.Find(c.template.URL)
		}
	}
	if plan == nil || job.Route < 0 || job.Route > len(plan.routes) || plan.routes[job.Route-1].Respond != nil {
		return fmt.Errorf("fallback route %d has the job, but the client's Transport is not a *Transport with that route for this request", job.Route)
	}
	return c.rebuildRouteHeader(plan.routes[job.Route-1])
}

// restoreBackend finds the endpoint of a job that an earlier call submitted.
func (c *pollClient) restoreBackend(job Job) error {
	if job.client == c.original {
		c.backend = job.backend // which may have been removed from the list
	}
	if t, ok := c.original.Transport.(*Transport); ok {
		for _, b := range t.options.balancers {
			c.backend = cmp.Or(c.backend, b.findBackend(job.Endpoint))
		}
	}
	if c.backend == nil && job.Endpoint != "" {
		return fmt.Errorf("endpoint %s has the job, but the client's Transport is not a *Transport with an Endpoint of the same URL and Header", job.Endpoint)
	}
	return nil
}

// rebuildRouteHeader learns the route's headers by rewriting a submit that has no body.
func (c *pollClient) rebuildRouteHeader(r *route) error {
	out := r.newRequest(c.template, "", "")
	out.Body, out.GetBody, out.ContentLength = http.NoBody, nil, 0
	_, err := r.rewrite(out, c.template)
	bodyio.CloseRequest(out)
	if err != nil {
		return err
	}
	c.useRoute(r, out.Header)
	return nil
}

func (c *pollClient) useRoute(r *route, header http.Header) {
	c.route, c.routeHeader = r, header.Clone()
	maps.DeleteFunc(c.routeHeader, func(name string, _ []string) bool { return isSubmitHeader(name) })
}

// submit stops at a redirect that leads on to a GET, so that the job's URL is known even if that GET fails.
func (c *pollClient) submit(req *http.Request) (*http.Response, error) {
	client := *c.original
	client.CheckRedirect = func(hop *http.Request, via []*http.Request) error {
		const defaultHops = 10 // as in net/http
		switch {
		case isSeeOther(hop.Response, req):
			return http.ErrUseLastResponse
		case c.original.CheckRedirect != nil:
			return c.original.CheckRedirect(hop, via)
		case len(via) >= defaultHops:
			return fmt.Errorf("stopped after %d redirects", defaultHops)
		}
		return nil
	}
	resp, err := c.do(client, req)
	if err != nil && policies.AsError(err) == nil {
		return nil, &policies.Error{Origin: urlprefix.OriginOf(req.URL).String(), Attempts: 1, Err: err}
	}
	return resp, err
}

// isSeeOther reports a redirect that names what submit made, and not where to send it.
func isSeeOther(resp *http.Response, submit *http.Request) bool {
	found := resp.StatusCode == http.StatusFound && cmp.Or(submit.Method, http.MethodGet) != http.MethodGet
	return (found || resp.StatusCode == http.StatusSeeOther) && resp.Header.Get("Location") != ""
}

func (c *pollClient) get(ctx context.Context, target *url.URL) (*http.Response, error) {
	req := (&http.Request{Method: http.MethodGet, URL: target, Header: http.Header{}}).WithContext(ctx)
	maps.Copy(req.Header, c.template.Header.Clone())
	maps.DeleteFunc(req.Header, func(name string, _ []string) bool { return isSubmitHeader(name) })
	if urlprefix.OriginOf(target) == urlprefix.OriginOf(c.template.URL) {
		req.Host = c.template.Host
	}
	if user := c.template.URL.User; user != nil && req.Header.Get("Authorization") == "" {
		password, _ := user.Password()
		req.SetBasicAuth(user.Username(), password)
	}
	req.Header.Set("Cache-Control", "no-cache") // a cached 202 would never change
	return c.do(*c.original, req)
}

// isSubmitHeader reports a header that would be wrong on a poll.
func isSubmitHeader(name string) bool {
	name = http.CanonicalHeaderKey(name)
	return strings.HasPrefix(name, "Content-") || strings.HasPrefix(name, "If-") ||
		name == "Expect" || name == "Range" || slices.Contains(httpsyntax.KeyHeaders[:], name)
}

func (c *pollClient) do(client http.Client, req *http.Request) (*http.Response, error) {
	client.Transport = transportFunc(c.sendHop)
	resp, err := client.Do(req)
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err // the rest of its text has the query
	}
	if err != nil && resp != nil { // only CheckRedirect gives both
		return nil, c.newPermanentError(resp.Request, err)
	}
	return resp, err
}

func (c *pollClient) sendHop(req *http.Request) (*http.Response, error) {
	resp, err := c.dispatch(req)
	if err != nil || resp == nil {
		return nil, err
	}
	resp.Request = cmp.Or(resp.Request, req)
	o := getOutcome(resp)
	if !c.isSubmitted && o.route != nil && o.route.Respond == nil {
		c.useRoute(o.route, o.header)
	}
	c.isSubmitted, c.backend = true, cmp.Or(c.backend, o.backend)
	// http.Client would quote it in full.
	if _, err := url.Parse(resp.Header.Get("Location")); err != nil && resp.StatusCode/100 == 3 {
		bodyio.CloseResponse(resp)
		return nil, c.newPermanentError(req, errors.New("a redirect's Location is not a valid URL"))
	}
	return resp, nil
}

func (c *pollClient) dispatch(req *http.Request) (*http.Response, error) {
	own, jobOrigin := orDefault(c.original.Transport), urlprefix.OriginOf(c.template.URL)
	if !c.isSubmitted {
		return own.RoundTrip(req)
	}
	if c.route != nil {
		jobOrigin = c.route.origin
	}
	// Another provider would not know the job, or would respond for one of its own.
	out := req.WithContext(pinBackend(WithoutFallback(req.Context()), c.backend))
	if origin := urlprefix.OriginOf(req.URL); origin != jobOrigin && (c.backend == nil || origin != c.backend.Value.prefix.Origin) {
		return c.sendCrossOrigin(out)
	}
	if c.route != nil {
		out = out.WithContext(context.WithValue(out.Context(), pinnedRouteKey{}, pinnedRoute{routeHop{route: c.route, header: c.routeHeader}, req.URL.Clone()}))
	}
	return own.RoundTrip(out)
}

// sendCrossOrigin sends req with only the headers that a route to another provider would get.
func (c *pollClient) sendCrossOrigin(req *http.Request) (*http.Response, error) {
	if c.crossOriginTransport == nil {
		base := findBase(c.original.Transport)
		if nethttp.MayAddCredentials(base) {
			bodyio.CloseRequest(req)
			return nil, c.newPermanentError(req, errors.New("this is another origin, and the client's transport may add credentials; set PollOptions.OtherOrigins to call it"))
		}
		c.crossOriginTransport = Chain(base, Resume(policies.Resume{}), AttemptTimeout(policies.Timeouts{}))
	}
	out := filterHeaders(req, "")
	out.Host = ""
	return c.crossOriginTransport.RoundTrip(out)
}

// newPermanentError is a failure that another poll would only repeat.
func (c *pollClient) newPermanentError(req *http.Request, cause error) error {
	return &policies.Error{Origin: urlprefix.OriginOf(req.URL).String(), Local: true, Err: cause}
}
