package redislimit

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"
)

const (
	// probeOverrun is how long a probe may run past Config.Timeout. It has failed by
	// then, but the next probe reuses the connection that it establishes.
	probeOverrun = 2 * time.Second
	// maxCommands bounds the commands in flight, so that a burst of calls queues here
	// and not in the client's pool, where the wait would count towards Config.Timeout.
	maxCommands = 128
)

// healthState is one period in which Redis is available, or one outage.
type healthState struct {
	cause     error         // nil while Redis is available
	failedKey digest        // probed during the outage, since other keys may be on a healthy shard
	permits   chan struct{} // one for each command in flight
	ended     chan struct{} // closed when the next state begins
	reported  chan struct{} // closed once OnChange has returned for this state
	isEnding  atomic.Bool
	lastProbe atomic.Pointer[time.Time]
}

func newHealthState(cause error, failedKey digest) *healthState {
	state := &healthState{
		cause: cause, failedKey: failedKey,
		permits: make(chan struct{}, maxCommands), ended: make(chan struct{}), reported: make(chan struct{}),
	}
	state.lastProbe.Store(new(time.Now()))
	return state
}

// changeHealth replaces state with next, unless state has already ended.
func (l *Limiter) changeHealth(state, next *healthState) {
	if state.isEnding.Swap(true) {
		return
	}
	l.health.Store(next)
	close(state.ended)
	<-state.reported
	l.config.OnChange(next.cause)
	close(next.reported)
}

// runCommand runs command, and ends state if it fails or exceeds Config.Timeout. It
// skips command if ctx or state ends first. It can block beyond the timeout, because
// go-redis by default keeps reading after its context ends.
func (l *Limiter) runCommand(ctx context.Context, state *healthState, key digest, command func(context.Context) error) {
	select {
	case state.permits <- struct{}{}:
		defer func() { <-state.permits }()
	case <-state.ended:
		return
	case <-ctx.Done():
		return
	}
	// A caller's cancellation must not count as a failure of Redis.
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	timeout := time.AfterFunc(l.config.Timeout, func() {
		cancel()
		l.changeHealth(state, newHealthState(fmt.Errorf("redislimit: no response from Redis within Timeout = %v", l.config.Timeout), key))
	})
	if err := command(ctx); timeout.Stop() && err != nil {
		l.changeHealth(state, newHealthState(fmt.Errorf("redislimit: %w", err), key))
	}
}

// probeIfDue starts a background probe that ends outage if it succeeds within Config.Timeout.
func (l *Limiter) probeIfDue(outage *healthState) {
	last, startedAt := outage.lastProbe.Load(), time.Now()
	if outage.cause == nil || startedAt.Sub(*last) < l.config.Recheck || !outage.lastProbe.CompareAndSwap(last, new(startedAt)) {
		return
	}
	go func() {
		ctx, cancel := context.WithDeadline(context.Background(), startedAt.Add(l.config.Timeout).Add(probeOverrun))
		defer cancel()
		err := l.shared.probe(ctx, outage.failedKey, l.local.getSharedBacklog(outage.failedKey))
		if err == nil && time.Since(startedAt) <= l.config.Timeout {
			l.changeHealth(outage, newHealthState(nil, digest{}))
		}
	}()
}
