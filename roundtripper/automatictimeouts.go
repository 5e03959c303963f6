package roundtripper

import (
	"cmp"
	"math"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/policies"
)

// The automatic timeouts.
const (
	minHeaderTimeout    = 30 * time.Second
	peakLatencyFactor   = 10
	bodyIdleTimeout     = time.Minute
	streamIdleTimeout   = 5 * time.Minute
	sendBufferDrainRate = 4 << 10 // bytes per second
)

// getFixedTimeouts resolves the settings that depend on no call.
func getFixedTimeouts(t *policies.Timeouts, clientTimeout time.Duration) exchange.Timeouts {
	fixed := exchange.Timeouts{Connect: t.Connect, Headers: t.Attempt, Idle: t.BodyIdle, MinRate: t.MinRate}
	if t.BodyIdle == 0 {
		if fixed.Idle = max(bodyIdleTimeout, clientTimeout); t.MinRate <= 0 {
			fixed.StreamIdle, fixed.MinRate = max(streamIdleTimeout, clientTimeout), cmp.Or(t.MinRate, 1)
		}
	}
	return fixed
}

// resolveTimeouts applies the per-call and automatic settings to a copy of l.fixed, and reports whether AttemptFloor applies.
func (l *attemptTimeoutLayer) resolveTimeouts(c *call, req *http.Request, resolved *exchange.Timeouts) (isAdaptive bool) {
	t := &l.timeouts
	if override := &c.options.Timeouts; !c.options.IsDefault() && *override != (policies.Timeouts{}) {
		if t = new(override.Or(*t)); override.Attempt != 0 && override.AttemptFloor == 0 {
			t.AttemptFloor = policies.Off // a call that sets its own timeout is not like the others
		}
		*resolved = getFixedTimeouts(t, l.clientTimeout)
	}
	if t.Attempt == 0 {
		resolved.Headers = c.getAutomaticHeaderTimeout(req)
	}
	if c.hasOtherBackend {
		c.reserveTimeForFailover(req, resolved, t.Attempt == 0)
	}
	// A probe gets the full timeout, and each retry four times the last: the origin may only have become slower.
	if latency := &c.endpoint.Value.latency; t.AttemptFloor > 0 && latency.P99() > 0 && !c.breakerPermit.ticket.IsProbe {
		adapted := math.Ldexp(float64(max(2*latency.P99(), t.AttemptFloor)), 2*max(c.attemptNumber-1, 0))
		if adapted < float64(resolved.Headers) || resolved.Headers <= 0 && adapted < math.MaxInt64 {
			resolved.Headers = time.Duration(adapted)
		}
	}
	return t.AttemptFloor > 0
}

// getAutomaticHeaderTimeout ends a wait before the caller's deadline only if the request can be
// resent and has evidently stalled. It returns zero if only that deadline applies.
func (c *call) getAutomaticHeaderTimeout(req *http.Request) time.Duration {
	_, hasDeadline := req.Context().Deadline()
	hasDeadline = hasDeadline || c.total.at != 0
	e := &c.endpoint.Value
	var peak time.Duration
	canResend := (!c.isLastAttempt && c.isRepeatable(req) || c.nextRoute != noRoute && c.isIdempotent(req)) && (req.GetBody != nil || !nethttp.HasBody(req))
	if canResend {
		peak = e.routeLatency.Peak(c.scopes.Route, e.table.sharedTimer.CoarseNow())
	}
	switch {
	case hasDeadline && peak == 0:
		return 0
	case !canResend:
		return exchange.MaxAutomaticWait
	}
	// The end of an upload may still be in the kernel's buffers.
	drainTime := time.Duration(min(max(req.ContentLength, 0)/sendBufferDrainRate, int64(exchange.MaxAutomaticWait/time.Second))) * time.Second
	timeout := max(minHeaderTimeout, peakLatencyFactor*peak)
	return max(timeout, min(timeout<<(2*min(c.timeoutCount, 4))+drainTime, exchange.MaxAutomaticWait))
}

// isSpeculative reports an automatic header timeout that the latency history does not support. The route may
// only be slow, which the retry's longer timeout will show, unless the call moves to a fallback route instead.
func (l *attemptTimeoutLayer) isSpeculative(c *call, req *http.Request, waited time.Duration) bool {
	isAutomatic := cmp.Or(c.options.Timeouts.Attempt, l.timeouts.Attempt) == 0 && l.timeouts.AttemptFloor <= 0
	peak := cmp.Or(c.serviceEndpoint, c.endpoint).Value.routeLatency.Peak(c.scopes.Route, clock.Now())
	return isAutomatic && !c.isLastAttempt && c.nextRoute == noRoute && c.isRepeatable(req) && (peak == 0 || peak > waited)
}
