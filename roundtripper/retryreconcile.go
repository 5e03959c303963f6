package roundtripper

import (
	"errors"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/policies"
)

const reconcileTimeout = 30 * time.Second

var errReconcileTimeout = newLimit(policies.ErrAttemptTimeout, "Retry.Reconcile", reconcileTimeout)

// needsReconciliation reports that only the server can tell whether a resend is safe.
// It is asked after the last attempt too, for the caller and for later routes.
func (r *retryLoop) needsReconciliation(class policies.Class) bool {
	serverFailed := class.Retryable() || class == policies.Permanent && r.retained.resp != nil
	return serverFailed && r.retained.delivery == maybeProcessed && r.canReconcile() && !r.call.isRepeatable(r.req)
}

// canReconcile is false on another provider's route, whose jobs the primary would correctly report as absent.
func (r *retryLoop) canReconcile() bool {
	isInnerRoute := r.retained.route != nil && r.retained.route != r.call.route && r.retained.route.crossOrigin
	return r.layer.policy.Reconcile != nil && !r.call.usesPrimaryRules && !isInnerRoute && !callopts.IsReconciliation(r.req.Context())
}

// reconcile asks the user's function about the last attempt, which followed before, and records the result.
func (r *retryLoop) reconcile(before history) (found bool) {
	// The check is a call of its own, which Route.After does not limit.
	sent := r.req.WithContext(pinBackend(callopts.WithReconciliation(r.req.Context()), r.retained.backend))
	sent.Body, sent.GetBody, sent.ContentLength = nil, nil, 0
	check := call{options: callopts.From(sent.Context()), total: r.call.total, recorder: r.call.recorder}

	// A server that lost the connection may need time to record the work.
	delay := r.getBackoff()
	if delay >= check.getTimeLeft(sent) {
		return false
	}
	checkAt := clock.Now().Add(delay)
	r.call.prefetch(r.req, r.retained.resp) // the check may need the permit
	if check.wait(sent, checkAt.Sub(clock.Now()), nil) != nil {
		return false
	}

	check.headerDeadline = deadline{at: clock.Now().Add(reconcileTimeout), limit: errReconcileTimeout}
	reconcile, length := r.layer.policy.Reconcile, r.req.ContentLength
	var o outcome
	newTransportAdapter(transportFunc(func(req *http.Request) (*http.Response, error) {
		req.ContentLength = length // req is the attempt's own copy
		return reconcile(req.Context(), req)
	})).sendWithTimeouts(&check, sent, new(exchange.Timeouts), &o)
	if o.resp == nil {
		if errors.Is(o.err, policies.ErrAbsent) {
			r.call.history.maybeProcessedCount, r.call.history.lastBackend, r.retained.delivery = before.maybeProcessedCount, before.lastBackend, rejected
		}
		return false
	}
	o.resp.Request = r.req
	r.record(&outcome{resp: o.resp, history: r.call.history, delivery: maybeProcessed, retryAfter: o.retryAfter, attempt: o.attempt, backend: r.retained.backend})
	return true
}
