package state

import (
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

// Latencies within this factor and margin count as equal, so that equal endpoints get equal shares.
const (
	equalLatencyFactor = 2
	equalLatencyMargin = float64(2 * time.Millisecond)
)

// Backend is one endpoint of a Balancer.
type Backend[V any] struct {
	// ID is shared with an earlier Backend of the same endpoint, which was removed and added again.
	ID    string
	Value V

	inFlight atomic.Int64

	// The Balancer's mutex guards these.
	index          int // in backends, from 1; zero once it is removed
	latency        peakEWMA
	throttledUntil clock.Instant
	outlier        outlierState
}

// Balancer picks by the power of two choices, on peak-EWMA latency and calls in flight, and
// ejects outliers. Its zero value needs Replace.
type Balancer[V any] struct {
	mu sync.Mutex
	// backends has the available ones first, then the throttled ones, up to activeCount, and then the ejected ones.
	backends                    []*Backend[V]
	availableCount, activeCount int
	nextAvailableAt             clock.Instant // no throttled backend becomes available before it

	round       float64 // picks so far, divided by the number of backends
	meanLatency float64 // is assumed for a backend without samples
	results     resultCounts
	nextProbeAt clock.Instant // no probe is due before it
}

// Replace sets the backends, of which there must be at least one. Those that stay keep their state.
func (b *Balancer[V]) Replace(backends []*Backend[V]) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, old := range b.backends {
		old.index = 0
	}
	b.backends, b.activeCount = make([]*Backend[V], 0, len(backends)), 0
	b.availableCount, b.nextAvailableAt = 0, 0
	for _, backend := range backends {
		b.backends = append(b.backends, backend)
		if backend.index = len(b.backends); !backend.outlier.isEjected {
			b.move(backend, b.activeCount)
			b.activeCount++
		}
	}
	if b.activeCount == 0 {
		b.restore(b.backends[0])
	}
}

// move swaps backend with the one at index.
func (b *Balancer[V]) move(backend *Backend[V], index int) {
	other := b.backends[index]
	b.backends[backend.index-1], b.backends[index] = other, backend
	other.index, backend.index = backend.index, index+1
}

// makeUnavailable moves an available backend among the throttled ones.
func (b *Balancer[V]) makeUnavailable(backend *Backend[V]) {
	if backend.index > 0 && backend.index <= b.availableCount {
		b.availableCount--
		b.move(backend, b.availableCount)
	}
}

// expireThrottles scans the throttled backends only when one of them is due.
func (b *Balancer[V]) expireThrottles(now clock.Instant) {
	if now < b.nextAvailableAt {
		return
	}
	b.nextAvailableAt = clock.Never
	for _, backend := range b.backends[b.availableCount:b.activeCount] {
		if backend.throttledUntil > now {
			b.nextAvailableAt = min(b.nextAvailableAt, backend.throttledUntil)
		} else {
			b.move(backend, b.availableCount)
			b.availableCount++
		}
	}
}

// Attempted is a backend that has failed or rejected a call, which must not return to it before RetryAt.
type Attempted[V any] struct {
	Backend *Backend[V]
	RetryAt clock.Instant
}

// Choice is the result of Pick.
type Choice[V any] struct {
	Backend *Backend[V]
	// HasAlternative is whether another backend could take the call now.
	HasAlternative bool
}

// Pick chooses a backend for a call, which must be released. A call that cannot be resent probes only if no other has.
func (b *Balancer[V]) Pick(attempted []Attempted[V], isRepeatable bool) Choice[V] {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := clock.Now()
	b.round += 1 / float64(len(b.backends))
	first := b.findAvailable(attempted, nil, now)
	choice := Choice[V]{Backend: first}
	if first == nil {
		choice.Backend, _ = b.findEarliestAvailable(attempted, now)
	} else if probe := b.findProbe(now, isRepeatable, len(attempted) == 0); probe != nil {
		choice = Choice[V]{probe, true}
	} else if second := b.findAvailable(attempted, first, now); second != nil {
		if choice.HasAlternative = true; b.isBetter(second, first, now) {
			choice.Backend = second
		}
	}
	choice.Backend.Acquire()
	return choice
}

// FindNext returns when a call could go to the backend that Pick would choose, and whether that is now and a new one.
func (b *Balancer[V]) FindNext(attempted []Attempted[V]) (at clock.Instant, isUnattempted bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := clock.Now()
	if b.findAvailable(attempted, nil, now) != nil {
		return now, true
	}
	backend, at := b.findEarliestAvailable(attempted, now)
	return at, at == now && findAttempted(attempted, backend) < 0
}

// FindRetryAt returns when a call may return to backend, or zero if it has not attempted it.
func FindRetryAt[V any](attempted []Attempted[V], backend *Backend[V]) clock.Instant {
	if index := findAttempted(attempted, backend); index >= 0 {
		return attempted[index].RetryAt
	}
	return 0
}

func findAttempted[V any](attempted []Attempted[V], backend *Backend[V]) int {
	for i, t := range slices.Backward(attempted) {
		if t.Backend.ID == backend.ID {
			return i
		}
	}
	return -1
}

// findAvailable returns a random available backend that is neither attempted nor excluded, or nil.
func (b *Balancer[V]) findAvailable(attempted []Attempted[V], excluded *Backend[V], now clock.Instant) *Backend[V] {
	const randomDrawCount = 4 // a scan alone would favour the neighbours of unavailable ones
	if b.expireThrottles(now); b.availableCount == 0 {
		return nil
	}
	index := 0
	for i := range randomDrawCount + b.availableCount {
		if index++; i <= randomDrawCount {
			index = rand.IntN(b.availableCount)
		}
		if backend := b.backends[index%b.availableCount]; backend != excluded && findAttempted(attempted, backend) < 0 {
			return backend
		}
	}
	return nil
}

// findEarliestAvailable returns the backend that a call may use soonest, and when. It
// prefers the least recently attempted, then an active one, then the least loaded.
func (b *Balancer[V]) findEarliestAvailable(attempted []Attempted[V], now clock.Instant) (best *Backend[V], at clock.Instant) {
	var bestRank [5]int64
	skipsEjected := len(attempted) == 0
	for i, backend := range b.backends {
		if backend.outlier.isEjected && skipsEjected {
			break
		}
		retryAt, throttledUntil, attemptedIndex := now, now, findAttempted(attempted, backend)
		if attemptedIndex >= 0 {
			retryAt = max(attempted[attemptedIndex].RetryAt, now)
		}
		if len(attempted) > 0 && backend.throttledUntil > now {
			throttledUntil, skipsEjected = backend.throttledUntil, true // waiting for a healthy backend is preferred to an ejected one
		}
		rank := [...]int64{int64(retryAt), int64(throttledUntil), int64(attemptedIndex), int64(min(i/b.activeCount, 1)), backend.inFlight.Load()}
		if best == nil || slices.Compare(rank[:], bestRank[:]) < 0 {
			best, bestRank, at = backend, rank, max(retryAt, throttledUntil)
		}
	}
	return best, at
}

func (b *Balancer[V]) isBetter(one, other *Backend[V], now clock.Instant) bool {
	latency, otherLatency := b.getLatency(one, now), b.getLatency(other, now)
	if max(latency, otherLatency) <= equalLatencyFactor*min(latency, otherLatency)+equalLatencyMargin {
		latency, otherLatency = 1, 1
	}
	return latency*float64(one.inFlight.Load()+1) < otherLatency*float64(other.inFlight.Load()+1)
}

func (b *Balancer[V]) getLatency(backend *Backend[V], now clock.Instant) float64 {
	if backend.latency.latency == 0 {
		return b.meanLatency
	}
	return backend.latency.get(now, b.round)
}

// RecordLatency takes the wait for a successful response. With isLowerBound, the caller did not wait for one.
func (b *Balancer[V]) RecordLatency(backend *Backend[V], latency time.Duration, isLowerBound bool) {
	const meanWeight = 0.1
	b.mu.Lock()
	defer b.mu.Unlock()
	now := clock.Now()
	if isLowerBound && float64(latency) <= b.getLatency(backend, now) {
		return
	}
	if backend.latency.add(latency, now, b.round); b.meanLatency == 0 {
		b.meanLatency = float64(latency)
	}
	b.meanLatency += meanWeight * (float64(latency) - b.meanLatency)
}

// RecordThrottle makes calls prefer other backends for wait.
func (b *Balancer[V]) RecordThrottle(backend *Backend[V], wait time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	backend.throttledUntil = max(backend.throttledUntil, clock.Now().Add(wait))
	b.nextAvailableAt = min(b.nextAvailableAt, backend.throttledUntil)
	b.makeUnavailable(backend)
}

// Acquire counts a call as in flight until Release.
func (backend *Backend[V]) Acquire() { backend.inFlight.Add(1) }

// Release ends a call.
func (backend *Backend[V]) Release() { backend.inFlight.Add(-1) }
