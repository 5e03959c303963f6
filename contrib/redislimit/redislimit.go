// Package redislimit shares one rate limit among many processes through Redis. A
// [Limiter] is a value for policies.RateLimit.Limiter.
//
// While Redis is slow or down, each process continues at its configured share of
// the quota and reports the outage. It returns to the shared quota once Redis
// responds within the timeout again. A probe runs every write of a reservation, so a
// Redis that is read-only or out of memory stays in an outage.
//
// A queued call polls every 500ms. With over 1,000 calls queued for a key, the interval
// grows to keep 2,000 polls a second, up to 30s. A call leaves the queue 1s after it
// misses a poll. A call with less than twice Config.Timeout remaining waits for Redis
// for half of that time, and then uses the local share.
//
// A quota is the string rate:holdfast:NAME:HASH, where HASH is half of the key's
// HMAC-SHA-256. While calls wait, it also has two sorted sets in the same cluster slot.
package redislimit

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/holdfast/holdfast/policies"
)

// maxQueueTime is the deadline of a call that has no earlier one.
const maxQueueTime = 24 * time.Hour

// Limiter is a [policies.Limiter] whose quota is shared through Redis. It is safe
// for concurrent use and needs no closing.
type Limiter struct {
	config Config
	shared sharedSchedule
	local  localSchedule
	health atomic.Pointer[healthState]
}

var _ policies.Limiter = (*Limiter)(nil)

// New returns a limiter on client, which the caller remains responsible for closing.
// It does not connect, so a program can start while Redis is down.
func New(client redis.Cmdable, cfg Config) (*Limiter, error) {
	if client == nil {
		return nil, errors.New("redislimit: the Redis client is nil")
	}
	if err := cfg.validate(); err != nil {
		return nil, err
	}
	cfg = cfg.withDefaults()
	cfg.Secret = slices.Clone(cfg.Secret)
	l := &Limiter{
		config: cfg,
		shared: sharedSchedule{client, "rate:holdfast:" + cfg.Name + ":", rateToInterval(cfg.PerSecond), cfg.Burst},
		local: localSchedule{
			interval:         rateToInterval(cfg.LocalPerSecond),
			burst:            max(int(float64(cfg.Burst)*cfg.LocalPerSecond/cfg.PerSecond), 1),
			maxSharedBacklog: time.Duration(cfg.Burst) * rateToInterval(cfg.PerSecond),
			queues:           map[digest]*localQueue{},
		},
	}
	initial := newHealthState(nil, digest{})
	close(initial.reported)
	l.health.Store(initial)
	return l, nil
}

// Err returns why the process is on its local share, or nil when it is on the shared quota.
func (l *Limiter) Err() error { return l.health.Load().cause }

// Wait returns nil when one request under key may start. If the start time would
// not precede ctx's deadline by Config.Timeout, or by half of the remaining time if
// that is less, it fails at once with an error that matches [policies.ErrRateLimited].
// A call whose context ends leaves the queue, and later calls advance.
func (l *Limiter) Wait(ctx context.Context, key string) error {
	w := waiter{limiter: l, key: hashKey(l.config.Secret, key), deadline: time.Now().Add(maxQueueTime)}
	if deadline, ok := ctx.Deadline(); ok && deadline.Before(w.deadline) {
		w.deadline = deadline
	}
	for ctx.Err() == nil {
		var err error
		if state := l.health.Load(); state.cause == nil {
			err = w.waitShared(ctx, state)
		} else {
			err = w.waitLocal(ctx, state)
		}
		if !errors.Is(err, errHealthChanged) {
			return err
		}
	}
	return ctx.Err()
}
