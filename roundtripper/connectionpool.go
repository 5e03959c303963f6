package roundtripper

import (
	"errors"
	"net/http"
	"sync/atomic"

	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/policies"
)

var defaultConnectTimeout = policies.Default().Timeouts.Connect

// poolState is what the calls to an origin know of a connection pool that may have MaxConnsPerHost.
type poolState struct {
	useCount atomic.Int32 // of the attempts that hold a connection
	// hasHungDial is set from an attempt that ends during its dial to the next response. That dial continues, and occupies the pool.
	hasHungDial atomic.Bool
}

// adjustConnectTimeout allows for the connection pool of transport, whose queue is no fault of the origin.
func (c *call) adjustConnectTimeout(timeouts *exchange.Timeouts, transport http.RoundTripper) {
	if timeouts.Connect <= 0 {
		return
	}
	base, isDirect := transport.(*http.Transport)
	if !isDirect || base.MaxConnsPerHost > 0 {
		timeouts.PoolUse = &c.endpoint.Value.pool.useCount
		// A wrapper hides the limit and seldom has one, so only its retries pay for tracing the dials.
		timeouts.MayQueueInPool = c.nextRoute == noRoute && (!c.hasOtherBackend || c.isLastAttempt) && (isDirect || c.attemptNumber > 1)
	}
	if isDirect && base.DisableKeepAlives && c.attemptNumber > 1 && timeouts.Connect == defaultConnectTimeout {
		timeouts.Connect *= 4 // without a pool, a retry cannot receive the connection of an earlier, slow dial
	}
}

// IsQueuedInPool implements exchange.Listener. It is false behind dials that hang, for which Connect is meant.
func (a *attempt) IsQueuedInPool() bool {
	e, transport := &a.basics.endpoint.Value, a.exchange.Transport()
	if e.isPoolBusy(transport) {
		return true
	}
	// Another client may have filled the pool, or a connection may be passing between two calls.
	return !e.pool.hasHungDial.Load() && (nethttp.TracesDials(transport) || a.countResponses() > 0)
}

// isPoolBusy reports whether other attempts may hold every connection that transport allows.
func (s *endpointState) isPoolBusy(transport http.RoundTripper) bool {
	base, isDirect := transport.(*http.Transport)
	return s.pool.useCount.Load() > 0 && (!isDirect || s.concurrency.InFlight() > base.MaxConnsPerHost)
}

// recordPoolWait follows an attempt that ended before it was sent.
func (s *endpointState) recordPoolWait(o *outcome) {
	x := &o.attempt.exchange
	isDialing := x.Summary().IsDialing
	isQueued := !isDialing && s.isPoolBusy(x.Transport())
	if isDialing || !isQueued && errors.Is(o.err, policies.ErrConnectTimeout) {
		s.pool.hasHungDial.Store(true)
	}
	o.isInconclusive = o.err.Timeout() && (isQueued || o.attempt.countResponses() > 0)
}
