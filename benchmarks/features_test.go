package benchmarks

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/failsafe-go/failsafe-go/failsafehttp"

	"github.com/holdfast/holdfast/bodydeadline"
	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func newLayerLibrary(name string, layer roundtripper.Layer) library {
	return newChainLibrary(name, func() roundtripper.Layer { return layer })
}

func BenchmarkLayer(b *testing.B) {
	forEachLibrary(b, []library{
		bare,
		newLayerLibrary("TotalTimeout", roundtripper.TotalTimeout(time.Minute)),
		newLayerLibrary("Fallback", roundtripper.Fallback(apiURL, roundtripper.Route{URL: "https://backup.example.com", Mirror: true})),
		newLayerLibrary("Resume", roundtripper.Resume(policies.Resume{})),
		newLayerLibrary("Breaker", roundtripper.Breaker(policies.Breaker{})),
		newLayerLibrary("Breaker-rate", roundtripper.Breaker(policies.Breaker{FailureRate: 0.5, SlowCall: time.Second})),
		newLayerLibrary("HoldOff", roundtripper.HoldOff(policies.HoldOff{})),
		newLayerLibrary("RateLimit", roundtripper.RateLimit(policies.RateLimit{PerSecond: 1e9, Burst: 1e6})),
		newLayerLibrary("Bulkhead", roundtripper.Bulkhead(policies.Bulkhead{})),
		newLayerLibrary("Bulkhead-adaptive", roundtripper.Bulkhead(policies.Bulkhead{Adaptive: true})),
		newLayerLibrary("AttemptTimeout", roundtripper.AttemptTimeout(policies.Timeouts{})),
		newLayerLibrary("AttemptTimeout-adaptive", roundtripper.AttemptTimeout(policies.Timeouts{AttemptFloor: time.Second})),
		newLayerLibrary("Failsafe", roundtripper.Failsafe(failsafehttp.NewRetryPolicyBuilder().Build())),
		newLayerLibrary("ReadWhole", roundtripper.ReadWhole(1<<20)),
		newLayerLibrary("RequestID", roundtripper.RequestID("")),
		newLayerLibrary("Idle", bodydeadline.Idle(time.Minute)),
		newHoldfastLibrary("stack-observed", policies.Default(), roundtripper.WithObserver(func(context.Context, policies.Event) {})),
		newHoldfastLibrary("stack-logged", policies.Default(), roundtripper.WithObserver(roundtripper.LogTo(slog.New(slog.NewTextHandler(io.Discard, nil))))),
	}, newGETBenchmark(stub))
}

func forEachSize(b *testing.B, unit string, sizes []int, run func(*testing.B, int)) {
	for _, size := range sizes {
		b.Run(fmt.Sprint(unit, "=", size), func(b *testing.B) {
			b.ReportAllocs()
			run(b, size)
		})
	}
}

// BenchmarkRoutes succeeds only on the last route.
func BenchmarkRoutes(b *testing.B) {
	forEachSize(b, "routes", []int{2, 20}, func(b *testing.B, n int) {
		routes := make([]roundtripper.Route, n)
		for i := range routes {
			routes[i] = roundtripper.Route{URL: fmt.Sprintf("https://%d.example.com", n-1-i), Mirror: true}
		}
		newGETBenchmark(transportFunc(func(req *http.Request) (*http.Response, error) {
			if req.URL.Host != "0.example.com" {
				return newStubResponse(req, http.StatusServiceUnavailable), nil
			}
			return stub(req)
		}))(b, newLayerLibrary("", roundtripper.Fallback(apiURL, routes...)))
	})
}

func BenchmarkPrefixes(b *testing.B) {
	forEachSize(b, "prefixes", []int{10, 100}, func(b *testing.B, n int) {
		cfg := policies.Config{Prefixes: map[string]policies.Config{}}
		for i := range n {
			cfg.Prefixes[fmt.Sprint("https://api.example.com/v1/other", i)] = policies.RPC()
		}
		newGETBenchmark(stub)(b, newHoldfastLibrary("", cfg))
	})
}

func BenchmarkChaosRules(b *testing.B) {
	forEachSize(b, "rules", []int{0, 10, 100}, func(b *testing.B, n int) {
		rules := make([]chaos.Rule, n)
		for i := range rules {
			rules[i] = chaos.Status(503).Path(fmt.Sprint("/other", i))
		}
		newGETBenchmark(chaos.New(stub, rules...))(b, bare)
	})
}

// BenchmarkWaiters shares one permit among many callers.
func BenchmarkWaiters(b *testing.B) {
	forEachSize(b, "waiters", []int{100, 1000}, func(b *testing.B, n int) {
		yielding := transportFunc(func(req *http.Request) (*http.Response, error) {
			runtime.Gosched()
			return stub(req)
		})
		send := newHoldfastLibrary("", policies.Config{Bulkhead: policies.Bulkhead{MaxConcurrent: 1}}).newSender(b, yielding)
		run := newConcurrentGETs(b, n, send, apiURL)
		b.ResetTimer()
		run(b.N)
	})
}

// newConcurrentGETs returns a function that shares GETs among callers, each with a context of its own.
func newConcurrentGETs(tb testing.TB, callerCount int, send sendFunc, url string) func(count int) {
	requests, buffers := make([]*http.Request, callerCount), make([][4096]byte, callerCount)
	for i := range requests {
		ctx, cancel := context.WithCancel(tb.Context())
		tb.Cleanup(cancel)
		requests[i] = newRequest(ctx, http.MethodGet, url, nil)
	}
	return func(count int) {
		runConcurrently(tb, callerCount, count, func(callerIndex int) error {
			_, err := sendAndDrain(send, requests[callerIndex], buffers[callerIndex][:])
			return err
		})
	}
}

// runConcurrently shares count operations among callers.
func runConcurrently(tb testing.TB, callerCount, count int, operation func(callerIndex int) error) {
	var wg sync.WaitGroup
	for callerIndex := range callerCount {
		wg.Go(func() {
			for i := callerIndex; i < count; i += callerCount {
				if err := operation(callerIndex); err != nil {
					tb.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
}
