package roundtripper

import (
	"errors"
	"fmt"
	"math"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/internal/state"
	"github.com/holdfast/holdfast/policies"
)

// Breaker returns a layer that rejects calls to a [policies.Scope] that keeps failing, with
// [policies.ErrBreakerOpen], and probes it until it recovers. A success is recorded
// when its body ends; a failure, and any probe, at its headers.
func Breaker(p policies.Breaker) Layer {
	p = mustValidate(policies.Config{Breaker: p}).Breaker
	return newLayer(func(next sender) sender {
		return &admissionLayer{breaker: newBreaker(p, 0, new(endpointTable), nil), next: next}
	})
}

type breakerAdmitter struct {
	policy    state.Policy[policies.Breaker]
	errOpen   scopedLimits
	endpoints *endpointTable
	forced    *forcedStates // nil outside the standard stack
}

func newBreaker(p policies.Breaker, version uint64, endpoints *endpointTable, forced *forcedStates) *breakerAdmitter {
	errOpen := newLimit(policies.ErrBreakerOpen, "Breaker.Failures", p.Failures)
	if p.FailureRate > 0 {
		errOpen.With = append(errOpen.With, fmt.Sprint("Breaker.FailureRate = ", p.FailureRate))
	}
	if p.SlowCall > 0 {
		errOpen.With = append(errOpen.With, fmt.Sprint("Breaker.SlowCall = ", p.SlowCall))
	}
	return &breakerAdmitter{state.Policy[policies.Breaker]{Settings: p, Version: version}, newScopedLimits(errOpen, p.Key), endpoints, forced}
}

// acquire admits the call, makes it a probe, holds it during the grace, or rejects it.
func (b *breakerAdmitter) acquire(c *call, req *http.Request, held *admission) error {
	if b == nil {
		return nil
	}
	var forced policies.BreakerState
	if c.endpoint != nil {
		forced = b.forced.get(&c.endpoint.Value)
	}
	switch policy := &b.policy.Settings; {
	case forced == policies.BreakerOpen:
		return errForcedOpen
	case forced == policies.BreakerClosed || policy.Disabled:
		c.breakerPermit = breakerPermit{}
		return nil
	}
	e := b.endpoints.get(c.endpoint, req, b.policy.Settings.Key)
	breaker := &e.Value.breaker
	breaker.UpdatePolicy(&b.policy)
	c.loadScopes(req)
	ticket, isAdmitted := breaker.TryAdmit()
	if !isAdmitted {
		var err error
		if ticket, err = b.waitForProbe(c, req, e); err != nil {
			return err
		}
	}
	if b.forced == nil {
		held.admittedAt = clock.Now()
	}
	c.breakerPermit, c.measuresLatency = breakerPermit{b, e, ticket}, c.measuresLatency || b.policy.Settings.SlowCall > 0
	held.breaker.hold(c)
	return nil
}

func (b *breakerAdmitter) waitForProbe(c *call, req *http.Request, e *endpoint) (state.Ticket, error) {
	breaker := &e.Value.breaker
	request := state.Request{Scopes: b.getScopes(c), IsNew: c.attemptNumber <= 1 && c.breakerPermit.admitter != b, Capacity: b.endpoints.getScopeCapacity()}
	for doneErr := error(nil); ; request.IsNew = false {
		request.Now = clock.Now()
		request.WaitUntil = request.Now.Add(c.getTimeLeft(req))
		decision := breaker.Admit(request)
		e.MarkUsedUntil(decision.ProbeAt)
		if decision.Progress == nil {
			c.reportBreakerChange(req, b.nameScope(decision.Change))
			if decision.Admitted {
				return decision.Ticket, nil
			}
			return state.Ticket{}, b.errOpen[decision.Scope]
		}
		// A retry wakes later, so that the probe is a call with attempts to spare.
		delay := time.Duration(max(c.attemptNumber-1, 0)) * time.Millisecond
		if c.isDeferred = c.hasAlternative(); !c.isDeferred {
			doneErr = c.waitInQueue(req, decision.Until.Add(delay).Sub(request.Now), decision.Progress)
		}
		breaker.Leave()
		if c.reportBreakerChange(req, b.nameScope(decision.Change)); c.isDeferred || doneErr != nil {
			return state.Ticket{}, b.errOpen[decision.Scope]
		}
	}
}

// breakerPermit is a call's admission by a breaker. The zero permit is none.
type breakerPermit struct {
	admitter *breakerAdmitter
	endpoint *endpoint
	ticket   state.Ticket
}

// heldBreakerPermit is a permit that awaits its result.
type heldBreakerPermit struct {
	breakerPermit
	scopes state.Scopes
}

func (p *heldBreakerPermit) hold(c *call) {
	p.breakerPermit, p.scopes = c.breakerPermit, c.breakerPermit.admitter.getScopes(c)
}

// getScopes returns the scopes of c, unless an explicit Key replaces them.
func (b *breakerAdmitter) getScopes(c *call) state.Scopes {
	if b.policy.Settings.Key != nil {
		return state.Scopes{}
	}
	return c.scopes
}

func (p *breakerPermit) isValid() bool {
	return p.admitter == nil || p.endpoint.Value.breaker.IsCurrent(p.ticket)
}

func (p *breakerPermit) isOpen(c *call) bool {
	return p.endpoint.Value.breaker.IsOpen(p.admitter.getScopes(c))
}

// breakerClassification caches the breaker's view of an outcome, for the admission above the attempt layers.
type breakerClassification struct {
	result              exchange.BodyResult
	isKnown, isRecorded bool
}

func (p *breakerPermit) classify(c *call, o *outcome) exchange.BodyResult {
	cached := &o.class.breaker
	if cached.isKnown {
		return cached.result
	}
	classifier := p.admitter.policy.Settings.Classify
	switch class := o.classifyWith(classifier); {
	case classifier == nil && class != policies.Success && o.classify(c.rules) == policies.Throttled:
	case o.err != nil && !c.isLastAttempt && c.attemptNumber == 1 && errors.Is(o.err, policies.ErrConnectTimeout):
		// The dial continues, and the retry receives its connection if it was only slow.
	case o.isInconclusive:
	case class == policies.Success, o.resp != nil && o.resp.StatusCode == http.StatusRequestTimeout:
		cached.result = exchange.Complete
	case c.isInterruptedAfterProgress(o):
	case class == policies.Transient, class == policies.Permanent && o.resp != nil:
		cached.result = exchange.PeerFailure
	}
	cached.isKnown = true
	return cached.result
}

// recordHeaders releases p, unless the result depends on the body. admittedAt is
// set for a standalone breaker, under which a call may make several attempts.
func (p *heldBreakerPermit) recordHeaders(c *call, o *outcome, admittedAt clock.Instant) state.Change {
	if p.admitter == nil || o.class.breaker.isRecorded {
		return p.release(exchange.Ignored, nil)
	}
	result, policy := exchange.Complete, &p.admitter.policy.Settings
	if policy.Classify != nil || !o.isSuccessStatus() {
		result = p.classify(c, o)
	}
	p.ticket.IsSlow, o.class.breaker.isRecorded = policy.SlowCall > 0 && o.latency >= policy.SlowCall, true
	// A download that keeps making progress must not open the breaker that it needs.
	if result == exchange.Complete && o.resp != nil && !p.ticket.IsProbe && !c.isResuming {
		return state.Change{}
	}
	if result != exchange.PeerFailure {
		return p.release(result, nil)
	}
	failure := state.Result{Latency: o.latency}
	switch {
	case o.err != nil && o.err.Timeout():
		failure.Latency = math.MaxInt64
	case admittedAt != 0:
		failure.Latency = clock.Now().Sub(admittedAt)
	}
	if o.err != nil && !o.err.Timeout() && o.attempt != nil {
		failure.Conn, failure.SentAt = o.attempt.getConnection()
	}
	return p.release(result, &failure)
}

// release records result. details may be nil.
func (p *heldBreakerPermit) release(result exchange.BodyResult, details *state.Result) (change state.Change) {
	switch {
	case p.admitter == nil:
		return change
	case result == exchange.Complete || result == exchange.PeerFailure:
		r := state.Result{}
		if details != nil && result == exchange.PeerFailure {
			r = *details
		}
		r.Failed, r.Slow = result == exchange.PeerFailure, p.ticket.IsSlow
		change = p.endpoint.Value.breaker.Record(p.scopes, p.ticket, r, p.admitter.endpoints.getScopeCapacity())
		change = p.admitter.nameScope(change)
	case p.ticket.IsProbe:
		p.endpoint.Value.breaker.Cancel(p.scopes)
	}
	p.admitter = nil
	return change
}

func (b *breakerAdmitter) nameScope(change state.Change) state.Change {
	if change.Scope != "" {
		change.Scope = b.errOpen[change.Scope].Scope
	}
	return change
}

func (c *call) reportBreakerChange(req *http.Request, change state.Change) {
	if change != (state.Change{}) {
		emit(c, req, policies.BreakerChanged{Call: c.describeCall(req), From: change.From, To: change.To, Scope: change.Scope})
	}
}
