package roundtripper

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptrace"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/internal/sentinel"
)

// transportAdapter is an http.RoundTripper as a sender. Every request leaves the layers here.
type transportAdapter struct {
	transport http.RoundTripper
	inner     *senderAdapter // where the call continues; nil if transport is the base
}

func newTransportAdapter(rt http.RoundTripper) *transportAdapter {
	return &transportAdapter{rt, findSender(rt)}
}

func (t *transportAdapter) send(c call, req *http.Request) (o outcome) {
	// For the first attempt of a plain GET, proof that it was not sent would permit no further resend, so it is not traced.
	if !isPlainFetch(req) || c.attemptNumber > 1 || c.route != nil || c.getDeadline().at != 0 || c.measuresLatency {
		t.sendWithTimeouts(&c, req, new(exchange.Timeouts), &o)
		return o
	}
	if req.Context().Err() != nil {
		return c.failUnsent(req, nethttp.CancellationError(req))
	}
	var a *attempt
	out := req
	if t.inner != nil || c.observer != nil || c.recorder != nil || c.nextRoute != noRoute {
		a = newAttempt(&c, req, t, new(exchange.Timeouts))
		ctx := context.WithValue(req.Context(), attemptKey{}, a)
		if hooks := c.recorder.startSend(t, req); hooks != nil {
			ctx = httptrace.WithClientTrace(ctx, hooks)
		}
		out = req.WithContext(ctx)
	}
	resp, err := t.transport.RoundTrip(out)
	c.recorder.endSend(resp)
	return c.newUnwatchedOutcome(&sendResult{transport: t.transport, req: req, sent: out, resp: resp, err: err, inner: a.finish()})
}

func isPlainFetch(req *http.Request) bool {
	return (req.Method == http.MethodGet || req.Method == http.MethodHead || req.Method == "") && !nethttp.HasBody(req)
}

// newUnwatchedOutcome is initOutcome for a send without an exchange.
func (c *call) newUnwatchedOutcome(r *sendResult) (o outcome) {
	if r.err != nil || r.resp == nil {
		// HTTP/1.1 reports a cancellation by its cause alone, which could be mistaken for a failure.
		r.resp, r.err = nil, cmp.Or(nethttp.CancellationError(r.req), r.err, sentinel.ErrNoResponse)
	}
	c.initOutcome(&o, r)
	return o
}

// sendWithTimeouts sends req under timeouts and the call's deadlines, which also cover the response body, and fills in o.
func (t *transportAdapter) sendWithTimeouts(c *call, req *http.Request, timeouts *exchange.Timeouts, o *outcome) {
	now := clock.Now()
	if err := c.checkDoneAt(req, now); err != nil {
		*o = c.failUnsent(req, err)
		return
	}
	if err := checkContentLength(req); err != nil {
		*o = c.failUnsent(req, err)
		o.history.attemptCount++ // like any request that the transport finds invalid
		return
	}
	adapter, below := t, c
	if t.inner == nil && (c.routeBase != nil || c.isCrossOrigin) {
		// Layers inside the route's own Transport are not the primary's.
		adapter, below = cmp.Or(c.routeBase, t), new(*c)
		below.routeBase, below.isCrossOrigin, below.usesPrimaryRules = nil, false, c.usesPrimaryRules && c.routeBase == nil
	}
	transport := resolveBase(adapter.transport)
	c.adjustConnectTimeout(timeouts, transport)
	a := newAttempt(below, req, adapter, timeouts)
	out := &a.exchange.Request
	if below.isCrossOrigin {
		out.Header, out.URL = out.Header.Clone(), out.URL.Clone() // resume restores them from req
	}
	if a.adapter.inner == nil && !c.isRepeatable(req) {
		nethttp.PreventReplay(out)
	}
	a.exchange.ExpectsHTTP1 = c.endpoint != nil && c.endpoint.Value.usesHTTP1.Load()
	if hooks := c.recorder.startSend(a.adapter, req); hooks != nil {
		a.exchange.InitTrace(hooks)
	}
	resp, err := a.exchange.Send(transport, now)
	c.recorder.endSend(resp)
	var result sendResult
	result.transport, result.req, result.sent, result.resp, result.err, result.inner, result.exchange = transport, req, out, resp, err, a.finish(), &a.exchange
	result.Summary = a.exchange.Summary()
	if c.initOutcome(o, &result); o.attempt == nil {
		o.attempt = a
	}
	if err != nil && (result.inner == nil || result.inner.err == nil || !errors.Is(result.inner.err, err)) {
		c.reportTimeout(req, err) // unless an inner layer has done so
	}
}

// checkContentLength finds, before anything is sent, a body that is known to differ from its declared length.
func checkContentLength(req *http.Request) error {
	if req.ContentLength <= 0 {
		return nil
	}
	if size, known := nethttp.SizeInMemory(req.Body); known && size != req.ContentLength || !nethttp.HasBody(req) {
		return fmt.Errorf("the request body has %d bytes: %w", size, exchange.LengthError(req.ContentLength))
	}
	return nil
}
