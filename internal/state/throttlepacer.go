package state

import (
	"math"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

// These were tuned in the simulations, over quotas from 1 to 400 a second.
const (
	initialInterval    = 5 * time.Millisecond
	maxInterval        = time.Second
	negligibleInterval = 100 * time.Microsecond
	paceBurst          = 4 // compensates for timers that fire late

	// Each attempt shortens the interval by rateIncreaseFactor, and a throttled one lengthens it
	// by rateDecreaseFactor times as much, so the rate converges where one in seven is throttled.
	rateIncreaseFactor = 0.015
	rateDecreaseFactor = 6.7
	// maxGrowthPerSecond lets rejections arrive before a high rate overshoots.
	maxGrowthPerSecond = 4
)

// pacer spaces attempts, and searches for the rate that the server allows. It limits a
// rate and not the calls in flight, which would depend on latency.
type pacer struct {
	interval        time.Duration
	nextAt          clock.Instant
	lastAt          clock.Instant
	lastThrottledAt clock.Instant
}

func (p *pacer) pauseUntil(at clock.Instant) {
	// Resuming at the same rate would consume the server's burst and cause the same pause again.
	*p = pacer{interval: min(max(p.interval*5/4, initialInterval), maxInterval), nextAt: at, lastAt: at, lastThrottledAt: at}
}

func (p *pacer) take(now clock.Instant) {
	// Doubling with each second without a 429 soon ends even the slowest rate once the quota is lifted.
	step := min(rateIncreaseFactor*math.Exp2(now.Sub(p.lastThrottledAt).Seconds()), maxGrowthPerSecond*now.Sub(p.lastAt).Seconds(), 1)
	p.interval -= time.Duration(step * float64(p.interval))
	p.nextAt, p.lastAt = max(p.nextAt, now.Add(-(paceBurst-1)*p.interval)).Add(p.interval), now
}

func (p *pacer) decreaseRate(now clock.Instant) {
	interval := max(p.interval, negligibleInterval)
	step := rateDecreaseFactor * min(rateIncreaseFactor, maxGrowthPerSecond*interval.Seconds())
	p.interval = min(interval+time.Duration(step*float64(interval)), maxInterval)
	p.nextAt, p.lastThrottledAt = max(p.nextAt, now), now
}
