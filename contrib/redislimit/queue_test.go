package redislimit_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/redislimit"
	"github.com/holdfast/holdfast/policies"
)

var tenPerSecond = redislimit.Config{PerSecond: 10, LocalPerSecond: 1, Timeout: longTimeout, OnChange: func(error) {}}

// callGroup runs concurrent calls of Wait, and records when they start.
type callGroup struct {
	sync.WaitGroup
	mu     sync.Mutex
	starts []time.Time
}

func (g *callGroup) startCalls(ctx context.Context, l *redislimit.Limiter, count int) {
	for range count {
		g.Go(func() {
			if l.Wait(ctx, "k") == nil {
				g.mu.Lock()
				defer g.mu.Unlock()
				g.starts = append(g.starts, time.Now())
			}
		})
	}
}

// ticketRecorder is a Redis client that records which calls have reached Redis.
type ticketRecorder struct {
	*redis.Client
	tickets     sync.Map
	ticketCount atomic.Int64
}

func (r *ticketRecorder) Eval(ctx context.Context, script string, keys []string, args ...any) *redis.Cmd {
	return r.recordTicket(r.Client.Eval(ctx, script, keys, args...), args[0].(string))
}

func (r *ticketRecorder) EvalSha(ctx context.Context, digest string, keys []string, args ...any) *redis.Cmd {
	return r.recordTicket(r.Client.EvalSha(ctx, digest, keys, args...), args[0].(string))
}

func (r *ticketRecorder) recordTicket(cmd *redis.Cmd, ticket string) *redis.Cmd {
	if cmd.Err() == nil {
		if _, isKnown := r.tickets.LoadOrStore(ticket, true); !isKnown {
			r.ticketCount.Add(1)
		}
	}
	return cmd
}

// waitForTickets blocks until Redis has responded to count distinct calls.
func (r *ticketRecorder) waitForTickets(t *testing.T, count int) {
	t.Helper()
	require.Eventually(t, func() bool { return r.ticketCount.Load() >= int64(count) }, time.Minute, time.Millisecond)
}

func TestQuotaHoldsWhenRedisLosesItsData(t *testing.T) {
	t.Parallel()
	for name, loseData := range map[string]func(*server){
		"restart":  func(s *server) { s.kill(); s.start() },
		"FLUSHALL": func(s *server) { require.NoError(s.tb, s.newClient().FlushAll(context.Background()).Err()) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			store := startRedis(t)
			client, startedAt := &ticketRecorder{Client: store.newClient()}, time.Now()
			var calls callGroup
			calls.startCalls(t.Context(), newLimiter(t, client, tenPerSecond), 15)
			client.waitForTickets(t, 15)
			loseData(store)
			calls.startCalls(t.Context(), newLimiter(t, store.newClient(), tenPerSecond), 15)
			calls.Wait()

			require.Len(t, calls.starts, 30)
			// Redis may lose one reservation and the burst, and an outage adds a local start.
			elapsed := slices.MaxFunc(calls.starts, time.Time.Compare).Sub(startedAt)
			assert.GreaterOrEqual(t, elapsed, 2500*time.Millisecond)
		})
	}
}

func TestConsumedBurstIsRestoredAfterDataLoss(t *testing.T) {
	store := startRedis(t)
	cfg := redislimit.Config{PerSecond: hourly, LocalPerSecond: hourly, Burst: 3, Timeout: longTimeout}
	withLocalState, withoutLocalState := newLimiter(t, store.newClient(), cfg), newLimiter(t, store.newClient(), cfg)
	for range 3 {
		require.NoError(t, waitWithTimeout(time.Minute, withLocalState, "k"))
	}
	require.NoError(t, store.newClient().FlushAll(t.Context()).Err())
	assert.ErrorIs(t, waitWithTimeout(time.Minute, withLocalState, "k"), policies.ErrRateLimited)
	assert.ErrorIs(t, waitWithTimeout(time.Minute, withoutLocalState, "k"), policies.ErrRateLimited)
}

// 600 calls at 10 a second, which take a minute, are queued ahead of one from another process.
func TestAbandonedCallsConsumeNoQuota(t *testing.T) {
	t.Parallel()
	for name, isDisconnected := range map[string]bool{"cancelled": false, "process killed": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			store := startRedis(t)
			client, otherClient := &ticketRecorder{Client: store.newClient()}, &ticketRecorder{Client: store.newClient()}
			cancellingLimiter, otherLimiter := newLimiter(t, client, tenPerSecond), newLimiter(t, otherClient, tenPerSecond)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			var abandoned, remaining callGroup
			abandoned.startCalls(ctx, cancellingLimiter, 600)
			client.waitForTickets(t, 600)
			remaining.startCalls(t.Context(), otherLimiter, 1)
			otherClient.waitForTickets(t, 1)

			if isDisconnected {
				require.NoError(t, client.Close())
			}
			cancel()
			abandoned.Wait()
			cancelledAt := time.Now()
			remaining.Wait()
			require.Len(t, remaining.starts, 1)
			assert.Less(t, remaining.starts[0].Sub(cancelledAt), 20*time.Second)
			if !isDisconnected {
				assert.NoError(t, cancellingLimiter.Err(), "a cancellation is not an outage")
			}
		})
	}
}

func TestCallsStartInArrivalOrderAcrossProcesses(t *testing.T) {
	t.Parallel()
	store := startRedis(t)
	cfg := redislimit.Config{PerSecond: 2, LocalPerSecond: 1, Timeout: longTimeout}
	order := make(chan int, 5)
	for i := range cap(order) {
		client := &ticketRecorder{Client: store.newClient()}
		l := newLimiter(t, client, cfg)
		go func() {
			assert.NoError(t, waitWithTimeout(time.Minute, l, "k"))
			order <- i
		}()
		client.waitForTickets(t, 1)
	}
	for expected := range cap(order) {
		assert.Equal(t, expected, <-order)
	}
}

func TestQueueKeysExpireAndShareOneClusterSlot(t *testing.T) {
	t.Parallel()
	store := startRedis(t, "--cluster-enabled", "yes", "--cluster-port", getFreePort(t))
	admin := store.newClient()
	require.NoError(t, admin.ClusterAddSlotsRange(t.Context(), 0, 16383).Err())
	require.Eventually(t, func() bool { return errors.Is(admin.Get(t.Context(), "absent").Err(), redis.Nil) }, 20*time.Second, 50*time.Millisecond)

	l := newLimiter(t, admin, redislimit.Config{PerSecond: hourly, LocalPerSecond: hourly, Timeout: longTimeout})
	ctx, cancel := context.WithCancel(t.Context())
	var calls callGroup
	calls.startCalls(ctx, l, 2)
	listKeys := func() []string { return admin.Keys(t.Context(), "rate:holdfast:api:*").Val() }
	assert.Eventually(t, func() bool { return len(listKeys()) == 3 }, 20*time.Second, time.Millisecond)
	for _, key := range listKeys() {
		assert.Positive(t, admin.TTL(t.Context(), key).Val(), key)
	}
	cancel()
	calls.Wait()
	assert.Eventually(t, func() bool { return len(listKeys()) == 1 }, 20*time.Second, time.Millisecond)
	assert.NoError(t, l.Err())
}
