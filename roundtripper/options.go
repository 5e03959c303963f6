package roundtripper

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

// Option adds to the standard stack what a Config cannot hold.
type Option func(*options)

type options struct {
	callLayers    []Layer
	attemptLayers []Layer
	fallbacks     []*fallbackPlan
	balancers     []*balancer
	client        *http.Client // the one that Wrap returned, or nil
	clientTimeout time.Duration
	errs          []error
}

func (o *options) apply(opts []Option) {
	for _, opt := range opts {
		if opt == nil {
			o.errs = append(o.errs, errors.New("holdfast: an Option is nil"))
		} else {
			opt(o)
		}
	}
}

func (o *options) validate() error {
	errs := o.errs
	if slices.ContainsFunc(slices.Concat(o.callLayers, o.attemptLayers), func(l Layer) bool { return l == nil }) {
		errs = append(errs, errors.New("holdfast: WithCallLayers or WithAttemptLayers was given a nil layer"))
	}
	seen := map[urlprefix.Prefix]bool{}
	for _, plan := range o.fallbacks {
		if seen[plan.primary] {
			errs = append(errs, fmt.Errorf("holdfast: WithFallback is given twice for %v; give all its routes in one call", plan.primary))
		}
		seen[plan.primary] = true
	}
	clear(seen)
	for _, b := range o.balancers {
		if seen[b.service] {
			errs = append(errs, fmt.Errorf("holdfast: WithLoadBalancer is given twice for %v; give all its endpoints in one call", b.service))
		}
		seen[b.service] = true
	}
	return errors.Join(errs...)
}

// WithFallback adds a [Fallback] inside the total timeout. Each route passes the
// layers under it with its own origin's state. It may be given once for each primary.
func WithFallback(primaryURL string, routes ...Route) Option {
	return func(o *options) {
		if plan, err := newFallbackPlan(primaryURL, routes); err != nil {
			o.errs = append(o.errs, err)
		} else {
			o.fallbacks = append(o.fallbacks, plan)
		}
	}
}

// WithObserver sends the events of the stack to observer. See [LogTo].
func WithObserver(observer policies.Observer) Option {
	return func(o *options) {
		if observer != nil {
			o.callLayers = append(o.callLayers, Observe(observer))
		}
	}
}

// WithCallLayers adds layers that see each call once, over the whole stack and
// outermost first: a [RequestID] or a cache, for example.
func WithCallLayers(layers ...Layer) Option {
	return func(o *options) { o.callLayers = append(o.callLayers, layers...) }
}

// WithAttemptLayers adds layers that see each attempt, between RateLimit and
// Bulkhead and outermost first: [ReadWhole] or another [RateLimit], for example. They are
// applied once, so all of Config.Prefixes share them and Update does not affect them.
// On a route to another provider, the headers and the query that they add are removed.
func WithAttemptLayers(layers ...Layer) Option {
	return func(o *options) { o.attemptLayers = append(o.attemptLayers, layers...) }
}

func (o *options) isCrossOriginRoute(req *http.Request) bool {
	return slices.ContainsFunc(o.fallbacks, func(p *fallbackPlan) bool { return p.findCrossOriginRoute(req.URL) != nil })
}
