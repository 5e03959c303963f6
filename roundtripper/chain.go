// Package roundtripper holds holdfast's layers, and the standard stack built
// from them.
//
// [Wrap] gives any http.Client the standard stack, which is these layers,
// outermost first: [TotalTimeout], [Fallback], [Resume], [Retry], [Breaker],
// [HoldOff], [RateLimit], [Bulkhead] and [AttemptTimeout]. [Chain] builds a stack
// from these and from third-party layers.
//
// Every layer is safe for concurrent use and needs no closing. Each transport
// that a Layer is applied to has state of its own. A constructor panics
// on an invalid value, naming the field; [New] and Wrap return that as an error.
package roundtripper

import (
	"errors"
	"net/http"
	"slices"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/policies"
)

// Layer wraps a transport in another.
type Layer = func(http.RoundTripper) http.RoundTripper

// Chain returns base under layers, outermost first. A nil base means
// http.DefaultTransport. CloseIdleConnections reaches base even through layers that lack it.
func Chain(base http.RoundTripper, layers ...Layer) http.RoundTripper {
	rt := orDefault(base)
	for _, wrap := range slices.Backward(layers) {
		next := rt
		switch rt = wrap(next); rt.(type) {
		case *senderAdapter, *Transport:
		default:
			if _, closes := rt.(idleCloser); !closes || findSender(next) != nil {
				rt = &thirdPartyLayer{rt, next}
			}
		}
	}
	return rt
}

type idleCloser interface{ CloseIdleConnections() }

// thirdPartyLayer records what is under a layer that is not from this package.
type thirdPartyLayer struct {
	http.RoundTripper
	next http.RoundTripper
}

func (l *thirdPartyLayer) CloseIdleConnections() {
	if closer, ok := l.RoundTripper.(idleCloser); ok {
		closer.CloseIdleConnections()
	} else {
		closeIdle(l.next)
	}
}

// sender is a layer as the adjacent ones see it. They pass the call and the outcome directly, which
// saves each a context and a copy of the request. Like RoundTrip, send closes the request body on every path.
//
// Copying the two is a large part of the cost of a layer, and a pointer would escape through an interface. So the
// layers that every call passes also have sendInPlace, which may change the call and fills in a zero outcome.
type sender interface {
	send(c call, req *http.Request) outcome
}

// senderAdapter is a sender as an http.RoundTripper. Every request enters the layers here.
type senderAdapter struct {
	sender
	next            http.RoundTripper
	shortcut        *retryShortcut // nil for most
	routeTransports []http.RoundTripper
	observers       []*observeLayer // known at the entry, so that CallEnded covers the layers above them
}

func (s *senderAdapter) RoundTrip(req *http.Request) (*http.Response, error) {
	if s.shortcut.accepts(req) {
		return s.shortcut.roundTrip(req)
	}
	return s.sendCall(req)
}

func (s *senderAdapter) sendCall(req *http.Request) (*http.Response, error) {
	defer closeOnPanic(req, nil)
	var c call
	c.options = callopts.From(req.Context())
	outer, _ := req.Context().Value(attemptKey{}).(*attempt)
	next, sink := s.sender, getReportSink(c.options)
	switch {
	case req.URL == nil:
		next = invalidRequest{errors.New("the request has no URL")}
	case c.options.TimeoutsErr != nil:
		next = invalidRequest{c.options.TimeoutsErr}
	case outer != nil && outer.isContinuedBy(s, req):
		return outer.resume(s.sender, req)
	case outer != nil:
		// The report is about the outer call. A cache's request for the same target is part of that call.
		if c.observer, sink = outer.getCall().observer, nil; outer.hasSameTarget(req) && !callopts.IsReconciliation(req.Context()) {
			c.recorder = outer.getCall().recorder
		}
	}
	if req.Response != nil {
		c.history = getOutcome(req.Response).getRedirectHistory()
	}
	var o outcome
	if c.recorder == nil && (sink != nil || len(s.observers) > 0) {
		o = c.sendRecorded(next, req, s.observers, sink)
	} else if resolver, ok := next.(serviceResolver); ok {
		resolver.sendInPlace(&c, req, &o)
	} else {
		o = next.send(c, req)
	}
	return o.export()
}

// invalidRequest replaces the layers for a request that cannot enter them.
type invalidRequest struct{ cause error }

func (i invalidRequest) send(c call, req *http.Request) outcome { return c.failUnsent(req, i.cause) }

func (s *senderAdapter) CloseIdleConnections() {
	closeIdle(s.next)
	closeIdle(s.routeTransports...)
}

// newLayer turns the constructor of a sender into a Layer.
func newLayer(build func(next sender) sender) Layer {
	return func(next http.RoundTripper) http.RoundTripper {
		next = orDefault(next)
		s := &senderAdapter{sender: build(toSender(next)), next: next, observers: findObservers(next)}
		s.shortcut = newRetryShortcut(s.sender)
		if layer, ok := s.sender.(*observeLayer); ok {
			s.observers = append([]*observeLayer{layer}, s.observers...)
		}
		return s
	}
}

func toSender(rt http.RoundTripper) sender {
	if _, isThirdParty := rt.(*thirdPartyLayer); !isThirdParty && findSender(rt) != nil {
		return findSender(rt).sender
	}
	return newTransportAdapter(rt)
}

// findSender returns the first layer of this package that is known to be at or under rt, or nil.
func findSender(rt http.RoundTripper) *senderAdapter {
	switch rt := rt.(type) {
	case *senderAdapter:
		return rt
	case *Transport:
		return rt.entry
	case *thirdPartyLayer:
		return findSender(rt.next)
	}
	return nil
}

// findBase returns the transport under the last layer of this package.
func findBase(rt http.RoundTripper) http.RoundTripper {
	if s := findSender(rt); s != nil {
		return findBase(s.next)
	}
	return resolveBase(orDefault(rt))
}

func orDefault(rt http.RoundTripper) http.RoundTripper {
	if rt == nil {
		return http.DefaultTransport
	}
	return rt
}

func closeIdle(transports ...http.RoundTripper) {
	for _, rt := range transports {
		if closer, ok := rt.(idleCloser); ok {
			closer.CloseIdleConnections()
		}
	}
}

// closeOnPanic must be deferred directly. It closes the bodies that a panic in user code would leak. Either may be nil.
func closeOnPanic(req *http.Request, resp *http.Response) {
	if value := recover(); value != nil {
		if bodyio.CloseResponse(resp); req != nil {
			bodyio.CloseRequest(req)
		}
		panic(value)
	}
}

// mustValidate returns cfg with its defaults, and panics if it is invalid.
func mustValidate(cfg policies.Config) policies.Config {
	if err := cfg.Validate(); err != nil {
		panic(err)
	}
	return cfg.WithDefaults()
}

// transportFunc adapts a function to http.RoundTripper.
type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }
