package roundtripper_test

import (
	"context"
	"io"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// newBreakerConfig is a stack in which one call is one result for the breaker.
func newBreakerConfig(p policies.Breaker) policies.Config {
	return policies.Config{Breaker: p, Retry: policies.Retry{Disabled: true}}
}

func TestBreakerOutcomeClassification(t *testing.T) {
	const success, failure, neutral = "success", "failure", "neutral"
	sendPlainGET := func(t *testing.T, rt http.RoundTripper) { sendGET(t.Context(), rt, apiURL) }
	mustFail := func(req *http.Request) bool { return req.Header.Get("X-Fail") != "" }
	for _, tc := range []struct {
		name     string
		rule     chaos.Rule
		call     func(*testing.T, http.RoundTripper)
		expected string
	}{
		{"200", chaos.Pass(), sendPlainGET, success},
		{"404", chaos.Status(404), sendPlainGET, success},
		{"408", chaos.Status(408), sendPlainGET, success},
		{"early Close", chaos.Download.Stall(1, chaos.Forever), func(t *testing.T, rt http.RoundTripper) { openResponse(t.Context(), t, rt, apiURL).Body.Close() }, success},
		{"501", chaos.Status(501), sendPlainGET, failure},
		{"503 left open", chaos.Status(503, chaos.Body("x")), func(t *testing.T, rt http.RoundTripper) { openResponse(t.Context(), t, rt, apiURL) }, failure},
		{"refused", chaos.Refuse(), sendPlainGET, failure},
		{"truncated body", chaos.Download.Cut(1), sendPlainGET, failure},
		{"deadline on the headers", chaos.Hang(), func(t *testing.T, rt http.RoundTripper) { sendGET(newTimeoutContext(t, time.Second), rt, apiURL) }, failure},
		{"deadline on the body", chaos.Download.Stall(1, chaos.Forever), func(t *testing.T, rt http.RoundTripper) { sendGET(newTimeoutContext(t, time.Second), rt, apiURL) }, failure},
		{"429", chaos.Status(429), sendPlainGET, neutral},
		{"bad certificate", chaos.BadCertificate(), sendPlainGET, neutral},
		{"canceled on the headers", chaos.Hang(), func(t *testing.T, rt http.RoundTripper) { sendGET(newCancelingContext(t, time.Second), rt, apiURL) }, neutral},
		{"canceled on the body", chaos.Download.Stall(1, chaos.Forever), func(t *testing.T, rt http.RoundTripper) { sendGET(newCancelingContext(t, time.Second), rt, apiURL) }, neutral},
		{"deadline expired before the call", chaos.Pass(), func(t *testing.T, rt http.RoundTripper) { sendGET(newTimeoutContext(t, 0), rt, apiURL) }, neutral},
		{"deadline between reads", chaos.Pass(), func(t *testing.T, rt http.RoundTripper) {
			openResponse(newTimeoutContext(t, time.Second), t, rt, apiURL)
			time.Sleep(2 * time.Second)
		}, neutral},
		{"deadline on the source", chaos.Pass(), func(t *testing.T, rt http.RoundTripper) {
			pr, _ := io.Pipe()
			sendRequest(rt, newRequest(newTimeoutContext(t, time.Second), "POST", apiURL, pr))
		}, neutral},
	} {
		runInBubble(t, tc.name, func(t *testing.T) {
			p := policies.Breaker{Failures: 2, OpenFor: time.Hour}
			for name, build := range map[string]func(http.RoundTripper) http.RoundTripper{
				"stack":      func(base http.RoundTripper) http.RoundTripper { return newStack(t, base, newBreakerConfig(p)) },
				"standalone": func(base http.RoundTripper) http.RoundTripper { return roundtripper.Breaker(p)(base) },
			} {
				server := newChaosTransport(chaos.Sequence(chaos.Status(500), tc.rule, chaos.Pass()), chaos.Status(500).If(mustFail))
				rt := build(server)
				// All calls share one path, and so every scope.
				sendFailing := func() error {
					return sendRequest(rt, newRequest(t.Context(), http.MethodGet, apiURL, nil, "X-Fail", "true")).err
				}
				require.NoError(t, sendFailing())
				tc.call(t, rt)
				actual := failure
				if sendFailing() == nil {
					actual = neutral
					if sendFailing() == nil {
						actual = success
					}
				}
				assert.Equal(t, tc.expected, actual, name)
			}
		})
	}
}

func TestTruncatedBodiesOpenTheBreakerOnLoopback(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(_ int, w http.ResponseWriter, _ *http.Request) {
			wiretest.WriteAndFlush(w, "start")
			wiretest.AbortResponse()
		})
		healthy := p.StartServer(t, func(int, http.ResponseWriter, *http.Request) {})
		rt := newStack(t, s.Base, newBreakerConfig(policies.Breaker{Failures: 3, OpenFor: time.Hour}))
		for range 3 {
			require.Error(t, sendGET(t.Context(), rt, s.URL+"/file?secret").readErr)
		}
		err := sendGET(t.Context(), rt, s.URL+"/file?secret").err
		require.ErrorIs(t, err, policies.ErrBreakerOpen)
		require.ErrorIs(t, err, circuitbreaker.ErrOpen)
		assertNotSent(t, err)
		assert.Contains(t, policies.AsError(err).Error(), s.URL+": breaker open for this path (Breaker.Failures = 3); 0 attempts, not sent")
		sendGET(t.Context(), rt, healthy.URL).requireOK(t, "")
	})
}

func TestBreakerOpensOnceAndAdmitsOneProbe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var events eventRecorder
		server := newChaosTransport(chaos.Sequence(
			chaos.All(chaos.Status(500), chaos.Latency(2*time.Second)), chaos.Status(500), chaos.Latency(time.Second),
		))
		rt := newStack(t, server, newBreakerConfig(policies.Breaker{Failures: 1, OpenFor: time.Second, Grace: policies.Off}), roundtripper.WithObserver(events.observe))
		lateResult := getInBackground(t.Context(), rt)
		sendGET(t.Context(), rt, apiURL)
		time.Sleep(1500 * time.Millisecond)

		rejectedCount := 0
		for _, r := range getConcurrently(t.Context(), rt, apiURL, 50) {
			if r.err != nil {
				rejectedCount++
			}
		}
		assert.Equal(t, 49, rejectedCount)
		assert.Equal(t, 500, (<-lateResult).status, "it failed during the probe")
		var states []policies.BreakerState
		for _, e := range filterEvents[policies.BreakerChanged](&events) {
			states = append(states, e.To)
		}
		assert.Equal(t, []policies.BreakerState{"open", "half-open", "closed"}, states)
	})
}

func TestBreakerProbes(t *testing.T) {
	p := policies.Breaker{Failures: 1, OpenFor: time.Second, MaxOpenFor: 4 * time.Second, Successes: 3, Grace: policies.Off}
	runInBubble(t, "back off up to MaxOpenFor", func(t *testing.T) {
		server := newChaosTransport(chaos.Status(500))
		rt := newStack(t, server, newBreakerConfig(p))
		for countRequests(server) < 6 {
			sendGET(t.Context(), rt, apiURL)
			time.Sleep(10 * time.Millisecond)
		}
		log := server.Log()
		for i, expected := range []float64{1, 2, 4, 4, 4} {
			assert.InEpsilon(t, expected, log[i+1].Time.Sub(log[i].Time).Seconds(), 0.22)
		}
	})
	runInBubble(t, "follow a successful probe immediately and complete at the headers", func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Status(500).First(1)), newBreakerConfig(p))
		sendGET(t.Context(), rt, apiURL)
		time.Sleep(2 * time.Second)
		for _, expected := range []policies.BreakerState{"half-open", "half-open", "closed"} {
			openResponse(t.Context(), t, rt, apiURL)
			assert.Equal(t, expected, rt.Stats()[0].Breaker)
		}
	})
	runInBubble(t, "with a neutral result do not block later probes", func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Sequence(chaos.Status(500), chaos.Hang(), chaos.Status(429))), newBreakerConfig(p))
		for range 3 {
			sendGET(newCancelingContext(t, time.Millisecond), rt, apiURL)
			time.Sleep(5 * time.Second)
		}
		sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
	})
}

func TestBreakerGrace(t *testing.T) {
	cfg := newBreakerConfig(policies.Breaker{Failures: 1})
	runInBubble(t, "covers a short outage", func(t *testing.T) {
		server := newChaosTransport(chaos.Status(503).Between(0, 2*time.Second))
		rt := newStack(t, server, cfg)
		sendGET(t.Context(), rt, apiURL)
		waiting := getInBackground(t.Context(), rt)
		assert.Equal(t, 1, rt.Stats()[0].Queued)
		successCount := 0
		for _, r := range append(getConcurrently(t.Context(), rt, apiURL, 99), <-waiting) {
			require.NoError(t, r.err)
			if r.status == http.StatusOK {
				successCount++
			}
		}
		// The intervals are 0.1, 0.2, 0.4s and then Grace/12, less up to 20% jitter: at most 6 probes in 2s.
		assert.GreaterOrEqual(t, successCount, 94, "all but the probes")
	})
	runInBubble(t, "ends, and later calls fail immediately", func(t *testing.T) {
		// A timeout opens it: after fast failures, a probe that hangs would close it.
		rt := newStack(t, newChaosTransport(chaos.Hang().Path("/hang")), cfg)
		sendGET(newTimeoutContext(t, time.Second), rt, apiURL+"/hang")
		ctx := newTimeoutContext(t, 7*time.Second)
		rejectedCount := 0
		for _, r := range getConcurrently(ctx, rt, apiURL+"/hang", 30) {
			if r.duration == 6*time.Second {
				require.ErrorIs(t, r.err, policies.ErrBreakerOpen)
				rejectedCount++
			}
		}
		assert.Greater(t, rejectedCount, 10)
		for _, r := range getConcurrently(t.Context(), rt, apiURL, 20) {
			assert.Zero(t, r.duration)
		}
	})
	runInBubble(t, "ends with the context", func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Status(503)), cfg)
		sendGET(t.Context(), rt, apiURL)
		r := sendGET(newCancelingContext(t, time.Millisecond), rt, apiURL)
		require.ErrorIs(t, r.err, context.Canceled)
		assertNotSent(t, r.err)
		assert.Equal(t, time.Millisecond, r.duration)

		r = sendGET(newTimeoutContext(t, 10*time.Millisecond), rt, apiURL)
		require.ErrorIs(t, r.err, policies.ErrBreakerOpen)
		assert.Zero(t, r.duration, "no probe is due in that time")
	})
}

func TestQueuedCallRevalidatesItsBreakerPermit(t *testing.T) {
	for name, queue := range map[string]policies.Config{
		"bulkhead":   {Bulkhead: policies.Bulkhead{MaxConcurrent: 1}},
		"rate limit": {RateLimit: policies.RateLimit{PerSecond: 0.5}},
	} {
		runInBubble(t, name, func(t *testing.T) {
			queue.Retry.Disabled = true
			sendCall := func(grace time.Duration) callResult {
				queue.Breaker = policies.Breaker{Failures: 1, OpenFor: 2 * time.Second, Grace: grace}
				rt := newStack(t, newChaosTransport(chaos.All(chaos.Status(500, chaos.Body("x")), chaos.Latency(time.Second)).First(1)), queue)
				failing := getInBackground(t.Context(), rt)
				defer func() {
					<-failing
					assert.Zero(t, rt.Stats()[0].InFlight)
				}()
				return sendGET(t.Context(), rt, apiURL)
			}
			require.ErrorIs(t, sendCall(policies.Off).err, policies.ErrBreakerOpen)
			r := sendCall(0)
			r.requireOK(t, "ok")
			assert.InDelta(t, 3, r.duration.Seconds(), 0.4, "as the probe")
		})
	}
}

func TestRateBreakers(t *testing.T) {
	countCallsUntilOpen := func(t *testing.T, p policies.Breaker, interval time.Duration, rules ...chaos.Rule) int {
		p.OpenFor, p.MinCalls = time.Hour, 10
		rt := newStack(t, newChaosTransport(rules...), newBreakerConfig(p))
		for n := range 100 {
			if sendRequest(rt, newUpload(t.Context(), "PUT", apiURL, 200<<10)).err != nil {
				return n
			}
			time.Sleep(interval)
		}
		return -1
	}
	synctest.Test(t, func(t *testing.T) {
		failures, slow := policies.Breaker{FailureRate: 0.5}, policies.Breaker{SlowCall: 100 * time.Millisecond}
		assert.Equal(t, 10, countCallsUntilOpen(t, failures, 0, chaos.Status(500).Every(2)))
		assert.Equal(t, -1, countCallsUntilOpen(t, failures, 0, chaos.Status(500).Every(3)))
		assert.Equal(t, -1, countCallsUntilOpen(t, failures, 2*time.Second, chaos.Status(500).Every(2)), "too few in the window")
		assert.Equal(t, -1, countCallsUntilOpen(t, policies.Breaker{}, 0, chaos.Status(500).Every(2)), "it is opt-in")
		assert.Equal(t, 10, countCallsUntilOpen(t, slow, 0, chaos.Latency(100*time.Millisecond).Every(2)))
		assert.Equal(t, -1, countCallsUntilOpen(t, slow, 0, chaos.Latency(99*time.Millisecond)))
		assert.Equal(t, -1, countCallsUntilOpen(t, slow, 0, chaos.Upload.Stall(10, 200*time.Millisecond)), "the upload is not counted")
	})
}

func TestBreakerKeyGroupsCalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		getPath := func(req *http.Request) string { return req.URL.Path }
		rt := newStack(t, newChaosTransport(chaos.Status(500).Path("/a")), newBreakerConfig(policies.Breaker{Failures: 1, OpenFor: time.Hour, Key: getPath}))
		sendGET(t.Context(), rt, apiURL+"/a")
		require.ErrorIs(t, sendGET(t.Context(), rt, backupURL+"/a").err, policies.ErrBreakerOpen)
		sendGET(t.Context(), rt, apiURL+"/b").requireOK(t, "ok")
	})
}

func TestForceBreaker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Status(500).First(1)), newBreakerConfig(policies.Breaker{Failures: 1, OpenFor: 24 * time.Hour}))
		sendGET(t.Context(), rt, apiURL)
		require.NoError(t, rt.ForceBreaker("https://API.test:443/", policies.BreakerClosed))
		sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
		require.NoError(t, rt.ForceBreaker(apiURL, ""))
		require.ErrorContains(t, sendGET(t.Context(), rt, apiURL).err, "Breaker.Failures")

		require.NoError(t, rt.ForceBreaker(backupURL, policies.BreakerOpen))
		time.Sleep(time.Hour)
		require.NoError(t, rt.Update(policies.Config{}))
		err := sendGET(t.Context(), rt, backupURL).err
		require.ErrorIs(t, err, policies.ErrBreakerOpen)
		require.ErrorContains(t, err, "ForceBreaker")
		assert.True(t, rt.Stats()[1].Forced)

		require.ErrorContains(t, rt.ForceBreaker("api.test", policies.BreakerOpen), "absolute URL")
		require.ErrorContains(t, rt.ForceBreaker(apiURL+"/v1", policies.BreakerOpen), "without a path")
		require.ErrorContains(t, rt.ForceBreaker(apiURL, policies.BreakerHalfOpen), "half-open")
	})
}

func TestObserverMayCloseTheBodyThatOpenedTheBreaker(t *testing.T) {
	var resp *http.Response
	transitionCount := 0
	rt := newStack(t, newChaosTransport(chaos.Download.Cut(1)), newBreakerConfig(policies.Breaker{Failures: 1}),
		roundtripper.WithObserver(func(_ context.Context, e policies.Event) {
			if _, changed := e.(policies.BreakerChanged); changed {
				transitionCount++
				resp.Body.Close()
			}
		}))
	resp = openResponse(t.Context(), t, rt, apiURL)
	_, _ = io.ReadAll(resp.Body)
	assert.Equal(t, 1, transitionCount)
}
