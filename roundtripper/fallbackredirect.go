package roundtripper

import (
	"io"
	"net/http"
	"net/url"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/internal/urlprefix"
)

// routeHop is what a later request needs to continue on a route.
type routeHop struct {
	route   *route
	header  http.Header // as the route's own origin received it
	service *service    // of the request that fell back, or nil
}

// pinnedRoute is in the context of a request that must use the route of an earlier one, as a poll must.
type pinnedRoute struct {
	routeHop
	url *url.URL // as the route gave it
}

type pinnedRouteKey struct{}

// findRouteHop returns the route that req is pinned to, or whose redirect led to it, if any.
func (l *fallbackLayer) findRouteHop(req *http.Request) routeHop {
	pinned, _ := req.Context().Value(pinnedRouteKey{}).(pinnedRoute)
	hop := pinned.routeHop
	if hop.route == nil && req.Response != nil {
		hop = getOutcome(req.Response).routeHop
	}
	if hop.route != nil && hop.route.Respond == nil && l.plans[hop.route.plan] {
		return hop
	}
	// A layer above may have replaced resp.Request, and the annotation with it.
	for previous := getPreviousHop(req); previous != nil; previous = getPreviousHop(previous) {
		if plan, ok := l.byPrefix.Find(previous.URL); ok && plan.findCrossOriginRoute(req.URL) != nil {
			return routeHop{route: plan.findCrossOriginRoute(req.URL)}
		}
	}
	return routeHop{}
}

// sendHop applies a route to a request that http.Client has built from the primary's headers and body.
func (l *fallbackLayer) sendHop(c call, req *http.Request, hop routeHop) outcome {
	out := hop.route.copyRequest(req, c.keyHeader)
	if given := getGivenURL(req); given != nil && hop.route.crossOrigin {
		out.URL = req.URL.Clone()
		out.URL.RawQuery = given.RawQuery // a layer above may have added a credential
	}
	var replacedBody io.Closer
	if nethttp.HasBody(out) { // only the body is taken from Rewrite
		var err error
		rewritten := out.Clone(out.Context())
		replacedBody, err = hop.route.rewrite(rewritten, req)
		out.Body, out.GetBody, out.ContentLength = rewritten.Body, rewritten.GetBody, rewritten.ContentLength
		if err != nil {
			bodyio.CloseWithResponse(nil, replacedBody)
			return c.failUnsent(out, err)
		}
		copyHeaders(out.Header, rewritten.Header, isContentHeader)
	}
	if urlprefix.OriginOf(req.URL) == hop.route.origin {
		copyHeaders(out.Header, hop.header, func(name string) bool { return !isContentHeader(name) })
	}
	return l.sendToRoute(c, out, hop, replacedBody)
}

// getGivenURL returns the URL of a hop as the server gave it, or nil.
func getGivenURL(req *http.Request) *url.URL {
	if pinned, ok := req.Context().Value(pinnedRouteKey{}).(pinnedRoute); ok {
		return pinned.url
	}
	given, _ := req.Response.Location()
	return given
}
