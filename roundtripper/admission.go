package roundtripper

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/internal/state"
	"github.com/holdfast/holdfast/policies"
)

// admissionLayer is the one path on which a request waits for permits, is rejected, and
// releases them. It acquires in the order of its fields, of which any may be nil.
type admissionLayer struct {
	breaker       *breakerAdmitter
	holdOff       *holdOffAdmitter
	rateLimit     *rateLimitAdmitter
	bulkhead      *bulkheadAdmitter
	sendRateLimit *rateLimitAdmitter
	next          sender
	// isContinuation marks the part of the standard stack's admission that is under the attempt layers.
	isContinuation bool
}

// permits are those that can outlast the headers. A zero one is not held.
type permits struct {
	breaker  heldBreakerPermit
	bulkhead bulkheadPermit
	backend  *backend
	inner    *permits // of the layers further down, in an attempt
}

func (p *permits) cancel() {
	p.breaker.release(exchange.Ignored, nil)
	p.bulkhead.release(exchange.Ignored)
	p.releaseBackend(exchange.Ignored)
}

// admission is all that a request holds until its headers.
type admission struct {
	permits
	stall      stallPermit
	throttle   throttlePermit
	admittedAt clock.Instant
}

func (a *admission) cancel() {
	a.throttle.quota.release()
	a.stall.cancel()
	if a.breaker.admitter != nil || a.bulkhead.endpoint != nil {
		a.permits.cancel()
	}
}

func (l *admissionLayer) send(c call, req *http.Request) (o outcome) {
	l.sendInPlace(&c, req, &o)
	return o
}

func (l *admissionLayer) sendInPlace(c *call, req *http.Request, o *outcome) {
	var held admission
	defer held.cancel() // after a rejection or a panic
	c.recorder.enterPhase(phaseQueue)
	err := l.acquire(c, req, &held)
	c.recorder.enterPhase(phaseLayers)
	if err != nil {
		*o = c.reject(req, err)
		return
	}

	if timeout, ok := l.next.(*attemptTimeoutLayer); ok && c.attemptNumber > 0 && timeout.endpoints.isOwnerOf(c.endpoint) {
		timeout.sendInPlace(c, req, o) // which then changes nothing that is read below
	} else {
		*o = l.next.send(*c, req)
	}

	defer closeOnPanic(nil, o.resp)
	// The breaker learns of a failure before the freed permit admits a queued call.
	if l.isContinuation && held.breaker.admitter == nil && c.breakerPermit.admitter != nil && c.breakerPermit.classify(c, o) == exchange.PeerFailure {
		held.breaker.hold(c)
	}
	change := held.breaker.recordHeaders(c, o, held.admittedAt)
	if !l.isContinuation {
		o.class.breaker = breakerClassification{} // another breaker above has a view of its own
	}
	held.stall.recordHeaders(c, o)
	held.bulkhead.recordHeaders(o)
	if o.resp != nil && (held.breaker.admitter != nil || held.bulkhead.endpoint != nil) {
		c.holdUntilBodyEnds(req, o, &held.permits)
	}
	c.reportBreakerChange(req, change)
	l.holdOff.recordHeaders(c, req, o, &held.throttle)
}

// acquire returns the limit that rejects the request, if any.
func (l *admissionLayer) acquire(c *call, req *http.Request, held *admission) (err error) {
	if err = l.breaker.acquire(c, req, held); err != nil {
		return err
	}
	hasWaited, err := l.holdOff.acquire(c, req, &held.throttle)
	if err != nil {
		return err
	}
	if l.rateLimit != nil {
		wasLimited, err := l.rateLimit.acquire(c, req)
		if hasWaited = hasWaited || wasLimited; err != nil {
			return err
		}
	}
	if err = l.acquireBulkhead(c, req, held, hasWaited); err != nil || l.sendRateLimit == nil {
		return err
	}
	if hasWaited, err = l.sendRateLimit.acquireBeforeSend(c, req); err != nil || !hasWaited {
		return err
	}
	held.bulkhead.acquiredAt = 0 // the wait is no latency of the origin
	return l.acquireBulkhead(c, req, held, true)
}

// acquireBulkhead returns with the bulkhead's permit and a valid one of the breaker. After
// a wait it revalidates the latter, which may come from an admissionLayer above.
func (l *admissionLayer) acquireBulkhead(c *call, req *http.Request, held *admission, hasWaited bool) (err error) {
	for {
		if hasWaited && !c.breakerPermit.isValid() {
			if c.breakerPermit.isOpen(c) {
				held.stall.cancel()
				held.bulkhead.release(exchange.Ignored) // the probe may need it
			}
			held.breaker.release(exchange.Ignored, nil)
			if err = c.breakerPermit.admitter.acquire(c, req, held); err != nil {
				return err
			}
		}
		if held.bulkhead.endpoint != nil {
			return nil
		}
		if hasWaited, err = l.bulkhead.acquire(c, req, held); err != nil || !hasWaited {
			return err
		}
	}
}

// maxWaitBeforeRoute is the longest automatic wait while another server could take the call.
const maxWaitBeforeRoute = time.Second

// getQueueTimeout is getMaxWait for an admitter. If it shortens the wait for the next route, a rejection is deferred.
func (c *call) getQueueTimeout(req *http.Request, setting time.Duration) time.Duration {
	timeout := c.getMaxWait(req, setting)
	if c.isDeferred = (c.nextRoute == serverRoute || c.hasOtherBackend) && setting == 0; c.isDeferred {
		return min(timeout, maxWaitBeforeRoute)
	}
	return timeout
}

// trackWaiter adds delta to the calls that Stats shows as queued for e, which may be nil, and
// suspends the timeouts of the attempts above req while it is queued.
func trackWaiter(e *endpoint, req *http.Request, delta int16) {
	if e != nil {
		e.Value.waiterCount.Add(int64(delta))
	}
	if outer, ok := req.Context().Value(attemptKey{}).(*attempt); ok {
		outer.exchange.TrackQueued(delta)
		trackWaiter(nil, outer.exchange.Caller(), delta)
	}
}

// waitInQueue is wait for a permit.
func (c *call) waitInQueue(req *http.Request, duration time.Duration, wake <-chan struct{}) error {
	trackWaiter(c.endpoint, req, 1)
	defer trackWaiter(c.endpoint, req, -1)
	return c.wait(req, duration, wake)
}

// reject fails a request that got no permit. cause is or wraps the limit, which is also named if the call itself has ended.
func (c *call) reject(req *http.Request, cause error) outcome {
	doneErr := c.checkDone(req)
	if errors.Is(doneErr, context.Canceled) {
		return c.failUnsent(req, doneErr)
	}
	if c.endpoint != nil {
		c.endpoint.Value.rejectionCount.Add(1)
	}
	c.reportTimeout(req, doneErr)
	if c.observer != nil {
		limit, _ := errors.AsType[*policies.LimitError](cause)
		emit(c, req, policies.Refused{Call: c.describeCall(req), Limit: limit})
	}
	if doneErr != nil {
		cause = errorChain{doneErr, cause}
	}
	return c.failUnsent(req, cause)
}

// holdUntilBodyEnds moves held to the attempt that watches the response body.
func (c *call) holdUntilBodyEnds(req *http.Request, o *outcome, held *permits) {
	if o.attempt == nil {
		watcher := call{observer: c.observer, recorder: c.recorder, endpoint: c.endpoint, backend: c.backend, attemptNumber: c.attemptNumber}
		o.attempt = newAttempt(&watcher, req, nil, new(exchange.Timeouts))
		o.attempt.exchange.WatchResponse(o.resp)
	}
	a := o.attempt
	a.mu.Lock()
	if a.hasPermits {
		held.inner = new(a.permits)
	}
	a.permits, a.hasPermits, *held = *held, true, permits{}
	hasEnded := a.bodyEnded
	a.mu.Unlock()
	if hasEnded || o.isComplete {
		a.OnBodyEnd(exchange.Complete) // an earlier result takes precedence
	}
}

// OnBodyEnd implements exchange.Listener. It releases under the lock, so that
// whoever sees the body end also sees its permits free.
func (a *attempt) OnBodyEnd(result exchange.BodyResult) {
	var changes []state.Change
	var failure state.Result
	var hasBackendChanged bool
	if result == exchange.PeerFailure && a.isResumingAfterProgress() {
		result = exchange.Ignored
	}
	if result == exchange.PeerFailure {
		failure.Conn, failure.SentAt = a.getConnection()
	}
	a.mu.Lock()
	isUnread := !a.bodyEnded && result == exchange.Unread && a.hasPermits
	if !a.bodyEnded {
		a.bodyEnded, a.bodyResult = true, result
	}
	for held := &a.permits; held != nil && a.hasPermits; held = held.inner {
		if change := held.breaker.release(a.bodyResult, &failure); change != (state.Change{}) {
			changes = append(changes, change)
		}
		held.bulkhead.release(a.bodyResult)
		hasBackendChanged = held.releaseBackend(a.bodyResult) || hasBackendChanged
	}
	a.hasPermits = false
	a.mu.Unlock()

	isUnknown := result != exchange.Complete && a.isFinalSuccess.Load()
	a.countBodyFailure(result)
	c, req := a.call, a.exchange.Caller()
	if c == nil {
		return
	}
	if isUnknown && c.keyHash != 0 && c.backend != nil {
		c.backend.Value.balancer.retainKey(c.keyHash, c.backend)
	}
	if c.recorder.onBodyEnd(result); c.observer != nil {
		defer logPanic()
		for _, change := range changes {
			c.reportBreakerChange(req, change)
		}
		c.reportEjection(req, hasBackendChanged, a.bodyResult)
		if isUnread {
			emit(c, req, policies.BodyNeglected{Call: c.describeCall(req)})
		}
	}
}
