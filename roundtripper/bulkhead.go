package roundtripper

import (
	"cmp"
	"fmt"
	"math"
	"net/http"
	"strconv"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/internal/state"
	"github.com/holdfast/holdfast/policies"
)

// Bulkhead returns a layer that limits the calls in flight to each origin, and rejects
// those that cannot wait with [policies.ErrBulkheadFull]. A call holds its permit until
// its body ends or is closed, its context ends, or the body has not been read for
// Timeouts.BodyIdle (a minute, where that does not apply).
func Bulkhead(p policies.Bulkhead) Layer {
	p = mustValidate(policies.Config{Bulkhead: p}).Bulkhead
	return newLayer(func(next sender) sender {
		return &admissionLayer{bulkhead: newBulkhead(p, 0, new(endpointTable)), next: next}
	})
}

type bulkheadAdmitter struct {
	policy                        state.Policy[policies.Bulkhead]
	errQueueFull, errQueueTimeout *policies.LimitError
	errStalled                    scopedLimits // nil with an explicit MaxConcurrent
	endpoints                     *endpointTable
}

// maxAutomaticConcurrency is the limit while an origin responds.
const maxAutomaticConcurrency = 10_000

func newBulkhead(p policies.Bulkhead, version uint64, endpoints *endpointTable) *bulkheadAdmitter {
	if p.Disabled {
		p.MaxConcurrent, p.Adaptive, p.Key = math.MaxInt32, false, nil // Stats still counts the calls in flight
	}
	var errStalled scopedLimits
	if p.MaxConcurrent == 0 {
		p.MaxConcurrent = maxAutomaticConcurrency
		errStalled = newScopedLimits(newLimit(policies.ErrBulkheadFull, "Bulkhead.MaxConcurrent", "automatic",
			fmt.Sprint(state.StallCount, " calls have had no response")), p.Key)
	}
	newError := func(setting string) *policies.LimitError {
		return withScope(newLimit(policies.ErrBulkheadFull, "Bulkhead.MaxConcurrent", p.MaxConcurrent, setting, "a call counts until its response body is closed"), policies.ScopeOrigin, p.Key)
	}
	maxQueue := "Off"
	if p.MaxQueue > 0 {
		maxQueue = strconv.Itoa(p.MaxQueue)
	}
	return &bulkheadAdmitter{
		state.Policy[policies.Bulkhead]{Settings: p, Version: version},
		newError("Bulkhead.MaxQueue = " + maxQueue), newError("Bulkhead.MaxWait = " + formatMaxWait(p.MaxWait)), errStalled, endpoints,
	}
}

func (b *bulkheadAdmitter) acquire(c *call, req *http.Request, held *admission) (hasWaited bool, err error) {
	if b == nil {
		return false, nil
	}
	policy := &b.policy.Settings
	e := b.endpoints.get(c.endpoint, req, policy.Key)
	for !e.Pin() { // it has just been evicted
		e = b.endpoints.add(e.Value.key)
	}
	e.Value.concurrency.UpdatePolicy(&b.policy)
	if b.errStalled != nil {
		if c.loadScopes(req); policy.Key == nil {
			held.stall.scopes = c.scopes
		}
		if e.Value.stalls.TryEnter() {
			held.stall.endpoint, held.stall.ticket = &e.Value, state.StallTicket{}
		} else {
			hasWaited, err = b.waitWhileStalled(c, req, e, &held.stall)
		}
	}
	if err == nil && !e.Value.concurrency.TryAcquire() {
		hasWaited, err = true, b.waitForPermit(c, req, e)
	}
	if err != nil {
		held.stall.cancel()
		e.Unpin()
		return true, err
	}
	if c.endpoint == nil {
		held.stall.since = clock.Now()
	}
	if held.bulkhead.endpoint = e; policy.Adaptive {
		held.bulkhead.acquiredAt = clock.Now()
	}
	return hasWaited, nil
}

func (b *bulkheadAdmitter) waitForPermit(c *call, req *http.Request, e *endpoint) error {
	// A permit that comes too late for a response would be spent on a timeout.
	timeLeft, latency := max(c.getTimeLeft(req), 0), cmp.Or(c.endpoint, e).Value.meanLatency.Get()
	waiter, ok := e.Value.concurrency.Enqueue()
	if !ok {
		return b.errQueueFull
	}
	trackWaiter(e, req, 1)
	doneErr := c.wait(req, min(c.getMaxWait(req, b.policy.Settings.MaxWait), max(timeLeft-latency-latency/4, timeLeft/10)), waiter.Granted)
	trackWaiter(e, req, -1)
	isGranted := e.Value.concurrency.Dequeue(waiter)
	if isGranted && doneErr == nil {
		return nil
	}
	if isGranted {
		e.Value.concurrency.Release(state.Sample{})
	}
	return b.errQueueTimeout
}

type bulkheadPermit struct {
	endpoint   *endpoint
	acquiredAt clock.Instant // zero unless the duration is a sample for an adaptive limit
}

// recordHeaders releases p after an error. Fast failures would make the origin seem fast.
func (p *bulkheadPermit) recordHeaders(o *outcome) {
	if p.acquiredAt != 0 && !o.isTimeoutAfterSend() && o.classify(nil) != policies.Success {
		p.acquiredAt = 0
	}
	if o.resp == nil {
		p.release(exchange.PeerFailure)
	}
}

func (p *bulkheadPermit) release(result exchange.BodyResult) {
	if p.endpoint == nil {
		return
	}
	if result == exchange.Ignored || result == exchange.Unread {
		p.acquiredAt = 0
	}
	p.endpoint.Value.concurrency.Release(state.Sample{AcquiredAt: p.acquiredAt, Failed: result == exchange.PeerFailure})
	p.endpoint.Unpin()
	*p = bulkheadPermit{}
}
