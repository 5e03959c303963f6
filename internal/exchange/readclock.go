package exchange

import (
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

// A run of this many Reads within cachePeriod switches to a cached time for one cachePeriod.
const (
	fastReadCount = 32
	cachePeriod   = time.Millisecond
)

// readClock is the time for Reads. The clock costs more than a small Read does, so a
// body that is read in a tight loop is timed to within cachePeriod.
type readClock struct {
	cached   atomic.Int64 // a clock.Instant, or zero
	runStart clock.Instant
	timer    *time.Timer // guarded by Exchange.mu
}

func (c *readClock) now() clock.Instant {
	if cached := c.cached.Load(); cached != 0 {
		return clock.Instant(cached)
	}
	return clock.Now()
}

// countRead follows a Read that ended at now.
func (x *Exchange) countRead(now clock.Instant) {
	c := &x.readClock
	if x.runReadCount++; x.runReadCount < fastReadCount {
		return
	}
	if now.Sub(max(c.runStart, x.headersAt)) < cachePeriod {
		x.cacheTime(now)
	}
	c.runStart, x.runReadCount = now, 0
}

func (x *Exchange) cacheTime(now clock.Instant) {
	x.mu.Lock()
	defer x.mu.Unlock()
	c := &x.readClock
	if c.cached.Store(int64(now)); c.timer == nil {
		c.timer = time.AfterFunc(cachePeriod, x.expireCachedTime)
	} else {
		c.timer.Reset(cachePeriod)
	}
}

// expireCachedTime also advances the last activity by as much as it runs late, so that no timeout expires early by that.
func (x *Exchange) expireCachedTime() {
	if cached := x.readClock.cached.Swap(0); cached != 0 {
		earliest := max(cached, int64(clock.Now().Add(-cachePeriod)))
		_ = x.activity.CompareAndSwap(cached, earliest) || x.activity.CompareAndSwap(-cached, -earliest)
	}
}
