package benchmarks

import (
	"fmt"
	"net/http"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func getLiveBytes() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

func newKeyedPrefixes(count int) policies.Config {
	cfg := policies.Config{Prefixes: map[string]policies.Config{}, Retry: policies.Retry{IdempotencyHeaders: map[string]string{}}}
	for i := range count {
		prefix := fmt.Sprintf("https://api%d.example.com", i)
		cfg.Prefixes[prefix], cfg.Retry.IdempotencyHeaders[prefix] = policies.Config{}, "Idempotency-Key"
	}
	return cfg
}

func measureStackBytes(tb testing.TB, cfg policies.Config) float64 {
	before := getLiveBytes()
	rt, err := roundtripper.New(stub, cfg)
	require.NoError(tb, err)
	defer runtime.KeepAlive(rt)
	return getLiveBytes() - before
}

func TestPrefixesWithIdempotencyHeadersTakeLinearMemory(t *testing.T) {
	require.Less(t, measureStackBytes(t, newKeyedPrefixes(1000)), 20*measureStackBytes(t, newKeyedPrefixes(100)))
}

func BenchmarkKeyedPrefixes(b *testing.B) {
	for _, count := range []int{200, 2000} {
		b.Run(fmt.Sprint("prefixes=", count), func(b *testing.B) {
			cfg := newKeyedPrefixes(count)
			rt, err := roundtripper.New(tracingStub, cfg)
			require.NoError(b, err)
			runCalls(b, rt, http.MethodPost)
			b.ReportMetric(measureStackBytes(b, cfg)/(1<<20), "MiB")
		})
	}
}

func BenchmarkFallbacks(b *testing.B) {
	for _, count := range []int{1, 10_000} {
		b.Run(fmt.Sprint("fallbacks=", count), func(b *testing.B) {
			opts := make([]roundtripper.Option, count)
			for i := range opts {
				opts[i] = roundtripper.WithFallback(fmt.Sprintf("https://api%d.example.com", i), roundtripper.Route{URL: "https://mirror.example.com", Mirror: true})
			}
			rt, err := roundtripper.New(tracingStub, policies.Default(), opts...)
			require.NoError(b, err)
			runCalls(b, rt, http.MethodGet)
		})
	}
}

// BenchmarkFailingPaths fails every other call, each on a path of its own, so that no wider scope opens.
func BenchmarkFailingPaths(b *testing.B) {
	for _, count := range []int{1000, 100_000} {
		b.Run(fmt.Sprint("paths=", count), func(b *testing.B) {
			requests := make([]*http.Request, count)
			for i := range requests {
				requests[i] = newRequest(b.Context(), http.MethodGet, fmt.Sprint(apiURL, "/", i), nil)
			}
			healthy, before := newRequest(b.Context(), http.MethodGet, apiURL+"/99999999", nil), getLiveBytes()
			rt, err := roundtripper.New(transportFunc(func(req *http.Request) (*http.Response, error) {
				if req.URL == healthy.URL {
					return stub(req)
				}
				return &newResponse(req, http.StatusInternalServerError).Response, nil
			}), policies.Config{Retry: policies.Retry{Disabled: true}, Breaker: policies.Breaker{Failures: 1 << 30}})
			require.NoError(b, err)
			buffer, index := make([]byte, 4096), 0
			callBoth := func() {
				index++
				_, _ = sendAndDrain(rt.RoundTrip, requests[index%count], buffer)
				_, err := sendAndDrain(rt.RoundTrip, healthy, buffer)
				require.NoError(b, err)
			}
			for range count {
				callBoth()
			}
			for b.Loop() {
				callBoth()
			}
			b.ReportMetric((getLiveBytes()-before)/(1<<20), "MiB")
			runtime.KeepAlive(callBoth)
		})
	}
}

// BenchmarkQuotaHeaders sets OpenAI's two quotas in every response.
func BenchmarkQuotaHeaders(b *testing.B) {
	header := responseHeader.Clone()
	for _, unit := range []string{"Requests", "Tokens"} {
		header.Set("X-Ratelimit-Limit-"+unit, "1000000000")
		header.Set("X-Ratelimit-Remaining-"+unit, "999999000")
		header.Set("X-Ratelimit-Reset-"+unit, time.Millisecond.String())
	}
	rt, err := roundtripper.New(transportFunc(func(req *http.Request) (*http.Response, error) {
		resp, err := tracingStub(req)
		resp.Header = header
		return resp, err
	}), policies.OpenAI())
	require.NoError(b, err)
	runCalls(b, rt, http.MethodPost)
}

// runCalls times serial calls to one origin through rt.
func runCalls(b *testing.B, rt http.RoundTripper, method string) {
	lib := library{newSender: func(testing.TB, http.RoundTripper) sendFunc { return newClientSender(rt) }}
	newCallWorkload(newTemplates(method, 1), 1).benchmark(b, lib)
}
