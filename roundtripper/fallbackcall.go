package roundtripper

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/policies"
)

// fallbackCall is one call's sends to the primary and then to each route. A route that could have
// succeeded by waiting is deferred, and resumed if the others fail, so a fallback loses no call.
type fallbackCall struct {
	resender
	layer    *fallbackLayer
	plan     *fallbackPlan
	deferred []deferral
	errs     []error // one for each send that failed
	declined policies.Reason
}

// deferral is where the attempts of a route stopped. Route number 0 is the primary.
type deferral struct {
	number, usedAttempts int
	retryAt              clock.Instant
	attempted            *attemptedBackends
}

var errRouteTimeout = newLimit(policies.ErrAttemptTimeout, "a fallback route's share of the deadline", "automatic")

func (f *fallbackCall) run() outcome {
	for _, r := range f.plan.routes {
		if r.Preempts != nil && f.req.Response == nil && r.Preempts(f.req) {
			return f.runPreempted(r)
		}
	}
	out, _ := f.body.Next()
	c := f.getRouteCall(0)
	o := f.layer.next.send(c, out)
	if o.resp != nil && !o.classify(f.call.rules).Retryable() &&
		(o.resp.StatusCode < http.StatusBadRequest || !slices.ContainsFunc(f.plan.routes, func(r *route) bool { return r.When != nil })) {
		return o
	}
	if f.recordFailure(0, &c, &o); o.resp != nil {
		f.call.primaryRetryAfter = max(o.retryAfter, 0)
	}
	for _, r := range f.plan.routes {
		if f.call.checkDone(f.req) != nil {
			break
		}
		if !r.accepts(&f.retained, f.call.rules) {
			continue
		}
		if reason := f.checkResend(r); reason != "" {
			f.declined = reason
		} else if f.attemptRoute(r.number, f.getRouteCall(r.number)) {
			if r.Respond == nil && f.retained.resp.StatusCode >= http.StatusBadRequest {
				f.resumeAfterErrorStatus()
			}
			return f.finish("", f.getCancellation())
		}
	}
	if slices.ContainsFunc(f.deferred, f.resumeRoute) {
		return f.finish("", f.getCancellation())
	}
	if f.declined != "" {
		emit(&f.call, f.req, policies.RetryDeclined{Call: f.call.describeCall(f.req), Reason: f.declined})
	}
	if o = f.finish(f.declined, f.getCancellation()); o.err != nil && len(f.errs) > 1 {
		o.err.Err = routeErrors{append([]error{o.err.Err}, f.errs...)}
	}
	return o
}

func (f *fallbackCall) runPreempted(r *route) outcome {
	if f.attemptRoute(r.number, f.call) {
		return f.finish("", nil)
	}
	err := f.call.newError(f.req, errorChain(f.errs))
	err.Local = true
	return outcome{err: err, history: f.call.history}
}

// getRouteCall returns the call as the layers of a route first receive it.
func (f *fallbackCall) getRouteCall(number int) call {
	c, later := f.call, f.plan.routes[number:]
	isIdempotent := c.isIdempotent(f.req)
	// A request that is not idempotent cannot return from a route that may have processed it.
	if len(later) > 0 && (isIdempotent || !later[0].isFailing.Load()) || len(f.deferred) > 0 {
		c.nextRoute = serverRoute
	}
	if len(later) > 0 && later[0].Respond != nil {
		c.nextRoute = localRoute
	}
	var limit deadline
	if timeLeft := c.getTimeLeft(f.req); len(later) > 0 && later[0].After > 0 {
		limit = deadline{at: clock.Now().Add(later[0].After), limit: later[0].errAfter}
	} else if len(f.deferred) > 0 && timeLeft < time.Duration(clock.Never) && f.plan.routes[number-1].Respond == nil {
		if reserve := f.getReserve(timeLeft); reserve > 0 {
			limit = deadline{at: clock.Now().Add(timeLeft - reserve), limit: errRouteTimeout}
		}
	}
	if limit.at != 0 && !isIdempotent {
		assumed := resender{call: c, req: f.req}
		assumed.call.history.maybeProcessedCount++
		canReconcile := c.service != nil && c.service.config.Retry.Reconcile != nil && limit.limit != errRouteTimeout
		limit.isOnlyBeforeSend = !canReconcile && !slices.ContainsFunc(later, func(r *route) bool { return assumed.checkResend(r) == "" })
	}
	c.headerDeadline = c.headerDeadline.orEarlier(limit)
	return c
}

// resumeAfterErrorStatus resumes the deferred routes after a final error status, which may be specific to
// its route, such as a 401 for an expired key. That response is restored if they give no final one.
func (f *fallbackCall) resumeAfterErrorStatus() {
	if len(f.deferred) == 0 || !f.call.isIdempotent(f.req) {
		return
	}
	if _, isComplete := f.call.prefetch(f.req, f.retained.resp); !isComplete {
		return // it still holds permits that the next send may need
	}
	f.storeCookies(f.retained.resp)
	saved := f.retained
	f.retained = outcome{}
	defer func() { bodyio.CloseResponse(saved.resp) }()
	if !slices.ContainsFunc(f.deferred, f.resumeRoute) {
		f.retained, saved = saved, f.retained
	}
}

// getReserve returns how much of timeLeft to keep for the deferred primary, or zero if it would need most of it.
func (f *fallbackCall) getReserve(timeLeft time.Duration) time.Duration {
	c, peak := f.call, time.Duration(0)
	if c.service != nil {
		c.loadScopes(f.req)
		peak = c.service.tables.endpoints.get(nil, f.req, nil).Value.routeLatency.Peak(c.scopes.Route, clock.Now())
	}
	if peak > timeLeft/2 {
		return 0
	}
	return min(max(2*peak, timeLeft/4), timeLeft/2)
}

// resumeRoute continues the deferred attempts of a route, and reports whether that gave a final response.
func (f *fallbackCall) resumeRoute(d deferral) bool {
	target, wait := &route{plan: f.plan, origin: f.plan.primary.Origin}, d.retryAt.Sub(clock.Now())
	if d.number > 0 {
		target = f.plan.routes[d.number-1]
	}
	if f.checkResend(target) != "" || wait >= f.call.getTimeLeft(f.req) || !f.body.Reserve() {
		return false
	}
	if f.bufferResponse(); f.call.wait(f.req, d.retryAt.Sub(clock.Now()), nil) != nil {
		return false
	}
	c := f.call
	c.usedAttempts, c.attempted, c.nextRoute = d.usedAttempts, d.attempted, noRoute // a Fallback above could not resume it again
	if d.number > 0 {
		return f.attemptRoute(d.number, c)
	}
	out, err := f.body.Next()
	if err != nil {
		return false
	}
	o := f.layer.next.send(c, out)
	if o.resp != nil && !o.classify(f.call.rules).Retryable() {
		f.record(&o)
		return true
	}
	f.recordFailure(0, &c, &o)
	return false
}

// attemptRoute reports whether the route gave a final response.
func (f *fallbackCall) attemptRoute(number int, c call) bool {
	r := f.plan.routes[number-1]
	out, replacedBody, err := f.prepareRequest(r)
	if err != nil {
		f.addError(number, err)
		return false
	}
	defer closeOnPanic(out, nil)
	f.bufferResponse()
	emit(&f.call, f.req, policies.RouteTaken{Call: f.call.describeCall(f.req), Route: number})
	o := f.layer.sendToRoute(c, out, routeHop{route: r, header: out.Header}, replacedBody)
	isFinal := o.resp != nil && (r.Respond != nil || !o.classify(f.call.rules).Retryable())
	switch r.isFailing.Store(!isFinal || r.Respond == nil && o.resp.StatusCode >= http.StatusBadRequest); {
	case isFinal:
		f.record(&o)
	case r.Respond == nil:
		f.recordFailure(number, &c, &o)
	default:
		// Respond reached no server, but one that was interrupted may have stored the request.
		if f.addError(number, o.err.Err); f.call.checkDone(f.req) != nil {
			f.call.history = o.history
		}
	}
	return isFinal
}

// prepareRequest builds the request for r, or returns why there can be none.
func (f *fallbackCall) prepareRequest(r *route) (out *http.Request, replacedBody io.Closer, err error) {
	out, bodyErr := f.body.Next()
	if bodyErr != nil {
		out = new(*f.req)
		out.Body, out.GetBody = failingBody{bodyErr}, nil
	}
	if r.Respond != nil {
		return out, nil, nil
	}
	path, _ := f.plan.primary.Cut(f.req.URL)
	out = r.newRequest(out, path, f.call.keyHeader)
	switch replacedBody, err = r.rewrite(out, f.req); {
	case err != nil:
		f.declined = policies.RewriteFailed
	case replacedBody == nil && bodyErr != nil:
		err, f.declined = bodyErr, policies.BodyNotReplayable
	default:
		return out, replacedBody, nil
	}
	bodyio.CloseRequest(out)
	bodyio.CloseWithResponse(nil, replacedBody)
	return nil, nil, err
}

type failingBody struct{ err error }

func (b failingBody) Read([]byte) (int, error) { return 0, b.err }
func (b failingBody) Close() error             { return nil }

func (f *fallbackCall) recordFailure(number int, c *call, o *outcome) {
	// Route.AcceptDuplicates permits one visit to its route, and a second visit may carry another key.
	canReturn := number == 0 || c.isIdempotent(f.req) || o.history.since(c.history).maybeProcessedCount == 0
	if o.isDeferred && canReturn {
		f.deferred = append(f.deferred, deferral{number, o.usedAttempts, o.retryAt, o.attempted})
	}
	if o.delivery == maybeProcessed && f.isClientError(o.resp) {
		o.delivery, o.history.maybeProcessedCount = rejected, o.history.maybeProcessedCount-1
	}
	switch f.record(o); {
	case o.resp != nil:
		f.addError(number, fmt.Errorf("status %d", o.resp.StatusCode))
	case number > 0:
		f.addError(number, fmt.Errorf("%s: %w", o.err.Origin, o.err.Err))
	default:
		f.addError(number, o.err.Err)
	}
}

// isClientError reports a 4xx with a known outcome, which a classifier and not only the server's header made a failure.
func (f *fallbackCall) isClientError(resp *http.Response) bool {
	if resp == nil || resp.Request.Response != f.req.Response { // after a redirect, the status describes another request
		return false
	}
	shouldRetry, _ := httpsyntax.ParseShouldRetry(resp)
	return resp.StatusCode/100 == 4 && resp.StatusCode != http.StatusRequestTimeout && resp.StatusCode != http.StatusConflict &&
		resp.StatusCode != http.StatusTooManyRequests && !shouldRetry
}

func (f *fallbackCall) addError(number int, err error) {
	name := "primary"
	if number > 0 {
		name = fmt.Sprint("route ", number)
	}
	f.errs = append(f.errs, fmt.Errorf("%s: %w", name, err))
}
