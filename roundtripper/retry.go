package roundtripper

import (
	"cmp"
	"context"
	"errors"
	"math"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/policies"
)

// Retry returns a layer that resends a failed request, with backoff and within a
// budget, but never one that the server may have processed unless it is repeatable.
// Bodies are replayed through GetBody. When retries stop, the caller receives the
// last outcome that may have been sent; [ReportOf] says why they stopped.
func Retry(p policies.Retry) Layer {
	p = mustValidate(policies.Config{Retry: p}).Retry
	return newLayer(func(next sender) sender {
		return newRetry(p, newKeyHeaders(p.IdempotencyHeaders), new(endpointTable), next)
	})
}

type retryLayer struct {
	policy    policies.Retry
	rules     retryRules
	keys      keyHeaders
	endpoints *endpointTable
	next      sender
}

// retryRules are the parts of a Retry policy that every layer under it applies. Any function may be nil.
type retryRules struct {
	classify      policies.Classifier
	isUnprocessed func(*http.Response) bool
	isIdempotent  func(*http.Request) bool
	hint          func(*http.Response, []byte) (time.Duration, bool)

	resendsIncompleteUploads bool
}

func newRetry(p policies.Retry, keys keyHeaders, endpoints *endpointTable, next sender) *retryLayer {
	return &retryLayer{p, retryRules{p.Classify, p.IsUnprocessed, p.IsIdempotent, p.Hint, p.ResendIncompleteUploads}, keys, endpoints, next}
}

func (l *retryLayer) send(c call, req *http.Request) (o outcome) {
	l.sendInPlace(&c, req, &o)
	return o
}

// sendInPlace does not change c.
func (l *retryLayer) sendInPlace(c *call, req *http.Request, o *outcome) {
	var r retryLoop
	r.call = *c
	r.layer, r.isResumed = l, c.usedAttempts > 0
	if r.call.rules = &l.rules; !httpsyntax.IsIdempotent(req.Method) {
		keyed := l.prepareWrite(&r.call, req)
		req, r.hasOwnKey = keyed, keyed != req
	}
	r.init(req)
	defer r.close()
	out, _ := r.body.Next()
	first := c.usedAttempts + 1
	r.call.usedAttempts, r.call.timeoutCount, r.call.attempted = 0, 0, nil
	if r.isResumed && c.attempted != nil {
		r.attempted = *c.attempted
	}
	for r.call.attemptNumber = first; out != nil; r.call.attemptNumber++ {
		r.sendNext(out, o)
		class := r.classify(o)
		if class == policies.Success && r.call.attemptNumber == first && !o.isCredentialRejected() {
			l.depositBudget(r.call.endpoint, r.req)
			return
		}
		if class == policies.Local && r.call.attemptNumber == first && o.isRejectedLocally() {
			o.usedAttempts, o.attempted = first-1, c.attempted
			emit(&r.call, req, policies.RetryDeclined{Call: r.call.describeCall(req), Reason: policies.AttemptRefused})
			return // the error explains itself
		}
		out, *o = r.prepareRetry(o, class)
	}
}

// sendNext makes one attempt, and fills in o, which is zero.
func (r *retryLoop) sendNext(req *http.Request, o *outcome) {
	l, c := r.layer, &r.call
	c.isLastAttempt = l.policy.Disabled || c.options.NoRetry || c.attemptNumber >= l.policy.MaxAttempts
	if admission, ok := l.next.(*admissionLayer); ok && c.balancer == nil && c.observer == nil {
		below := *c
		admission.sendInPlace(&below, req, o)
	} else if c.balancer != nil {
		*o = r.sendBalanced(req)
	} else {
		*o = c.sendAttempt(l.next, req)
	}
}

// close must be deferred. A reservation is outstanding only after a panic.
func (r *retryLoop) close() {
	if r.token.isReserved() {
		r.refundBudget()
	}
	r.resender.close()
}

// prepareWrite decides what makes a request repeatable when its method does not.
func (l *retryLayer) prepareWrite(c *call, req *http.Request) *http.Request {
	if l.rules.isIdempotent != nil && !c.isIdempotent(req) && !c.usesPrimaryRules {
		defer closeOnPanic(req, nil)
		c.isDeclaredIdempotent = l.rules.isIdempotent(req)
	}
	return l.keys.ensureKey(c, req)
}

// retryLoop is one call's attempts.
type retryLoop struct {
	resender
	layer        *retryLayer
	hasOwnKey    bool          // which the layers above do not know
	isResumed    bool          // after a deferral
	successCount uint32        // of the origin, at the previous failure
	backoff      time.Duration // after the last attempt, without jitter
	token        retryToken

	attempted  attemptedBackends // the endpoints of a load balancer
	isFailover bool              // the next attempt goes to an unattempted one
	minWait    time.Duration     // before the next attempt
}

// prepareRetry waits and returns the next request, or else the final outcome.
func (r *retryLoop) prepareRetry(o *outcome, class policies.Class) (*http.Request, outcome) {
	before := r.call.history
	if class.Retryable() {
		r.call.applyHint(r.req, o)
	}
	if r.record(o); o.resp != nil {
		r.minWait = max(o.retryAfter, 0)
	} else {
		r.minWait = 0
	}
	if r.isFailover = r.planFailover(o, class); class == policies.Success && (!r.isFailover || r.checkResend(nil) != "") {
		r.layer.depositBudget(cmp.Or(r.token.owner, r.call.endpoint), r.req)
		return nil, r.finish("", nil)
	}
	if class == policies.Local && o.delivery == notSent {
		r.refundBudget()
	}
	if (r.call.route != nil || r.hasOwnKey) && !r.call.isIdempotent(r.req) && o.delivery == maybeProcessed {
		r.call.nextRoute = noRoute // its key lets the request repeat here, but not leave and return
	}
	r.updateBackoff(o)
	retryAt, reason := r.scheduleRetry(o, class)
	if r.needsReconciliation(class) && r.reconcile(before) {
		return nil, r.finish("", nil)
	}
	if reason == "" && r.shouldDefer(o) {
		reason = policies.RouteAvailable
	} else if reason == "" {
		reason = r.commitRetry(o, retryAt)
	}
	if r.isDeferred(o, reason) {
		return nil, r.deferRetry(o, retryAt, reason)
	}
	if reason != "" {
		return nil, r.decline(reason, r.getCancellation())
	}
	if err := r.call.wait(r.req, retryAt.Sub(clock.Now()), nil); err != nil {
		r.refundBudget()
		return nil, r.decline(getReason(err), err)
	}
	if !r.awaitToken() {
		r.refundBudget()
		return nil, r.decline(policies.BudgetEmpty, r.getCancellation())
	}
	out, err := r.body.Next()
	if err != nil {
		r.refundBudget()
		return nil, r.decline(policies.BodyNotReplayable, err)
	}
	// AttemptTimeout retires the connection after its own timeouts.
	if r.call.endpoint == nil && o.isTimeoutAfterSend() && !errors.As(o.err, new(*policies.LimitError)) {
		out = withConnectionClose(out)
	}
	return out, outcome{}
}

func (r *retryLoop) classify(o *outcome) policies.Class {
	// The server is still processing an earlier send with the same key.
	if o.resp != nil && o.resp.StatusCode == http.StatusConflict && r.call.hasIdempotencyKey(r.req) &&
		(o.history.since(r.startHistory).maybeProcessedCount > 1 || r.isResumed && o.history.maybeProcessedCount > 1) {
		return policies.Throttled
	}
	return o.classify(r.call.rules)
}

// scheduleRetry returns when to retry, or why not, as far as the attempt itself decides.
func (r *retryLoop) scheduleRetry(o *outcome, class policies.Class) (clock.Instant, policies.Reason) {
	switch policy, err := &r.layer.policy, r.call.checkDone(r.req); {
	case err != nil:
		return 0, getReason(err)
	case class == policies.Local && o.isRejectedLocally():
		return 0, policies.AttemptRefused
	case !class.Retryable() && !r.isFailover:
		return 0, policies.PermanentFailure
	case o.resp != nil && httpsyntax.ForbidsRetry(o.resp):
		return 0, policies.RetryForbidden
	case policy.Disabled || r.call.options.NoRetry:
		return 0, policies.RetryDisabled
	case r.call.attemptNumber >= policy.MaxAttempts:
		return 0, policies.AttemptsUsed
	case r.isFailover:
		return clock.Now(), ""
	case r.minWait > policy.MaxRetryAfter:
		return 0, policies.RetryAfterTooLong
	}
	backoff := r.getBackoff()
	wait := min(policies.AtLeast(r.minWait, backoff), max(backoff, r.layer.policy.MaxRetryAfter))
	// A wait that is shortened to fit the deadline allows one more attempt.
	if limit := r.call.getTimeLeft(r.req) / 4 * 3; wait > limit && limit >= r.layer.policy.BaseDelay && r.call.headerDeadline.at == 0 {
		wait = max(limit, r.minWait)
	}
	return clock.Now().Add(wait), ""
}

// updateBackoff grows the backoff faster while the origin has no successes, so that a call outlasts a restart.
func (r *retryLoop) updateBackoff(o *outcome) {
	policy, factor := &r.layer.policy, 3.0
	r.token.owner = r.layer.endpoints.get(r.call.endpoint, r.req, policy.Key)
	if count := r.token.owner.Value.successCount.Load(); count != r.successCount {
		r.successCount, factor = count, 2
	}
	r.backoff = policy.MaxDelay
	if grown := float64(policy.BaseDelay) * math.Pow(factor, float64(r.call.attemptNumber-1)); grown < float64(r.backoff) {
		r.backoff = time.Duration(grown)
	}
	if o.err != nil && errors.Is(o.err, policies.ErrAttemptTimeout) {
		r.call.timeoutCount = min(r.call.timeoutCount, math.MaxUint8-1) + 1
	}
}

func (r *retryLoop) getBackoff() time.Duration {
	return policies.Backoff(1, r.backoff, r.layer.policy.MaxDelay)
}

// commitRetry withdraws a token for the retry and releases the last attempt, or returns why it cannot be made.
func (r *retryLoop) commitRetry(o *outcome, retryAt clock.Instant) policies.Reason {
	wait := max(retryAt.Sub(clock.Now()), 0)
	switch reason := r.checkResend(nil); {
	case reason != "" && r.canReconcile():
		return policies.ReconcileFailed
	case reason != "":
		return reason
	case wait >= r.call.getTimeLeft(r.req):
		return policies.NoTimeLeft
	case !r.withdrawBudget(o):
		return policies.BudgetEmpty
	case !r.body.Reserve():
		r.refundBudget()
		return policies.BodyNotReplayable
	}
	emit(&r.call, r.req, policies.RetryScheduled{Call: r.call.describeCall(r.req), Wait: wait})
	r.bufferResponse()
	return ""
}

func (r *retryLoop) decline(reason policies.Reason, interruption error) outcome {
	emit(&r.call, r.req, policies.RetryDeclined{Call: r.call.describeCall(r.req), Reason: reason})
	return r.finish(reason, interruption)
}

func getReason(doneErr error) policies.Reason {
	if errors.Is(doneErr, context.Canceled) {
		return policies.CallCanceled
	}
	return policies.NoTimeLeft
}
