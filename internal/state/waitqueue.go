package state

import (
	"container/list"
	"sync"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

// MaxWaiters bounds the goroutines that one Throttle or QuotaPacer holds.
const MaxWaiters = 5000

// schedule decides when calls are admitted, and gives each a ticket of type T. Its methods need its lock.
type schedule[T any] interface {
	getLock() *sync.Mutex
	getAdmissionTime(now clock.Instant) clock.Instant
	admitWaiter(now clock.Instant) T
}

// waitQueue holds calls until their schedule admits them, from the front. The schedule's lock guards it.
type waitQueue[T any] struct {
	waiters list.List   // of *ScheduledWaiter[T]
	timer   *time.Timer // runs only while calls wait
}

// ScheduledWaiter is a position in a queue that a timer advances.
type ScheduledWaiter[T any] struct {
	// Admitted is closed when the waiter has a ticket.
	Admitted   chan struct{}
	ticket     T
	isAdmitted bool
	element    *list.Element
}

func (q *waitQueue[T]) len() int { return q.waiters.Len() }

func (q *waitQueue[T]) add(s schedule[T], now clock.Instant, isFirst bool) *ScheduledWaiter[T] {
	w := &ScheduledWaiter[T]{Admitted: make(chan struct{})}
	if w.element = q.waiters.PushBack(w); isFirst {
		q.waiters.MoveToFront(w.element)
	}
	q.admitDue(s, now)
	return w
}

// remove ends the wait of w, and reports whether it has a ticket.
func (q *waitQueue[T]) remove(s schedule[T], w *ScheduledWaiter[T]) (T, bool) {
	q.waiters.Remove(w.element)
	q.admitDue(s, clock.Now())
	return w.ticket, w.isAdmitted
}

// admitDue admits the waiters that are due, and sets the timer for the next.
func (q *waitQueue[T]) admitDue(s schedule[T], now clock.Instant) {
	if q.timer != nil {
		q.timer.Stop()
		q.timer = nil
	}
	for q.len() > 0 {
		if at := s.getAdmissionTime(now); at > now {
			q.timer = time.AfterFunc(at.Sub(now), func() {
				s.getLock().Lock()
				defer s.getLock().Unlock()
				q.admitDue(s, clock.Now())
			})
			return
		}
		w := q.waiters.Remove(q.waiters.Front()).(*ScheduledWaiter[T])
		w.ticket, w.isAdmitted = s.admitWaiter(now), true
		close(w.Admitted)
	}
}
