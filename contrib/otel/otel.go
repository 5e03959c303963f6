// Package otel reports what holdfast does as OpenTelemetry metrics and span events,
// under the HTTP semantic conventions. It uses only the OpenTelemetry API.
//
// No path, query, error text or header other than a request ID is recorded, and the number of series is
// bounded regardless of the requests and responses.
//
// It starts no spans. For a span for each attempt, put otelhttp inside the stack,
// with [ResendCount] under it.
//
// # Metric attributes
//
//   - http.request.method and http.response.status_code are on call.duration and
//     attempt.duration. calls.outcome_unknown has the method.
//   - error.type is on those two durations, timeouts, refusals and bodies.cut. It is a 4xx or
//     5xx status, a name from [policies.ErrorType], or _OTHER; past the series limit, "4xx" or "5xx".
//   - holdfast.cache, on call.duration, is hit or stale for a cache under MeasureCalls.
//   - holdfast.phase, on call.phase.duration, is queue, backoff, connect, upload, server or body.
//   - holdfast.reason, on retry.declined, is a [policies.Reason] in snake case: budget_empty.
//   - holdfast.limit, on timeouts and refusals, is the field responsible: Timeouts.Connect.
//   - holdfast.scope, on refusals and breaker.changes, is origin, credential, route, path or key.
//   - holdfast.breaker.state, on breakers and breaker.changes, is closed, open or half-open.
//   - holdfast.route, on fallbacks, is the route's number.
//   - holdfast.endpoint, on attempt.duration, endpoint.changes and the metrics of Track, is the
//     position of a load balancer's endpoint in its list, from 1 to 32. Later endpoints have none.
//   - holdfast.endpoint.state, on endpoint.changes, is ejected or restored.
package otel

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"time"

	global "go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/holdfast/holdfast/contrib/cache"
	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

const instrumentationScope = "github.com/holdfast/holdfast/contrib/otel"

// Telemetry holds the instruments. It is safe for concurrent use, and any number of clients can share it.
type Telemetry struct {
	stats              statsCollector
	initializedOrigins sync.Map // keyed by resolveOrigin, so it is bounded

	calls, attempts, retryWaits, phases              histogram
	declinedRetries, timeouts, rejections            counter
	breakerChanges, endpointChanges                  counter
	holdOffs, fallbacks, resumes                     counter
	truncatedBodies, unclosedBodies, unknownOutcomes counter
}

// Option configures [New].
type Option func(*options)

type options struct {
	provider   metric.MeterProvider
	maxOrigins int
	origins    []string
	attributes []attribute.KeyValue
}

// WithMeterProvider replaces the global provider.
func WithMeterProvider(provider metric.MeterProvider) Option {
	return func(o *options) { o.provider = provider }
}

// WithMaxOrigins limits the origins that get their own server.address, in order of first use and
// in addition to those of [WithOrigins]. The rest are "_OTHER". The default is 100.
func WithMaxOrigins(n int) Option { return func(o *options) { o.maxOrigins = n } }

// WithOrigins gives origins such as "https://api.example.com" their own server.address, regardless
// of [WithMaxOrigins].
func WithOrigins(origins ...string) Option {
	return func(o *options) { o.origins = append(o.origins, origins...) }
}

// WithAttributes adds attributes to every metric, to distinguish Telemetry values on one provider.
func WithAttributes(attributes ...attribute.KeyValue) Option {
	return func(o *options) { o.attributes = append(o.attributes, attributes...) }
}

// New creates the instruments, which last as long as their provider.
func New(opts ...Option) (*Telemetry, error) {
	o := options{maxOrigins: 100}
	for _, opt := range opts {
		opt(&o)
	}
	if o.provider == nil {
		o.provider = global.GetMeterProvider()
	}
	labels, err := newLabeler(o)
	if err != nil {
		return nil, err
	}
	m := &instrumentFactory{meter: o.provider.Meter(instrumentationScope, metric.WithSchemaURL(semconv.SchemaURL)), labels: labels}
	t := &Telemetry{
		calls:           m.newHistogram("holdfast.call.duration", "Time to a call's response headers or error, with all its waits and attempts."),
		attempts:        m.newHistogram("holdfast.attempt.duration", "Time to an attempt's response headers or error, with its time in queues."),
		retryWaits:      m.newHistogram("holdfast.retry.wait", "Waits before retries."),
		phases:          m.newHistogram("holdfast.call.phase.duration", "Time that a call spent in each phase, over all its attempts."),
		unknownOutcomes: m.newCounter("holdfast.calls.outcome_unknown", "{call}", "Calls that did not succeed and may have been processed."),
		declinedRetries: m.newCounter("holdfast.retry.declined", "{failure}", "Failures that were not retried."),
		timeouts:        m.newCounter("holdfast.timeouts", "{timeout}", "Attempts, bodies and waits that timed out."),
		rejections:      m.newCounter("holdfast.refusals", "{attempt}", "Attempts that a breaker or a limit rejected."),
		breakerChanges:  m.newCounter("holdfast.breaker.changes", "{change}", "State transitions of a breaker."),
		endpointChanges: m.newCounter("holdfast.endpoint.changes", "{change}", "Ejections and restorations of a load balancer's endpoint."),
		holdOffs:        m.newCounter("holdfast.hold_offs", "{pause}", "Shared pauses after many 429s."),
		fallbacks:       m.newCounter("holdfast.fallbacks", "{route}", "Failovers to a fallback route."),
		resumes:         m.newCounter("holdfast.resumes", "{resume}", "Downloads that were resumed."),
		truncatedBodies: m.newCounter("holdfast.bodies.cut", "{body}", "Response bodies that were truncated."),
		unclosedBodies:  m.newCounter("holdfast.bodies.neglected", "{body}", "Response bodies that were neither read nor closed."),
	}
	t.stats.register(m)
	if err := errors.Join(m.errs...); err != nil {
		return nil, fmt.Errorf("otel: %w", err)
	}
	return t, nil
}

// Observe is a [policies.Observer], for roundtripper.WithObserver or
// roundtripper.Observe. It records event in the metrics, and on the span in ctx.
//
// A span event has the actual server, the method, the attributes of its metric and, after the
// first attempt, http.request.resend_count. The events and their other attributes, all with
// the prefix "holdfast.", are:
//
//	attempt (failed or resent)     duration
//	call (failed, resent or slow)  duration, timing.PHASE, outcome_unknown, route,
//	                               request_id, server_request_id, prefix
//	retry, hold_off                wait
//	timeout, refusal               limit.value
//	breaker.change                 breaker.previous_state
//	resume                         offset
//	retry.declined, endpoint.change, fallback, body.cut, body.neglected
func (t *Telemetry) Observe(ctx context.Context, event policies.Event) {
	call := event.Subject()
	l := label{origin: call.Origin}
	switch e := event.(type) {
	case policies.AttemptStarted:
		t.initCounters(ctx, call.Origin)
	case policies.CallEnded:
		t.recordCallEnded(ctx, &e)
	case policies.AttemptEnded:
		l = newOutcomeLabel(call, e.Status, e.Err)
		l.endpoint = getEndpointLabel(call.Endpoint)
		t.attempts.record(ctx, l, e.Duration)
		if call.Attempt > 1 || callopts.ResendCount(ctx) > 0 || l.errorType != "" { // a healthy call adds nothing to its span
			addEvent(ctx, "holdfast.attempt", call, l, durationKey.Float64(e.Duration.Seconds()))
		}
	case policies.RetryScheduled:
		t.retryWaits.record(ctx, l, e.Wait)
		addEvent(ctx, "holdfast.retry", call, l, waitKey.Float64(e.Wait.Seconds()))
	case policies.RetryDeclined:
		l.detail = detail{reasonKey, getReasonName(e.Reason)}
		t.declinedRetries.add(ctx, l)
		addEvent(ctx, "holdfast.retry.declined", call, l)
	case policies.TimedOut:
		l = newLimitLabel(call, e.Limit)
		t.timeouts.add(ctx, l)
		addEvent(ctx, "holdfast.timeout", call, l, limitValueKey.String(e.Limit.Limit))
	case policies.Refused:
		l = newLimitLabel(call, e.Limit)
		t.rejections.add(ctx, l)
		addEvent(ctx, "holdfast.refusal", call, l, limitValueKey.String(e.Limit.Limit))
	case policies.BreakerChanged:
		l.scope, l.detail = e.Scope, detail{stateKey, string(e.To)}
		t.breakerChanges.add(ctx, l)
		addEvent(ctx, "holdfast.breaker.change", call, l, previousStateKey.String(string(e.From)))
	case policies.EndpointChanged:
		l.endpoint, l.detail = getEndpointLabel(call.Endpoint), detail{endpointStateKey, "restored"}
		if e.Ejected {
			l.detail.value = "ejected"
		}
		t.endpointChanges.add(ctx, l)
		addEvent(ctx, "holdfast.endpoint.change", call, l)
	case policies.HoldOffStarted:
		t.holdOffs.add(ctx, l)
		addEvent(ctx, "holdfast.hold_off", call, l, waitKey.Float64(e.Pause.Seconds()))
	case policies.RouteTaken:
		l.route = e.Route
		t.fallbacks.add(ctx, l)
		addEvent(ctx, "holdfast.fallback", call, l)
	case policies.Resumed:
		t.resumes.add(ctx, l)
		addEvent(ctx, "holdfast.resume", call, l, offsetKey.Int64(e.Offset))
	case policies.BodyCut:
		l.errorType = getErrorType(e.Err)
		t.truncatedBodies.add(ctx, l)
		addEvent(ctx, "holdfast.body.cut", call, l)
	case policies.BodyNeglected:
		t.unclosedBodies.add(ctx, l)
		addEvent(ctx, "holdfast.body.neglected", call, l)
	}
}

// MeasureCalls is a layer, for roundtripper.WithCallLayers, that records each call's result after
// its retries and fallbacks.
func (t *Telemetry) MeasureCalls(next http.RoundTripper) http.RoundTripper {
	return roundTripFunc(func(req *http.Request) (*http.Response, error) {
		startedAt, status := time.Now(), 0
		resp, err := next.RoundTrip(req)
		if err == nil && resp != nil {
			status = resp.StatusCode
		}
		call := policies.Call{Method: req.Method, Origin: urlprefix.OriginOf(req.URL).String()}
		l := newOutcomeLabel(call, status, err)
		if cacheStatus := cache.StatusOf(resp); cacheStatus != cache.Miss { // a stale 200 can hide an outage
			l.detail = detail{cacheKey, string(cacheStatus)}
		}
		t.calls.record(req.Context(), l, time.Since(startedAt))
		return resp, err
	})
}

type roundTripFunc func(*http.Request) (*http.Response, error)

func (f roundTripFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }
