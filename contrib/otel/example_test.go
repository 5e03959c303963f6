package otel_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"

	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/holdfast/holdfast/contrib/otel"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func Example() {
	var calls atomic.Int32
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if calls.Add(1) == 1 {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
	defer api.Close()

	telemetry, err := otel.New()
	if err != nil {
		panic(err)
	}
	spanPerAttempt := func(next http.RoundTripper) http.RoundTripper { return otelhttp.NewTransport(next) }
	transport, err := roundtripper.New(api.Client().Transport, policies.Default(),
		roundtripper.WithObserver(telemetry.Observe),
		roundtripper.WithCallLayers(telemetry.MeasureCalls),
		roundtripper.WithAttemptLayers(spanPerAttempt, otel.ResendCount),
	)
	if err != nil {
		panic(err)
	}
	stop := telemetry.Track(transport)
	defer stop()

	spans := tracetest.NewSpanRecorder()
	ctx, job := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)).Tracer("example").Start(context.Background(), "job")
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, api.URL, nil)
	if err != nil {
		panic(err)
	}
	resp, err := (&http.Client{Transport: transport}).Do(req)
	if err != nil {
		panic(err)
	}
	resp.Body.Close()
	job.End()

	for _, span := range spans.Ended() {
		fmt.Println(span.Name())
		for _, event := range span.Events() {
			fmt.Println(" ", event.Name)
		}
	}
	// Output:
	// GET
	// GET
	// job
	//   holdfast.attempt
	//   holdfast.retry
	//   holdfast.attempt
	//   holdfast.call
}
