package state

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/policies"
)

func setLimit(limiter *Concurrency, maxConcurrent int, version uint64) {
	limiter.UpdatePolicy(&Policy[policies.Bulkhead]{policies.Bulkhead{MaxConcurrent: maxConcurrent, MaxQueue: 2}, version})
}

// newFullConcurrency has no free permit and a full queue.
func newFullConcurrency(t *testing.T, maxConcurrent int) (limiter *Concurrency, waiters [2]Waiter) {
	t.Helper()
	limiter = new(Concurrency)
	setLimit(limiter, maxConcurrent, 1)
	for range maxConcurrent {
		require.True(t, limiter.TryAcquire())
	}
	require.False(t, limiter.TryAcquire())
	for index := range waiters {
		var isQueued bool
		waiters[index], isQueued = limiter.Enqueue()
		require.True(t, isQueued)
	}
	return limiter, waiters
}

func TestConcurrencyQueueIsBoundedAndFIFO(t *testing.T) {
	limiter, waiters := newFullConcurrency(t, 1)
	_, isQueued := limiter.Enqueue()
	assert.False(t, isQueued)

	limiter.Release(Sample{})
	assert.True(t, limiter.Dequeue(waiters[0]))
	assert.False(t, limiter.Dequeue(waiters[1]))
	limiter.Release(Sample{})
	assert.Zero(t, limiter.InFlight(), "a dequeued waiter gets no permit")
	assert.True(t, limiter.TryAcquire())
}

func TestLoweredLimitCountsHeldPermits(t *testing.T) {
	limiter, waiters := newFullConcurrency(t, 3)
	setLimit(limiter, 1, 3)
	setLimit(limiter, 100, 2) // an older version
	limiter.Release(Sample{})
	limiter.Release(Sample{})
	assert.False(t, isClosedChannel(waiters[0].Granted))
	limiter.Release(Sample{})
	assert.True(t, isClosedChannel(waiters[0].Granted))
	assert.Equal(t, 1, limiter.InFlight())
}

func TestRaisedLimitGrantsPermitsToWaiters(t *testing.T) {
	limiter, waiters := newFullConcurrency(t, 1)
	setLimit(limiter, 2, 2)
	assert.True(t, isClosedChannel(waiters[0].Granted))
	assert.False(t, isClosedChannel(waiters[1].Granted))
}
