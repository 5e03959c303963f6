package roundtripper

import (
	"cmp"
	"context"
	"errors"
	"net/http"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/policies"
)

// resender is the part that Retry, Fallback and Failsafe share. It provides request bodies, decides
// whether a resend is safe, and retains the last outcome that may have been sent, which the caller receives.
type resender struct {
	call         call // its history grows with each send
	startHistory history
	req          *http.Request
	body         bodyio.Replay

	retained      outcome
	droppedStatus int // of a response that could not be retained
}

// init takes ownership of the body of req, until close. call must have been set.
func (r *resender) init(req *http.Request) {
	r.startHistory, r.body = r.call.history, bodyio.NewReplay(req)
	r.req = r.body.Request()
}

// close must be deferred. It closes a response that finish has not returned, as after a panic.
func (r *resender) close() {
	r.body.Close()
	bodyio.CloseResponse(r.retained.resp)
}

// checkResend is the only function that permits a resend. It returns why sending the request to
// target could duplicate a side effect, or nothing. A nil target is wherever it was last sent.
func (r *resender) checkResend(target *route) policies.Reason {
	c, h, reason := &r.call, r.call.history, policies.RouteUnsafe
	if target == nil {
		// The layer above has already permitted the sends that follow its own.
		h, reason = h.since(r.startHistory), policies.NotRepeatable
	}
	switch {
	case h.maybeProcessedCount == 0, c.isIdempotent(r.req):
	case target != nil && (target.Respond != nil || target.AcceptDuplicates):
	case c.hasIdempotencyKey(r.req) && !h.keySpent && (target == nil || target.sharesKey(c) && (h.lastBackend == nil || target.number == 0)):
		// A key deduplicates one payload on one origin and endpoint.
	default:
		return reason
	}
	return ""
}

// record takes the outcome of a send.
func (r *resender) record(o *outcome) {
	r.call.history = o.history
	if o.delivery == notSent && o.resp == nil && (r.retained.resp != nil || r.retained.err != nil && r.retained.delivery != notSent) {
		return
	}
	if o.delivery != notSent {
		r.droppedStatus = 0
	}
	bodyio.CloseResponse(r.retained.resp)
	r.retained = *o
}

// bufferResponse frees the permits and the connection of the retained response, once
// another send is decided. A response that is too large or too slow is dropped.
func (r *resender) bufferResponse() {
	resp := r.retained.resp
	if resp == nil {
		return
	}
	r.storeCookies(resp)
	if _, isComplete := r.call.prefetch(r.req, resp); !isComplete {
		bodyio.CloseResponse(resp)
		r.droppedStatus, r.retained = resp.StatusCode, outcome{}
	}
}

// getCancellation returns the caller's cancellation, unless the retained outcome already reports it.
func (r *resender) getCancellation() error {
	err := nethttp.CancellationError(r.req)
	if !errors.Is(err, context.Canceled) || r.retained.err != nil && errors.Is(r.retained.err, context.Canceled) {
		return nil
	}
	return err
}

// finish returns the outcome for the caller. interruption, if any, is what
// prevented another send. Only a cancellation outranks a response.
func (r *resender) finish(declined policies.Reason, interruption error) outcome {
	o := r.retained
	r.retained = outcome{}
	o.history, o.declined, o.isDeferred = r.call.history, cmp.Or(declined, o.declined), false
	if o.resp != nil {
		if interruption == nil || !errors.Is(interruption, context.Canceled) {
			return o
		}
		bodyio.CloseResponse(o.resp)
		r.droppedStatus, o.resp, o.attempt = o.resp.StatusCode, nil, nil
	}
	if o.err == nil {
		o.err = r.call.newError(r.req, cmp.Or(interruption, errResponseDropped))
	} else if o.err = new(*o.err); interruption != nil {
		o.err.Err = errorChain{interruption, o.err.Err}
	}
	o.err.Status, o.err.Local = cmp.Or(o.err.Status, r.droppedStatus), o.err.Local || interruption != nil
	o.err.IdempotencyKey = cmp.Or(o.err.IdempotencyKey, getHeader(r.req.Header, r.call.keyHeader))
	o.class = classification{}
	if o.history.since(r.startHistory).maybeProcessedCount > 0 {
		o.delivery = maybeProcessed
	}
	return o
}

var errResponseDropped = errors.New("the last response was too large or too slow to retain")
