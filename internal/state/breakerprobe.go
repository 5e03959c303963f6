package state

import (
	"math/rand/v2"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/policies"
)

const (
	// maxGraceWaiters bounds the goroutines that the open circuits of one origin hold.
	maxGraceWaiters = 5000
	// graceProbeInterval spaces the probes from scopes without a failure, during the grace.
	graceProbeInterval = 100 * time.Millisecond
	// minProbesInGrace caps the interval, so that a recovery near the end of the grace is found within it.
	minProbesInGrace = 12
	// An open circuit closes after no call for this long beyond MaxOpenFor.
	maxIdleTime = time.Minute
	// maxRepeatProbes bounds the extra probes of one opening for paths that are requested again.
	maxRepeatProbes = 256
	// A probe that outlasts this, and slowProbeFactor times the failures, shows that the failure mode has ended.
	minSlowProbe    = 2 * time.Second
	slowProbeFactor = 4
)

// openState is the part of a circuit that exists while it is open. Probes are admitted
// by the clock, so one that hangs or ends without a result cannot block the next.
type openState struct {
	openedAt, requestedAt clock.Instant
	recheckUntil          clock.Instant // a grace for the first calls after an idle period, until a probe fails
	probeAt               probeSchedule
	interval              time.Duration
	isHalfOpen            bool
	isOpenedByRate        bool          // then the absence of a failure says nothing about a scope
	pendingSince          clock.Instant // of the oldest probe since the last result, or zero
	successCount          int
	staleSuccessCount     int // of calls that were in flight when it opened
	repeatProbeCount      int
	progress              chan struct{} // closed by a successful probe; nil while no call waits
}

// Request is a call that finds some circuit open.
type Request struct {
	Scopes Scopes
	// IsNew is whether this is the first Admit of the call.
	IsNew          bool
	Now, WaitUntil clock.Instant
	// Capacity is as in Record.
	Capacity int
}

// Decision is the result of Admit.
type Decision struct {
	Admitted bool
	Ticket   Ticket
	Change   Change
	// Scope is the widest open one.
	Scope policies.Scope
	// Progress is set if the call may wait for it or for Until. It must then call Leave, and Admit again.
	Progress <-chan struct{}
	Until    clock.Instant
	// ProbeAt is when the call could next be a probe.
	ProbeAt clock.Instant
}

// Admit decides by the widest open circuit of the call.
func (b *Breaker) Admit(r Request) (d Decision) {
	b.mu.Lock()
	defer b.mu.Unlock()
	p, ch := b.policy.get(), b.findChain(r.Scopes)
	c := ch.findOpen()
	for ; c != nil && (r.Now >= c.getSlowProbeTime() || c.open.isExpired(r.Now, p)); c = ch.findOpen() {
		d.Change = d.Change.or(b.close(c))
	}
	if d.Ticket.generation = b.generation.Load(); c == nil {
		d.Admitted = true
		return d
	}
	ch.markRequested(r.Now, p)
	open, level, graceEnd := c.open, r.Scopes.findHealthyLevel(c.level, ch.isHealthy), ch.getGraceEnd(c, p)
	if open.isOpenedByRate {
		level = levelCount
	}
	d.Scope, d.ProbeAt = scopeNames[c.level], open.probeAt[level]
	// In a partial outage the failing paths recur. Probing each once leaves the schedule to the healthy ones.
	isRepeat := level == pathLevel && r.IsNew && ch[pathLevel] != nil && open.repeatProbeCount < maxRepeatProbes
	if level == pathLevel {
		b.getOrCreate(&ch, r.Scopes, pathLevel, r.Capacity)
	}
	switch waitEnd := min(graceEnd, r.WaitUntil); {
	case isRepeat || r.Now >= d.ProbeAt:
		if isRepeat {
			open.repeatProbeCount++
		} else {
			open.scheduleProbe(level, r.Now, graceEnd, p)
		}
		ch.markProbed(r.Now)
		d.Admitted, d.Ticket.IsProbe, d.Change = true, true, d.Change.or(c.setHalfOpen(true))
	case r.Now >= waitEnd || b.waiterCount >= maxGraceWaiters:
	case !open.isHalfOpen && d.ProbeAt >= waitEnd:
		// Nothing can close the circuit in the time that the call has.
	default:
		if open.progress == nil {
			open.progress = make(chan struct{})
		}
		b.waiterCount++
		d.Progress, d.Until = open.progress, min(d.ProbeAt, graceEnd, c.getSlowProbeTime())
	}
	return d
}

// Leave ends a wait that Admit permitted.
func (b *Breaker) Leave() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.waiterCount--
}

// Cancel ends a probe that has no result.
func (b *Breaker) Cancel(scopes Scopes) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, c := range b.findChain(scopes) {
		if c != nil && c.open != nil {
			c.open.pendingSince = 0
		}
	}
}

func (ch chain) isHealthy(level int) bool {
	c := ch[level]
	return c == nil || c.failureCount == 0 && c.open == nil && !c.isProbed
}

// isExpired reports a circuit that has had no call for so long that its failures are outdated.
func (o *openState) isExpired(now clock.Instant, p *policies.Breaker) bool {
	return now.Sub(o.requestedAt)-maxIdleTime > p.MaxOpenFor
}

func (ch chain) markRequested(now clock.Instant, p *policies.Breaker) {
	for _, c := range ch {
		if c != nil && c.open != nil {
			if now.Sub(c.open.requestedAt) > p.MaxOpenFor && p.Grace > 0 {
				c.open.recheckUntil = now.Add(p.Grace)
			}
			c.open.requestedAt = now
		}
	}
}

func (ch chain) markProbed(now clock.Instant) {
	for _, c := range ch {
		if c != nil {
			if c.isProbed = true; c.open != nil && c.open.pendingSince == 0 {
				c.open.pendingSince = now
			}
		}
	}
}

// getGraceEnd counts from the recovery of a wider scope, if that is later: until then c had no probes of its own.
func (ch chain) getGraceEnd(c *circuit, p *policies.Breaker) clock.Instant {
	start := c.open.openedAt
	for _, wider := range ch[:c.level] {
		if wider != nil {
			start = max(start, wider.closedAt)
		}
	}
	end := max(start.Add(max(p.Grace, 0)), c.open.recheckUntil)
	if pending := c.open.pendingSince; pending != 0 && pending < end && c.getSlowProbeTime() == pending.Add(minSlowProbe) {
		return max(end, c.getSlowProbeTime()) // that probe is about to decide
	}
	return end
}

func (c *circuit) hasTimedOut() bool { return c.failureLatency > time.Hour }

// getSlowProbeTime returns when a pending probe closes c, so that calls need not wait for a slow response.
func (c *circuit) getSlowProbeTime() clock.Instant {
	if c.open.pendingSince == 0 || c.hasTimedOut() {
		return clock.Never
	}
	return c.open.pendingSince.Add(max(minSlowProbe, slowProbeFactor*c.failureLatency))
}

func (o *openState) scheduleProbe(level int, now, graceEnd clock.Instant, p *policies.Breaker) {
	isInGrace := now < graceEnd
	switch {
	case isInGrace && level < levelCount:
		o.probeAt.postpone(level, now, now.Add(min(graceProbeInterval, p.OpenFor)))
		return
	case o.successCount > 0:
	case isInGrace && o.staleSuccessCount > 0:
		// Errors arrive sooner than successes, so a burst can open the circuit of an origin
		// that mostly works. A few failed probes must not then use up the grace.
		o.staleSuccessCount--
	case isInGrace:
		o.interval += min(o.interval, max(min(p.MaxOpenFor, p.Grace/minProbesInGrace)-o.interval, 0))
	default:
		o.interval += min(o.interval, p.MaxOpenFor-o.interval)
	}
	o.probeAt.postpone(level, now, addWithJitter(now, o.interval))
}

func addWithJitter(now clock.Instant, interval time.Duration) clock.Instant {
	fifth := interval / 5
	return now.Add(interval - fifth).Add(rand.N(2*fifth + 1))
}

func (o *openState) advanceProbes(latest clock.Instant) {
	for level := range o.probeAt {
		o.probeAt[level] = min(o.probeAt[level], latest)
	}
}

func (o *openState) wakeWaiters() {
	if o.progress != nil {
		close(o.progress)
		o.progress = nil
	}
}

func (b *Breaker) open(c *circuit) Change {
	p, now := b.policy.get(), clock.Now()
	c.open, c.generation = &openState{openedAt: now, requestedAt: now, interval: p.OpenFor}, b.generation.Add(1)
	next := addWithJitter(now, p.OpenFor)
	for level := range c.open.probeAt {
		if level == levelCount || p.Grace <= 0 { // in a grace, a scope without a failure may probe immediately
			c.open.probeAt[level] = next
		}
	}
	if c.level == originLevel {
		if b.rates = nil; p.SlowCall > 0 {
			c.failureLatency = time.Duration(clock.Never) // a slow probe is a failure
		}
	}
	b.openCount.Add(1)
	b.isCounting.Store(true)
	return Change{policies.BreakerClosed, policies.BreakerOpen, scopeNames[c.level]}
}

func (b *Breaker) close(c *circuit) Change {
	change := Change{c.getState(), policies.BreakerClosed, scopeNames[c.level]}
	c.open.wakeWaiters()
	*c = circuit{level: c.level, generation: b.generation.Add(1), closedAt: clock.Now()}
	b.openCount.Add(-1)
	return change
}

func (b *Breaker) recordSuccessfulProbe(c *circuit) Change {
	if c.open.successCount++; c.open.successCount >= b.policy.get().Successes {
		return b.close(c)
	}
	c.open.pendingSince = 0
	c.open.advanceProbes(clock.Now())
	c.open.wakeWaiters()
	return c.setHalfOpen(true)
}

func (c *circuit) recordFailedProbe() Change {
	if c.open.successCount, c.open.pendingSince = 0, 0; c.open.recheckUntil != 0 {
		c.open.recheckUntil = 0
		c.open.wakeWaiters()
	}
	return c.setHalfOpen(false)
}

func (c *circuit) setHalfOpen(isHalfOpen bool) Change {
	if c.open.isHalfOpen == isHalfOpen {
		return Change{}
	}
	from := c.getState()
	c.open.isHalfOpen = isHalfOpen
	return Change{from, c.getState(), scopeNames[c.level]}
}

func (c *circuit) getState() policies.BreakerState {
	switch {
	case c.open == nil:
		return policies.BreakerClosed
	case c.open.isHalfOpen:
		return policies.BreakerHalfOpen
	}
	return policies.BreakerOpen
}
