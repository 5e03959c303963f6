package state

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/policies"
)

// Breaker is the circuit breaker of one origin, with a circuit for each failing scope. Its zero value is closed.
type Breaker struct {
	policy     latestPolicy[policies.Breaker]
	generation atomic.Uint64 // rises whenever a circuit opens or closes
	openCount  atomic.Int32
	isCounting atomic.Bool // false while a success that is not slow would change nothing

	mu          sync.Mutex
	origin      circuit
	scopes      scopeMap[circuit] // created on their first failure
	rates       *rateThresholds   // of the origin; nil until there is something to count
	rules       thresholdRules
	lastRunID   uint64
	waiterCount int

	lastFailedConn uint64
	lastFailedAt   clock.Instant
}

// circuit is the state of one scope.
type circuit struct {
	level                     int
	failureCount, passedCount int           // since the last success
	failureLatency            time.Duration // the longest of those failures
	isProbed                  bool          // a probe from this scope has not succeeded
	runID, parentRunID        uint64        // identify its run of failures, and the parent's that passedCount is part of
	generation                uint64        // in which it last opened or closed
	closedAt                  clock.Instant
	open                      *openState // nil while it is closed
}

// chain is the circuits of one request, widest first. One that does not exist is nil.
type chain [levelCount]*circuit

// Ticket is a call's admission. Its result changes only the circuits that have not opened or closed since.
type Ticket struct {
	generation uint64
	// IsProbe is whether a circuit of the call was open.
	IsProbe bool
	// IsSlow is for the holder to note that the headers were slow, until it has the Result.
	IsSlow bool
}

// Result is what one call showed of the origin.
type Result struct {
	Failed, Slow bool
	// Latency is the time that a failure took, or the longest Duration for a timeout.
	Latency time.Duration
	// Conn identifies the connection of a failure that may have failed other streams, which were sent at SentAt.
	Conn   uint64
	SentAt clock.Instant
}

// Change is a move of the widest circuit that moved. The zero Change is none.
type Change struct {
	From, To policies.BreakerState
	Scope    policies.Scope
}

func (c Change) or(other Change) Change {
	if c == (Change{}) {
		return other
	}
	return c
}

// UpdatePolicy applies policy, unless a newer one is in force. It must precede every other method.
func (b *Breaker) UpdatePolicy(policy *Policy[policies.Breaker]) {
	if b.policy.Load() != policy {
		b.applyPolicy(policy)
	}
}

func (b *Breaker) applyPolicy(policy *Policy[policies.Breaker]) {
	if !b.policy.update(policy) {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	p := b.policy.get()
	b.isCounting.Store(true)
	hasNewRules, latestProbe := b.rules != getRules(p), clock.Now().Add(p.MaxOpenFor)
	if b.rules = getRules(p); hasNewRules {
		b.rates = nil
	}
	for _, c := range b.listCircuits() {
		if c.open != nil {
			c.open.advanceProbes(latestProbe)
		} else if hasNewRules {
			c.failureCount, c.passedCount = 0, 0
		}
	}
}

func (b *Breaker) listCircuits() []*circuit {
	return slices.AppendSeq(slices.AppendSeq([]*circuit{&b.origin}, maps.Values(b.scopes.current)), maps.Values(b.scopes.previous))
}

// TryAdmit admits a call, with no lock, unless some circuit is open.
func (b *Breaker) TryAdmit() (Ticket, bool) {
	return Ticket{generation: b.generation.Load()}, b.openCount.Load() == 0
}

// IsCurrent reports whether no circuit has opened or closed since t was issued.
func (b *Breaker) IsCurrent(t Ticket) bool { return b.generation.Load() == t.generation }

// IsOpen reports whether one of scopes is open.
func (b *Breaker) IsOpen(scopes Scopes) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.findChain(scopes).findOpen() != nil
}

// State returns the state and scope of the widest circuit that is not closed, and how many are not.
func (b *Breaker) State() (state policies.BreakerState, scope policies.Scope, openCount int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	open := slices.DeleteFunc(b.listCircuits(), func(c *circuit) bool { return c.open == nil || c.open.isExpired(clock.Now(), b.policy.get()) })
	if len(open) == 0 {
		return policies.BreakerClosed, "", 0
	}
	widest := slices.MinFunc(open, func(a, b *circuit) int { return a.level - b.level })
	return widest.getState(), scopeNames[widest.level], len(open)
}

func (b *Breaker) findChain(scopes Scopes) chain {
	found := chain{&b.origin}
	for level := 1; level < scopes.getDepth(); level++ {
		found[level] = b.scopes.find(scopes.getID(level))
	}
	return found
}

func (ch chain) findOpen() *circuit {
	for _, c := range ch {
		if c != nil && c.open != nil {
			return c
		}
	}
	return nil
}

func (b *Breaker) getOrCreate(ch *chain, scopes Scopes, level, capacity int) *circuit {
	if ch[level] == nil {
		var evicted map[uint64]*circuit
		ch[level], evicted = b.scopes.add(scopes.getID(level), capacity)
		ch[level].level = level
		b.isCounting.Store(true)
		for _, c := range evicted {
			if c.open != nil {
				b.close(c)
			}
		}
	}
	return ch[level]
}

// Record takes the result of a call. capacity bounds the scopes that are kept, to twice its value.
func (b *Breaker) Record(scopes Scopes, t Ticket, r Result, capacity int) (change Change) {
	if !r.Failed && !r.Slow && !b.isCounting.Load() {
		return change
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if r.Conn != 0 && !t.IsProbe {
		if r.Conn == b.lastFailedConn && r.SentAt <= b.lastFailedAt {
			return change // the streams of one lost connection are one failure
		}
		b.lastFailedConn, b.lastFailedAt = r.Conn, clock.Now()
	}
	p, ch := b.policy.get(), b.findChain(scopes)
	if b.origin.open == nil && t.generation >= b.origin.generation && (p.FailureRate > 0 || p.SlowCall > 0) {
		if b.rates == nil {
			b.rates = newRateThresholds(b.rules)
		}
		if b.rates.isExceededBy(r) {
			change = b.open(&b.origin)
			b.origin.open.isOpenedByRate = true
			return change
		}
	}
	if r.Failed {
		return b.recordFailure(&ch, scopes, t, r, capacity)
	}
	for level, c := range ch {
		if c != nil {
			change = change.or(b.recordSuccess(c, t, r))
			if level > originLevel && c.open == nil && c.failureCount == 0 && c.generation <= t.generation {
				b.scopes.remove(scopes.getID(level))
			}
		}
	}
	b.isCounting.Store(b.scopes.len() > 0 || b.origin.open != nil || b.origin.failureCount > 0 || p.FailureRate > 0 || p.SlowCall > 0)
	return change
}

func (b *Breaker) recordSuccess(c *circuit, t Ticket, r Result) Change {
	switch isStale := t.generation < c.generation; {
	case c.open == nil:
		c.failureCount, c.passedCount, c.failureLatency, c.isProbed, c.runID = 0, 0, 0, false, 0
		return Change{}
	case isStale && !r.Slow && c.hasTimedOut() && !c.open.isOpenedByRate:
		// The origin's queue is draining. A probe would take a whole timeout to show that.
	case isStale && !r.Slow:
		c.open.staleSuccessCount++
		return Change{}
	case isStale:
		return Change{}
	case r.Slow:
		return c.recordFailedProbe()
	}
	return b.recordSuccessfulProbe(c)
}

func (b *Breaker) recordFailure(ch *chain, scopes Scopes, t Ticket, r Result, capacity int) (change Change) {
	if slices.ContainsFunc(ch[:], func(c *circuit) bool { return c != nil && c.open == nil && t.generation < c.generation }) {
		return change // it predates a recovery
	}
	b.isCounting.Store(true)
	threshold := b.policy.get().Failures
	c, weight := b.getOrCreate(ch, scopes, scopes.getDepth()-1, capacity), 1
	for {
		c.failureCount, c.failureLatency = c.failureCount+weight, max(c.failureLatency, r.Latency)
		switch {
		case c.open != nil && t.generation >= c.generation:
			change = c.recordFailedProbe().or(change)
		case c.open == nil && c.failureCount >= threshold:
			change = b.open(c)
		}
		if c.level == originLevel {
			return change
		}
		parent := b.getOrCreate(ch, scopes, c.level-1, capacity)
		owner := parent
		if c.level == credentialLevel {
			owner = &b.origin // its parent differs from one request to the next
		}
		if owner.runID == 0 {
			b.lastRunID++
			owner.runID = b.lastRunID
		}
		c, weight = parent, c.passFailures(owner.runID, weight, threshold)
	}
}

// passFailures returns how many of count new failures apply to the parent of c. A child passes
// only part of threshold, so that a parent opens only when several children fail.
func (c *circuit) passFailures(parentRunID uint64, count, threshold int) int {
	limit := threshold - threshold/2
	switch {
	case c.level == sharedRouteLevel:
		limit = max(threshold-1, 1) // the credentials have applied their own limit
	case c.level == pathLevel && c.open == nil:
		limit = 1 // the retries of one call are no evidence about its route
	case c.level == pathLevel:
		count = limit
	}
	if c.level != pathLevel && c.open == nil && c.parentRunID != parentRunID {
		c.passedCount = 0 // a success elsewhere has reset the parent
	}
	count = max(min(count, limit-c.passedCount), 0)
	c.passedCount, c.parentRunID = c.passedCount+count, parentRunID
	return count
}
