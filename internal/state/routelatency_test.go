package state

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/internal/clock"
)

func TestRouteLatencyKeepsThePeakOfEachRoute(t *testing.T) {
	var latency RouteLatency
	now := clock.Now()
	for _, sample := range []time.Duration{time.Second, 8 * time.Second, 2 * time.Second} {
		latency.Add(1, sample, now)
	}
	latency.Add(2, 0, now)
	assert.InDelta(t, 8, latency.Peak(1, now).Seconds(), 0.002)
	assert.Equal(t, time.Millisecond, latency.Peak(2, now), "a zero sample is still a history")
	assert.Zero(t, latency.Peak(3, now))
}

func TestRouteLatencyPeakDecaysAndExpires(t *testing.T) {
	var latency RouteLatency
	now := clock.Now()
	latency.Add(1, 8*time.Second, now)
	for halfLifeCount, expected := range []float64{8, 8, 4, 2, 1, 0} {
		at := now.Add(time.Duration(halfLifeCount) * peakHalfLife)
		assert.InDelta(t, expected, latency.Peak(1, at).Seconds(), 0.002, "after %d half-lives", halfLifeCount)
	}
}

func TestRouteThatDoesNotFitHasNoHistory(t *testing.T) {
	var latency RouteLatency
	now, storedCount := clock.Now(), 0
	for route := range uint64(1000) {
		latency.Add(route, time.Duration(route+1)*time.Second, now)
	}
	for route := range uint64(1000) {
		if peak := latency.Peak(route, now); peak != 0 {
			storedCount++
			assert.InDelta(t, float64(route+1), peak.Seconds(), 0.002, "route %d has the peak of another", route)
		}
	}
	assert.Equal(t, routeSlotCount, storedCount)
}
