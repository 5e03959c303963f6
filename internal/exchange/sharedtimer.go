package exchange

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/nethttp"
)

// maxSharedDelay bounds how long a SharedTimer outlives the last call.
const maxSharedDelay = time.Second

// SharedTimer is one timer for many exchanges, and one watch on a context that they
// have in common. An exchange that is still running when it fires starts a dedicated timer.
// Its zero value is ready to use, and a nil one serves no exchange.
type SharedTimer struct {
	mu          sync.Mutex
	fireAt      atomic.Int64 // zero when it is not armed
	subscribers []*Exchange
	wake        func() // wakeSubscribers, allocated once for all

	lastDone, watchedDone <-chan struct{} // each of a caller's context
	stopWatching          func() bool
}

// CoarseNow returns the time to within a second. While t is armed, that does not read the clock.
func (t *SharedTimer) CoarseNow() clock.Instant {
	if t != nil {
		if fireAt := t.fireAt.Load(); fireAt != 0 {
			return clock.Instant(fireAt)
		}
	}
	return clock.Now()
}

// subscribe returns the function that wakes x early, or nil if t will not wake it by x.wakeAt.
// isWatched is whether t does so when the caller's context ends.
func (t *SharedTimer) subscribe(x *Exchange, now clock.Instant) (wake func(), isWatched bool) {
	if t == nil {
		return nil, false
	}
	ctx := x.caller.Context()
	done := ctx.Done() // which may allocate, so not under the lock
	t.mu.Lock()
	if t.fireAt.Load() == 0 {
		t.arm(now, min(x.wakeAt, now.Add(maxSharedDelay)))
	}
	if fireAt := clock.Instant(t.fireAt.Load()); now <= fireAt && fireAt <= x.wakeAt {
		t.subscribers = append(t.subscribers, x)
		x.subscriberIndex = int32(len(t.subscribers))
		wake, isWatched = t.wake, t.watchContext(ctx, done)
	}
	t.mu.Unlock()
	return wake, isWatched
}

func (t *SharedTimer) arm(now, fireAt clock.Instant) {
	t.fireAt.Store(int64(fireAt))
	t.wake = t.wakeSubscribers
	time.AfterFunc(fireAt.Sub(now), t.fire)
}

// watchContext watches ctx only if it occurs twice in a row. A context that is made
// for one call would start a goroutine when it is canceled afterwards.
func (t *SharedTimer) watchContext(ctx context.Context, done <-chan struct{}) bool {
	if t.watchedDone == nil && done != nil && done == t.lastDone && nethttp.IsStandardContext(ctx) {
		t.watchedDone, t.stopWatching = done, context.AfterFunc(ctx, t.wake)
	}
	t.lastDone = done
	return done == nil || done == t.watchedDone
}

func (t *SharedTimer) unsubscribe(x *Exchange) {
	t.mu.Lock()
	if x.subscriberIndex != 0 {
		lastIndex := len(t.subscribers) - 1
		last := t.subscribers[lastIndex]
		t.subscribers[x.subscriberIndex-1], t.subscribers[lastIndex] = last, nil
		t.subscribers, last.subscriberIndex = t.subscribers[:lastIndex], x.subscriberIndex
		x.subscriberIndex = 0
	}
	t.mu.Unlock()
}

func (t *SharedTimer) fire() {
	t.fireAt.Store(0) // first, so that a later subscriber arms the next timer
	t.wakeSubscribers()
}

func (t *SharedTimer) wakeSubscribers() {
	t.mu.Lock()
	subscribers := t.subscribers
	for _, x := range subscribers {
		x.subscriberIndex = 0
	}
	if t.stopWatching != nil {
		t.stopWatching()
	}
	t.subscribers, t.watchedDone, t.stopWatching = nil, nil, nil
	t.mu.Unlock()
	// Each is checked on its own timer, because a check can block in a third party's Close.
	for _, x := range subscribers {
		x.startOwnTimer()
	}
}
