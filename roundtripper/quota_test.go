package roundtripper_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/policies"
)

// windowServer allows each credential 3 requests a minute under each first path segment, with GitHub's headers.
type windowServer struct {
	mu             sync.Mutex
	usedCounts     map[string]int
	rejectionCount int
}

func (s *windowServer) RoundTrip(req *http.Request) (*http.Response, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	resource, reset := strings.Split(req.URL.Path, "/")[1], time.Now().Truncate(time.Minute).Add(time.Minute)
	key := fmt.Sprint(req.Header.Get("Authorization"), resource, reset)
	resp := &http.Response{StatusCode: http.StatusOK, Body: http.NoBody, Request: req}
	if s.usedCounts[key]++; s.usedCounts[key] > 3 {
		resp.StatusCode, s.rejectionCount = http.StatusForbidden, s.rejectionCount+1
	}
	resp.Header = http.Header{
		"X-Ratelimit-Limit": {"3"}, "X-Ratelimit-Remaining": {fmt.Sprint(max(3-s.usedCounts[key], 0))},
		"X-Ratelimit-Reset": {fmt.Sprint(reset.Unix())}, "X-Ratelimit-Resource": {resource},
	}
	return resp, nil
}

func TestExhaustedQuotaDelaysOnlyItsOwnCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := &windowServer{usedCounts: map[string]int{}}
		rt := newStack(t, server, policies.Default())
		for _, name := range []string{"a", "b", "c"} {
			assert.Zero(t, sendGET(t.Context(), rt, apiURL+"/repos/"+name).duration)
		}
		assert.Zero(t, sendGET(t.Context(), rt, apiURL+"/search/code").duration, "another resource")
		assert.Zero(t, sendRequest(rt, newPOST(t.Context(), apiURL+"/repos/a", "Authorization", "other")).duration, "another credential")

		require.Error(t, sendGET(newCancelingContext(t, time.Second), rt, apiURL+"/repos/a").err)
		r := sendRequest(rt, newPOST(t.Context(), apiURL+"/repos/d"))
		r.requireOK(t, "")
		assert.Equal(t, 59*time.Second, r.duration)
		assert.Zero(t, server.rejectionCount)
		assert.Zero(t, rt.Stats()[0].Queued)
	})
}

func TestCallThatCannotWaitForAQuotaIsSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := newStack(t, &windowServer{usedCounts: map[string]int{}}, policies.Default())
		for range 3 {
			sendGET(t.Context(), rt, apiURL+"/repos")
		}
		r := getWithTimeout(rt, apiURL+"/repos", 10*time.Second)
		assert.Equal(t, http.StatusForbidden, r.status)
		assert.Zero(t, r.duration)
	})
}

func newHeaderTransport(headers ...http.Header) http.RoundTripper {
	count := 0
	return transportFunc(func(req *http.Request) (*http.Response, error) {
		count++
		return &http.Response{StatusCode: http.StatusOK, Header: headers[min(count, len(headers))-1], Body: http.NoBody, Request: req}, nil
	})
}

func TestImplausibleQuotasAreIgnored(t *testing.T) {
	newHeader := func(limit, remaining, reset string) http.Header {
		return http.Header{"Ratelimit-Limit": {limit}, "Ratelimit-Remaining": {remaining}, "Ratelimit-Reset": {reset}}
	}
	cached := newHeader("9", "0", "60")
	cached.Set("Age", "5")
	for name, headers := range map[string][]http.Header{
		"always zero":    {newHeader("9", "0", "60")},
		"negative":       {newHeader("9", "8", "60"), newHeader("9", "-1", "60")},
		"changing limit": {newHeader("9", "8", "60"), newHeader("5", "1", "60"), newHeader("5", "0", "60")},
		"cached":         {newHeader("9", "8", "60"), cached},
	} {
		runInBubble(t, name, func(t *testing.T) {
			rt := newStack(t, newHeaderTransport(headers...), policies.Default())
			for range 5 {
				assert.Zero(t, sendGET(t.Context(), rt, apiURL).duration)
			}
		})
	}
}

func FuzzQuotaHeadersNeverDelayACallPastItsDeadline(f *testing.F) {
	f.Add("9", "1", "0", "20")
	f.Add("9", "1", "0", "90")
	f.Add("1e400", "99999999999999999999", "0.5", "-6m0s")
	f.Add("0", "0.001", "0", "1ns")
	f.Add("5", "4", `a;r=0;t=5,b;r=;t`, "2100-01-01T00:00:00Z")
	f.Fuzz(func(t *testing.T, limit, first, second, reset string) {
		for _, format := range []string{"X-Ratelimit-%s", "X-Ratelimit-%s-Tokens", "Anthropic-Ratelimit-Requests-%s"} {
			synctest.Test(t, func(t *testing.T) {
				newHeader := func(remaining string) http.Header {
					return http.Header{
						fmt.Sprintf(format, "Limit"): {limit}, fmt.Sprintf(format, "Remaining"): {remaining}, fmt.Sprintf(format, "Reset"): {reset}, "Ratelimit": {remaining},
					}
				}
				rt := newStack(t, newHeaderTransport(newHeader(first), newHeader(second)), policies.Default())
				for range 5 {
					r := getWithTimeout(rt, apiURL, time.Minute)
					assert.Less(t, r.duration, time.Minute)
					require.NoError(t, r.err)
				}
			})
		}
	})
}

func TestExhaustedGitHubQuotaDelaysNoOtherResource(t *testing.T) {
	for _, prefix := range []string{"", "/api/v3"} {
		runInBubble(t, prefix, func(t *testing.T) {
			usedCounts, resetAt := map[string]int{}, time.Now().Add(time.Hour)
			rt := newStack(t, transportFunc(func(req *http.Request) (*http.Response, error) {
				resource := map[bool]string{false: "core", true: "search"}[strings.Contains(req.URL.Path, "search")]
				if !strings.HasSuffix(req.URL.Path, "/rate_limit") {
					usedCounts[resource]++
				}
				return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody, Request: req, Header: http.Header{
					"X-Ratelimit-Limit": {"2"}, "X-Ratelimit-Remaining": {fmt.Sprint(2 - usedCounts[resource])},
					"X-Ratelimit-Reset": {fmt.Sprint(resetAt.Unix())}, "X-Ratelimit-Resource": {resource},
				}}, nil
			}), policies.GitHub())
			for _, path := range []string{"/repos/a", "/rate_limit", "/repos/a", "/rate_limit", "/search/code"} {
				assert.Zero(t, sendGET(t.Context(), rt, apiURL+prefix+path).duration, path)
			}
			assert.Equal(t, time.Hour, sendGET(t.Context(), rt, apiURL+prefix+"/repos/a").duration.Round(time.Minute))
		})
	}
}
