// Package callopts holds the per-call options, under one context key.
package callopts

import (
	"context"
	"time"

	"github.com/holdfast/holdfast/policies"
)

// Options are immutable once they are in a context.
type Options struct {
	Idempotent, NoRetry, NoFallback bool
	Timeouts                        policies.Timeouts
	// TimeoutsErr is the result of validating Timeouts.
	TimeoutsErr error
	// Report is nil outside WithReport.
	Report ReportSink
	// FollowsProgress marks a request that continues a transfer which the previous one advanced.
	FollowsProgress bool
	// Affinity is nil unless the caller resends the request from another process.
	Affinity *Affinity

	reconciliation bool
	waitLimit      func() time.Time
	observerView   func(context.Context) context.Context
}

// Affinity keeps a request that is not idempotent with one endpoint of a load balancer, across processes.
type Affinity struct {
	// EndpointID is the endpoint to use, if the balancer has it.
	EndpointID string
	// BeforeSend receives the endpoint of each attempt. An error fails that attempt unsent.
	BeforeSend func(endpointID string) error
}

type optionsKey struct{}

var defaults = new(Options)

// From returns the options in ctx, and never nil.
func From(ctx context.Context) *Options {
	if options, ok := ctx.Value(optionsKey{}).(*Options); ok {
		return options
	}
	return defaults
}

// IsDefault reports the options of a context that has none.
func (o *Options) IsDefault() bool { return o == defaults }

// With returns ctx with an edited copy of its options.
func With(ctx context.Context, edit func(*Options)) context.Context {
	options := *From(ctx)
	edit(&options)
	return context.WithValue(ctx, optionsKey{}, &options)
}

// WithWaitLimit prevents waits that would end after limit, unless that is zero.
// Unlike a context's deadline, it may change.
func WithWaitLimit(ctx context.Context, limit func() time.Time) context.Context {
	return With(ctx, func(o *Options) { o.waitLimit = limit })
}

// WaitLimit returns the earlier of that limit and the deadline of ctx.
func WaitLimit(ctx context.Context) (time.Time, bool) {
	deadline, ok := ctx.Deadline()
	if getLimit := From(ctx).waitLimit; getLimit != nil {
		if limit := getLimit(); !limit.IsZero() && (!ok || limit.Before(deadline)) {
			return limit, true
		}
	}
	return deadline, ok
}

// WithObserverView makes view derive the context that observers receive.
func WithObserverView(ctx context.Context, view func(context.Context) context.Context) context.Context {
	return With(ctx, func(o *Options) { o.observerView = view })
}

// ObserverContext returns the context to pass to an observer.
func ObserverContext(ctx context.Context) context.Context {
	if view := From(ctx).observerView; view != nil {
		return view(ctx)
	}
	return ctx
}

// WithReconciliation marks requests that ask whether another was processed, and drops
// that request's options. "Not found" from a backup or a cache would cause a duplicate.
func WithReconciliation(ctx context.Context) context.Context {
	return With(ctx, func(o *Options) {
		*o = Options{NoFallback: true, reconciliation: true, waitLimit: o.waitLimit, observerView: o.observerView}
	})
}

// IsReconciliation reports that mark.
func IsReconciliation(ctx context.Context) bool { return From(ctx).reconciliation }
