package roundtripper

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"

	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/timeout"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/internal/sentinel"
	"github.com/holdfast/holdfast/policies"
)

// Failsafe returns a layer that runs failsafe-go policies, outermost first, with
// holdfast's handling of bodies. A second execution is sent only if the request is
// repeatable or was not processed, and its body can be replayed; otherwise the call
// ends with the outcome so far. A hedge is never sent: it shares the outcome of
// the execution in progress. The policies see an execution end at its headers.
func Failsafe(list ...failsafe.Policy[*http.Response]) Layer {
	if slices.Contains(list, nil) {
		panic("holdfast: Failsafe: a policy is nil")
	}
	guarded := make([]failsafe.Policy[*http.Response], len(list))
	for i, p := range list {
		guarded[i] = guardedPolicy{p}
	}
	executor := failsafe.With(guarded...)
	return newLayer(func(next sender) sender { return &failsafeLayer{executor, next} })
}

type failsafeLayer struct {
	executor failsafe.Executor[*http.Response]
	next     sender
}

func (l *failsafeLayer) send(c call, req *http.Request) outcome {
	ctx, stop := context.WithCancel(req.Context())
	defer stop()
	if d := c.getDeadline(); d.at != 0 {
		var stopTimer context.CancelFunc
		ctx, stopTimer = context.WithDeadline(ctx, d.at.Time())
		defer stopTimer()
	}
	f := &failsafeCall{next: l.next, stop: stop, lock: make(chan struct{}, 1), call: c}
	f.init(req)
	f.call.attemptNumber = 0
	defer f.close()

	resp, err := l.executor.WithContext(context.WithValue(ctx, failsafeCallKey{}, f)).GetWithExecution(f.execute)

	stop()
	f.lock <- struct{}{} // a hedge policy can return before its executions do
	defer func() { <-f.lock }()
	f.isFinished = true
	return f.getResult(resp, err)
}

// failsafeCall is the executions of one call.
type failsafeCall struct {
	next sender
	stop context.CancelFunc

	lock chan struct{} // guards the rest; synctest cannot wait on a mutex
	resender
	last       outcome
	declined   policies.Reason
	isFinished bool
}

func (f *failsafeCall) execute(execution failsafe.Execution[*http.Response]) (*http.Response, error) {
	f.lock <- struct{}{}
	defer func() { <-f.lock }()
	if f.isFinished || execution.Context().Err() != nil {
		return nil, context.Canceled
	}
	if f.call.attemptNumber > 0 && execution.IsHedge() {
		return f.last.resp, f.last.getError()
	}
	out := f.getNextRequest()
	if out == nil {
		f.stop()
		return f.last.resp, f.last.getError()
	}

	// A policy cancels its context when it returns, but the body must outlive that.
	ctx, cancel := context.WithCancel(out.Context())
	f.call.attemptNumber++
	c, sent := f.call, out.WithContext(ctx)
	unlink := context.AfterFunc(execution.Context(), func() {
		if c.checkDone(out) == nil {
			cancel()
		}
	})
	f.last = c.sendAttempt(f.next, sent)
	if isInterrupted := !unlink(); isInterrupted && c.checkDone(out) == nil {
		// The transport reported the policy's timeout as a cancellation.
		f.last.fail(c.newError(out, errorChain{policies.ErrAttemptTimeout, timeout.ErrExceeded}))
	}
	resp := f.last.resp
	if resp == nil {
		cancel()
		f.record(&f.last)
		return nil, f.last.getError()
	}
	if nethttp.RestoreRequest(resp, sent, out); bodyio.IsBuffered(resp.Body) {
		cancel()
	} else {
		bodyio.CloseWithResponse(resp, bodyio.CloserFunc(cancel))
	}
	isRetryable := f.last.classify(c.rules).Retryable()
	if f.record(&f.last); isRetryable {
		f.call.prefetch(f.req, resp) // frees the connection before the policy's delay
	}
	return resp, nil
}

// mayResend reports whether another execution may be sent, and otherwise records why not.
func (f *failsafeCall) mayResend() bool {
	if f.declined = f.checkResend(nil); f.call.attemptNumber > 0 && f.call.options.NoRetry {
		f.declined = policies.RetryDisabled
	} else if f.declined == "" && !f.body.Reserve() {
		f.declined = policies.BodyNotReplayable
	}
	return f.declined == ""
}

// getNextRequest returns the request for another execution, or nil if there must be none.
func (f *failsafeCall) getNextRequest() *http.Request {
	if !f.mayResend() {
		return nil
	}
	f.bufferResponse()
	out, err := f.body.Next()
	if err != nil {
		f.declined = policies.BodyNotReplayable
	}
	return out
}

func (f *failsafeCall) getResult(resp *http.Response, err error) outcome {
	if err == nil && resp != nil && resp != f.last.resp { // from a fallback or cache policy
		resp.Request = cmp.Or(resp.Request, f.req)
		o := outcome{resp: resp, history: f.call.history, retryAfter: parseRetryAfter(resp)}
		o.delivery = guessDelivery(resp)
		o.history = o.history.plus(newHistory(o.delivery))
		return o
	}
	interruption := f.call.checkDone(f.req)
	if f.call.attemptNumber == 0 {
		o := outcome{err: f.call.newError(f.req, cmp.Or(interruption, err, sentinel.ErrNoResponse)), history: f.call.history}
		o.err.Local = true
		return o
	}
	if interruption != nil {
		err = nil // the policies only report the end of their context
	}
	if f.retained.err != nil && errors.Is(f.retained.err, interruption) {
		interruption = nil
	}
	o := f.finish(f.declined, interruption)
	// The policy's own error, such as retrypolicy.ErrExceeded, can be matched too.
	if o.err != nil && err != nil && err != f.last.getError() && f.declined == "" && !errors.Is(o.err, err) { //nolint:errorlint // asks whether a policy replaced it
		o.err.Err = errorChain{o.err.Err, policyError{err}}
	}
	return o
}

// policyError hides the text of a policy's error, which can print the whole last response.
type policyError struct{ error }

func (p policyError) Error() string { return "a failsafe-go policy ended the call" }
func (p policyError) Unwrap() error { return p.error }
