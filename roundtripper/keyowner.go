package roundtripper

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/state"
)

// keyRetention is how long an endpoint owns an idempotency key after a failure, as long as servers commonly keep one.
const keyRetention = 24 * time.Hour

// keyOwner sends all calls with one idempotency key, such as an SDK's retries, to the endpoint that can deduplicate them.
type keyOwner struct {
	backend atomic.Pointer[state.Backend[target]] // set while a send is in flight or may have been processed

	mu         sync.Mutex
	claimCount int
}

func (b *balancer) getKeyOwner(keyHash uint64) *state.Entry[keyOwner] {
	if owner := b.keyOwners.Find(keyHash); owner != nil {
		return owner
	}
	return b.keyOwners.Add(keyHash, func(*keyOwner) {})
}

// pinKeyOwner returns nil unless another call could have the same key, and must then use the same endpoint.
// The pin keeps the owner from eviction during the send.
func (r *retryLoop) pinKeyOwner() *state.Entry[keyOwner] {
	c := &r.call
	if c.keyHash = 0; c.keySource != keyFromCaller || c.isIdempotent(r.req) || !c.hasIdempotencyKey(r.req) {
		return nil
	}
	for c.keyHash = c.hashIdempotencyKey(r.req); ; {
		if owner := c.balancer.getKeyOwner(c.keyHash); owner.Pin() {
			return owner
		}
	}
}

// retainKey follows a response body that did not complete, whose key may have been evicted since the headers.
func (b *balancer) retainKey(keyHash uint64, sentTo *backend) {
	owner := b.getKeyOwner(keyHash)
	owner.Value.claim(func() state.Choice[target] { return state.Choice[target]{Backend: sentTo} })
	owner.RetainUntil(clock.Now().Add(keyRetention))
}

// claim makes the backend that pick returns the owner. A send that may have been processed never releases its claim.
func (k *keyOwner) claim(pick func() state.Choice[target]) state.Choice[target] {
	k.mu.Lock()
	defer k.mu.Unlock()
	choice := pick()
	k.claimCount++
	k.backend.CompareAndSwap(nil, choice.Backend)
	return choice
}

func (k *keyOwner) release() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.claimCount--; k.claimCount == 0 {
		k.backend.Store(nil)
	}
}

// recordKeyOwner follows a send under a claim.
func (r *retryLoop) recordKeyOwner(owner *state.Entry[keyOwner], o *outcome) {
	owner.MarkUsedUntil(clock.Now())
	switch {
	case o.history.maybeProcessedCount == r.call.history.maybeProcessedCount:
		owner.Value.release()
	case o.isUnknown():
		owner.RetainUntil(clock.Now().Add(keyRetention))
	}
}
