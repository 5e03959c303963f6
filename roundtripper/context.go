package roundtripper

import (
	"context"
	"time"

	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/policies"
)

// WithIdempotent declares requests under ctx safe to repeat, whatever their method.
func WithIdempotent(ctx context.Context) context.Context {
	return callopts.With(ctx, func(o *callopts.Options) { o.Idempotent = true })
}

// WithoutRetry gives requests under ctx one attempt on each route, and no resumed download.
func WithoutRetry(ctx context.Context) context.Context {
	return callopts.With(ctx, func(o *callopts.Options) { o.NoRetry = true })
}

// WithoutFallback keeps requests under ctx on their own URL, as suits a resource that only one provider has.
func WithoutFallback(ctx context.Context) context.Context {
	return callopts.With(ctx, func(o *callopts.Options) { o.NoFallback = true })
}

// WithTimeouts overrides the configured timeouts with the non-zero fields of t,
// for requests under ctx. An invalid field fails those requests unsent.
func WithTimeouts(ctx context.Context, t policies.Timeouts) context.Context {
	return callopts.With(ctx, func(o *callopts.Options) {
		o.Timeouts = t.Or(o.Timeouts)
		o.TimeoutsErr = policies.Config{Timeouts: o.Timeouts}.Validate()
	})
}

// CallInfo is what an inner layer, or a route's Respond, can learn about the call that it serves.
type CallInfo struct {
	// Attempt counts from 1 on each route.
	Attempt int
	// ResendCount is the number of earlier sends, on all routes.
	ResendCount int
	// Route is the fallback route, counted from 1, or 0 for the primary.
	Route int
	// Endpoint is that of [WithLoadBalancer], counted from 1, or 0.
	Endpoint int
	// Idempotent, NoRetry and NoFallback are whether the call is under
	// [WithIdempotent], [WithoutRetry] and [WithoutFallback].
	Idempotent, NoRetry, NoFallback bool
	// Timeouts are those from [WithTimeouts].
	Timeouts policies.Timeouts
	// KeyHeader is the header from Retry.IdempotencyHeaders that holds the call's key, if any.
	KeyHeader string
	// OutcomeUnknown is whether an earlier attempt or route may have been processed.
	OutcomeUnknown bool
	// KeySpent is whether that was an [Endpoint], or a route with another origin or payload
	// than the primary, so that the key does not make it safe to send the request again.
	KeySpent bool
	// RetryAfter is the wait that the primary's last response asked for, if the call has moved to a route.
	RetryAfter time.Duration
}

// CallInfoFrom reads the context of a request that a layer has passed on.
func CallInfoFrom(ctx context.Context) CallInfo {
	c, options := new(call), callopts.From(ctx)
	if a, ok := ctx.Value(attemptKey{}).(*attempt); ok {
		c = a.getCall()
	}
	return CallInfo{
		Attempt: max(c.attemptNumber, 1), Route: c.route.getNumber(), Endpoint: getEndpointNumber(c.backend), Timeouts: options.Timeouts,
		Idempotent: options.Idempotent, NoRetry: options.NoRetry, NoFallback: options.NoFallback,
		KeyHeader: c.keyHeader, OutcomeUnknown: c.history.maybeProcessedCount > 0, KeySpent: c.history.keySpent || c.history.maybeProcessedCount > 0 && c.history.lastBackend != nil,
		RetryAfter: c.primaryRetryAfter, ResendCount: int(c.history.attemptCount),
	}
}
