package cache

import (
	"cmp"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

// These apply when Patience is zero.
const (
	// retryWaitTimeout is how long a call waits for a retry to succeed.
	retryWaitTimeout = 5 * time.Second
	// responseWaitTimeout is how long a call without a deadline waits while no attempt has failed.
	responseWaitTimeout = time.Minute
)

// findStaleEntry returns the entry that may be served during an outage, or nil. It repeats the lookup,
// because a write or a rejection may have removed the entry during a wait.
func (c *call) findStaleEntry() *entry {
	if c.entry == nil || c.control.rejectsStale() {
		return nil
	}
	_, e := c.store.find(&c.cacheRequest)
	if e == nil || e.staleIfError == 0 || clock.Now() >= e.expiresAt.Add(min(e.staleIfError, c.control.staleIfError)) ||
		!c.store.isAuthenticated(&c.cacheRequest) {
		return nil
	}
	return e
}

// waitForOutage waits for the result of f, and reports whether the origin is unavailable. Unless
// Patience is set, latency alone is not an outage until the call is about to time out.
func (c *call) waitForOutage(f *flight) bool {
	retryTimeout, responseTimeout := cmp.Or(c.Patience, retryWaitTimeout), responseWaitTimeout
	if deadline, ok := c.req.Context().Deadline(); ok {
		total := deadline.Sub(c.startedAt.Time())
		retryTimeout, responseTimeout = min(retryTimeout, total/2), total/10*9
	}
	if !c.waitForEvent(f.done, c.startedAt.Add(retryTimeout)) && c.Patience == 0 {
		deadline := c.startedAt.Add(responseTimeout)
		c.waitForEvent(f.progress, deadline)
		if isClosed(f.headersDone) && f.entry != nil && !f.failed {
			if f.entry.length < 0 && !isClosed(f.done) {
				return false // the body may be an unbounded stream
			}
			c.waitForEvent(f.done, deadline)
		}
	}
	if isClosed(f.done) {
		return f.failed || f.err == nil && isTruncated(f.end)
	}
	return true
}
