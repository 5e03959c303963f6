package state

import (
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

const (
	samplesPerRound = 10
	// queueingFactor is the ratio of latency to its baseline that suggests a queue at the origin.
	queueingFactor = 2
	// A halved limit has helped if latency falls to this fraction.
	improvedFraction = 0.8
	// The limit is at least the first while latency is normal, and always at least the second.
	minNormalLimit, minReducedLimit = 20, 5
)

// adaptiveLimit stays at twice the demand, and halves when latency rises. If latency does not
// fall in return, the origin is slow and not queueing, and that latency becomes the baseline.
type adaptiveLimit struct {
	limit         int // zero until the first round ends
	baseline      time.Duration
	beforeHalving time.Duration // zero unless the last round halved the limit
	isOverloaded  bool          // from evidence of a queue at the origin until the limit covers the demand

	// A round samples only calls that began under the current limit.
	roundStart                                          clock.Instant
	sampleCount, failureCount, peakInFlight, peakDemand int
	totalLatency                                        time.Duration
}

// Sample is one call's use of a permit. The zero Sample is none.
type Sample struct {
	AcquiredAt clock.Instant
	// Failed is whether the call ended without a complete response, as after a timeout.
	Failed bool
}

func (a *adaptiveLimit) addSample(s Sample, inFlight, queueLen int) {
	if s.AcquiredAt < a.roundStart {
		return
	}
	now := clock.Now()
	a.totalLatency += now.Sub(s.AcquiredAt)
	a.peakInFlight, a.peakDemand = max(a.peakInFlight, inFlight), max(a.peakDemand, inFlight+queueLen)
	if s.Failed {
		a.failureCount++
	}
	if a.sampleCount++; a.sampleCount == samplesPerRound {
		*a = a.getNextRound(now)
	}
}

func (a *adaptiveLimit) getNextRound(now clock.Instant) adaptiveLimit {
	latency, isFailing := a.totalLatency/samplesPerRound, 2*a.failureCount > samplesPerRound
	next := adaptiveLimit{baseline: min(a.baseline, latency), isOverloaded: a.isOverloaded, roundStart: now}
	isSlow := a.baseline > 0 && latency > queueingFactor*a.baseline
	hasImproved := float64(latency) <= improvedFraction*float64(a.beforeHalving)
	if isFailing || isSlow && (a.beforeHalving == 0 || hasImproved) {
		next.beforeHalving, next.limit = latency, max(a.peakInFlight/2, minReducedLimit)
		next.isOverloaded = a.isOverloaded || isFailing || hasImproved
		return next
	}
	if isSlow || a.baseline == 0 {
		next.baseline = latency
	}
	next.limit = max(2*a.peakDemand, minNormalLimit)
	if next.isOverloaded = a.isOverloaded && a.peakDemand > a.limit; next.isOverloaded {
		next.limit = 2 * a.limit
	}
	return next
}
