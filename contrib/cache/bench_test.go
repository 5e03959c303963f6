package cache_test

import (
	"fmt"
	"io"
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/holdfast/holdfast/contrib/cache"
)

func drainResponse(b *testing.B, rt http.RoundTripper, req *http.Request) {
	resp, err := rt.RoundTrip(req)
	if err != nil {
		b.Fatal(err)
	}
	if _, err := io.Copy(io.Discard, resp.Body); err != nil {
		b.Fatal(err)
	}
	resp.Body.Close()
}

func runForEachSize(b *testing.B, run func(b *testing.B, origin http.RoundTripper, req *http.Request)) {
	for _, size := range []int{1 << 10, 256 << 10} {
		b.Run(fmt.Sprint(size>>10, "KiB"), func(b *testing.B) {
			b.ReportAllocs()
			run(b, newStubTransport(make([]byte, size), 5, 20),
				newRequest(withHeader("Authorization", "Bearer 0123456789abcdef"), withHeader("Accept", "application/json")))
		})
	}
}

func BenchmarkHit(b *testing.B) {
	runForEachSize(b, func(b *testing.B, origin http.RoundTripper, req *http.Request) {
		rt := cache.New(ttlConfig)(origin)
		drainResponse(b, rt, req)
		for b.Loop() {
			drainResponse(b, rt, req)
		}
	})
}

// BenchmarkMiss requests a new URL each time, so it includes storing and eviction.
func BenchmarkMiss(b *testing.B) {
	runForEachSize(b, func(b *testing.B, origin http.RoundTripper, req *http.Request) {
		rt := cache.New(cache.Config{TTL: time.Minute, MaxBytes: 8 << 20})(origin)
		for i := 0; b.Loop(); i++ {
			req.URL.RawQuery = strconv.Itoa(i)
			drainResponse(b, rt, req)
		}
	})
}

// BenchmarkOrigin measures the stub transport alone, as a baseline for BenchmarkMiss.
func BenchmarkOrigin(b *testing.B) {
	runForEachSize(b, func(b *testing.B, origin http.RoundTripper, req *http.Request) {
		for b.Loop() {
			drainResponse(b, origin, req)
		}
	})
}
