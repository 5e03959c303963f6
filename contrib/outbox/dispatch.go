package outbox

import (
	"cmp"
	"container/heap"
	"context"
	"time"

	"github.com/holdfast/holdfast/policies"
)

const (
	// defaultConcurrency and defaultOriginConcurrency apply when Config.Concurrency is zero.
	defaultConcurrency       = 64
	defaultOriginConcurrency = 4
	// maxEntryDelay limits an entry's wait, regardless of Retry-After or the wall clock.
	maxEntryDelay = 24 * time.Hour
)

// getBackoff returns the delay after failureCount failures, and at least retryAfter.
func (c *Config) getBackoff(failureCount int, retryAfter time.Duration) time.Duration {
	return min(policies.AtLeast(retryAfter, policies.Backoff(failureCount, c.BaseDelay, c.MaxDelay)), maxEntryDelay)
}

// acquireNext blocks until an item can start, and activates it. It returns nil when ctx ends.
func (q *queue) acquireNext(ctx context.Context) *queueItem {
	for ctx.Err() == nil {
		item, timeout := q.tryAcquireNext()
		if item != nil {
			return item
		}
		select {
		case <-timeout:
		case <-q.changed:
		case <-ctx.Done():
		}
	}
	return nil
}

func (q *queue) tryAcquireNext() (item *queueItem, timeout <-chan time.Time) {
	q.mu.Lock()
	defer q.mu.Unlock()
	now, next := time.Now(), q.findNextLane()
	if next == nil {
		return nil, nil
	}
	readyAt := next.readyAt
	if next.origin != q.local && now.Before(q.pausedUntil) {
		readyAt = q.pausedUntil
		if local := &q.local.lanes[firstAttemptLane]; len(local.items) > 0 && local.readyAt.Before(readyAt) && q.allowsWorker(q.local) {
			next, readyAt = local, local.readyAt
		}
	}
	switch {
	case readyAt.After(now):
		return nil, time.After(readyAt.Sub(now))
	case next.backoff.isActive():
		item = next.selectProbe(now)
		next.backoff.probe = item
	default:
		item = next.items[0]
	}
	q.activate(item)
	return item, nil
}

// tryAcquire activates the entry with that id before it is due, unless it is locked or blocked by its sequence.
func (q *queue) tryAcquire(id string) *queueItem {
	q.mu.Lock()
	defer q.mu.Unlock()
	item := q.items[id]
	if item == nil || item.heapIndex < 0 {
		return nil
	}
	q.activate(item)
	return item
}

// findNextLane returns the earliest lane that may have a worker. Only lanes of
// origins with an active item are skipped, so the concurrency limit bounds the loop.
func (q *queue) findNextLane() *lane {
	if q.activeCount >= cmp.Or(q.config.Concurrency, defaultConcurrency) {
		return nil
	}
	for len(q.lanes) > 0 {
		if next := q.lanes[0]; next.backoff.probe == nil && q.allowsWorker(next.origin) {
			return next
		}
		defer heap.Push(&q.lanes, heap.Pop(&q.lanes))
	}
	return nil
}

// allowsWorker reserves a quarter of the workers for origins that have none, so that
// hung origins cannot hold them all. An origin gets more than defaultOriginConcurrency
// only after a success, which bounds the entries that an outage parks at once.
func (q *queue) allowsWorker(origin *originState) bool {
	if origin.activeCount >= defaultOriginConcurrency && (q.config.Concurrency == 0 || !origin.isHealthy && origin != q.local) {
		return false
	}
	limit := cmp.Or(q.config.Concurrency, defaultConcurrency)
	return origin.activeCount == 0 || limit-q.activeCount > (limit-1)/4+1
}

func (q *queue) activate(item *queueItem) {
	item.isLocked, item.isActive = true, true
	item.lane.origin.activeCount++
	q.activeCount++
	q.dispatchCount++
	item.lane.dispatchedAt, item.lane.dispatchNumber = time.Now(), q.dispatchCount
	q.removeFromLane(item)
}

func (q *queue) deactivate(item *queueItem) {
	item.isActive = false
	item.lane.origin.activeCount--
	q.activeCount--
	if item.lane.backoff.probe == item {
		item.lane.backoff.probe = nil
	}
}

// setSendingPaused pauses every origin for one more backoff delay, or resets that backoff.
// Stored responses are still handled, which frees space.
func (q *queue) setSendingPaused(isPaused bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !isPaused {
		q.pauseCount = 0
	} else if now := time.Now(); !now.Before(q.pausedUntil) {
		q.pauseCount++
		q.pausedUntil = now.Add(q.config.getStorageBackoff(q.pauseCount))
	}
}

// recordSuccess ends the backoff of every lane of an active item's origin.
func (q *queue) recordSuccess(item *queueItem) {
	q.mu.Lock()
	defer q.mu.Unlock()
	item.failureCount, item.origin.isHealthy = 0, true
	for kind := range item.origin.lanes {
		l := &item.origin.lanes[kind]
		l.backoff = laneBackoff{}
		q.updateLane(l)
	}
	q.notifyChanged()
}

// recordFailure returns an active item's own delay. isTerminal means that it now requires an operator.
func (q *queue) recordFailure(item *queueItem, f *failure, isTerminal bool) time.Duration {
	q.mu.Lock()
	defer q.mu.Unlock()
	backoff := &item.lane.backoff
	if item != backoff.probe {
		item.failureCount++
	}
	if f.isOriginFailure {
		item.origin.isHealthy = false
		if backoff.recordFailure(item, isTerminal) {
			// Retry-After may concern one account, so it delays the others by at most MaxDelay.
			backoff.until = time.Now().Add(min(q.config.getBackoff(backoff.exponent, f.retryAfter), q.config.MaxDelay))
			q.updateLane(item.lane)
		}
	}
	return q.config.getBackoff(item.failureCount, f.retryAfter)
}
