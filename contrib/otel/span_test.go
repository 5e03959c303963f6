package otel_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	"go.opentelemetry.io/otel/attribute"

	"github.com/holdfast/holdfast/contrib/otel"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func (s *sdkFixture) wrapOtelhttp(next http.RoundTripper) http.RoundTripper {
	return otelhttp.NewTransport(next, otelhttp.WithTracerProvider(s.traces))
}

func TestCallerSpanRecordsFailuresWithoutSecrets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSDK(t, otel.WithMaxOrigins(0))
		failures := 1
		base := transportFunc(func(req *http.Request) (*http.Response, error) {
			if failures--; failures >= 0 {
				return nil, errors.New("cannot reach " + req.URL.String())
			}
			return newResponse(200), nil
		})
		transport := s.newTransport(base, policies.Config{Retry: fastRetry})
		ctx, span := s.traces.Tracer("test").Start(roundtripper.WithIdempotent(t.Context()), "job")
		for range 2 { // the second is healthy
			require.Equal(t, 200, sendRequest(ctx, t, transport, "PURGE", "https://u:hunter2@api.test/hunter2?key=hunter2"))
		}
		span.End()

		var actual []string
		events := s.spans.Ended()[0].Events()
		require.Len(t, events, 4)
		assert.Equal(t, "holdfast.call", events[3].Name)
		for _, event := range events[:3] {
			set, _ := attribute.NewSetWithFiltered(event.Attributes, attribute.NewDenyKeysFilter("holdfast.duration", "holdfast.wait"))
			actual = append(actual, event.Name+" "+encodeAttributes(set))
		}
		const method = "http.request.method=_OTHER,http.request.method_original=PURGE,"
		assert.Equal(t, []string{
			"holdfast.attempt error.type=_OTHER," + method + server,
			"holdfast.retry " + method + server,
			"holdfast.attempt " + method + "http.request.resend_count=1,http.response.status_code=200," + server,
		}, actual)
		assert.NotContains(t, fmt.Sprint(s.collectMetrics()), "hunter2")
	})
}

// attemptHandler responds to one attempt.
type attemptHandler = func(w http.ResponseWriter, r *http.Request, cancelCall func())

func respondWith(status, size int, header ...string) attemptHandler {
	return func(w http.ResponseWriter, _ *http.Request, _ func()) {
		for i := 0; i < len(header); i += 2 {
			w.Header().Set(header[i], header[i+1])
		}
		w.WriteHeader(status)
		fmt.Fprint(w, strings.Repeat("x", size))
	}
}

func flushThen(first, second attemptHandler) attemptHandler {
	return func(w http.ResponseWriter, r *http.Request, cancelCall func()) {
		first(w, r, cancelCall)
		w.(http.Flusher).Flush()
		second(w, r, cancelCall)
	}
}

func blockUntilCanceled(_ http.ResponseWriter, r *http.Request, _ func()) { <-r.Context().Done() }
func abortResponse(http.ResponseWriter, *http.Request, func())            { panic(http.ErrAbortHandler) }
func cancelAndBlock(w http.ResponseWriter, r *http.Request, cancelCall func()) {
	cancelCall()
	blockUntilCanceled(w, r, nil)
}

func startServer(t *testing.T, http2 bool, handlers []attemptHandler, cancelCall func()) *httptest.Server {
	var served atomic.Int32
	target := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		handlers[min(int(served.Add(1)), len(handlers))-1](w, r, cancelCall)
	}))
	if target.EnableHTTP2 = http2; http2 {
		target.StartTLS()
	} else {
		target.Start()
	}
	t.Cleanup(target.Close)
	return target
}

// otelhttp ends a span only when its body is closed or read to the end.
func TestEverySpanOfOtelhttpInsideTheStackEnds(t *testing.T) {
	const largeSize = 200 << 10
	ok := respondWith(200, 2)
	cases := map[string]struct {
		handlers      []attemptHandler
		cfg           policies.Config
		fallback      bool
		status, spans int
	}{
		"healthy":                      {handlers: []attemptHandler{ok}, status: 200, spans: 1},
		"retried":                      {handlers: []attemptHandler{respondWith(503, 10), respondWith(503, 0), ok}, status: 200, spans: 3},
		"large failure body discarded": {handlers: []attemptHandler{respondWith(503, largeSize), ok}, status: 200, spans: 2},
		"attempts exhausted":           {handlers: []attemptHandler{respondWith(503, largeSize)}, status: 503, spans: 6},
		"connection lost":              {handlers: []attemptHandler{abortResponse, ok}, status: 200, spans: 2},
		"truncated failure body":       {handlers: []attemptHandler{flushThen(respondWith(503, 10), abortResponse), ok}, status: 200, spans: 2},
		"fallback succeeds":            {handlers: []attemptHandler{respondWith(503, largeSize), respondWith(503, 10), ok}, cfg: policies.Config{Retry: policies.Retry{MaxAttempts: 2}}, fallback: true, status: 200, spans: 3},
		"a fallback that fails too":    {handlers: []attemptHandler{respondWith(503, largeSize)}, cfg: policies.Config{Retry: policies.Retry{Disabled: true}}, fallback: true, status: 503, spans: 2},
		"retry rejected":               {handlers: []attemptHandler{respondWith(503, 10)}, cfg: policies.Config{Breaker: policies.Breaker{Failures: 1, OpenFor: time.Hour, Grace: policies.Off}}, status: 503, spans: 1},
		"canceled before headers":      {handlers: []attemptHandler{cancelAndBlock}, spans: 1},
		"canceled in a body":           {handlers: []attemptHandler{flushThen(respondWith(200, largeSize), cancelAndBlock)}, spans: 1},
		"header timeout":               {handlers: []attemptHandler{blockUntilCanceled}, cfg: policies.Config{Timeouts: policies.Timeouts{Attempt: 5 * time.Millisecond}}, spans: 6},
		"a body that stalls":           {handlers: []attemptHandler{flushThen(ok, blockUntilCanceled)}, cfg: policies.Config{Timeouts: policies.Timeouts{BodyIdle: 20 * time.Millisecond}}, spans: 1},
		"a download that is resumed":   {handlers: []attemptHandler{flushThen(respondWith(200, 4, "ETag", `"a"`, "Content-Length", "10"), abortResponse), respondWith(206, 6, "ETag", `"a"`, "Content-Range", "bytes 4-9/10")}, status: 200, spans: 2},
		"resume with a different ETag": {handlers: []attemptHandler{flushThen(respondWith(200, 4, "ETag", `"a"`, "Content-Length", "10"), abortResponse), respondWith(200, largeSize, "ETag", `"b"`)}, spans: 2},
	}
	for name, tc := range cases {
		for _, position := range []string{"attempt layer", "base", "attempt layer, HTTP/2"} {
			t.Run(name+"/"+position, func(t *testing.T) {
				s := newSDK(t)
				ctx, cancelCall := context.WithCancel(t.Context())
				defer cancelCall()
				target := startServer(t, strings.HasSuffix(position, "HTTP/2"), tc.handlers, cancelCall)
				base, opts := target.Client().Transport, []roundtripper.Option{roundtripper.WithAttemptLayers(s.wrapOtelhttp, otel.ResendCount)}
				if position == "base" {
					base, opts = s.wrapOtelhttp(otel.ResendCount(base)), nil
				}
				if tc.fallback {
					opts = append(opts, roundtripper.WithFallback(target.URL+"/a", roundtripper.Route{URL: target.URL + "/b"}))
				}
				tc.cfg.Retry.BaseDelay = time.Millisecond
				assert.Equal(t, tc.status, sendRequest(ctx, t, s.newTransport(base, tc.cfg, opts...), "GET", target.URL+"/a"))
				assert.Len(t, s.spans.Started(), tc.spans)
				assert.Eventually(t, func() bool { return len(s.spans.Ended()) == tc.spans }, 5*time.Second, time.Millisecond)
			})
		}
	}
}

func TestResendCountCoversRetriesAndRedirects(t *testing.T) {
	s := newSDK(t)
	redirect := respondWith(302, 0, "Location", "/next")
	target := startServer(t, false, []attemptHandler{respondWith(503, 1), redirect, redirect, respondWith(503, 1), respondWith(200, 1)}, nil)
	transport := s.newTransport(target.Client().Transport, policies.Config{Retry: fastRetry}, roundtripper.WithAttemptLayers(s.wrapOtelhttp, otel.ResendCount))
	require.Equal(t, 200, sendRequest(t.Context(), t, transport, "GET", target.URL))

	var counts []string
	for _, span := range s.spans.Started() {
		set := attribute.NewSet(span.Attributes()...)
		if count, ok := set.Value("http.request.resend_count"); ok {
			counts = append(counts, fmt.Sprint(count.AsInt64()))
		} else {
			counts = append(counts, "none")
		}
	}
	assert.Equal(t, []string{"none", "1", "2", "3", "4"}, counts)
}
