package roundtripper_test

import (
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestExplicitAttemptTimeoutIsExact(t *testing.T) {
	for method, attemptCount := range map[string]int{http.MethodPost: 1, http.MethodPut: 6} {
		runInBubble(t, method, func(t *testing.T) {
			var events eventRecorder
			cfg := policies.Config{Timeouts: policies.Timeouts{Attempt: 30 * time.Second}}
			rt := newStack(t, newChaosTransport(chaos.Hang()), cfg, roundtripper.WithObserver(events.observe))
			requireTimeout(t, sendRequest(rt, newUpload(newTimeoutContext(t, time.Hour), method, apiURL, 1<<20)).err, policies.ErrAttemptTimeout)
			attempts := filterEvents[policies.AttemptEnded](&events)
			assert.Len(t, attempts, attemptCount)
			for _, attempt := range attempts {
				assert.Equal(t, 30*time.Second, attempt.Duration)
			}
		})
	}
}

func TestExplicitBodyIdleIsExact(t *testing.T) {
	cfg := policies.Config{Timeouts: policies.Timeouts{BodyIdle: time.Minute}}
	runInBubble(t, "a stream gets the same timeout", func(t *testing.T) {
		r := sendGET(t.Context(), newStack(t, newSlowBodyTransport("", 2, time.Hour), cfg), apiURL)
		require.ErrorContains(t, r.readErr, "Timeouts.BodyIdle")
		assert.Equal(t, time.Minute, r.duration)
	})
	runInBubble(t, "no minimum rate is added", func(t *testing.T) {
		sendGET(t.Context(), newStack(t, newSlowBodyTransport("5", 5, 59*time.Second), cfg), apiURL).requireOK(t, "aaaaa")
	})
}

func TestExplicitMaxConcurrentIsExactInAStalledScope(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newChaosTransport()
		rt := newStack(t, server, policies.Config{Bulkhead: policies.Bulkhead{MaxConcurrent: 400, MaxQueue: policies.Off}})
		sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
		server.SetRules(chaos.Latency(20 * time.Second))
		results := sendAtRate(401, 10*time.Millisecond, func(int) callResult { return sendGET(t.Context(), rt, apiURL) })
		assertAllSucceeded(t, results[:400])
		assert.Equal(t, 20*time.Second, getMaxDuration(results))
		assert.ErrorIs(t, results[400].err, policies.ErrBulkheadFull)
	})
}

// blockedStackFactory returns a stack on which the next call must wait for delay, limited by maxWait.
type blockedStackFactory func(t *testing.T, maxWait, delay time.Duration) http.RoundTripper

func newRateLimitedStack(t *testing.T, maxWait, delay time.Duration) http.RoundTripper {
	rt := newStack(t, newChaosTransport(), policies.Config{RateLimit: policies.RateLimit{PerSecond: 1 / delay.Seconds(), MaxWait: maxWait}})
	sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
	return rt
}

func newHeldOffStack(t *testing.T, maxWait, delay time.Duration) http.RoundTripper {
	cfg := policies.Config{Retry: policies.Retry{Disabled: true}, HoldOff: policies.HoldOff{MaxPause: delay, MaxWait: maxWait}}
	rt := newStack(t, newChaosTransport(chaos.Status(429, chaos.RetryAfter(delay)).First(5)), cfg)
	for range 5 {
		require.Equal(t, 429, sendGET(t.Context(), rt, apiURL).status)
	}
	return rt
}

func newFullBulkheadStack(t *testing.T, maxWait, delay time.Duration) http.RoundTripper {
	cfg := policies.Config{Timeouts: policies.Timeouts{Attempt: policies.Off}, Bulkhead: policies.Bulkhead{MaxConcurrent: 1, MaxWait: maxWait}}
	rt := newStack(t, newChaosTransport(chaos.Latency(delay).First(1)), cfg)
	getInBackground(t.Context(), rt)
	return rt
}

func TestMaxWait(t *testing.T) {
	const minute = time.Minute
	for field, newBlockedStack := range map[string]blockedStackFactory{
		"RateLimit": newRateLimitedStack, "HoldOff": newHeldOffStack, "Bulkhead": newFullBulkheadStack,
	} {
		for name, tc := range map[string]struct {
			maxWait, delay, timeout time.Duration
			isAdmitted              bool
		}{
			"Off has no limit":                    {maxWait: policies.Off, delay: 120 * minute, isAdmitted: true},
			"Off ends with the deadline":          {maxWait: policies.Off, delay: 120 * minute, timeout: minute},
			"explicit admits a shorter wait":      {maxWait: 20 * minute, delay: 19 * minute, isAdmitted: true},
			"explicit overrides a later deadline": {maxWait: minute, delay: 2 * minute, timeout: 60 * minute},
			"automatic admits under 10m":          {delay: 9 * minute, isAdmitted: true},
			"automatic rejects over 10m":          {delay: 11 * minute},
			"automatic follows the deadline":      {delay: 20 * minute, timeout: 60 * minute, isAdmitted: true},
		} {
			if field == "Bulkhead" && tc.maxWait == 0 {
				continue // its default is fixed
			}
			runInBubble(t, field+" "+name, func(t *testing.T) {
				rt := newBlockedStack(t, tc.maxWait, tc.delay)
				r := sendGET(newOptionalTimeoutContext(t, tc.timeout), rt, apiURL)
				if tc.isAdmitted {
					r.requireOK(t, "ok")
					assert.InEpsilon(t, tc.delay.Seconds(), r.duration.Seconds(), 0.25)
					return
				}
				assertNotSent(t, r.err)
				assert.ErrorContains(t, r.err, field+".MaxWait")
				assert.Less(t, r.duration, tc.delay)
			})
		}
	}
}
