package state

import (
	"math"
	"sync"
	"sync/atomic"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/policies"
)

// RetryBudget is a bucket of retries. It counts what is withdrawn, so its zero value is
// full and it carries over to a changed policy.
type RetryBudget struct {
	belowCapacity atomic.Bool // lets successes skip the lock while the bucket is full

	mu        sync.Mutex
	withdrawn float64 // includes the outstanding reservations
	at        clock.Instant

	reservationCount int
	deposited        float64 // in total
}

// TokenReservation is a token that deposits have yet to cover. The zero TokenReservation is none.
type TokenReservation struct{ requiredDeposits float64 }

// Reserve takes a token in advance, if the successes of pendingCount attempts in flight would cover it.
// In a burst the errors arrive first, before any success can refill the bucket.
func (b *RetryBudget) Reserve(p *policies.Budget, pendingCount int) (reservation TokenReservation) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if missing := 1 - b.refill(p, 0); missing <= p.PerSuccess*float64(pendingCount) {
		b.withdrawn, b.reservationCount, reservation.requiredDeposits = b.withdrawn+1, b.reservationCount+1, b.deposited+max(missing, math.SmallestNonzeroFloat64)
		b.belowCapacity.Store(true)
	}
	return reservation
}

// ConfirmReservation reports whether deposits have covered reservation, and if so ends it.
func (b *RetryBudget) ConfirmReservation(p *policies.Budget, reservation TokenReservation) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	isCovered := b.refill(p, 0) >= 0 || b.deposited >= reservation.requiredDeposits
	if isCovered {
		b.reservationCount--
	}
	return isCovered
}

// CancelReservation ends a reservation that has not been confirmed.
func (b *RetryBudget) CancelReservation() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.withdrawn, b.reservationCount = max(b.withdrawn-1, 0), b.reservationCount-1
}

// Withdraw takes one token, if there is one.
func (b *RetryBudget) Withdraw(p *policies.Budget) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.refill(p, 0) < 1 {
		return false
	}
	b.withdrawn++
	b.belowCapacity.Store(true)
	return true
}

// Deposit credits one success.
func (b *RetryBudget) Deposit(p *policies.Budget) {
	if b.belowCapacity.Load() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.refill(p, p.PerSuccess)
	}
}

// Refund returns the token of a retry that was never sent.
func (b *RetryBudget) Refund(p *policies.Budget) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.refill(p, 1)
}

// Balance returns the tokens in the bucket.
func (b *RetryBudget) Balance(p *policies.Budget) float64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return max(b.refill(p, 0), 0)
}

func (b *RetryBudget) refill(p *policies.Budget, deposit float64) (balance float64) {
	now := clock.Now()
	deposit += max(now.Sub(b.at), 0).Seconds() * p.PerSecond
	b.withdrawn, b.deposited, b.at = max(min(b.withdrawn, float64(p.Tokens+b.reservationCount))-deposit, 0), b.deposited+deposit, now
	b.belowCapacity.Store(b.withdrawn > 0)
	return float64(p.Tokens) - b.withdrawn
}
