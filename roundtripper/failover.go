package roundtripper

import (
	"fmt"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/internal/state"
	"github.com/holdfast/holdfast/policies"
)

// planFailover decides whether the next attempt goes to an endpoint that the call has not attempted, which
// needs no backoff. Otherwise the call waits for the endpoint that will accept it soonest.
func (r *retryLoop) planFailover(o *outcome, class policies.Class) (isFailover bool) {
	if o.backend == nil || o.backend.Value.balancer != r.call.balancer || class != policies.Throttled && !o.isBackendFailure(class) {
		return false
	}
	now, attempted := clock.Now(), state.Attempted[target]{Backend: o.backend}
	if o.resp != nil {
		attempted.RetryAt = now.Add(max(o.retryAfter, 0))
	}
	if r.attempted = append(r.attempted, attempted); r.getPinnedBackend() != nil {
		return false
	}
	at, isUnattempted := r.call.balancer.FindNext(r.attempted)
	if !isUnattempted && class.Retryable() {
		r.minWait = at.Sub(now)
	}
	return isUnattempted
}

// reserveTimeForFailover shortens timeouts, so that an endpoint that hangs leaves time for another.
func (c *call) reserveTimeForFailover(req *http.Request, timeouts *exchange.Timeouts, isHeadersAutomatic bool) {
	timeLeft := c.getTimeLeft(req)
	if timeLeft == time.Duration(clock.Never) || c.isLastAttempt || c.serviceEndpoint == nil {
		return
	}
	share := max(timeLeft/3, time.Second)
	timeouts.Connect = min(timeouts.Connect, share)
	peak := c.serviceEndpoint.Value.routeLatency.Peak(c.scopes.Route, clock.Now())
	// After one timeout, the service may only have become slower.
	if isHeadersAutomatic && peak > 0 && c.timeoutCount == 0 && c.isIdempotent(req) && !nethttp.HasBody(req) && peakLatencyFactor*peak < timeLeft/2 {
		timeouts.Headers = max(peakLatencyFactor*peak, min(share, minHeaderTimeout))
	}
}

// awaitRetryAfter matters when the list has changed since planFailover, and b is not the endpoint that the call waited for.
func (r *retryLoop) awaitRetryAfter(b *backend) error {
	wait, maxWait := state.FindRetryAt(r.attempted, b).Sub(clock.Now()), r.layer.policy.MaxRetryAfter
	if wait > 0 && (wait > maxWait || wait >= r.call.getTimeLeft(r.req) || r.call.wait(r.req, wait, nil) != nil) {
		return newLimit(policies.ErrRateLimited, "Retry.MaxRetryAfter", maxWait, fmt.Sprint("Retry-After = ", wait))
	}
	return nil
}
