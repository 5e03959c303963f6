package roundtripper_test

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// sendAtRate starts count calls, interval apart, and returns their results in that order.
func sendAtRate(count int, interval time.Duration, send func(index int) callResult) []callResult {
	results := make([]callResult, count)
	var wg sync.WaitGroup
	for index := range results {
		wg.Go(func() { results[index] = send(index) })
		time.Sleep(interval)
	}
	wg.Wait()
	return results
}

// getWithTimeout sends a GET whose context ends after timeout. headers alternates names and values.
func getWithTimeout(rt http.RoundTripper, url string, timeout time.Duration, headers ...string) callResult {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return sendRequest(rt, newRequest(ctx, http.MethodGet, url, nil, headers...))
}

func (r callResult) isSuccess() bool { return r.status == http.StatusOK && r.readErr == nil }

// assertAllSucceeded reports only the first failure, since results may hold thousands.
func assertAllSucceeded(t *testing.T, results []callResult) {
	t.Helper()
	var failures []string
	for index, r := range results {
		if !r.isSuccess() {
			failures = append(failures, fmt.Sprintf("call %d: status %d, error %v, read error %v", index, r.status, r.err, r.readErr))
		}
	}
	if assert.NotEmpty(t, results) && len(failures) > 0 {
		t.Errorf("%d of %d calls failed; the first was %s", len(failures), len(results), failures[0])
	}
}

func getMaxDuration(results []callResult) (maxDuration time.Duration) {
	for _, r := range results {
		maxDuration = max(maxDuration, r.duration)
	}
	return maxDuration
}

func matchHeader(name, value string) func(*http.Request) bool {
	return func(req *http.Request) bool { return req.Header.Get(name) == value }
}
