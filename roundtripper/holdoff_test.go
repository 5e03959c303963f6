package roundtripper_test

import (
	"context"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// newRejectingTransport responds to the first rejectionCount requests with status and retryAfter, and then with 200.
func newRejectingTransport(requestNumber int64, status int, retryAfter string) http.RoundTripper {
	var requestCount atomic.Int64
	return transportFunc(func(req *http.Request) (*http.Response, error) {
		resp := &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: http.NoBody, Request: req}
		if requestCount.Add(1) <= requestNumber {
			resp.StatusCode = status
			resp.Header.Set("Retry-After", retryAfter)
		}
		return resp, nil
	})
}

// newPausedHoldOff returns a standalone layer at the start of a 2s pause for apiURL.
func newPausedHoldOff(t *testing.T, p policies.HoldOff) http.RoundTripper {
	rt := roundtripper.Chain(newRejectingTransport(5, http.StatusTooManyRequests, "2"), roundtripper.HoldOff(p))
	getConcurrently(t.Context(), rt, apiURL, 5)
	return rt
}

func TestHoldOffPausesOnlyAfterFive429sWithRetryAfter(t *testing.T) {
	for name, tc := range map[string]struct {
		policy         policies.HoldOff
		rejectionCount int
		status         int
		retryAfter     string
		pause          time.Duration
	}{
		"five":                            {rejectionCount: 5, status: 429, retryAfter: "2", pause: 2 * time.Second},
		"until a date":                    {rejectionCount: 5, status: 429, retryAfter: "Sat, 01 Jan 2000 00:00:03 GMT", pause: 3 * time.Second},
		"up to MaxPause":                  {rejectionCount: 5, status: 429, retryAfter: "99999999999999999999", pause: 5 * time.Second},
		"not four":                        {rejectionCount: 4, status: 429, retryAfter: "2"},
		"not without Retry-After":         {rejectionCount: 20, status: 429},
		"not for a malformed Retry-After": {rejectionCount: 20, status: 429, retryAfter: "soon"},
		"not for a 503":                   {rejectionCount: 20, status: 503, retryAfter: "2"},
		"not when disabled":               {policy: policies.HoldOff{Disabled: true}, rejectionCount: 20, status: 429, retryAfter: "2"},
	} {
		runInBubble(t, name, func(t *testing.T) {
			rt := roundtripper.Chain(newRejectingTransport(int64(tc.rejectionCount), tc.status, tc.retryAfter), roundtripper.HoldOff(tc.policy))
			for range tc.rejectionCount {
				require.Equal(t, tc.status, sendGET(t.Context(), rt, apiURL).status)
			}
			next := sendGET(t.Context(), rt, apiURL)
			next.requireOK(t, "")
			assert.Equal(t, tc.pause, next.duration)
		})
	}
}

func TestHoldOffCountsAFirstBatchInTheOrderSent(t *testing.T) {
	for name, tc := range map[string]struct {
		isThrottled func(requestNumber int64) bool
		isPaused    bool
	}{
		"2% isolated 429s": {isThrottled: func(requestNumber int64) bool { return requestNumber%50 == 0 }},
		"five of 21":       {isThrottled: func(requestNumber int64) bool { return requestNumber <= 21 && requestNumber%5 == 1 }},
		"five in a row":    {isThrottled: func(requestNumber int64) bool { return 200 < requestNumber && requestNumber <= 205 }, isPaused: true},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var requestCount atomic.Int64
			rt := roundtripper.Chain(transportFunc(func(req *http.Request) (*http.Response, error) {
				if tc.isThrottled(requestCount.Add(1)) {
					return addResponseDelay(newRejectingTransport(1, http.StatusTooManyRequests, "2")).RoundTrip(req)
				}
				time.Sleep(20 * time.Millisecond) // the 429 responses arrive first
				return newRejectingTransport(0, 0, "").RoundTrip(req)
			}), roundtripper.HoldOff(policies.HoldOff{}))
			for range 400 {
				getInBackground(t.Context(), rt)
				synctest.Wait()
			}
			time.Sleep(100 * time.Millisecond)
			assert.Equal(t, tc.isPaused, sendGET(t.Context(), rt, apiURL).duration > time.Second)
		})
	}
}

func TestFullHoldOffQueueErrorNamesTheQueueLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := newPausedHoldOff(t, policies.HoldOff{})
		for range 5000 {
			getInBackground(t.Context(), rt)
		}
		synctest.Wait()
		err := sendGET(t.Context(), rt, apiURL).err
		require.ErrorIs(t, err, policies.ErrRateLimited)
		require.ErrorContains(t, err, "calls waiting in HoldOff = 5000")
		assert.NotContains(t, err.Error(), "MaxWait")
		assertNotSent(t, err)
	})
}

func TestHoldOffIsSharedByOriginAndCredential(t *testing.T) {
	for name, tc := range map[string]struct {
		key      policies.KeyFunc
		url      string
		headers  []string
		isPaused bool
	}{
		"another path":       {url: apiURL + "/other", isPaused: true},
		"another origin":     {url: backupURL},
		"another credential": {url: apiURL, headers: []string{"Authorization", "Bearer other"}},
		"the same key":       {key: policies.Overall, url: backupURL, headers: []string{"Authorization", "Bearer other"}, isPaused: true},
		"another key":        {key: func(req *http.Request) string { return req.URL.Path }, url: apiURL + "/other"},
	} {
		runInBubble(t, name, func(t *testing.T) {
			r := sendRequest(newPausedHoldOff(t, policies.HoldOff{Key: tc.key}), newRequest(t.Context(), http.MethodGet, tc.url, nil, tc.headers...))
			r.requireOK(t, "")
			assert.Equal(t, tc.isPaused, r.duration > 0)
		})
	}
}

func TestHoldOffImmediatelyRejectsAWaitBeyondMaxWaitOrTheDeadline(t *testing.T) {
	for name, tc := range map[string]struct{ maxWait, deadline time.Duration }{
		"MaxWait":      {time.Second, time.Hour},
		"the deadline": {time.Hour, time.Second},
	} {
		runInBubble(t, name, func(t *testing.T) {
			body := newNonReplayableBody("payload")
			r := sendRequest(newPausedHoldOff(t, policies.HoldOff{MaxWait: tc.maxWait}), newRequest(newTimeoutContext(t, tc.deadline), http.MethodPost, apiURL, body))
			require.ErrorIs(t, r.err, policies.ErrRateLimited)
			require.ErrorContains(t, r.err, "HoldOff.MaxWait")
			assertNotSent(t, r.err)
			assert.Zero(t, r.duration)
			assert.Positive(t, body.closeCount.Load())
		})
	}
}

func TestHoldOffInTheStack(t *testing.T) {
	runInBubble(t, "a wait ends with its context", func(t *testing.T) {
		r := sendGET(newCancelingContext(t, time.Second), newPausedHoldOff(t, policies.HoldOff{}), apiURL)
		require.ErrorIs(t, r.err, context.Canceled)
		assertNotSent(t, r.err)
		assert.Equal(t, time.Second, r.duration)
	})

	runInBubble(t, "concurrent 429s cause one pause, and its retries cost no budget", func(t *testing.T) {
		var events eventRecorder
		// Up to 12 rejections can arrive before five of them are within 20 consecutive attempts.
		cfg := policies.Config{Retry: policies.Retry{Budget: policies.Budget{Tokens: 12}}}
		rt := newStack(t, addResponseDelay(newRejectingTransport(50, http.StatusTooManyRequests, "1")), cfg, roundtripper.WithObserver(events.observe))
		for _, r := range getConcurrently(t.Context(), rt, apiURL, 50) {
			r.requireOK(t, "")
		}
		started := filterEvents[policies.HoldOffStarted](&events)
		require.Len(t, started, 1)
		assert.Equal(t, time.Second, started[0].Pause)
	})

	runInBubble(t, "the retry of an isolated 429 costs budget", func(t *testing.T) {
		cfg := policies.Config{Retry: policies.Retry{Budget: policies.Budget{Tokens: 1, PerSecond: 1e-9}}}
		r := sendGET(t.Context(), newStack(t, newRejectingTransport(2, http.StatusTooManyRequests, "1"), cfg), apiURL)
		assert.Equal(t, policies.BudgetEmpty, r.getReport().Declined)
	})

	runInBubble(t, "a call that waited is checked by the breaker again", func(t *testing.T) {
		throttling := newRejectingTransport(5, http.StatusTooManyRequests, "2")
		// Tenants pause separately, but share every scope of the breaker.
		getTenant := func(req *http.Request) string { return req.Header.Get("X-Tenant") }
		rt := newStack(t, transportFunc(func(req *http.Request) (*http.Response, error) {
			if getTenant(req) != "" {
				return newRejectingTransport(1, http.StatusBadGateway, "").RoundTrip(req)
			}
			return throttling.RoundTrip(req)
		}), policies.Config{Retry: policies.Retry{Disabled: true}, Breaker: policies.Breaker{Failures: 1, OpenFor: time.Hour}, HoldOff: policies.HoldOff{Key: getTenant}})
		getConcurrently(t.Context(), rt, apiURL, 5)
		waiting := getInBackground(t.Context(), rt)
		sendRequest(rt, newRequest(t.Context(), http.MethodGet, apiURL, nil, "X-Tenant", "other"))
		assert.ErrorIs(t, (<-waiting).err, policies.ErrBreakerOpen)
	})
}

func TestHoldOffUsesAQuotaThatHasASmallBurst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const perSecond, seconds = 50, 60
		quota, end := rate.NewLimiter(perSecond, 20), time.Now().Add(seconds*time.Second)
		rt := newStack(t, transportFunc(func(req *http.Request) (*http.Response, error) {
			time.Sleep(10 * time.Millisecond)
			if !quota.Allow() {
				return newRejectingTransport(1, http.StatusTooManyRequests, "1").RoundTrip(req)
			}
			time.Sleep(50 * time.Millisecond)
			return respondLocally(req)
		}), policies.Config{})
		var successCount atomic.Int32
		var workers sync.WaitGroup
		for range 50 {
			workers.Go(func() {
				for time.Now().Before(end) {
					if sendGET(t.Context(), rt, apiURL).status == http.StatusOK {
						successCount.Add(1)
					}
				}
			})
		}
		workers.Wait()
		assert.Greater(t, int(successCount.Load()), perSecond*seconds*8/10)
	})
}

// addResponseDelay delays each response, so that all concurrent calls are sent before the first one returns.
func addResponseDelay(next http.RoundTripper) http.RoundTripper {
	return transportFunc(func(req *http.Request) (*http.Response, error) {
		time.Sleep(time.Millisecond)
		return next.RoundTrip(req)
	})
}
