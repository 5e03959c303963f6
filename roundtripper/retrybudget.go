package roundtripper

import (
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/state"
	"github.com/holdfast/holdfast/policies"
)

// retryToken is what the current attempt of a call has taken from a retry budget.
type retryToken struct {
	owner       *endpoint // of the budget, looked up after each failure
	isWithdrawn bool
	reservation state.TokenReservation // set until deposits cover the token
}

func (t *retryToken) isReserved() bool { return t.reservation != state.TokenReservation{} }

// depositBudget credits a success. known is the call's endpoint, or nil.
func (l *retryLayer) depositBudget(known *endpoint, req *http.Request) {
	if e := l.endpoints.find(known, req, l.policy.Key); e != nil {
		e.Value.successCount.Add(1)
		e.Value.budget.Deposit(&l.policy.Budget)
	}
}

func (r *retryLoop) withdrawBudget(o *outcome) bool {
	t := &r.token
	if t.isWithdrawn = false; o.isHeldOff || o.isInconclusive && o.delivery == notSent || r.isFailover && o.classify(r.call.rules) == policies.Throttled {
		return true // a shared pause, the connection pool or the number of endpoints bounds these retries
	}
	e, policy := &t.owner.Value, &r.layer.policy.Budget
	if t.isWithdrawn = e.budget.Withdraw(policy); t.isWithdrawn || o.isInconclusive {
		return true // an empty budget must not fail a call that may only be slow
	}
	t.reservation = e.budget.Reserve(policy, e.stalls.PendingCount())
	return t.isReserved()
}

func (r *retryLoop) refundBudget() {
	t := &r.token
	if t.isReserved() {
		t.owner.Value.budget.CancelReservation()
	} else if t.isWithdrawn {
		t.owner.Value.budget.Refund(&r.layer.policy.Budget)
	}
	*t = retryToken{owner: t.owner}
}

// awaitToken waits until deposits cover a reserved token, for at most Retry.MaxDelay.
func (r *retryLoop) awaitToken() bool {
	const pollInterval = 100 * time.Millisecond
	t, policy := &r.token, &r.layer.policy
	if !t.isReserved() {
		return true
	}
	e, end := &t.owner.Value, clock.Now().Add(min(policy.MaxDelay, r.call.getTimeLeft(r.req)/2))
	for !e.budget.ConfirmReservation(&policy.Budget, t.reservation) {
		timeLeft := end.Sub(clock.Now())
		if timeLeft <= 0 || e.stalls.PendingCount() == 0 || r.call.wait(r.req, min(timeLeft, pollInterval), nil) != nil {
			return false
		}
	}
	*t = retryToken{owner: t.owner, isWithdrawn: true}
	return true
}
