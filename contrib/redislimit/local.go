package redislimit

import (
	"maps"
	"sync"
	"time"
)

// maxKeys is how many keys have their own local schedule. Further keys share one.
const maxKeys = 65_536

// localSchedule is this process's share of the quota: GCRA behind a FIFO queue for
// each key. A call consumes quota only when it starts, so a cancelled one costs nothing.
type localSchedule struct {
	interval time.Duration
	burst    int
	// maxSharedBacklog is the backlog of the shared quota when its burst is exhausted.
	maxSharedBacklog time.Duration

	mu      sync.Mutex
	queues  map[digest]*localQueue
	sweepAt time.Time
}

// localQueue is the state of one key. localSchedule.mu guards all fields but head.
type localQueue struct {
	head          chan struct{} // held by the call that starts next
	length        int
	emptyAt       time.Time // when the whole local burst is available again
	sharedEmptyAt time.Time // the last known emptyAt of the shared quota
}

// enqueue adds a call to the queue of key, and estimates its wait. The caller must call dequeue.
func (s *localSchedule) enqueue(key digest) (*localQueue, time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := time.Now()
	queue := s.getOrCreateQueue(key, now)
	queue.length++
	// In seconds, since a long queue at a low rate overflows a Duration.
	wait := max(queue.emptyAt.Sub(now), 0).Seconds() + float64(queue.length-s.burst)*s.interval.Seconds()
	return queue, time.Duration(min(max(wait, 0), year.Seconds()) * float64(time.Second))
}

func (s *localSchedule) dequeue(queue *localQueue) {
	s.mu.Lock()
	defer s.mu.Unlock()
	queue.length--
}

// tryStart dequeues the head of queue and consumes its quota, or returns the remaining
// wait. It counts from enqueuedAt, so that a late timer does not lower the rate.
func (s *localSchedule) tryStart(queue *localQueue, enqueuedAt time.Time) (wait time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	emptyAt := maxTime(queue.emptyAt, enqueuedAt).Add(s.interval)
	if wait = time.Until(emptyAt) - time.Duration(s.burst)*s.interval; wait > 0 {
		return wait
	}
	queue.length--
	queue.emptyAt = emptyAt
	queue.sharedEmptyAt = maxTime(queue.sharedEmptyAt, time.Now().Add(min(time.Until(emptyAt), s.maxSharedBacklog)))
	return 0
}

// recordShared records a result from Redis, so that an outage does not add the local
// share to quota already consumed, and a restarted Redis does not grant it again.
func (s *localSchedule) recordShared(key digest, result reserveResult) {
	s.mu.Lock()
	defer s.mu.Unlock()
	queue := s.getOrCreateQueue(key, time.Now())
	queue.sharedEmptyAt = result.emptyAt
	queue.emptyAt = maxTime(queue.emptyAt, result.emptyAt)
	if result.status == statusGranted {
		queue.emptyAt = maxTime(queue.emptyAt, result.at.Add(s.interval))
	}
}

// getSharedBacklog returns the time until the shared burst of key is available again.
func (s *localSchedule) getSharedBacklog(key digest) time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	if queue := s.queues[key]; queue != nil {
		return max(time.Until(queue.sharedEmptyAt), 0)
	}
	return 0
}

func (s *localSchedule) getOrCreateQueue(key digest, now time.Time) *localQueue {
	if now.After(s.sweepAt) {
		maps.DeleteFunc(s.queues, func(_ digest, queue *localQueue) bool { return queue.length == 0 && queue.emptyAt.Before(now) })
		s.sweepAt = now.Add(time.Second)
	}
	if s.queues[key] == nil && len(s.queues) >= maxKeys {
		key = digest{}
	}
	if s.queues[key] == nil {
		s.queues[key] = &localQueue{head: make(chan struct{}, 1)}
	}
	return s.queues[key]
}

func maxTime(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
