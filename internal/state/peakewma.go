package state

import (
	"math"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

const (
	// latencyDecayTime is the time constant of the average.
	latencyDecayTime = 5 * time.Second
	// An estimate without samples decays, so that a slow endpoint is measured again. That also takes
	// this many picks for each endpoint, or at a low rate it would get a large share of the calls.
	latencyDecayPicks = 25
)

// peakEWMA is a moving average of latency that jumps to any higher sample. Its zero value has no estimate.
type peakEWMA struct {
	latency   float64
	sampledAt clock.Instant
	round     float64 // the balancer's picks for each endpoint, at sampledAt
}

func (e *peakEWMA) get(now clock.Instant, round float64) float64 {
	return e.latency * math.Exp(-min(float64(now.Sub(e.sampledAt))/float64(latencyDecayTime), (round-e.round)/latencyDecayPicks))
}

func (e *peakEWMA) add(sample time.Duration, now clock.Instant, round float64) {
	weight := math.Exp(-float64(now.Sub(e.sampledAt)) / float64(latencyDecayTime))
	*e = peakEWMA{max(weight*e.latency+(1-weight)*float64(sample), float64(sample), 1), now, round}
}
