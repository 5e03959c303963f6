package roundtripper

import (
	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/policies"
)

// routeKind is the kind of fallback route that could still take a call.
type routeKind uint8

const (
	noRoute    routeKind = iota
	localRoute           // Route.Respond
	serverRoute
)

// hasAlternative reports whether a fallback route or another endpoint could take the call.
func (c *call) hasAlternative() bool { return c.nextRoute != noRoute || c.hasOtherBackend }

// shouldDefer reports a retry that is too slow to make before the next route has been attempted.
func (r *retryLoop) shouldDefer(o *outcome) bool {
	c := &r.call
	if c.nextRoute == noRoute || r.isFailover || r.checkResend(nil) != "" {
		return false
	}
	isLongBackoff := r.backoff > max(maxWaitBeforeRoute, 2*r.layer.policy.BaseDelay)
	return isLongBackoff || c.nextRoute == serverRoute && (r.minWait >= maxWaitBeforeRoute || o.err != nil && o.err.Timeout())
}

// isDeferred reports that the attempts end only because of the next route.
func (r *retryLoop) isDeferred(o *outcome, reason policies.Reason) bool {
	return reason == policies.RouteAvailable || reason == policies.AttemptRefused && o.isDeferred ||
		reason == policies.NoTimeLeft && r.call.headerDeadline.at != 0 && (!r.call.isLastAttempt || o.delivery == notSent)
}

// deferRetry ends the attempts for now. Fallback resumes them if no other route responds.
func (r *retryLoop) deferRetry(o *outcome, retryAt clock.Instant, reason policies.Reason) outcome {
	result := r.decline(reason, r.getCancellation())
	result.isDeferred, result.retryAt, result.usedAttempts = true, retryAt, r.call.attemptNumber
	result.attempted = new(r.attempted) // each has its own Retry-After
	if o.delivery == notSent && o.err.Local {
		result.usedAttempts--
	}
	return result
}
