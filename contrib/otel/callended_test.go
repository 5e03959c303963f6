package otel_test

import (
	"io"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	"go.opentelemetry.io/otel/attribute"

	"github.com/holdfast/holdfast/contrib/cache"
	"github.com/holdfast/holdfast/contrib/otel"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestUnknownOutcomeHasACounterAndASpanEvent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSDK(t)
		transport := s.newTransport(transportFunc(func(*http.Request) (*http.Response, error) {
			time.Sleep(9 * time.Second)
			return nil, io.ErrUnexpectedEOF
		}), policies.Config{Prefixes: map[string]policies.Config{api + "/v1": {}}}, roundtripper.WithCallLayers(roundtripper.RequestID("")))
		ctx, span := s.traces.Tracer("test").Start(t.Context(), "job")
		sendRequest(ctx, t, transport, "POST", api+"/v1/secret?secret")
		span.End()

		assert.Equal(t, values{"http.request.method=POST," + server: 1}, s.collectMetrics()["holdfast.calls.outcome_unknown"])
		assert.Equal(t, values{"holdfast.phase=server," + server: 1}, s.collectMetrics()["holdfast.call.phase.duration"])
		events := s.spans.Ended()[0].Events()
		last := events[len(events)-1]
		require.Equal(t, "holdfast.call", last.Name)
		actual := encodeAttributes(attribute.NewSet(last.Attributes...))
		assert.Regexp(t, `duration=9,holdfast.outcome_unknown=true,holdfast.prefix=https://api.test/v1,holdfast.request_id=[-0-9a-f]{36},.*timing.server=9,`, actual)
		assert.NotContains(t, actual, "secret")
	})
}

func TestCountersOfAHealthyOriginStartAtZero(t *testing.T) {
	s := newSDK(t)
	sendRequest(t.Context(), t, s.newTransport(newStatusTransport(200), policies.Config{}), "POST", api)
	metrics := s.collectMetrics()
	for _, name := range []string{"retry.declined", "timeouts", "refusals", "breaker.changes", "endpoint.changes", "hold_offs", "fallbacks", "resumes", "bodies.cut", "bodies.neglected"} {
		assert.Equal(t, values{server: 0}, metrics["holdfast."+name], name)
	}
	assert.Equal(t, values{"http.request.method=POST," + server: 0}, metrics["holdfast.calls.outcome_unknown"])
}

func TestIdleBreakerIsReportedAsClosed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSDK(t)
		sendRequest(t.Context(), t, s.newTransport(newStatusTransport(500), policies.Config{Breaker: policies.Breaker{Failures: 2, Grace: policies.Off}}), "GET", api)
		const closed = "holdfast.breaker.state=closed," + server
		assert.Zero(t, s.collectMetrics()["holdfast.breakers"][closed])
		time.Sleep(3 * time.Minute)
		assert.InDelta(t, 1, s.collectMetrics()["holdfast.breakers"][closed], 0)
	})
}

func TestCachedCallsAreLabeledAndTimed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, origin := newSDK(t), newStatusTransport(200, 503)
		transport, err := roundtripper.New(transportFunc(func(req *http.Request) (*http.Response, error) {
			time.Sleep(time.Second)
			return origin(req)
		}), policies.Config{Retry: policies.Retry{Disabled: true}},
			roundtripper.WithCallLayers(s.MeasureCalls, cache.New(cache.Config{TTL: time.Minute, StaleIfError: time.Hour})), roundtripper.WithObserver(s.Observe))
		require.NoError(t, err)
		ctx, getReport := roundtripper.WithReport(t.Context())
		for range 3 {
			assert.Equal(t, 200, sendRequest(ctx, t, transport, "GET", api))
			time.Sleep(40 * time.Second)
		}
		const ok = "http.request.method=GET,http.response.status_code=200," + server
		assert.Equal(t, values{ok: 1, "holdfast.cache=hit," + ok: 1, "holdfast.cache=stale," + ok: 1}, s.collectMetrics()["holdfast.call.duration"])
		assert.Equal(t, values{"holdfast.phase=server," + server: 2}, s.collectMetrics()["holdfast.call.phase.duration"])
		assert.Equal(t, roundtripper.Timing{Server: 2 * time.Second}, getReport().Timing)
		assert.False(t, getReport().OutcomeUnknown)
	})
}

func TestResendCountContinuesOnFallbackRoute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSDK(t)
		startSpan := func(next http.RoundTripper) http.RoundTripper {
			return otelhttp.NewTransport(next, otelhttp.WithTracerProvider(s.traces))
		}
		transport := s.newTransport(newStatusTransport(503), policies.Config{Retry: policies.Retry{MaxAttempts: 2, BaseDelay: time.Millisecond}},
			roundtripper.WithAttemptLayers(startSpan, otel.ResendCount),
			roundtripper.WithFallback(api, roundtripper.Route{URL: "https://backup.test", Transport: newStatusTransport(503, 200)}))
		ctx, job := s.traces.Tracer("test").Start(t.Context(), "job")
		require.Equal(t, 200, sendRequest(ctx, t, transport, "GET", api))
		job.End()

		getCount := func(attributes []attribute.KeyValue) int64 {
			value, _ := new(attribute.NewSet(attributes...)).Value("http.request.resend_count")
			return value.AsInt64()
		}
		var spanCounts, eventCounts []int64
		for _, span := range s.spans.Ended() {
			if span.Name() != "job" {
				spanCounts = append(spanCounts, getCount(span.Attributes()))
			}
			for _, event := range span.Events() {
				if event.Name == "holdfast.attempt" {
					eventCounts = append(eventCounts, getCount(event.Attributes))
				}
			}
		}
		assert.Equal(t, []int64{0, 1, 2, 3}, spanCounts)
		assert.Equal(t, spanCounts, eventCounts)
	})
}
