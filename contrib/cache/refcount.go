package cache

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/internal/clock"
)

// flightContext has the leader's values, and is cancelled when refCount reaches zero.
type flightContext struct{ context.Context }

// latestDeadline returns the latest deadline of the calls, or zero if one has none. It increases as
// calls join, so it cannot be the context's deadline: a timeout derived from that would be lost.
func (f *flight) latestDeadline() time.Time {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.deadline
}

// Err reports an expired deadline as such, because a breaker counts that and ignores a cancellation.
func (c flightContext) Err() error {
	err := c.Context.Err()
	if err != nil && errors.Is(context.Cause(c.Context), context.DeadlineExceeded) {
		return context.DeadlineExceeded
	}
	return err
}

// join adds a reference, unless refCount has already reached zero.
func (f *flight) join(ctx context.Context) bool {
	deadline, _ := callopts.WaitLimit(ctx)
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.refCount == 0 {
		return false
	}
	f.refCount++
	if !f.deadline.IsZero() && (deadline.IsZero() || deadline.After(f.deadline)) {
		f.deadline = deadline
	}
	return true
}

// release removes a reference. The last one cancels the request with cause.
func (f *flight) release(cause error) {
	f.mu.Lock()
	f.refCount--
	isLast := f.refCount == 0
	f.mu.Unlock()
	if !isLast {
		return
	}
	f.flights.remove(f)
	// A breaker counts Close as a success, so Close must follow a deadline and precede a cancellation.
	if errors.Is(cause, context.DeadlineExceeded) {
		time.AfterFunc(drainTimeout, f.closeSource)
	} else {
		f.closeSource()
	}
	f.cancel(cause)
}

// continueInBackground adds a reference that lasts until the flight completes or RefreshTimeout
// expires. The caller must hold a reference.
func (f *flight) continueInBackground() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.completed || f.background != nil {
		return
	}
	if f.flights.background.Add(1) > maxBackground {
		f.flights.background.Add(-1)
		return
	}
	if deadline := clock.Now().Add(f.RefreshTimeout).Time(); f.refCount == 1 || !f.deadline.IsZero() && deadline.After(f.deadline) {
		f.deadline = deadline
	}
	f.refCount++
	f.background = time.AfterFunc(f.RefreshTimeout, func() { f.releaseBackground(context.DeadlineExceeded) })
}

func (f *flight) releaseBackground(cause error) {
	f.flights.background.Add(-1)
	f.release(cause)
}

// attachSource transfers ownership of source to the flight.
func (f *flight) attachSource(source io.ReadCloser) {
	f.mu.Lock()
	f.source = source
	abandoned := f.refCount == 0
	f.mu.Unlock()
	if abandoned {
		f.closeSource()
	}
}

func (f *flight) closeSource() {
	f.mu.Lock()
	source := f.source
	f.mu.Unlock()
	if source != nil && !f.sourceClosed.Swap(true) {
		source.Close()
	}
}
