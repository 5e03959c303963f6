package otel_test

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.uber.org/goleak"

	"github.com/holdfast/holdfast/contrib/otel"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// sdkFixture is a Telemetry on the real SDK, with the SDK's own limit on series removed.
type sdkFixture struct {
	*otel.Telemetry
	tb     testing.TB
	reader *sdkmetric.ManualReader
	spans  *tracetest.SpanRecorder
	traces *sdktrace.TracerProvider
}

func newSDK(tb testing.TB, opts ...otel.Option) *sdkFixture {
	s := &sdkFixture{tb: tb, reader: sdkmetric.NewManualReader(), spans: tracetest.NewSpanRecorder()}
	s.traces = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(s.spans))
	provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(s.reader), sdkmetric.WithCardinalityLimit(0))
	var err error
	s.Telemetry, err = otel.New(append(opts, otel.WithMeterProvider(provider))...)
	require.NoError(tb, err)
	return s
}

func (s *sdkFixture) newTransport(base http.RoundTripper, cfg policies.Config, opts ...roundtripper.Option) *roundtripper.Transport {
	transport, err := roundtripper.New(base, cfg, append(opts, roundtripper.WithObserver(s.Observe), roundtripper.WithCallLayers(s.MeasureCalls))...)
	require.NoError(s.tb, err)
	s.Track(transport)
	return transport
}

// collectMetrics returns values, or a histogram's counts, by name and then by attributes.
func (s *sdkFixture) collectMetrics() map[string]map[string]float64 {
	var collected metricdata.ResourceMetrics
	require.NoError(s.tb, s.reader.Collect(context.Background(), &collected))
	all := map[string]map[string]float64{}
	for _, scope := range collected.ScopeMetrics {
		for _, m := range scope.Metrics {
			values := map[string]float64{}
			all[m.Name] = values
			switch data := m.Data.(type) {
			case metricdata.Sum[int64]:
				for _, p := range data.DataPoints {
					values[encodeAttributes(p.Attributes)] = float64(p.Value)
				}
			case metricdata.Gauge[float64]:
				for _, p := range data.DataPoints {
					values[encodeAttributes(p.Attributes)] = p.Value
				}
			case metricdata.Histogram[float64]:
				for _, p := range data.DataPoints {
					values[encodeAttributes(p.Attributes)] = float64(p.Count)
				}
			}
		}
	}
	return all
}

func encodeAttributes(set attribute.Set) string { return set.Encoded(attribute.DefaultEncoder()) }

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// newStatusTransport returns the statuses in order, and then repeats the last.
func newStatusTransport(statuses ...int) transportFunc {
	return func(*http.Request) (*http.Response, error) {
		status := statuses[0]
		if len(statuses) > 1 {
			statuses = statuses[1:]
		}
		return newResponse(status), nil
	}
}

func newResponse(status int) *http.Response {
	return &http.Response{StatusCode: status, Header: http.Header{}, ContentLength: 2, Body: io.NopCloser(strings.NewReader("ok"))}
}

// sendRequest returns the status, or zero for an error.
func sendRequest(ctx context.Context, tb testing.TB, transport http.RoundTripper, method, url string) int {
	req, err := http.NewRequestWithContext(ctx, method, url, nil)
	if err != nil {
		tb.Error(err)
		return 0
	}
	resp, err := (&http.Client{Transport: transport}).Do(req)
	if err != nil {
		return 0
	}
	defer resp.Body.Close()
	if _, err := io.Copy(io.Discard, resp.Body); err != nil {
		return 0
	}
	return resp.StatusCode
}

var fastRetry = policies.Retry{BaseDelay: time.Millisecond}
