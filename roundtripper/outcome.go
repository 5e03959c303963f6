package roundtripper

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/policies"
)

// delivery is what is known of one send.
type delivery uint8

const (
	notSent  delivery = iota
	rejected          // sent, with proof that it was not processed
	maybeProcessed
)

// history sums up the sends of a call. A layer receives it in the call, and returns it extended in the outcome.
type history struct {
	attemptCount, maybeProcessedCount int32
	// keySpent is whether a send with another origin or payload may have been processed, which no key covers.
	keySpent bool
	// lastBackend is the load balancer's endpoint that may have processed the latest of them.
	lastBackend *backend
}

func newHistory(d delivery) (h history) {
	h.add(d)
	return h
}

func (h *history) add(d delivery) {
	if h.attemptCount++; d == maybeProcessed {
		h.maybeProcessedCount++
	}
}

func (h history) plus(other history) history {
	return history{h.attemptCount + other.attemptCount, h.maybeProcessedCount + other.maybeProcessedCount, h.keySpent || other.keySpent, cmp.Or(other.lastBackend, h.lastBackend)}
}

func (h history) since(earlier history) history {
	return history{h.attemptCount - earlier.attemptCount, h.maybeProcessedCount - earlier.maybeProcessedCount, h.keySpent, h.lastBackend}
}

// outcome is what a layer returns. Either resp or err is set.
type outcome struct {
	resp *http.Response
	err  *policies.Error // export adds what history and declined say

	history  history
	delivery delivery // of the send that resp or err describes
	class    classification
	declined policies.Reason

	latency        time.Duration      // excludes queue time and the upload
	retryAfter     time.Duration      // negative if the response asks for no wait, or is a 200: see getRetryAfter
	hasHintApplied bool               // to retryAfter
	isHeldOff      bool               // a throttled response that a shared pause accounts for
	isComplete     bool               // resp needs nothing more from the peer, though a layer may have wrapped its body
	isDeferred     bool               // the layers would have continued, but for call.nextRoute
	retryAt        clock.Instant      // of the deferred retry, if any
	usedAttempts   int                // before that retry
	attempted      *attemptedBackends // in those attempts
	isInconclusive bool               // a timeout that is no evidence against the origin
	attempt        *attempt           // that watches the body of resp, if any

	// These are for the hop that follows a redirect.
	routeHop
	backend  *backend
	total    deadline
	recorder *callRecorder

	redirectedHop *downloadHop // for Resume to renew an expired URL
}

// classification caches a class, so that each configured classifier runs once for an attempt.
type classification struct {
	rules   *retryRules
	class   policies.Class
	breaker breakerClassification
}

// classify applies rules, or the default ones if that is nil.
func (o *outcome) classify(rules *retryRules) policies.Class {
	if rules == nil || rules.classify == nil {
		if o.isSuccessStatus() {
			return policies.Success
		}
		return o.classifyWith(nil)
	}
	if o.class.rules != rules {
		o.class.rules, o.class.class = rules, o.classifyWith(rules.classify)
	}
	return o.class.class
}

func (o *outcome) isSuccessStatus() bool {
	return o.resp != nil && o.resp.StatusCode < http.StatusBadRequest
}

func (o *outcome) classifyWith(classifier policies.Classifier) policies.Class {
	if classifier == nil {
		if o.resp != nil {
			return policies.Classify(o.resp, nil)
		}
		return policies.Classify(nil, o.err)
	}
	defer closeOnPanic(nil, o.resp)
	return classifier(o.resp, o.getError())
}

// updateComplete must precede whatever may wrap the body of the response.
func (o *outcome) updateComplete() {
	o.isComplete = o.resp != nil && (o.isComplete || exchange.IsComplete(o.resp))
}

// fail closes the response, if any, and replaces it with err.
func (o *outcome) fail(err *policies.Error) {
	if o.resp != nil {
		bodyio.CloseResponse(o.resp)
		err.Status = o.resp.StatusCode
	}
	o.resp, o.err, o.class, o.attempt = nil, err, classification{}, nil
}

// isRejectedLocally reports a rejection by a breaker or a limit.
func (o *outcome) isRejectedLocally() bool { return o.err != nil && isRejection(o.err) }

func isRejection(err error) bool {
	e := policies.AsError(err)
	return e != nil && e.Local && (errors.Is(e.Err, policies.ErrBreakerOpen) ||
		errors.Is(e.Err, policies.ErrBulkheadFull) || errors.Is(e.Err, policies.ErrRateLimited))
}

// isTimeoutAfterSend reports a timeout of a request that had a connection.
func (o *outcome) isTimeoutAfterSend() bool {
	return o.err != nil && o.delivery != notSent && o.err.Timeout()
}

// getRedirectHistory returns the history without the send that o describes.
func (o outcome) getRedirectHistory() history {
	count := o.history.since(newHistory(o.delivery)).maybeProcessedCount
	return history{maybeProcessedCount: count, keySpent: o.history.keySpent && count > 0, lastBackend: o.history.lastBackend}
}

// getError returns err as a caller sees it, or nil.
func (o *outcome) getError() error {
	if o.err == nil {
		return nil
	}
	attempts, isNotSent := int(o.history.attemptCount), o.history.maybeProcessedCount == 0
	if o.err.Attempts != attempts || o.err.NotSent != isNotSent || o.err.Declined != o.declined {
		err := *o.err // user code may have kept the earlier one
		err.Attempts, err.NotSent, err.Declined = attempts, isNotSent, o.declined
		o.err = &err
	}
	return o.err
}

// export converts o to the results of RoundTrip.
func (o *outcome) export() (*http.Response, error) {
	if o.resp == nil {
		return nil, o.getError()
	}
	if o.delivery != guessDelivery(o.resp) || o.history != newHistory(o.delivery) || o.declined != "" || o.route != nil || o.backend != nil || o.total.at != 0 || o.recorder != nil || o.redirectedHop != nil {
		o.annotateResponse()
	}
	return o.resp, nil
}

func (o *outcome) annotateResponse() {
	a := &annotation{Context: o.resp.Request.Context(), outcome: *o, original: o.resp.Request}
	a.request = a.original.WithContext(a)
	o.resp.Request = a.request
}

// annotation is the context of resp.Request, when the outcome says more than the response does.
type annotation struct {
	context.Context
	outcome           outcome
	original, request *http.Request
}

type annotationKey struct{}

func (a *annotation) Value(key any) any {
	if key == (annotationKey{}) {
		return a
	}
	return a.Context.Value(key)
}

// findAnnotation ignores one that is inherited with a reused context. resp may be nil.
func findAnnotation(resp *http.Response) *annotation {
	if resp != nil && resp.Request != nil {
		a, ok := resp.Request.Context().Value(annotationKey{}).(*annotation)
		if ok && (a.request == resp.Request || a.outcome.resp == resp || resp.Header != nil && nethttp.IsSameHeader(a.outcome.resp.Header, resp.Header)) {
			return a
		}
	}
	return nil
}

func removeAnnotation(resp *http.Response) {
	if resp.Request == nil {
		return
	}
	if a, ok := resp.Request.Context().(*annotation); ok && a.request == resp.Request {
		resp.Request = a.original
	}
}

// getOutcome reverses export.
func getOutcome(resp *http.Response) outcome {
	if a := findAnnotation(resp); a != nil {
		o := a.outcome
		o.retryAfter = o.getRetryAfter()
		return o
	}
	return outcome{resp: resp, delivery: guessDelivery(resp), history: newHistory(guessDelivery(resp)), retryAfter: parseRetryAfter(resp)}
}

func guessDelivery(resp *http.Response) delivery {
	if resp.StatusCode == http.StatusTooManyRequests {
		return rejected
	}
	return maybeProcessed
}
