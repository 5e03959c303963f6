package exchange

import (
	"context"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

// startTimer arms the timer no later than any timeout can expire. Hooks and Reads
// only record times, and check computes which timeout applies.
func (x *Exchange) startTimer(now clock.Instant) {
	t := &x.timeouts
	first := expiry{at: min(now.After(t.getWindow()), now.After(t.Connect), now.After(t.Headers))}
	first.consider(Total, t.Total)
	first.consider(HeaderDeadline, t.HeaderDeadline)

	x.mu.Lock()
	x.wakeAt = first.at
	if wake, isWatched := t.SharedTimer.subscribe(x, now); wake == nil {
		x.startOwnTimerLocked(first.at.Sub(now))
	} else if !isWatched {
		x.stopWatching = context.AfterFunc(x.caller.Context(), wake)
	}
	x.mu.Unlock()
}

func (x *Exchange) startOwnTimerLocked(delay time.Duration) {
	x.timer = time.AfterFunc(delay, x.check)
	if x.stopWatching != nil {
		x.stopWatching()
	}
	if x.caller != nil && x.caller.Context().Done() != nil {
		x.stopWatching = context.AfterFunc(x.caller.Context(), x.check)
	}
}

// check runs when the timer fires or the caller's context ends.
func (x *Exchange) check() {
	x.expireCachedTime()
	for !x.abortIfDone() {
		isQueuedInPool := x.timeouts.MayQueueInPool && x.listener.IsQueuedInPool()
		x.mu.Lock()
		now, hasHeaders := clock.Now(), x.hasHeaders
		poolCheckAt := x.updatePoolWait(isQueuedInPool, now)
		next := x.getNextExpiry(now)
		isPending := next.at > now || x.isReleased
		if x.wakeAt = clock.Never; isPending {
			x.wakeByLocked(min(next.at, poolCheckAt))
		}
		x.mu.Unlock()

		switch {
		case isPending:
			return
		case next.phase == unread:
			x.timerStopped.Store(true)
			x.listener.OnBodyEnd(Unread)
		case next.phase != Total && next.phase != HeaderDeadline: // abortIfDone handles those
			if x.expire(next.phase, hasHeaders, PeerFailure) {
				return
			}
		}
	}
}

// startPhaseLocked follows the start of a phase. Until the first check, startTimer has covered every phase.
func (x *Exchange) startPhaseLocked(now clock.Instant) {
	if x.timer != nil {
		x.wakeByLocked(x.getNextExpiry(now).at)
	}
}

func (x *Exchange) wakeBy(at clock.Instant) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.wakeByLocked(at)
}

func (x *Exchange) wakeByLocked(at clock.Instant) {
	if at < x.wakeAt && !x.isReleased {
		x.wakeAt = at
		x.setTimerLocked()
	}
}

// startOwnTimer is called when timeouts.SharedTimer fires.
func (x *Exchange) startOwnTimer() {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.timer == nil && !x.isReleased {
		x.setTimerLocked()
	}
}

func (x *Exchange) setTimerLocked() {
	delay := x.wakeAt.Sub(clock.Now())
	if x.timer != nil {
		x.timer.Reset(delay)
		return
	}
	x.timeouts.SharedTimer.unsubscribe(x)
	x.startOwnTimerLocked(delay)
}

// stopTimerLocked frees the timer, the watch on the caller's context and the count in PoolUse.
func (x *Exchange) stopTimerLocked() {
	if x.isReleased {
		return
	}
	if x.isReleased = true; x.timer != nil {
		x.timer.Stop()
	} else {
		x.timeouts.SharedTimer.unsubscribe(x)
	}
	if x.stopWatching != nil {
		x.stopWatching()
	}
	if x.readClock.timer != nil {
		x.readClock.timer.Stop()
	}
	if x.isUsingPool {
		x.timeouts.PoolUse.Add(-1)
	}
}
