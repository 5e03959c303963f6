package redislimit

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/holdfast/holdfast/policies"
)

// errHealthChanged moves a waiter between the shared queue and the local one.
var errHealthChanged = errors.New("redislimit: health state changed")

// waiter is one call of Limiter.Wait.
type waiter struct {
	limiter  *Limiter
	key      digest
	deadline time.Time
	ticket   ticket // zero until the first query
	// wasQueued is set once either queue has accepted the call.
	wasQueued bool
}

// getMaxWait returns the longest acceptable wait. A new call leaves a margin before its deadline:
// under overload, every call would otherwise be accepted at its deadline, and then expire in the
// queue.
func (w waiter) getMaxWait() time.Duration {
	remaining := max(time.Until(w.deadline), 0)
	if w.wasQueued {
		return remaining
	}
	return remaining - min(w.limiter.config.Timeout, remaining/2)
}

func (w waiter) newRejection(wait time.Duration) error {
	return fmt.Errorf("%w: the wait for quota %q is %v", policies.ErrRateLimited, w.limiter.config.Name, wait.Round(time.Millisecond))
}

// waitShared polls Redis until it grants or rejects the call.
func (w *waiter) waitShared(ctx context.Context, state *healthState) error {
	if w.ticket.id == "" {
		w.ticket = ticket{key: w.key, id: rand.Text()}
	}
	for {
		result, err := w.queryRedis(ctx, state)
		switch {
		case errors.Is(err, context.DeadlineExceeded) && ctx.Err() == nil:
			return w.waitLocal(ctx, state)
		case err != nil:
			return err
		case result.status == statusRejected:
			return w.newRejection(time.Until(result.at))
		case result.status == statusGranted:
			return sleep(ctx, time.Until(result.at), nil)
		}
		w.wasQueued, w.ticket.arrival = true, result.arrival
		if err := sleep(ctx, time.Until(result.at), state.ended); err != nil {
			go w.limiter.releaseTicket(ctx, state, w.ticket)
			return err
		}
	}
}

// queryRedis waits for one result for at most half of the call's remaining time, so
// that a slow Redis leaves time for the request.
func (w waiter) queryRedis(ctx context.Context, state *healthState) (reserveResult, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Until(w.deadline)/2)
	defer cancel()
	l, results := w.limiter, make(chan reserveResult)
	go func() {
		isQueued := w.wasQueued
		l.runCommand(ctx, state, w.key, func(commandCtx context.Context) error {
			result, err := l.shared.reserve(commandCtx, w.ticket, w.getMaxWait(), l.local.getSharedBacklog(w.key))
			if err != nil {
				return err
			}
			l.local.recordShared(w.key, result)
			select {
			case results <- result:
				isQueued = false // the receiver owns the ticket
			case <-ctx.Done():
				isQueued = result.status == statusQueued
			}
			return nil
		})
		if isQueued {
			l.releaseTicket(ctx, state, w.ticket)
		}
	}()
	select {
	case result := <-results:
		return result, nil
	case <-state.ended:
		return reserveResult{}, errHealthChanged
	case <-ctx.Done():
		return reserveResult{}, ctx.Err()
	}
}

// releaseTicket removes t from the queue in Redis. If that fails, its lease expires.
func (l *Limiter) releaseTicket(ctx context.Context, state *healthState, t ticket) {
	if l.health.Load() != state {
		return
	}
	l.runCommand(context.WithoutCancel(ctx), state, t.key, func(ctx context.Context) error {
		_ = l.shared.dequeue(ctx, t) // not an outage: at shutdown, the client is already closed
		return nil
	})
}

// waitLocal waits for the local share. A call that was already queued is not rejected
// on the local estimate, since Redis may recover before its deadline.
func (w *waiter) waitLocal(ctx context.Context, state *healthState) (err error) {
	l, enqueuedAt := w.limiter, time.Now()
	l.probeIfDue(state)
	queue, estimate := l.local.enqueue(w.key)
	defer func() {
		if err != nil {
			l.local.dequeue(queue)
		}
	}()
	if !w.wasQueued && estimate > w.getMaxWait() {
		return w.newRejection(estimate)
	}
	w.wasQueued = true
	select {
	case queue.head <- struct{}{}:
		defer func() { <-queue.head }()
	case <-state.ended:
		return errHealthChanged
	case <-ctx.Done():
		return ctx.Err()
	}
	for {
		wait := l.local.tryStart(queue, enqueuedAt)
		if wait == 0 {
			return nil
		}
		if err := sleep(ctx, min(wait, l.config.Recheck), state.ended); err != nil {
			return err
		}
		l.probeIfDue(state) // there may be no new call to probe
	}
}

// sleep waits for duration, or until ctx ends or healthEnded is closed.
func sleep(ctx context.Context, duration time.Duration, healthEnded <-chan struct{}) error {
	if duration <= 0 {
		return nil
	}
	select {
	case <-time.After(duration):
		return nil
	case <-healthEnded:
		return errHealthChanged
	case <-ctx.Done():
		return ctx.Err()
	}
}
