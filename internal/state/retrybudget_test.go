package state

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/policies"
)

func drainBudget(b *RetryBudget, p *policies.Budget) (retryCount int) {
	for b.Withdraw(p) {
		retryCount++
	}
	return retryCount
}

func TestEmptyBudgetRefills(t *testing.T) {
	p := &policies.Budget{Tokens: 10, PerSuccess: 0.5, PerSecond: 2}
	for name, tc := range map[string]struct {
		successes, refunds int
		wait               time.Duration
		retryCount         int
	}{
		"not by itself":            {},
		"not by part of a token":   {successes: 1},
		"by successes":             {successes: 6, retryCount: 3},
		"by time":                  {wait: 2 * time.Second, retryCount: 4},
		"by refunds":               {refunds: 2, retryCount: 2},
		"by parts that add up":     {successes: 1, wait: time.Second / 4, retryCount: 1},
		"never above its capacity": {successes: 100, refunds: 100, wait: time.Hour, retryCount: 10},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var b RetryBudget
				assert.Equal(t, 10, drainBudget(&b, p), "it starts full")
				for range tc.successes {
					b.Deposit(p)
				}
				for range tc.refunds {
					b.Refund(p)
				}
				time.Sleep(tc.wait)
				assert.Equal(t, tc.retryCount, drainBudget(&b, p))
			})
		})
	}
}

func TestBudgetKeepsItsDeficitWhenThePolicyChanges(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var b RetryBudget
		drainBudget(&b, &policies.Budget{Tokens: 10})
		assert.InDelta(t, 5, b.Balance(&policies.Budget{Tokens: 15}), 1e-9)
		assert.Zero(t, b.Balance(&policies.Budget{Tokens: 3}), "a smaller bucket is empty, not overdrawn")
	})
}

func TestBudgetGrantsEachTokenOnce(t *testing.T) {
	var (
		b          RetryBudget
		retryCount atomic.Int64
		callers    sync.WaitGroup
	)
	for range 8 {
		callers.Go(func() { retryCount.Add(int64(drainBudget(&b, &policies.Budget{Tokens: 500}))) })
	}
	callers.Wait()
	assert.EqualValues(t, 500, retryCount.Load())
}

func TestFullBudgetDepositsWithNoLockOrAllocation(t *testing.T) {
	var b RetryBudget
	p := &policies.Budget{Tokens: 1, PerSuccess: 1}
	b.Withdraw(p)
	b.Deposit(p)
	b.mu.Lock()
	defer b.mu.Unlock()
	assert.Zero(t, testing.AllocsPerRun(10, func() { b.Deposit(p) }))
}
