package state

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	maxSamples = 200
	// minSamples keeps the first fast responses from setting the timeout for all.
	minSamples        = 50
	recomputeInterval = 25
)

// Latency estimates the p99 of recent waits. Its zero value has no estimate.
type Latency struct {
	p99 atomic.Int64

	mu      sync.Mutex
	samples []time.Duration // a ring
	count   int
}

// P99 returns the estimate, or zero when there are too few samples.
func (l *Latency) P99() time.Duration { return time.Duration(l.p99.Load()) }

// Add takes one wait. A wait that timed out counts at its length, so that three
// of them double a timeout of twice the p99, however slow the origin has become.
func (l *Latency) Add(wait time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.samples) < maxSamples {
		l.samples = append(l.samples, wait)
	} else {
		l.samples[l.count%maxSamples] = wait
	}
	l.count++
	if len(l.samples) >= minSamples && (l.count%recomputeInterval == 0 || wait > l.P99()) {
		sorted := slices.Clone(l.samples)
		slices.Sort(sorted)
		l.p99.Store(int64(max(sorted[(len(sorted)*99-1)/100], 1)))
	}
}

// EWMA is an approximate moving average of latency, which is rarely written. Its zero value is zero.
type EWMA struct{ mean atomic.Int64 }

// Get returns the average.
func (e *EWMA) Get() time.Duration { return time.Duration(e.mean.Load()) }

// Add moves the average towards a sample that differs significantly. A lost update is harmless.
func (e *EWMA) Add(wait time.Duration) {
	mean := e.Get()
	if delta := wait - mean; delta.Abs() > mean/8+time.Millisecond {
		e.mean.Store(int64(mean + delta/4))
	}
}
