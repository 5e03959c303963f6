package exchange

import (
	"context"
	"errors"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/nethttp"
)

// exchangeContext is the context of Exchange.Request. check forwards the caller's cancellation
// to it. Unlike a standard context, it allocates no map for its first child.
type exchangeContext Exchange

// closedChannel serves every exchange that ended before its transport asked for Done.
var closedChannel = func() chan struct{} {
	done := make(chan struct{})
	close(done)
	return done
}()

// childSet holds the functions that cancel derived contexts.
type childSet map[*func()]struct{}

// cancel ends c and its children, once the terminal state is set.
func (c *exchangeContext) cancel() {
	c.mu.Lock()
	c.unlockAndCancel()
}

func (c *exchangeContext) unlockAndCancel() {
	if !c.isCanceled.Swap(true) && c.done != nil {
		close(c.done)
	}
	cancelFirstChild, laterChildren := c.cancelFirstChild, c.laterChildren
	c.cancelFirstChild, c.laterChildren = nil, nil
	c.mu.Unlock()
	if cancelFirstChild != nil {
		cancelFirstChild()
	}
	for cancelChild := range laterChildren {
		(*cancelChild)()
	}
}

func (c *exchangeContext) Done() <-chan struct{} {
	if !c.hasDone.Load() {
		c.initDone()
	}
	return c.done
}

func (c *exchangeContext) initDone() {
	c.mu.Lock()
	if c.done == nil && c.isCanceled.Load() {
		c.done = closedChannel
	} else if c.done == nil {
		c.done = make(chan struct{})
	}
	c.hasDone.Store(true)
	c.mu.Unlock()
}

// AfterFunc is how package context registers a child. The first, usually net/http's only one, costs
// no allocation and is never removed: canceling a child that has ended has no effect.
func (c *exchangeContext) AfterFunc(cancelChild func()) (stop func() bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.isCanceled.Load():
		go cancelChild() // the child's lock is held
	case c.cancelFirstChild == nil:
		c.cancelFirstChild = cancelChild
	default:
		if c.laterChildren == nil {
			c.laterChildren = childSet{}
		}
		key := new(cancelChild)
		c.laterChildren[key] = struct{}{}
		return func() bool {
			c.mu.Lock()
			defer c.mu.Unlock()
			_, isRegistered := c.laterChildren[key]
			delete(c.laterChildren, key)
			return isRegistered
		}
	}
	return func() bool { return false }
}

func (c *exchangeContext) Deadline() (time.Time, bool) {
	deadline, ok := c.caller.Context().Deadline()
	if total := c.timeouts.getTotal(); total < clock.Never && (!ok || total.Time().Before(deadline)) {
		return total.Time(), true
	}
	return deadline, ok
}

func (c *exchangeContext) Err() error {
	if !c.isCanceled.Load() {
		return nil
	}
	<-c.Done()
	if cause := c.terminal.Load().cause; cause != nil && errors.Is(cause, context.DeadlineExceeded) {
		return context.DeadlineExceeded
	}
	return context.Canceled
}

func (c *exchangeContext) Value(key any) any {
	switch key {
	case nethttp.CancelKey:
		if terminal := c.terminal.Load(); terminal != nil && terminal.cause != nil && c.isCanceled.Load() {
			return newCauseCarrier(terminal.cause)
		}
		return nil
	case nethttp.TraceKey:
		return (*Exchange)(c).getTrace()
	}
	if value := c.listener.Value(key); value != nil {
		return value
	}
	return c.caller.Context().Value(key)
}

// newCauseCarrier returns the standard context in which context.Cause looks for the cause.
func newCauseCarrier(cause error) any {
	carrier, cancel := context.WithCancelCause(context.Background())
	cancel(cause)
	return carrier.Value(nethttp.CancelKey)
}
