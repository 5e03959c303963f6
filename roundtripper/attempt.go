package roundtripper

import (
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/internal/sentinel"
	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

// attempt is one RoundTrip of a transport or third-party layer. That layer finds it in the
// context, and the layers under it resume the call from it.
type attempt struct {
	exchange exchange.Exchange
	basics   callBasics
	call     *call             // nil if basics is all of it that matters, which keeps the attempt a size class smaller
	adapter  *transportAdapter // nil if only the response body is watched

	download atomic.Pointer[resumableBody] // of which the response body is a range, if any

	mu                                sync.Mutex
	inner                             *innerResult // nil unless the call was resumed
	permits                           permits
	resends                           resendLimiter
	bodyResult                        exchange.BodyResult
	isFinished, hasPermits, bodyEnded bool

	isFinalSuccess atomic.Bool // the caller received this response
}

// innerResult is what the layers under a third-party layer have done so far.
type innerResult struct {
	outcome         // the last; its history covers all
	activeCount int // a third-party layer may call next concurrently
}

type attemptKey struct{}

func newAttempt(c *call, req *http.Request, adapter *transportAdapter, timeouts *exchange.Timeouts) *attempt {
	a := new(attempt)
	a.basics = c.callBasics
	a.adapter = adapter
	// A later layer recomputes the scopes. Only one that is known to be there waits, and so revalidates the breaker's permit.
	if c.observer != nil || c.callDetails != (callDetails{}) || adapter != nil && (adapter.inner != nil || c.service == nil && c.breakerPermit.admitter != nil) {
		a.call = new(*c)
	}
	timeouts.Total, timeouts.HeaderDeadline, timeouts.IsOnlyBeforeSend = c.total.at, c.headerDeadline.at, c.headerDeadline.isOnlyBeforeSend
	if c.endpoint != nil {
		timeouts.SharedTimer = c.endpoint.Value.table.sharedTimer
		a.resends.responseCount = c.endpoint.Value.responseCount.Load()
	}
	a.exchange.Init(req, timeouts, a)
	return a
}

func (a *attempt) getCall() *call {
	if a.call != nil {
		return a.call
	}
	return &call{callBasics: a.basics}
}

// isContinuedBy distinguishes the attempt's request from another under the same context, such as for a token.
func (a *attempt) isContinuedBy(s *senderAdapter, req *http.Request) bool {
	if a.adapter.inner != nil {
		return a.adapter.inner == s
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	return !a.isFinished && a.hasSameTarget(req)
}

func (a *attempt) hasSameTarget(req *http.Request) bool {
	caller := a.exchange.Caller()
	return req.Method == caller.Method && req.URL.Path == caller.URL.Path && urlprefix.OriginOf(req.URL) == urlprefix.OriginOf(caller.URL)
}

// resume continues the call under a third-party layer, which can strip anything from a response or an error.
func (a *attempt) resume(next sender, req *http.Request) (*http.Response, error) {
	c := *a.getCall()
	c.options = callopts.From(req.Context())
	if at, ok := req.Context().Deadline(); !ok || at.After(c.total.at.Time()) {
		c.total = deadline{} // the layer has detached the request from its caller
	}
	if urlprefix.OriginOf(req.URL) != urlprefix.OriginOf(a.exchange.Caller().URL) {
		c.endpoint = nil
	}
	if c.isCrossOrigin {
		req = restoreCredentials(req, a.exchange.Caller())
	}

	a.mu.Lock()
	if a.inner == nil {
		a.inner = &innerResult{history: c.history}
	}
	c.history = a.inner.history
	a.inner.activeCount++
	a.mu.Unlock()
	a.exchange.Delegate(1)
	defer a.exchange.Delegate(-1)

	o := next.send(c, req)

	o.updateComplete()
	a.mu.Lock()
	total := a.inner.history.plus(o.history.since(c.history))
	*a.inner = innerResult{o, a.inner.activeCount - 1}
	a.inner.history = total
	a.mu.Unlock()
	return o.export()
}

// finish returns the outcome of the inner layers, or nil if the call was not resumed. a may be nil.
func (a *attempt) finish() (inner *outcome) {
	if a == nil {
		return nil
	}
	a.mu.Lock()
	if a.isFinished = true; a.inner != nil {
		inner = a.inner.getOutcome()
	}
	a.mu.Unlock()
	return inner
}

func (r *innerResult) getOutcome() *outcome {
	if r.activeCount > 0 {
		return &outcome{history: r.history.plus(newHistory(maybeProcessed)), delivery: maybeProcessed}
	}
	return new(r.outcome)
}

// IsComplete implements exchange.Listener.
func (a *attempt) IsComplete() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.inner != nil && a.inner.isComplete
}

// Value implements exchange.Listener.
func (a *attempt) Value(key any) any {
	if key == (attemptKey{}) {
		return a
	}
	return nil
}

func (a *attempt) wasResumed() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.inner != nil
}

// OnTruncated implements exchange.Listener.
func (a *attempt) OnTruncated(err error) {
	if a.adapter != nil && !a.wasResumed() {
		defer logPanic()
		c, req := a.getCall(), a.exchange.Caller()
		emit(c, req, policies.BodyCut{Call: c.describeCall(req), Err: err})
	}
}

// TimeoutError implements exchange.Listener. A timeout before the headers is reported on the caller's goroutine.
func (a *attempt) TimeoutError(phase exchange.Phase, hasHeaders bool) (result error) {
	var limit *policies.LimitError
	c := a.getCall()
	switch timeouts := a.exchange.Timeouts(); phase {
	case exchange.Connect:
		limit = newLimit(policies.ErrConnectTimeout, "Timeouts.Connect", timeouts.Connect)
	case exchange.Headers:
		limit = newLimit(policies.ErrAttemptTimeout, "Timeouts.Attempt", timeouts.Headers)
	case exchange.Idle:
		limit = newLimit(sentinel.ErrIdle, "Timeouts.BodyIdle", timeouts.Idle)
	case exchange.MinRate:
		limit = newLimit(sentinel.ErrTooSlow, "Timeouts.MinRate", timeouts.MinRate)
	case exchange.Total:
		limit = c.total.limit
	case exchange.HeaderDeadline:
		limit = c.headerDeadline.limit
	}
	if !hasHeaders {
		return limit
	}
	err := c.newError(a.exchange.Caller(), limit)
	err.Attempts, result = max(c.attemptNumber, 1), err
	a.markConnectionDead(1, true)
	if phase != exchange.Total || !a.wasResumed() { // the inner attempt has the same deadline
		defer logPanic()
		c.reportTimeout(a.exchange.Caller(), limit)
	}
	return result
}
