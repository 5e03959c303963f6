package state

import (
	"container/list"
	"sync"
	"sync/atomic"

	"github.com/holdfast/holdfast/policies"
)

// Concurrency is a semaphore with a bounded FIFO queue, whose limit can change while permits are held.
type Concurrency struct {
	policy             latestPolicy[policies.Bulkhead]
	limit              atomic.Int64
	inFlight, queueLen atomic.Int64

	mu       sync.Mutex
	queue    list.List // of chan struct{}, each closed when its permit is granted
	adaptive adaptiveLimit
}

// Waiter is a position in the queue.
type Waiter struct {
	// Granted is closed when the waiter has a permit.
	Granted chan struct{}
	element *list.Element
}

// UpdatePolicy applies p unless a newer one is in force. It must precede the first TryAcquire.
func (c *Concurrency) UpdatePolicy(p *Policy[policies.Bulkhead]) {
	if c.policy.Load() != p {
		c.applyPolicy(p)
	}
}

func (c *Concurrency) applyPolicy(p *Policy[policies.Bulkhead]) {
	if c.policy.update(p) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.grantPermits()
	}
}

// InFlight returns the number of permits that are held.
func (c *Concurrency) InFlight() int { return int(c.inFlight.Load()) }

// TryAcquire takes a permit if one is free and no call is waiting.
func (c *Concurrency) TryAcquire() bool { return c.queueLen.Load() == 0 && c.takePermit() }

func (c *Concurrency) takePermit() bool {
	for count := c.inFlight.Load(); count < c.limit.Load(); count = c.inFlight.Load() {
		if c.inFlight.CompareAndSwap(count, count+1) {
			return true
		}
	}
	return false
}

// Enqueue adds a waiter, which must be passed to Dequeue. It fails if the queue is full.
func (c *Concurrency) Enqueue() (Waiter, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	w := Waiter{Granted: make(chan struct{})}
	w.element = c.queue.PushBack(w.Granted)
	c.queueLen.Add(1)
	if c.grantPermits(); c.queue.Len() > max(c.policy.get().MaxQueue, 0) && c.queue.Back() == w.element {
		c.remove(w.element)
		return w, false
	}
	return w, true
}

// Dequeue ends the wait of w, and reports whether it has a permit.
func (c *Concurrency) Dequeue(w Waiter) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	select {
	case <-w.Granted:
		return true
	default:
		c.remove(w.element)
		return false
	}
}

// Release returns a permit. s feeds an adaptive limit.
func (c *Concurrency) Release(s Sample) {
	inFlight := c.inFlight.Add(-1) + 1
	if s.AcquiredAt == 0 && c.queueLen.Load() == 0 {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.AcquiredAt != 0 {
		c.adaptive.addSample(s, int(inFlight), c.queue.Len())
	}
	c.grantPermits()
}

func (c *Concurrency) grantPermits() {
	p := c.policy.get()
	limit := p.MaxConcurrent
	if p.Adaptive && c.adaptive.limit > 0 {
		limit = min(limit, c.adaptive.limit)
	}
	c.limit.Store(int64(limit))
	for c.queue.Len() > 0 && c.takePermit() {
		close(c.remove(c.queue.Front()))
	}
}

func (c *Concurrency) remove(element *list.Element) chan struct{} {
	c.queueLen.Add(-1)
	return c.queue.Remove(element).(chan struct{})
}
