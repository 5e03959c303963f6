package benchmarks

import (
	"net/http"
	"testing"

	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// BenchmarkRetried fails every other attempt with a 503 that has a body, and has no backoff.
func BenchmarkRetried(b *testing.B) {
	retry := policies.Retry{BaseDelay: 1, MaxDelay: 1, Budget: policies.Budget{PerSuccess: 1}}
	libraries := []library{
		retryable, newLayerLibrary("holdfast-retry", roundtripper.Retry(retry)), newHoldfastLibrary("holdfast", policies.Config{Retry: retry}), failsafeStack,
	}
	getStatus := func(requestNumber int) int {
		return []int{http.StatusOK, http.StatusServiceUnavailable}[requestNumber%2]
	}

	b.Run("base=stub", func(b *testing.B) {
		requestCount := 0
		compareLibraries(b, libraries, newGETWorkload(transportFunc(func(req *http.Request) (*http.Response, error) {
			requestCount++
			return newStubResponse(req, getStatus(requestCount)), nil
		})))
	})
	b.Run("base=loopback", func(b *testing.B) {
		compareLibraries(b, libraries, func(tb testing.TB, lib library) func(int) {
			s := wiretest.HTTP1.StartServer(tb, func(requestNumber int, w http.ResponseWriter, _ *http.Request) {
				w.WriteHeader(getStatus(requestNumber))
				_, _ = w.Write(payload)
			})
			return newConcurrentGETs(tb, 1, lib.newSender(tb, s.Base), s.URL)
		})
	})
}
