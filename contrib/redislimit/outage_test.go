package redislimit_test

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/redislimit"
	"github.com/holdfast/holdfast/policies"
)

var errDown = errors.New("connection refused")

// fakeRedis replaces the server under synctest's clock. Its zero value is down.
type fakeRedis struct {
	redis.Cmdable
	mu           sync.Mutex
	isUp         bool
	latency      time.Duration // as in go-redis, the context does not interrupt it
	wait         time.Duration // of every grant, or one of the constants below
	commandCount int
	pool         chan struct{} // limits concurrent commands, unless nil
}

const (
	grantAtMaxWait = -1 - iota
	alwaysQueue
)

func (f *fakeRedis) configure(isUp bool, latency, wait time.Duration) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.isUp, f.latency, f.wait = isUp, latency, wait
}

func (f *fakeRedis) EvalSha(_ context.Context, _ string, _ []string, args ...any) *redis.Cmd {
	f.mu.Lock()
	isUp, latency, wait := f.isUp, f.latency, f.wait
	f.commandCount++
	f.mu.Unlock()
	if f.pool != nil {
		f.pool <- struct{}{}
		defer func() { <-f.pool }()
	}
	time.Sleep(latency)
	if !isUp {
		return redis.NewCmdResult(nil, errDown)
	}
	const queued, granted int64 = 1, 2
	status := granted
	switch wait {
	case grantAtMaxWait:
		wait = time.Duration(args[4].(float64) * float64(time.Second))
	case alwaysQueue:
		status, wait = queued, 100*time.Millisecond
	}
	return redis.NewCmdResult([]any{status, wait.Microseconds(), int64(0), int64(1)}, nil)
}

type fixture struct {
	*redislimit.Limiter
	redis   *fakeRedis
	changes chan error
	t       *testing.T
}

// runWithFakeRedis runs test on a quota of 10 a second whose local share is 1.
func runWithFakeRedis(t *testing.T, burst int, test func(*testing.T, fixture)) {
	synctest.Test(t, func(t *testing.T) {
		f := fixture{redis: &fakeRedis{}, changes: make(chan error, 100), t: t}
		f.Limiter = newLimiter(t, f.redis, redislimit.Config{
			PerSecond: 10, LocalPerSecond: 1, Burst: burst, OnChange: func(cause error) { f.changes <- cause },
		})
		defer time.Sleep(time.Hour) // for the abandoned commands
		test(t, f)
	})
}

// measureWait returns the duration of a Wait that must succeed.
func (o fixture) measureWait(timeout time.Duration, key string) time.Duration {
	startedAt := time.Now()
	if err := waitWithTimeout(timeout, o.Limiter, key); err != nil {
		o.t.Error(err)
	}
	return time.Since(startedAt)
}

func TestUnresponsiveRedisCostsOneTimeoutAndIsReportedOnce(t *testing.T) {
	runWithFakeRedis(t, 1, func(t *testing.T, f fixture) {
		f.redis.configure(true, time.Minute, 0)
		var callers sync.WaitGroup
		for i := range 50 {
			callers.Go(func() { assert.Equal(t, 250*time.Millisecond, f.measureWait(time.Minute, strconv.Itoa(i))) })
		}
		callers.Wait()
		assert.Zero(t, f.measureWait(time.Minute, "later"))
		time.Sleep(2 * time.Minute)
		require.Len(t, f.changes, 1)
		assert.ErrorContains(t, <-f.changes, "Timeout = 250ms")
	})
}

func TestCallWithDeadlineBelowTimeoutUsesLocalShare(t *testing.T) {
	runWithFakeRedis(t, 1, func(t *testing.T, f fixture) {
		f.redis.configure(true, time.Minute, 0)
		assert.Equal(t, 50*time.Millisecond, f.measureWait(100*time.Millisecond, "k"))
		require.NoError(t, f.Err())
		time.Sleep(time.Second)
		assert.Error(t, f.Err(), "the outage was not detected")
	})
}

func TestLocalShareHasProportionalRateAndBurst(t *testing.T) {
	runWithFakeRedis(t, 20, func(t *testing.T, f fixture) {
		for _, expected := range []time.Duration{0, 0, time.Second, time.Second} {
			assert.Equal(t, expected, f.measureWait(time.Minute, "k"))
		}
		startedAt := time.Now()
		require.ErrorIs(t, waitWithTimeout(999*time.Millisecond, f.Limiter, "k"), policies.ErrRateLimited)
		assert.Zero(t, time.Since(startedAt))
		assert.Equal(t, time.Second, f.measureWait(time.Minute, "k"), "the rejection consumed quota")
		assert.ErrorIs(t, f.Err(), errDown)
	})
}

func TestLocalShareStartsAfterSharedReservations(t *testing.T) {
	runWithFakeRedis(t, 1, func(t *testing.T, f fixture) {
		f.redis.configure(true, 0, 3*time.Second)
		go func() { assert.Equal(t, 3*time.Second, f.measureWait(time.Minute, "k")) }()
		synctest.Wait()
		f.redis.configure(false, 0, 0)
		assert.Equal(t, 4*time.Second, f.measureWait(time.Minute, "k"))
	})
}

func TestLocalWaitersReturnToRedisOnRecovery(t *testing.T) {
	runWithFakeRedis(t, 1, func(t *testing.T, f fixture) {
		var callers sync.WaitGroup
		for range 20 {
			callers.Go(func() { assert.LessOrEqual(t, f.measureWait(time.Minute, "k"), 500*time.Millisecond) })
		}
		time.Sleep(400 * time.Millisecond)
		f.redis.configure(true, 0, 0)
		callers.Wait()
		synctest.Wait()
		require.Len(t, f.changes, 2)
		require.ErrorIs(t, <-f.changes, errDown)
		require.NoError(t, <-f.changes)

		f.redis.configure(false, 0, 0)
		assert.Equal(t, time.Second, f.measureWait(time.Minute, "k"), "the local waiters that moved to Redis consumed local quota")
	})
}

func TestCancelledLocalWaitersConsumeNoQuota(t *testing.T) {
	runWithFakeRedis(t, 1, func(t *testing.T, f fixture) {
		f.measureWait(time.Minute, "k")
		ctx, cancel := context.WithCancel(t.Context())
		for range 100 {
			go func() { assert.ErrorIs(t, f.Wait(ctx, "k"), context.Canceled) }()
		}
		synctest.Wait()
		time.AfterFunc(100*time.Millisecond, cancel)
		assert.Equal(t, time.Second, f.measureWait(time.Hour, "k"))
	})
}

// At the local rate, only 2 of the 20 calls would start before their deadline.
func TestQueuedCallsSurviveAShortOutage(t *testing.T) {
	runWithFakeRedis(t, 1, func(t *testing.T, f fixture) {
		f.redis.configure(true, 0, alwaysQueue)
		var callers sync.WaitGroup
		for range 20 {
			callers.Go(func() { f.measureWait(2*time.Second, "k") })
		}
		synctest.Wait()
		f.redis.configure(false, 0, 0)
		synctest.Sleep(300 * time.Millisecond)
		require.ErrorIs(t, f.Err(), errDown)
		f.redis.configure(true, 0, 0)
		callers.Wait()
	})
}

func TestBurstOfCallsIsNotAnOutage(t *testing.T) {
	runWithFakeRedis(t, 1, func(t *testing.T, f fixture) {
		f.redis.pool = make(chan struct{}, 20)
		f.redis.configure(true, 5*time.Millisecond, 0)
		var callers sync.WaitGroup
		for i := range 2000 {
			callers.Go(func() { f.measureWait(time.Minute, strconv.Itoa(i)) })
		}
		callers.Wait()
		synctest.Wait()
		assert.Empty(t, f.changes)
	})
}

func TestReservationLeavesMarginBeforeDeadline(t *testing.T) {
	runWithFakeRedis(t, 1, func(t *testing.T, f fixture) {
		f.redis.configure(true, 20*time.Millisecond, grantAtMaxWait)
		assert.InDelta(t, 4.77, f.measureWait(5*time.Second, "k").Seconds(), 0.001)
		assert.InDelta(t, 0.07, f.measureWait(100*time.Millisecond, "k").Seconds(), 0.001)
	})
}

func TestSlowRedisIsProbedOncePerRecheckAndStaysInOutage(t *testing.T) {
	runWithFakeRedis(t, 1, func(t *testing.T, f fixture) {
		f.redis.configure(true, 300*time.Millisecond, 0)
		f.measureWait(time.Minute, "k")
		for i := range 1001 {
			assert.Zero(t, f.measureWait(time.Minute, strconv.Itoa(i)))
			time.Sleep(10 * time.Millisecond)
		}
		synctest.Wait()
		assert.Equal(t, 1+20, f.redis.commandCount)
		assert.Len(t, f.changes, 1)
	})
}

func TestNoCallWaitsForOnChange(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		blocked := make(chan struct{})
		defer close(blocked)
		l := newLimiter(t, &fakeRedis{}, redislimit.Config{PerSecond: 1, LocalPerSecond: 1, OnChange: func(error) { <-blocked }})
		assert.Zero(t, fixture{Limiter: l, t: t}.measureWait(time.Minute, "k"))
	})
}
