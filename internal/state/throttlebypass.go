package state

import (
	"math"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

const (
	// A round lasts until it has had both.
	rejectionsInRound = 15
	minRoundDuration  = time.Second
	// At a low rate it ends sooner, because most calls are being lost meanwhile.
	rejectionsInLongRound = 4
	longRoundDuration     = 1500 * time.Millisecond

	// independentRateFraction is a fraction of the highest accepted rate. Lower values lose more
	// calls before detection, and higher ones misread the variance of a quota.
	independentRateFraction = 0.6

	// This many consecutive pauses without effect also start a bypass.
	maxIneffectivePauses = 2

	initialBypass = 30 * time.Second
	maxBypass     = 5 * time.Minute
)

// rateIndependenceDetector finds throttling that does not depend on the request rate. A quota
// accepts the same rate however much the pacer slows. If 429 responses continue well below
// the highest accepted rate, pacing cannot end them, and it is bypassed for bypassDuration.
type rateIndependenceDetector struct {
	round    round
	bestRate float64 // attempts accepted a second, in the best round since pacing began

	ineffectivePauseCount int

	bypassDuration time.Duration
	until          clock.Instant
}

// round runs from one throttled attempt to another, so that it excludes the quota's burst.
type round struct {
	after, last uint64
	startedAt   clock.Instant
	rejections  int
}

func (d *rateIndependenceDetector) isBypassing(now clock.Instant) bool { return now < d.until }

// reset ends any bypass, and measures the attempts that follow after.
func (d *rateIndependenceDetector) reset(after uint64, now clock.Instant) {
	if now.Sub(d.until) > maxBypass {
		d.bypassDuration = 0
	}
	d.round, d.bestRate, d.until = round{after: after, startedAt: now}, 0, min(d.until, now)
}

// recordRejection takes one throttled attempt, and the pacer's interval at the time.
func (d *rateIndependenceDetector) recordRejection(attempt uint64, interval time.Duration, now clock.Instant) {
	r := &d.round
	if attempt <= r.after || d.isBypassing(now) {
		return
	}
	r.last, r.rejections = max(r.last, attempt), r.rejections+1
	elapsed := now.Sub(r.startedAt)
	if (r.rejections < rejectionsInRound || elapsed < minRoundDuration) && (r.rejections < rejectionsInLongRound || elapsed < longRoundDuration) {
		return
	}
	accepted := float64(r.last-r.after) - float64(r.rejections)
	isRateDecreasing := accepted < 5*float64(r.rejections)
	switch {
	case accepted <= 0:
		// There is no accepted rate to compare with. Only a bypass can measure one.
		d.bestRate = math.Inf(1)
	case isRateDecreasing && 1/interval.Seconds() < independentRateFraction*d.bestRate:
		d.startBypass(now)
	default:
		d.bestRate = max(d.bestRate, accepted/elapsed.Seconds())
	}
	*r = round{after: r.last, startedAt: now}
}

// recordPause takes the rejections since the last pause, when they call for another, and reports whether it
// started a bypass instead. A quota accepts the first attempts after a pause and rejects later ones, never the reverse.
func (d *rateIndependenceDetector) recordPause(rejections []rejection, pausedAfter uint64, now clock.Instant) bool {
	const minAccepted = 2 // one may be a rejection that is still in flight
	first, last := rejections[0].attempt, rejections[len(rejections)-1].attempt
	if d.isBypassing(now) || first != pausedAfter+1 || last-pausedAfter < uint64(len(rejections)+minAccepted) {
		d.ineffectivePauseCount = 0
		return false
	}
	if d.ineffectivePauseCount++; d.ineffectivePauseCount < maxIneffectivePauses {
		return false
	}
	d.startBypass(now)
	return true
}

func (d *rateIndependenceDetector) startBypass(now clock.Instant) {
	d.bypassDuration = min(max(2*d.bypassDuration, initialBypass), maxBypass)
	d.until, d.bestRate, d.ineffectivePauseCount = now.Add(d.bypassDuration), 0, 0
}
