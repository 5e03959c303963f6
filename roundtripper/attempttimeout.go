package roundtripper

import (
	"cmp"
	"errors"
	"net"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/internal/sentinel"
	"github.com/holdfast/holdfast/policies"
)

// AttemptTimeout returns a layer that limits each phase of an attempt: connecting,
// uploading, waiting for headers and reading the body. It uses all of t but Total.
// Time in the queue of a layer under it, such as [Bulkhead], does not count.
func AttemptTimeout(t policies.Timeouts) Layer {
	t = mustValidate(policies.Config{Timeouts: t}).Timeouts
	return func(next http.RoundTripper) http.RoundTripper {
		next = orDefault(next)
		return &senderAdapter{sender: newAttemptTimeout(t, new(endpointTable), next, 0), next: next}
	}
}

type attemptTimeoutLayer struct {
	timeouts      policies.Timeouts
	fixed         exchange.Timeouts // the part of timeouts that is the same for every call
	endpoints     *endpointTable
	next          *transportAdapter
	clientTimeout time.Duration // raises the automatic BodyIdle
}

func newAttemptTimeout(t policies.Timeouts, endpoints *endpointTable, next http.RoundTripper, clientTimeout time.Duration) *attemptTimeoutLayer {
	return &attemptTimeoutLayer{t, getFixedTimeouts(&t, clientTimeout), endpoints, newTransportAdapter(next), clientTimeout}
}

func (l *attemptTimeoutLayer) send(c call, req *http.Request) (o outcome) {
	if c.observer != nil && c.attemptNumber == 0 { // no Retry layer reports this attempt
		c.attemptNumber = 1
		return c.sendAttempt(l, req)
	}
	c.endpoint = l.endpoints.get(c.endpoint, req, nil)
	l.sendInPlace(&c, req, &o)
	return o
}

// sendInPlace requires that c.endpoint is from l.endpoints.
func (l *attemptTimeoutLayer) sendInPlace(c *call, req *http.Request, o *outcome) {
	e, out := &c.endpoint.Value, req
	if e.attemptCount.Add(1); c.attemptNumber > 1 {
		e.retryCount.Add(1)
	}
	if e.closesNextConnection.Load() && e.closesNextConnection.Swap(false) {
		out = withConnectionClose(req)
	}
	c.loadScopes(req)
	timeouts := l.fixed
	isAdaptive := l.resolveTimeouts(c, req, &timeouts)

	l.next.sendWithTimeouts(c, out, &timeouts, o)

	if isAdaptive && (o.resp != nil || errors.Is(o.err, policies.ErrAttemptTimeout)) {
		e.latency.Add(o.latency)
	}
	if o.attempt != nil {
		e.recordConnection(o)
	}
	if o.resp == nil {
		l.recordError(c, req, o)
		return
	}
	if c.recordResponse(o); o.resp.Request == out {
		o.resp.Request = req
	}
	if timeout := cmp.Or(c.options.Timeouts.FirstByte, l.timeouts.FirstByte); timeout > 0 {
		c.awaitFirstByte(req, o, timeout)
	}
}

func (c *call) recordResponse(o *outcome) {
	e := &c.endpoint.Value
	e.responseCount.Add(1)
	if e.pool.hasHungDial.Load() {
		e.pool.hasHungDial.Store(false)
	}
	if usesHTTP1 := o.resp.ProtoMajor < 2; e.usesHTTP1.Load() != usesHTTP1 {
		e.usesHTTP1.Store(usesHTTP1)
	}
	if e.meanLatency.Add(o.latency); o.resp.StatusCode >= http.StatusInternalServerError || o.delivery != maybeProcessed {
		return // fast failures say nothing of the usual latency
	}
	now := e.table.sharedTimer.CoarseNow()
	if e.recordLatency(c.scopes.Route, o.latency, now); c.serviceEndpoint != nil {
		c.serviceEndpoint.Value.recordLatency(c.scopes.Route, o.latency, now)
	}
}

// recordError also qualifies o by the origin's history.
func (l *attemptTimeoutLayer) recordError(c *call, req *http.Request, o *outcome) {
	e, now := &c.endpoint.Value, clock.Now()
	switch dns, isDNS := errors.AsType[*net.DNSError](o.err); {
	case isDNS && dns.IsNotFound && e.hasRecentResponse():
		o.err.Err = errorChain{sentinel.ErrResolvedRecently, o.err.Err}
	case o.attempt == nil:
	case o.delivery == notSent:
		e.recordPoolWait(o)
	case !o.err.Timeout():
	case c.timeoutCount == 0:
		o.isInconclusive = errors.Is(o.err, policies.ErrAttemptTimeout) && l.isSpeculative(c, req, o.latency)
	default: // a second timeout suggests a long poll, and no lost request
		if c.serviceEndpoint != nil {
			c.serviceEndpoint.Value.routeLatency.Add(c.scopes.Route, o.latency, now)
		}
		if l.timeouts.Attempt == 0 && e.routeLatency.Peak(c.scopes.Route, now) > 0 {
			e.routeLatency.Add(c.scopes.Route, minHeaderTimeout, now)
		}
	}
}
