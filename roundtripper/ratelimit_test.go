package roundtripper_test

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/failsafe-go/failsafe-go/ratelimiter"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// measureStartTimes returns the send time of each admitted call of a burst, in milliseconds.
func measureStartTimes(t *testing.T, rt http.RoundTripper, url string, callCount int) (times []int64) {
	for _, r := range getConcurrently(t.Context(), rt, url, callCount) {
		if r.err == nil {
			times = append(times, r.duration.Round(time.Millisecond).Milliseconds())
			continue
		}
		require.ErrorIs(t, r.err, policies.ErrRateLimited)
		require.ErrorIs(t, r.err, ratelimiter.ErrExceeded)
		assert.Zero(t, r.duration, "a wait longer than MaxWait is rejected immediately")
	}
	slices.Sort(times)
	return times
}

type limiterFunc func(context.Context, string) error

func (f limiterFunc) Wait(ctx context.Context, key string) error { return f(ctx, key) }

func TestRateLimit(t *testing.T) {
	newLimitedTransport := func(p policies.RateLimit) http.RoundTripper { return roundtripper.RateLimit(p)(newChaosTransport()) }

	runInBubble(t, "a bucket allows a burst, up to its capacity", func(t *testing.T) {
		rt := newLimitedTransport(policies.RateLimit{PerSecond: 10, Burst: 3, MaxWait: 250 * time.Millisecond})
		for range 2 {
			assert.Equal(t, []int64{0, 0, 0, 100, 200}, measureStartTimes(t, rt, apiURL, 20))
			time.Sleep(time.Minute)
		}
	})
	runInBubble(t, "a lower rate does not inherit the previous token deficit", func(t *testing.T) {
		rt := newStack(t, newChaosTransport(), policies.Config{RateLimit: policies.RateLimit{PerSecond: 100}})
		for range 400 {
			getInBackground(t.Context(), rt)
		}
		require.NoError(t, rt.Update(policies.Config{RateLimit: policies.RateLimit{PerSecond: 2}}))
		r := sendGET(t.Context(), rt, apiURL)
		r.requireOK(t, "ok")
		assert.InDelta(t, 4*time.Second, r.duration, float64(500*time.Millisecond), "it follows the waiters")
		time.Sleep(time.Second)
	})
	runInBubble(t, "smooth pacing", func(t *testing.T) {
		rt := newLimitedTransport(policies.RateLimit{PerSecond: 10, Smooth: true, MaxWait: 250 * time.Millisecond})
		assert.Equal(t, []int64{0, 100, 200}, measureStartTimes(t, rt, apiURL, 20))
		assert.Equal(t, []int64{0}, measureStartTimes(t, rt, backupURL, 1))
	})
	runInBubble(t, "stacked per origin and overall", func(t *testing.T) {
		overall := roundtripper.RateLimit(policies.RateLimit{PerSecond: 1, Burst: 3, MaxWait: 1, Key: policies.Overall})
		cfg := policies.Config{RateLimit: policies.RateLimit{PerSecond: 1, Burst: 2, MaxWait: 1}}
		rt := newStack(t, newChaosTransport(), cfg, roundtripper.WithAttemptLayers(overall))
		assert.Len(t, measureStartTimes(t, rt, apiURL, 5), 2)
		require.NoError(t, rt.Update(cfg))
		assert.Len(t, measureStartTimes(t, rt, backupURL, 5), 1)
	})
	runInBubble(t, "a canceled wait returns its token", func(t *testing.T) {
		rt := newLimitedTransport(policies.RateLimit{PerSecond: 1})
		sendGET(t.Context(), rt, apiURL)
		require.ErrorIs(t, sendGET(newCancelingContext(t, 100*time.Millisecond), rt, apiURL).err, context.Canceled)
		require.ErrorIs(t, sendGET(newTimeoutContext(t, 100*time.Millisecond), rt, apiURL).err, policies.ErrRateLimited)
		assert.Equal(t, []int64{900}, measureStartTimes(t, rt, apiURL, 1))
	})
	runInBubble(t, "a slow bucket is not refilled by eviction", func(t *testing.T) {
		rt := newLimitedTransport(policies.RateLimit{PerSecond: 1.0 / 3600})
		sendGET(t.Context(), rt, apiURL)
		time.Sleep(30 * time.Minute)
		assert.Empty(t, measureStartTimes(t, rt, apiURL, 1))
	})
	runInBubble(t, "a custom Limiter", func(t *testing.T) {
		errQuota := errors.New("over quota")
		rt := newLimitedTransport(policies.RateLimit{Limiter: limiterFunc(func(ctx context.Context, key string) error {
			switch key {
			case apiURL:
				return nil
			case backupURL:
				return errQuota
			}
			<-ctx.Done()
			return ctx.Err()
		})})
		sendGET(t.Context(), rt, apiURL+"/path").requireOK(t, "ok")
		err := sendGET(t.Context(), rt, backupURL).err
		require.ErrorIs(t, err, errQuota)
		require.ErrorIs(t, err, policies.ErrRateLimited)
		r := sendGET(t.Context(), rt, "https://slow.test")
		require.ErrorIs(t, r.err, policies.ErrRateLimited)
		assertNotSent(t, r.err)
		assert.Equal(t, 10*time.Minute, r.duration, "the automatic MaxWait without a deadline")
	})
}

func TestRateLimitAppliesToCallsThatLeaveAQueueTogether(t *testing.T) {
	const callCount, pause = 24, 10 * time.Second
	for name, tc := range map[string]struct {
		isSmooth bool
		options  []roundtripper.Option
	}{
		"bucket":         {},
		"smooth":         {isSmooth: true},
		"attempt layers": {options: []roundtripper.Option{roundtripper.WithAttemptLayers(thirdPartyLayer)}},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var mu sync.Mutex
			var sendTimes []time.Duration
			start, server := time.Now(), newChaosTransport()
			rt := newStack(t, transportFunc(func(req *http.Request) (*http.Response, error) {
				mu.Lock()
				sendTimes = append(sendTimes, time.Since(start))
				mu.Unlock()
				time.Sleep(time.Until(start.Add(pause)))
				return server.RoundTrip(req)
			}), policies.Config{
				RateLimit: policies.RateLimit{PerSecond: 2, Burst: 1, Smooth: tc.isSmooth},
				Bulkhead:  policies.Bulkhead{MaxConcurrent: 4, MaxWait: policies.Off},
			}, tc.options...)

			for _, r := range getConcurrently(t.Context(), rt, apiURL, callCount) {
				r.requireOK(t, "ok")
			}
			for i := range callCount - 3 {
				assert.GreaterOrEqual(t, sendTimes[i+3]-sendTimes[i], time.Second, "send %d", i)
			}
			assert.LessOrEqual(t, sendTimes[callCount-1], 2*pause, "the queue drains at the full rate")
		})
	}
}

func TestRateLimitKeepsItsKeyUnderAttemptLayers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		removeTenant := func(next http.RoundTripper) http.RoundTripper {
			return transportFunc(func(req *http.Request) (*http.Response, error) {
				req = req.Clone(req.Context())
				req.Header.Del("X-Tenant")
				return next.RoundTrip(req)
			})
		}
		limit := policies.RateLimit{PerSecond: 1, Key: func(req *http.Request) string { return req.Header.Get("X-Tenant") }}
		rt := newStack(t, newChaosTransport(), policies.Config{RateLimit: limit}, roundtripper.WithAttemptLayers(removeTenant))
		assert.Zero(t, getMaxDuration(sendAtRate(10, 0, func(index int) callResult {
			return getWithTimeout(rt, apiURL, time.Minute, "X-Tenant", strconv.Itoa(index))
		})))
	})
}

func TestRateLimitRejectsABacklogBeyondMaxWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Latency(20*time.Second).First(5)), policies.Config{
			RateLimit: policies.RateLimit{PerSecond: 1, MaxWait: 2 * time.Second}, Bulkhead: policies.Bulkhead{MaxConcurrent: 5, MaxWait: policies.Off},
		})
		results := sendAtRate(60, time.Second, func(int) callResult { return sendGET(t.Context(), rt, apiURL) })
		results[59].requireOK(t, "ok")
		assert.LessOrEqual(t, results[59].duration, 2*time.Second)
	})
}
