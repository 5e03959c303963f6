package exchange

import (
	"cmp"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

// Phase names the timeout that ended an exchange.
type Phase uint8

// The phases, named for the fields of Timeouts.
const (
	Connect Phase = iota
	Headers
	Idle
	MinRate
	Total
	HeaderDeadline
	unread // not an error
)

// MaxAutomaticWait applies to a wait that has neither a configured limit nor a deadline.
const MaxAutomaticWait = 10 * time.Minute

// Timeouts are those of one exchange. A zero or negative one does not apply.
type Timeouts struct {
	Connect, Headers, Idle time.Duration
	// MinRate is in bytes per second, averaged over Idle.
	MinRate int
	// StreamIdle, if set, replaces Idle and MinRate for a body of unknown length.
	StreamIdle time.Duration
	// IsOnlyBeforeSend restricts HeaderDeadline to a request that has no connection yet.
	IsOnlyBeforeSend bool
	// MayQueueInPool replaces Connect with MaxAutomaticWait, until a dial starts and while Listener.IsQueuedInPool.
	MayQueueInPool bool
	// PoolUse, if set, counts the exchanges that hold a connection.
	PoolUse *atomic.Int32
	// Total ends the exchange in any phase, and HeaderDeadline only before the headers.
	Total, HeaderDeadline clock.Instant
	// SharedTimer, if set, saves a short exchange a timer of its own.
	SharedTimer *SharedTimer
}

// getWindow returns the period of the checks that continue when Idle is off.
func (t *Timeouts) getWindow() time.Duration {
	if t.Idle > 0 {
		return t.Idle
	}
	return time.Minute
}

func (t *Timeouts) getTotal() clock.Instant { return cmp.Or(t.Total, clock.Never) }

// considerDeadlines needs x.mu.
func (x *Exchange) considerDeadlines(next *expiry, withHeaderDeadline bool) {
	t := &x.timeouts
	next.consider(Total, t.Total)
	if !x.hasHeaders && withHeaderDeadline && (!t.IsOnlyBeforeSend || x.connecting && x.sendLog.MaybeProcessedCount == 0) {
		next.consider(HeaderDeadline, t.HeaderDeadline)
	}
}

// connectStage is what an exchange without a connection is known to wait for.
type connectStage uint8

const (
	stageUnknown connectStage = iota
	stageQueued
	stageDialing
)

// updatePoolWait returns when to ask again whether x is queued in the pool. It needs x.mu.
func (x *Exchange) updatePoolWait(isQueued bool, now clock.Instant) clock.Instant {
	if !x.connecting || x.connectStage == stageDialing {
		return clock.Never
	}
	if x.connectStage = stageUnknown; !isQueued || now < x.getConnectDeadline() {
		return clock.Never
	}
	x.connectStage = stageQueued
	return now.After(x.timeouts.Connect)
}

// getConnectDeadline needs x.mu.
func (x *Exchange) getConnectDeadline() clock.Instant {
	if x.connectStage == stageQueued {
		return x.phaseStart.After(MaxAutomaticWait)
	}
	return x.phaseStart.After(x.timeouts.Connect)
}

// getIdle returns the idle timeout and the minimum rate of a body.
func (t *Timeouts) getIdle(isStream bool) (time.Duration, int) {
	if isStream && t.StreamIdle > 0 {
		return t.StreamIdle, 0
	}
	return t.Idle, t.MinRate
}

// expiry is the earliest timeout among those considered.
type expiry struct {
	phase Phase
	at    clock.Instant
}

func (e *expiry) consider(phase Phase, at clock.Instant) {
	if at > 0 && at < e.at {
		*e = expiry{phase, at}
	}
}

// getNextExpiry returns the next timeout of the current phase. x.mu is held.
func (x *Exchange) getNextExpiry(now clock.Instant) expiry {
	t, next := &x.timeouts, expiry{at: clock.Never}
	// Inner layers apply HeaderDeadline themselves, and may hold a response that already has its headers.
	x.considerDeadlines(&next, x.delegateCount == 0)
	if x.isQueued() {
		return next
	}
	if x.connecting {
		next.consider(Connect, x.getConnectDeadline())
		return next
	}
	upload, download := x.upload.getState(), activity(x.activity.Load())
	// Progress in either direction, or a source that is producing, shows that the peer has not stalled.
	progressAt := max(x.phaseStart, upload.activity.getProgressTime(now), download.since())
	if download.isReading() || !upload.finished && !upload.closed {
		idle, _ := t.getIdle(x.isStream.Load())
		next.consider(Idle, progressAt.After(idle))
	}
	switch {
	case x.terminal.Load() != nil: // only the upload is left
		next.consider(Idle, progressAt.After(t.getWindow()))
	case !x.hasHeaders:
		next.consider(Headers, progressAt.After(t.Headers))
	case download.isReading():
		next.consider(unread, now.After(t.getWindow()))
	case !x.timerStopped.Load():
		next.consider(unread, max(download.since(), upload.activity.since()).After(t.getWindow()))
	}
	return next
}

// activity is when a reader's current Read began (positive) or its last one returned (negative).
type activity int64

func (a activity) isReading() bool      { return a > 0 }
func (a activity) since() clock.Instant { return clock.Instant(max(a, -a)) }

// getProgressTime returns now during a Read, and otherwise when the last one returned.
func (a activity) getProgressTime(now clock.Instant) clock.Instant {
	if a.isReading() {
		return now
	}
	return a.since()
}

// rateMeter averages the bytes transferred over the time spent waiting for the peer.
type rateMeter struct {
	waited    time.Duration
	byteCount int64
}

// isTooSlow adds one transfer, and checks the average when a window is full.
func (m *rateMeter) isTooSlow(byteCount int, waited time.Duration, x *Exchange) bool {
	m.byteCount += int64(byteCount)
	if m.waited += waited; m.waited < x.timeouts.getWindow() {
		return false
	}
	_, minRate := x.timeouts.getIdle(x.isStream.Load())
	tooSlow := float64(m.byteCount) < float64(minRate)*m.waited.Seconds()
	*m = rateMeter{}
	return tooSlow
}
