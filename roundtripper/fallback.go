package roundtripper

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"sync"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/internal/state"
	"github.com/holdfast/holdfast/internal/urlprefix"
)

// Fallback returns a layer that tries routes in order when a request under
// primaryURL ends in an error, a rejection or a retryable status. It never hedges: a
// route starts only after the previous one is canceled and closed.
//
// A request that may have been processed, and is not repeatable by its method or
// [WithIdempotent], reaches a later route only with AcceptDuplicates or Respond,
// or when it is keyed, not rewritten and for the same origin. [ReportOf] tells
// which route responded. The layer panics if it is applied to a base that needs a [Route].Transport.
func Fallback(primaryURL string, routes ...Route) Layer {
	plan, err := newFallbackPlan(primaryURL, routes)
	if err != nil {
		panic(err)
	}
	return func(next http.RoundTripper) http.RoundTripper {
		next = orDefault(next)
		l, err := newFallback([]*fallbackPlan{plan}, next, toSender(next))
		if err != nil {
			panic(err)
		}
		return &senderAdapter{sender: l, next: next, routeTransports: l.getTransports(), observers: findObservers(next)}
	}
}

// fallbackPlan is one primary and its routes.
type fallbackPlan struct {
	primary urlprefix.Prefix
	routes  []*route
}

func newFallbackPlan(primaryURL string, routes []Route) (*fallbackPlan, error) {
	primary, err := urlprefix.Parse(primaryURL)
	if err != nil {
		return nil, fmt.Errorf("holdfast: fallback: primaryURL %w", err)
	}
	if len(routes) == 0 {
		return nil, errors.New("holdfast: fallback: there are no routes")
	}
	plan, errs := &fallbackPlan{primary, make([]*route, len(routes))}, make([]error, len(routes))
	for i, r := range routes {
		plan.routes[i], errs[i] = newRoute(plan, i+1, r)
	}
	return plan, errors.Join(errs...)
}

func (p *fallbackPlan) findCrossOriginRoute(target *url.URL) *route {
	for _, r := range p.routes {
		if r.crossOrigin && r.origin == urlprefix.OriginOf(target) {
			return r
		}
	}
	return nil
}

type fallbackLayer struct {
	plans    map[*fallbackPlan]bool
	byPrefix urlprefix.Map[*fallbackPlan]
	// isBaseSafe is whether the base is known to add no credentials.
	isBaseSafe bool
	next       sender
}

// newFallback prefers the first of two plans with the same primary. transport is next, or the base under it.
func newFallback(plans []*fallbackPlan, transport http.RoundTripper, next sender) (*fallbackLayer, error) {
	l := &fallbackLayer{plans: map[*fallbackPlan]bool{}, next: next}
	base := findBase(transport)
	isBaseSafe := sync.OnceValue(func() bool { return !nethttp.MayAddCredentials(base) })
	var errs []error
	for _, plan := range slices.Backward(plans) {
		l.plans[plan] = true
		l.byPrefix.Add(plan.primary, plan)
		for _, r := range plan.routes {
			if l.isBaseSafe = l.isBaseSafe || r.crossOrigin && isBaseSafe(); r.crossOrigin && r.Transport == nil && !l.isBaseSafe {
				errs = append(errs, fmt.Errorf("holdfast: fallback route %d: %v is another provider, and the base transport (%T) may add the "+
					"credentials of %v; set Route.Transport, for example to roundtripper.NewBase()", r.number, r.origin, base, plan.primary.Origin))
			}
		}
	}
	return l, errors.Join(errs...)
}

func (l *fallbackLayer) getTransports() (transports []http.RoundTripper) {
	for plan := range l.plans {
		for _, r := range plan.routes {
			if r.Transport != nil {
				transports = append(transports, r.Transport)
			}
		}
	}
	return transports
}

func (l *fallbackLayer) send(c call, req *http.Request) outcome {
	plan, isUnderPrimary := l.byPrefix.Find(req.URL)
	// A mirror's redirect to the primary is an ordinary request. Another provider must not choose an authenticated one.
	if hop := l.findRouteHop(req); hop.route != nil && (!isUnderPrimary || !hop.route.Mirror || hop.route.origin == plan.primary.Origin) {
		return l.sendHop(c, req, hop)
	}
	if !isUnderPrimary || c.options.NoFallback || isResultFetch(req) {
		return l.next.send(c, req)
	}
	f := fallbackCall{layer: l, plan: plan, call: c}
	f.init(req)
	defer f.close()
	return f.run()
}

// isResultFetch reports the GET that follows a POST's redirect, to a resource that only the primary has.
func isResultFetch(req *http.Request) bool {
	for hop := getPreviousHop(req); hop != nil; hop = getPreviousHop(hop) {
		if hop.Method != req.Method {
			return true
		}
	}
	return false
}

// sendToRoute sends out by hop.route, sanitizes the response headers and applies Route.Adapt.
// replacedBody, which Rewrite may have wrapped, is closed with the response.
func (l *fallbackLayer) sendToRoute(c call, out *http.Request, hop routeHop, replacedBody io.Closer) (o outcome) {
	r := hop.route
	c.route, c.routeBase, c.service = r, r.base, cmp.Or(hop.service, c.service)
	c.endpoint, c.scopes = nil, state.Scopes{}
	if r.Respond == nil && r.origin != r.plan.primary.Origin {
		c.keyHeader = "" // it was configured for the primary
	}
	if r.crossOrigin {
		if c.isCrossOrigin, c.usesPrimaryRules = true, true; c.keySource == keyGenerated {
			c.keySource = keyFromOtherOrigin
		}
	}
	if r.mayAddCredentials && urlprefix.OriginOf(out.URL) != r.origin && l.isBaseSafe {
		c.routeBase = nil // the route's own credentials stay with its origin too
	}
	if r.Respond != nil {
		r.base.sendWithTimeouts(&c, out, new(exchange.Timeouts), &o)
		o.history.attemptCount = c.history.attemptCount
	} else {
		o = l.next.send(c, out)
	}
	o.routeHop = routeHop{r, hop.header, c.service}
	o.history.keySpent = o.history.keySpent || !r.sharesKey(&c) && r.Respond == nil && o.history.since(c.history).maybeProcessedCount > 0
	if bodyio.CloseWithResponse(o.resp, replacedBody); o.resp == nil {
		return o
	}
	r.sanitizeResponse(o.resp, out)
	if r.Adapt == nil || isRedirect(o.resp) || o.classify(c.rules).Retryable() {
		return o
	}
	if adapted, err := r.adapt(o.resp); err != nil {
		o.fail(c.newError(out, fmt.Errorf("Route.Adapt: %w", err)))
		o.err.Local = true
	} else {
		o.resp, o.class = adapted, classification{}
	}
	return o
}
