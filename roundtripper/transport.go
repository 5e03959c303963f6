package roundtripper

import (
	"cmp"
	"errors"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

// Transport is the standard stack. It is safe for concurrent use and needs no closing.
type Transport struct {
	base    http.RoundTripper
	given   []Option
	options options

	// These do not depend on the Config.
	entry         *senderAdapter // from the call layers down
	fallback      sender         // from Fallback down
	attemptLayers sender         // nil if there are none
	balancers     urlprefix.Map[*balancer]

	services atomic.Pointer[serviceSet]
	updateMu sync.Mutex
	code     codeFields // of the last Config without RequireCode; guarded by updateMu
	forced   forcedStates
}

// Wrap returns a copy of c whose Transport is a [*Transport] over c's own. A nil c is a
// default client. The Transport enforces c.Timeout, which is zero in the copy, so that the
// error still tells whether the request was sent. An automatic Timeouts.BodyIdle is at least c.Timeout.
func Wrap(c *http.Client, cfg policies.Config, opts ...Option) (*http.Client, error) {
	wrapped := new(*cmp.Or(c, new(http.Client)))
	timeout := wrapped.Timeout
	withClient := func(o *options) {
		o.client, o.clientTimeout = cmp.Or(o.client, wrapped), cmp.Or(o.clientTimeout, timeout)
	}
	t, err := New(wrapped.Transport, cfg, append([]Option{withClient}, opts...)...)
	if err != nil {
		return nil, err
	}
	wrapped.Transport, wrapped.Timeout = t, 0
	return wrapped, nil
}

// New returns the standard stack over base. A nil base is a copy of http.DefaultTransport with
// the pool sizes and health checks of [NewBase], which follows any change to the original.
// Two stacks would multiply their retries, so if base is a *Transport the new one takes its base
// and its options, and cfg replaces its configuration.
func New(base http.RoundTripper, cfg policies.Config, opts ...Option) (*Transport, error) {
	t := &Transport{base: base, given: opts}
	if base == nil {
		t.base = &defaultBase{initial: http.DefaultTransport}
	}
	t.options.apply(opts)
	err := errors.Join(t.options.validate(), cfg.Validate())
	if inner, ok := base.(*Transport); ok {
		t.base, t.given = inner.base, slices.Concat(opts, inner.given)
		t.options.apply(inner.given)
	}
	fallback, fallbackErr := newFallback(t.options.fallbacks, t.base, endpointResolver{})
	if err = errors.Join(err, fallbackErr); err != nil {
		return nil, err
	}
	for _, b := range slices.Backward(t.options.balancers) {
		t.balancers.Add(b.service, b)
	}
	t.code = findCodeFields(cfg)
	if t.fallback = fallback; len(t.options.fallbacks) == 0 {
		t.fallback = endpointResolver{}
	}
	if layers := t.options.attemptLayers; len(layers) > 0 {
		t.attemptLayers = toSender(Chain(&senderAdapter{sender: bulkheadResolver{t}, next: t.base}, layers...))
	}
	t.services.Store(t.newServiceSet(cfg, new(serviceSet)))
	outer := Chain(&senderAdapter{sender: serviceResolver{t}, next: t.base, routeTransports: fallback.getTransports()}, t.options.callLayers...)
	if t.entry = (&senderAdapter{sender: toSender(outer), next: outer, observers: findObservers(outer)}); t.options.clientTimeout > 0 {
		t.entry.sender = newClientTimeout(t.options.clientTimeout, t.entry.sender)
	}
	return t, nil
}

// RoundTrip implements http.RoundTripper.
func (t *Transport) RoundTrip(req *http.Request) (*http.Response, error) {
	if base, ok := t.base.(*defaultBase); ok && base.isCalling(req) {
		return base.initial.RoundTrip(req)
	}
	return t.entry.RoundTrip(req)
}

// CloseIdleConnections reaches the base transport and those of the routes.
func (t *Transport) CloseIdleConnections() { t.entry.CloseIdleConnections() }

// Update replaces the configuration; an invalid one changes nothing. Calls in
// flight finish as they began. Breakers, budgets and rate limits keep their state,
// though a breaker whose thresholds changed counts anew. Calls in flight count
// towards a changed Bulkhead.MaxConcurrent.
func (t *Transport) Update(cfg policies.Config) error {
	if err := cfg.Validate(); err != nil {
		return err
	}
	t.updateMu.Lock()
	defer t.updateMu.Unlock()
	if !cfg.RequireCode {
		t.code = findCodeFields(cfg)
	} else if err := t.code.checkRetained(cfg); err != nil {
		return err
	}
	t.services.Store(t.newServiceSet(cfg, t.services.Load()))
	return nil
}
