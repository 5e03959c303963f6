package otel

import (
	"context"
	"net/http"

	"go.opentelemetry.io/otel/attribute"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// addEvent records the actual origin and endpoint, since spans have no cardinality limit.
func addEvent(ctx context.Context, name string, call policies.Call, l label, extraAttributes ...attribute.KeyValue) {
	span := trace.SpanFromContext(ctx)
	if !span.IsRecording() {
		return
	}
	l.method, l.endpoint = normalizeMethod(call.Method), call.Endpoint
	attributes := append(l.appendTo(make([]attribute.KeyValue, 0, 8)), extraAttributes...)
	if l.method == otherValue {
		attributes = append(attributes, semconv.HTTPRequestMethodOriginal(sanitizeText(call.Method)))
	}
	if count := max(call.Attempt-1, callopts.ResendCount(ctx)); count > 0 { // Attempt restarts on each route
		attributes = append(attributes, semconv.HTTPRequestResendCount(count))
	}
	span.AddEvent(name, trace.WithAttributes(attributes...))
}

// ResendCount is a layer that sets http.request.resend_count on the span of a
// retry or a redirect, which otelhttp cannot know. It belongs directly under
// otelhttp, inside the stack.
func ResendCount(next http.RoundTripper) http.RoundTripper {
	return roundTripFunc(func(req *http.Request) (*http.Response, error) {
		if span := trace.SpanFromContext(req.Context()); span.IsRecording() {
			if count := countResends(req); count > 0 {
				span.SetAttributes(semconv.HTTPRequestResendCount(count))
			}
		}
		return next.RoundTrip(req)
	})
}

func countResends(req *http.Request) int {
	count := roundtripper.CallInfoFrom(req.Context()).ResendCount
	for req != nil && req.Response != nil {
		count += roundtripper.ReportOf(req.Response, nil).Attempts
		req = req.Response.Request
	}
	return count
}
