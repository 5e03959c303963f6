package state

import (
	"math"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

const (
	// An outlier has failed this many times in a row, in a run that
	// would be rarer than maxRunProbability at the failure rate of the others.
	minFailuresToEject = 3
	maxRunProbability  = 0.001
	// Each failure in a run multiplies a backend's latency, so that one that fails fast attracts no calls.
	failurePenalty = 2

	// The interval between probes doubles. A probe also waits for minProbeRounds picks for each
	// backend, or half as many after maxProbeInterval, which bounds the share of probes at any rate.
	minProbeInterval, maxProbeInterval = time.Second, 30 * time.Second
	maxProbeBackoff                    = 8 * time.Second
	minProbeRounds                     = 20
)

type resultCounts struct{ successes, failures int64 }

type outlierState struct {
	failureCount int64        // consecutive
	runStart     resultCounts // of the balancer, before the first of them

	isEjected     bool
	probeInterval time.Duration
	probedAt      clock.Instant
	probedRound   float64
}

// RecordSuccess reports whether the success restored an ejected backend.
func (b *Balancer[V]) RecordSuccess(backend *Backend[V]) (isRestored bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.results.successes++
	if backend.outlier.failureCount = 0; !backend.outlier.isEjected || backend.index == 0 {
		return false
	}
	b.restore(backend)
	return true
}

// RecordFailure reports whether the failure ejected the backend. The last active one stays.
func (b *Balancer[V]) RecordFailure(backend *Backend[V]) (isEjected bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	o, now := &backend.outlier, clock.Now()
	if o.isEjected || backend.index == 0 {
		return false
	}
	if o.failureCount == 0 {
		o.runStart = b.results
	}
	o.failureCount, b.results.failures = o.failureCount+1, b.results.failures+1
	backend.latency.add(time.Duration(min(float64(o.failureCount), 32)*failurePenalty*b.meanLatency), now, b.round)

	successes, otherFailures := float64(b.results.successes-o.runStart.successes), float64(b.results.failures-o.runStart.failures-o.failureCount)
	if o.failureCount < minFailuresToEject || b.activeCount == 1 || successes == 0 ||
		math.Pow(otherFailures/(otherFailures+successes), float64(o.failureCount)) > maxRunProbability {
		return false
	}
	b.makeUnavailable(backend)
	b.activeCount--
	b.move(backend, b.activeCount)
	*o = outlierState{isEjected: true, probeInterval: minProbeInterval, probedAt: now, probedRound: b.round}
	b.nextProbeAt = min(b.nextProbeAt, now.Add(minProbeInterval))
	return true
}

// IsEjected reports whether backend gets only probes.
func (b *Balancer[V]) IsEjected(backend *Backend[V]) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return backend.outlier.isEjected
}

func (b *Balancer[V]) restore(backend *Backend[V]) {
	b.move(backend, b.activeCount)
	b.activeCount++
	backend.outlier, backend.latency, b.nextAvailableAt = outlierState{}, peakEWMA{}, 0
}

// findProbe returns an ejected backend whose probe is due, or nil.
func (b *Balancer[V]) findProbe(now clock.Instant, isRepeatable, isFirstAttempt bool) *Backend[V] {
	const scanInterval = 100 * time.Millisecond
	if !isFirstAttempt || now < b.nextProbeAt {
		return nil
	}
	for _, backend := range b.backends[b.activeCount:] {
		o := &backend.outlier
		elapsed, rounds := now.Sub(o.probedAt), b.round-o.probedRound
		if !isRepeatable {
			elapsed, rounds = elapsed/2, rounds/2
		}
		if elapsed >= o.probeInterval && rounds >= minProbeRounds || elapsed >= maxProbeInterval && rounds >= minProbeRounds/2 {
			o.probeInterval, o.probedAt, o.probedRound = min(2*o.probeInterval, maxProbeBackoff), now, b.round
			return backend
		}
	}
	b.nextProbeAt = now.Add(scanInterval)
	return nil
}
