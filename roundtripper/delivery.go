package roundtripper

import (
	"cmp"
	"context"
	"errors"
	"net/http"

	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/policies"
)

// sendResult is all that is known of one RoundTrip of a transport or third-party layer.
type sendResult struct {
	transport http.RoundTripper
	req, sent *http.Request
	resp      *http.Response
	err       error
	inner     *outcome           // of the layers under it, if they resumed the call
	exchange  *exchange.Exchange // nil if the send was not watched
	exchange.Summary
}

// initOutcome is the only place that decides whether a request may have been processed.
func (c *call) initOutcome(o *outcome, r *sendResult) {
	o.history, o.latency = c.history, r.Latency
	inner := r.inner
	if inner == nil && (r.resp == nil || r.resp.Request != r.sent) {
		inner = c.findInnerOutcome(r)
	}
	isAdopted := inner != nil && o.adopt(inner, r.resp)
	o.history.attemptCount += r.SendLog.ResendCount
	o.history.maybeProcessedCount += r.SendLog.MaybeProcessedCount

	own := maybeProcessed
	if r.resp == nil {
		own = c.setError(o, r, inner)
	} else {
		o.resp = r.resp
		removeAnnotation(r.resp)
		if !isAdopted {
			if o.retryAfter = -1; r.resp.StatusCode != http.StatusOK {
				own, o.retryAfter = c.getResponseDelivery(r), parseRetryAfter(r.resp)
			}
		}
		nethttp.RestoreRequest(r.resp, r.sent, r.req)
	}
	// The trace shows only the sends that the inner layers did not make.
	if !isAdopted || r.SendLog.Connected {
		o.delivery = max(o.delivery, own)
		o.history.add(own)
		if limit, ok := r.err.(*resendLimitError); ok && limit.prevented { //nolint:errorlint // it is never wrapped
			o.history.attemptCount--
		}
	}
}

// adopt continues the history of the inner layers, and reports whether their outcome also describes resp, which may be nil.
func (o *outcome) adopt(inner *outcome, resp *http.Response) bool {
	if resp != nil && (inner.resp == nil || inner.resp.StatusCode != resp.StatusCode) {
		o.history = inner.history
		return false
	}
	*o = *inner
	return true
}

// setError returns the delivery of a send that failed. adopted is the outcome of the inner layers, or nil.
func (c *call) setError(o *outcome, r *sendResult, adopted *outcome) delivery {
	o.resp, o.err, o.class = nil, c.newError(r.req, r.err), classification{}
	own := getErrorDelivery(r, o.err)
	if own == maybeProcessed && c.isUploadIncomplete(r) {
		own = rejected
	}
	if adopted == nil || adopted.err == nil {
		o.attempt = nil
		if adopted != nil && adopted.resp != nil {
			o.err.Status = adopted.resp.StatusCode
		}
		return own
	}
	inner := adopted.err
	o.class.breaker = adopted.class.breaker
	o.err.Status, o.err.Local, o.err.IdempotencyKey = inner.Status, o.err.Local || inner.Local, cmp.Or(inner.IdempotencyKey, o.err.IdempotencyKey)
	if direct, ok := r.err.(*policies.Error); ok && direct.Origin == inner.Origin { //nolint:errorlint // asks whether a layer wrapped it
		o.err.Err = direct.Err
	} else if errors.Is(inner, r.err) { // both were aborted, and the inner layers know more
		o.err.Err, o.err.Local = inner.Err, inner.Local
	}
	if limit, ok := r.err.(*policies.LimitError); ok && errors.Is(limit, policies.ErrAttemptTimeout) && adopted.delivery != notSent { //nolint:errorlint // asks whether it is this attempt's
		o.err.Local = false // to the inner layers it was a cancellation
	}
	return own
}

// findInnerOutcome reads the result of holdfast layers that did not resume the call, or returns nil.
func (c *call) findInnerOutcome(r *sendResult) *outcome {
	var found outcome
	if annotation := findAnnotation(r.resp); annotation != nil && r.resp.Request.Response == r.req.Response {
		found = annotation.outcome
	} else if err := policies.AsError(r.err); err != nil && err.Origin == c.getOriginName(r.req) && err != policies.AsError(context.Cause(r.req.Context())) {
		if found.err, found.declined = err, err.Declined; !err.NotSent || err.Redirected && r.req.Response == nil {
			found.delivery = maybeProcessed
		}
		found.history = newHistory(found.delivery)
		found.history.attemptCount = int32(err.Attempts)
	} else {
		return nil
	}
	// The trace saw the same sends. It overrules only a claim that there was none.
	if found.history.maybeProcessedCount > 0 || found.resp != nil || found.err.Status != 0 {
		r.SendLog = nethttp.SendLog{}
	}
	inner := found
	inner.history = c.history.plus(found.history)
	return &inner
}

func (c *call) getResponseDelivery(r *sendResult) delivery {
	resp := r.resp
	switch {
	case resp.StatusCode < http.StatusMultipleChoices:
	case resp.Request != nil && resp.Request.Response != r.req.Response:
		// The transport followed a redirect, so the status describes another request.
	case resp.StatusCode == http.StatusTooManyRequests, resp.StatusCode >= http.StatusBadRequest && c.isUploadIncomplete(r):
		return rejected
	case c.rules != nil && c.rules.isUnprocessed != nil && !c.usesPrimaryRules:
		defer closeOnPanic(nil, resp)
		if c.rules.isUnprocessed(resp) {
			return rejected
		}
	}
	return maybeProcessed
}

// isUploadIncomplete applies Retry.ResendIncompleteUploads to a send that failed.
func (c *call) isUploadIncomplete(r *sendResult) bool {
	return c.rules != nil && c.rules.resendsIncompleteUploads && !c.usesPrimaryRules && r.exchange != nil && r.exchange.WithholdUploadEnd()
}

// getErrorDelivery also completes err. A dial error proves nothing by itself, since it can follow a resend.
func getErrorDelivery(r *sendResult, err *policies.Error) delivery {
	err.Local = r.IsLocal
	if nethttp.IsSchemeMismatch(r.err) {
		err.Err = errorChain{http.ErrSchemeMismatch, r.err}
	}
	limit, isResendLimit := r.err.(*resendLimitError) //nolint:errorlint // it is never wrapped
	switch log := &r.SendLog; {
	case policies.AsError(r.err) != nil && !log.Traced:
		// Another call's error, from a token server for example, proves nothing about this one.
	case policies.AsError(r.err) == nil && errors.Is(r.err, policies.ErrNotSent):
		return notSent
	case log.Traced && !log.Connected:
		err.Local = err.Local || nethttp.IsTunnelDenied(r.err)
		return notSent
	case nethttp.IsUnencodable(r.err):
		err.Local = true
		return notSent
	case !log.Connected && nethttp.IsRejectedBeforeDial(r.transport, r.req, r.err):
		if err.Local = true; r.req.URL.Scheme != "http" && r.req.URL.Scheme != "https" && r.req.URL.Host == "" {
			err.Err = errorChain{errors.New("the URL must start with http:// or https://"), r.err}
		}
		return notSent
	case log.Connected && nethttp.ProvesUnprocessed(r.err), isResendLimit && limit.prevented:
		return notSent
	case nethttp.IsUnwritable(r.req):
		err.Local = true
	}
	return maybeProcessed
}
