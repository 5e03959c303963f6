package state

import (
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/httpsyntax"
)

const (
	// rampTime spreads the calls that waited for a window, so that responses can correct a wrong reset time.
	rampTime = 500 * time.Millisecond
	// maxRequestTransit is how long a request is assumed to take to reach the server.
	maxRequestTransit = 250 * time.Millisecond
	// resetTolerance allows for reset times and Date headers in whole seconds.
	resetTolerance = 1500 * time.Millisecond
	// For headroomTime after a rejection, bucketHeadroom calls' worth of a bucket stays unused, for errors in its rate and in their cost.
	bucketHeadroom = 3
	headroomTime   = 10 * time.Minute
	// costDecay weights earlier observations of a call's cost.
	costDecay = 0.95
	// A route that announces different limits, as for several models, is not paced for this long.
	ambiguityTime = time.Minute
)

// gauge simulates one server-side quota. Each call lowers it when it is sent, and each response corrects it.
type gauge struct {
	httpsyntax.Quota // the last observation, of a call that was sent at lastSentAt
	lastSentAt       clock.Instant
	lastNumber       int64

	level, capacity float64
	at              clock.Instant // of level
	isWindow        bool
	anchorRemaining float64 // an earlier observation, for detectWindow
	anchorResetAt   clock.Instant
	isTrusted       bool // it has counted down, or a rejection has confirmed it
	ambiguousUntil  clock.Instant
	headroomUntil   clock.Instant

	windowStart, resetAt, nextAt clock.Instant
	longestReset                 time.Duration
	rate                         float64 // of a bucket, in units per second
	costSum, callSum             float64
}

func (g *gauge) getCost() float64 {
	if g.Kind != httpsyntax.TokenBucket || g.callSum == 0 {
		return 1
	}
	return min(max(g.costSum/g.callSum, 1), g.capacity)
}

func (g *gauge) advance(now clock.Instant) {
	if !g.isWindow {
		g.level = min(g.level+g.rate*now.Sub(g.at).Seconds(), g.capacity)
	} else if now >= g.resetAt {
		// The end of the new window is unknown until a response. A guess keeps the gauge from staying empty.
		g.level, g.windowStart, g.resetAt = g.capacity, now, now.Add(max(g.longestReset, time.Second))
	}
	g.at = now
}

// getAdmissionTime returns when the gauge will allow a call.
func (g *gauge) getAdmissionTime(now clock.Instant) clock.Instant {
	g.advance(now)
	required := 1.0
	if now < g.headroomUntil {
		required = min(bucketHeadroom*g.getCost(), g.capacity)
	}
	switch missing := required - g.level; {
	case !g.isTrusted || now < g.ambiguousUntil:
	case g.isWindow && (g.level < 1 || g.Kind == httpsyntax.TokenBucket && missing > 0):
		return g.resetAt
	case g.isWindow:
		return max(now, g.nextAt)
	case missing > 0 && g.rate > 0:
		return now.Add(time.Duration(min(missing/g.rate, time.Hour.Seconds())*float64(time.Second)) + 1)
	}
	return now
}

func (g *gauge) take(now clock.Instant, hasWaited bool) {
	if g.level -= g.getCost(); hasWaited && g.isWindow {
		g.nextAt = max(g.nextAt, now.Add(-time.Millisecond)).Add(time.Duration(float64(rampTime) * g.getCost() / g.capacity))
	}
}

// refund reverses take for a call that got no quota headers. It probably never reached the limiter,
// and if an outage emptied a window, no response would correct that until the reset.
func (g *gauge) refund(t QuotaTicket, now clock.Instant) {
	if g.advance(now); t.sentAt < g.windowStart {
		return
	}
	highest := g.capacity
	if g.lastSentAt >= g.windowStart {
		highest = min(highest, g.Remaining+g.rate*now.Sub(g.lastSentAt).Seconds())
	}
	g.level = max(g.level, min(g.level+g.getCost(), highest))
}

// observe takes the quota in the response to t. overlapCount other calls may or may not be counted in it.
func (g *gauge) observe(q httpsyntax.Quota, t QuotaTicket, overlapCount int64, isRejected bool, now clock.Instant) {
	isNew := g.capacity == 0 || q.Limit != g.Limit
	if isNew && g.capacity > 0 {
		*g = gauge{ambiguousUntil: now.Add(ambiguityTime)}
	}
	g.capacity, g.isTrusted = max(g.capacity, q.Limit, q.Remaining+1-min(q.Limit, 1), 1), g.isTrusted || q.Remaining > 0 || isRejected
	if isRejected {
		g.headroomUntil = now.Add(headroomTime)
	}
	resetAt := now.Add(q.Reset)
	if g.longestReset = max(g.longestReset, q.Reset); q.IsRelative { // servers count when the request arrives
		resetAt = min(resetAt, t.sentAt.Add(q.Reset+maxRequestTransit))
	}
	if isNew {
		g.Quota, g.level, g.at, g.resetAt = q, q.Remaining, now, resetAt
	}
	g.detectWindow(q, resetAt)
	if g.advance(now); t.sentAt < g.windowStart {
		return // it describes an earlier window
	}
	if q.Kind == httpsyntax.TokenBucket && t.number > g.lastNumber && g.lastNumber > 0 && !isRejected && (!g.isWindow || q.Remaining <= g.Remaining) {
		expected := min(g.Remaining+g.rate*t.sentAt.Sub(g.lastSentAt).Seconds(), g.capacity)
		g.costSum, g.callSum = costDecay*g.costSum+expected-q.Remaining, costDecay*g.callSum+float64(t.number-g.lastNumber)
	}
	if !g.isWindow && q.Limit > q.Remaining && q.Reset > 0 {
		g.rate = (q.Limit - q.Remaining) / q.Reset.Seconds()
	}
	highest := q.Remaining + g.rate*now.Sub(t.sentAt).Seconds()
	lowest := highest - g.getCost()*float64(overlapCount)
	if t.number == 0 {
		lowest = min(g.level, highest) // it was sent before calls were counted
	}
	if g.isWindow && lowest > g.level {
		g.windowStart = t.sentAt
	}
	g.level = min(max(g.level, lowest), highest, g.capacity)
	if t.number >= g.lastNumber {
		g.Quota, g.lastSentAt, g.lastNumber, g.resetAt = q, t.sentAt, t.number, resetAt
	}
}

// detectWindow finds a fixed window behind a bucket's headers. Spending a bucket moves its reset time, and spending a window does not.
func (g *gauge) detectWindow(q httpsyntax.Quota, resetAt clock.Instant) {
	hasMoved := resetAt.Sub(g.anchorResetAt).Abs() > resetTolerance
	switch spent := g.anchorRemaining - q.Remaining; {
	case q.Kind == httpsyntax.FixedWindow, !hasMoved && spent >= max(q.Limit/4, 2):
		g.isWindow, g.rate = true, 0
	case hasMoved && spent > 0 && resetAt.Add(-q.Reset) < g.anchorResetAt.Add(-resetTolerance):
		g.isWindow = false
	}
	if hasMoved || q.Remaining > g.anchorRemaining {
		g.anchorRemaining, g.anchorResetAt = q.Remaining, resetAt
	}
}
