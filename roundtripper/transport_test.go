package roundtripper_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestWrapCopiesTheClient(t *testing.T) {
	original := &http.Client{Timeout: time.Minute}
	client, err := roundtripper.Wrap(original, policies.Config{})
	require.NoError(t, err)
	assert.Nil(t, original.Transport)
	assert.Equal(t, time.Minute, original.Timeout)
	assert.Zero(t, client.Timeout, "the Transport enforces it")
	assert.IsType(t, new(roundtripper.Transport), client.Transport)

	_, err = roundtripper.Wrap(nil, policies.Config{Retry: policies.Retry{MaxAttempts: -2}}, roundtripper.WithFallback("api.test"))
	require.ErrorContains(t, err, "Retry.MaxAttempts")
	require.ErrorContains(t, err, "primaryURL")
}

func TestInvalidLayerPanicsNamingTheField(t *testing.T) {
	for field, build := range map[string]func(){
		"Timeouts.Total":         func() { roundtripper.TotalTimeout(-time.Second) },
		"Timeouts.Connect":       func() { roundtripper.AttemptTimeout(policies.Timeouts{Connect: -2}) },
		"Retry.BaseDelay":        func() { roundtripper.Retry(policies.Retry{BaseDelay: policies.Off}) },
		"Breaker.FailureRate":    func() { roundtripper.Breaker(policies.Breaker{FailureRate: 50}) },
		"HoldOff.MaxPause":       func() { roundtripper.HoldOff(policies.HoldOff{MaxPause: -2}) },
		"RateLimit.PerSecond":    func() { roundtripper.RateLimit(policies.RateLimit{PerSecond: -2}) },
		"Bulkhead.MaxConcurrent": func() { roundtripper.Bulkhead(policies.Bulkhead{MaxConcurrent: -2}) },
		"Resume.MaxResumes":      func() { roundtripper.Resume(policies.Resume{MaxResumes: -2}) },
		"maxBytes":               func() { roundtripper.ReadWhole(0) },
		"not a header name":      func() { roundtripper.RequestID("a b") },
		"needs an observer":      func() { roundtripper.Observe(nil) },
		"a policy is nil":        func() { roundtripper.Failsafe(nil) },
		"primaryURL":             func() { roundtripper.Fallback(apiURL+"?q", roundtripper.Route{URL: backupURL}) },
		"no routes":              func() { roundtripper.Fallback(apiURL) },
		"route 2: URL":           func() { roundtripper.Fallback(apiURL, roundtripper.Route{URL: backupURL}, roundtripper.Route{}) },
		"After":                  func() { roundtripper.Fallback(apiURL, roundtripper.Route{URL: backupURL, After: -1}) },
		"Respond excludes": func() {
			roundtripper.Fallback(apiURL, roundtripper.Route{URL: backupURL, Respond: newChaosTransport().RoundTrip})
		},
	} {
		func() {
			defer func() { assert.Contains(t, fmt.Sprint(recover()), field) }()
			build()
		}()
	}
}

func TestInvalidOptionsAreErrors(t *testing.T) {
	fallback := roundtripper.WithFallback(apiURL, route{URL: backupURL})
	_, err := roundtripper.New(nil, policies.Config{}, fallback, fallback, roundtripper.WithCallLayers(nil), nil)
	require.ErrorContains(t, err, "an Option is nil")
	require.ErrorContains(t, err, "WithFallback is given twice for "+apiURL)
	require.ErrorContains(t, err, "nil layer")

	_, err = roundtripper.New(newStack(t, nil, policies.Config{}, fallback), policies.Config{}, fallback)
	require.NoError(t, err, "wrapping again replaces the routes")
}

func TestStats(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := policies.Config{Bulkhead: singlePermitBulkhead, Retry: policies.Retry{Budget: policies.Budget{PerSecond: 1e-18}}}
		rt := newStack(t, newChaosTransport(chaos.Sequence(chaos.Hang(), chaos.Status(500))), cfg)
		held := openResponse(t.Context(), t, rt, apiURL)
		sendGET(t.Context(), rt, "https://API.test:443")

		text, err := json.Marshal(rt.Stats())
		require.NoError(t, err)
		assert.JSONEq(t, `[{"origin": "https://api.test", "breaker": "closed", "in_flight": 1, "queued": 0,
			"budget_left": 248.5, "attempts": 3, "retries": 2, "timeouts": 1, "refusals": 1, "unknown_outcomes": 0}]`, string(text))

		held.Body.Close()
		time.Sleep(11 * time.Minute)
		assert.Empty(t, rt.Stats(), "an idle origin is evicted")
	})
}

func TestStatsShowsADisabledBreakerAsClosed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Refuse()), policies.Config{Breaker: policies.Breaker{Failures: 1, Grace: policies.Off}})
		sendGET(t.Context(), rt, apiURL)
		require.Equal(t, policies.BreakerOpen, rt.Stats()[0].Breaker)
		require.NoError(t, rt.Update(policies.Config{Breaker: policies.Breaker{Disabled: true}}))
		assert.Equal(t, policies.BreakerClosed, rt.Stats()[0].Breaker)
	})
}

func TestStateIsBoundedButKeepsCallsInFlight(t *testing.T) {
	ok := transportFunc(func(req *http.Request) (*http.Response, error) {
		if req.URL.Host == "api.test" {
			return &http.Response{StatusCode: http.StatusOK, Body: newNonReplayableBody("x")}, nil
		}
		return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
	})
	rt := newStack(t, ok, policies.Config{Bulkhead: singlePermitBulkhead})
	defer openResponse(t.Context(), t, rt, apiURL).Body.Close()
	for i := range 17_000 {
		openResponse(t.Context(), t, rt, fmt.Sprintf("https://%d.test", i))
	}
	assert.LessOrEqual(t, len(rt.Stats()), 16_384)
	require.ErrorIs(t, sendGET(t.Context(), rt, apiURL).err, policies.ErrBulkheadFull)
}

func TestUpdate(t *testing.T) {
	runInBubble(t, "keeps an open breaker and the consecutive failure count", func(t *testing.T) {
		cfg := newBreakerConfig(policies.Breaker{Failures: 2, OpenFor: time.Hour})
		rt := newStack(t, newChaosTransport(chaos.Status(500)), cfg)
		for _, isRejected := range []bool{false, false, true, true} {
			assert.Equal(t, isRejected, errors.Is(sendGET(t.Context(), rt, apiURL).err, policies.ErrBreakerOpen))
			cfg.Timeouts.Attempt += time.Second
			require.NoError(t, rt.Update(cfg))
		}
	})
	runInBubble(t, "an invalid Config changes nothing", func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Status(500)), policies.Config{Retry: policies.Retry{MaxAttempts: 2}})
		require.ErrorContains(t, rt.Update(policies.Config{Breaker: policies.Breaker{Failures: -2}}), "Breaker.Failures")
		assert.Equal(t, 2, sendGET(t.Context(), rt, apiURL).getReport().Attempts)
		require.NoError(t, rt.Update(policies.Config{}))
		assert.Equal(t, 6, sendGET(t.Context(), rt, apiURL).getReport().Attempts)
	})
	runInBubble(t, "changes limits", func(t *testing.T) {
		rt := newStack(t, newChaosTransport(), policies.Config{Bulkhead: singlePermitBulkhead, RateLimit: policies.RateLimit{PerSecond: 0.001}})
		old := openResponse(t.Context(), t, rt, apiURL)
		require.NoError(t, rt.Update(policies.Config{
			Bulkhead: policies.Bulkhead{MaxConcurrent: 2, MaxQueue: policies.Off}, RateLimit: policies.RateLimit{PerSecond: 1000},
		}))
		openResponse(t.Context(), t, rt, apiURL)
		require.ErrorIs(t, sendGET(t.Context(), rt, apiURL).err, policies.ErrBulkheadFull, "the earlier call counts")
		old.Body.Close()
		openResponse(t.Context(), t, rt, apiURL)
		assert.Equal(t, 2, rt.Stats()[0].InFlight)
	})
	runInBubble(t, "fails no call under load", func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Jitter(time.Millisecond, 10*time.Millisecond)), policies.Config{})
		var wg sync.WaitGroup
		for range 20 {
			wg.Go(func() {
				for range 50 {
					assert.NoError(t, sendGET(t.Context(), rt, apiURL).err)
				}
			})
		}
		for i := range 200 {
			assert.NoError(t, rt.Update(policies.Config{
				Bulkhead:  policies.Bulkhead{MaxConcurrent: 1 + i%7, Adaptive: i%5 == 0, Disabled: i%11 == 0},
				RateLimit: policies.RateLimit{PerSecond: float64(i % 3 * 1000), Smooth: i%2 == 0},
			}))
			time.Sleep(2 * time.Millisecond)
		}
		wg.Wait()
		assert.Zero(t, rt.Stats()[0].InFlight)
	})
}

func TestPrefixesHaveTheirOwnConfigAndState(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		newRetryConfig := func(n int) policies.Config { return policies.Config{Retry: policies.Retry{MaxAttempts: n}} }
		cfg := newRetryConfig(1)
		cfg.Prefixes = map[string]policies.Config{apiURL + "/v1/": newRetryConfig(2), apiURL + "/v1/audio": newRetryConfig(3), backupURL: newRetryConfig(5)}
		rt := newStack(t, newChaosTransport(chaos.Status(500)), cfg, roundtripper.WithFallback(apiURL+"/v2", roundtripper.Route{URL: backupURL}))
		for path, expected := range map[string]int{"/": 1, "/v10": 1, "/v1": 2, "/v1/audios": 2, "/v1/audio/x": 3, "/v2": 1 + 5} {
			assert.Equal(t, expected, sendGET(t.Context(), rt, apiURL+path).getReport().Attempts, path)
		}
		require.NoError(t, rt.Update(cfg))
		counts := map[string]int64{}
		for _, row := range rt.Stats() {
			counts[row.Prefix] = row.Attempts
		}
		assert.Equal(t, map[string]int64{"": 3, apiURL + "/v1": 4, apiURL + "/v1/audio": 3, backupURL: 5}, counts)
	})
}

func getEventNames(recorder *eventRecorder) (names []string) {
	for _, e := range filterEvents[policies.Event](recorder) {
		names = append(names, fmt.Sprint(strings.TrimPrefix(fmt.Sprintf("%T", e), "policies."), e.Subject().Attempt))
	}
	return names
}

func TestEvents(t *testing.T) {
	runInBubble(t, "describe a call, under no lock", func(t *testing.T) {
		var events eventRecorder
		var rt *roundtripper.Transport
		rt = newStack(t, newChaosTransport(chaos.Sequence(chaos.Hang(), chaos.Status(500), chaos.Status(500))), policies.Config{Breaker: policies.Breaker{Failures: 2, OpenFor: time.Hour}},
			roundtripper.WithFallback(apiURL, roundtripper.Route{URL: backupURL}),
			roundtripper.WithObserver(events.observe),
			roundtripper.WithObserver(func(context.Context, policies.Event) { assert.NotEmpty(t, rt.Stats()) }))
		sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
		assert.Equal(t, []string{
			"AttemptStarted1", "TimedOut1", "AttemptEnded1", "RetryDeclined1",
			"RouteTaken1", "AttemptStarted1", "AttemptEnded1", "RetryScheduled1",
			"AttemptStarted2", "BreakerChanged2", "AttemptEnded2", "RetryScheduled2",
			"AttemptStarted3", "Refused3", "AttemptEnded3", "RetryDeclined3",
			"AttemptStarted2", "AttemptEnded2", // the primary's deferred retry
			"CallEnded4",
		}, getEventNames(&events))
		ended := filterEvents[policies.AttemptEnded](&events)
		require.Len(t, ended, 5)
		assert.Equal(t, 30*time.Second, ended[0].Duration)
		assert.Equal(t, policies.AttemptEnded{Method: "GET", Origin: backupURL, Attempt: 1, Status: 500}, ended[1])
		assert.Equal(t, policies.AttemptEnded{Method: "GET", Origin: apiURL, Attempt: 2, Status: 200}, ended[4])
	})
	runInBubble(t, "are emitted once by standalone layers among third-party ones", func(t *testing.T) {
		var events eventRecorder
		timeout := roundtripper.AttemptTimeout(policies.Timeouts{})
		sendGET(t.Context(), roundtripper.Chain(newChaosTransport(chaos.Hang()), roundtripper.Observe(events.observe), thirdPartyLayer, timeout), apiURL)
		sendGET(t.Context(), roundtripper.Chain(newChaosTransport(), roundtripper.Observe(events.observe), roundtripper.Retry(policies.Retry{}), thirdPartyLayer, timeout), apiURL)
		assert.Equal(t, []string{"AttemptStarted1", "TimedOut1", "AttemptEnded1", "CallEnded1", "AttemptStarted1", "AttemptEnded1", "CallEnded1"}, getEventNames(&events))
	})
}

func TestLogContainsNoSecret(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		logger := slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))
		server := newChaosTransport(chaos.Sequence(chaos.Fail(errors.New("cannot reach ?secret")), chaos.Status(503, chaos.Body("secret")), chaos.Status(503), chaos.Hang()))
		rt := newStack(t, server, policies.Config{Breaker: policies.Breaker{Failures: 3, OpenFor: time.Hour}},
			roundtripper.WithObserver(roundtripper.LogTo(logger)), roundtripper.WithFallback(apiURL, roundtripper.Route{URL: backupURL + "?secret"}))
		sendRequest(rt, newRequest(t.Context(), "GET", "https://user:secret@api.test/secret?secret", nil, "Authorization", "secret")).requireOK(t, "ok")

		assert.NotContains(t, log.String(), "secret")
		for _, expected := range []string{
			`level=INFO msg="holdfast: attempt ended" method=GET origin=https://api.test attempt=1 error=other`,
			"field=Timeouts.Attempt limit=30s", "status=503", `level=WARN msg="holdfast: breaker changed"`,
			"holdfast: refused", "holdfast: retrying", "holdfast: not retrying", "route=1", "level=DEBUG",
		} {
			assert.Contains(t, log.String(), expected)
		}
	})
}

func TestCheckStatus(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		check := func(rules ...chaos.Rule) (*roundtripper.StatusError, error) {
			rt := newStack(t, newChaosTransport(rules...), policies.Config{})
			resp, err := rt.RoundTrip(newPOST(t.Context(), apiURL+"?secret"))
			require.NoError(t, err)
			var status *roundtripper.StatusError
			if err = roundtripper.CheckStatus(resp); errors.As(err, &status) {
				assert.Zero(t, rt.Stats()[0].InFlight)
			}
			return status, err
		}
		_, err := check()
		require.NoError(t, err)
		require.ErrorContains(t, roundtripper.CheckStatus(nil), "the response is nil")

		status, err := check(chaos.Status(429, chaos.RetryAfter(time.Hour), chaos.Body(strings.Repeat("secret", 10_000))))
		require.EqualError(t, err, "holdfast: https://api.test: status 429 Too Many Requests, asked to wait 1h0m0s; not retried: "+string(policies.RetryAfterTooLong))
		assert.Len(t, status.Body, 4<<10)
		assert.Equal(t, time.Hour, status.RetryAfter)
		assert.False(t, roundtripper.OutcomeUnknown(nil, err))

		status, err = check(chaos.Status(500, chaos.Body("start of it")), chaos.Download.Stall(5, chaos.Forever))
		assertOutcomeUnknown(t, err)
		assert.Equal(t, "start", string(status.Body))
		assert.Equal(t, policies.NotRepeatable, roundtripper.ReportOf(nil, err).Declined)
	})
}

func TestWrappingTwiceDoesNotMultiplyRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var events eventRecorder
		server := newChaosTransport(chaos.Status(503))
		first := newStack(t, server, policies.Config{}, roundtripper.WithObserver(events.observe))
		sendGET(t.Context(), newStack(t, first, policies.Config{Retry: policies.Retry{MaxAttempts: 3}}), apiURL)
		assert.Equal(t, 3, countRequests(server))
		assert.Len(t, filterEvents[policies.AttemptEnded](&events), 3)
	})
}

func TestPrefixInheritsIdempotencyHeaders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := policies.Config{
			Retry:    policies.Retry{IdempotencyHeaders: map[string]string{apiURL: "Dedupe"}},
			Prefixes: map[string]policies.Config{apiURL + "/audio": policies.Upload()},
		}
		sendRequest(newStack(t, newChaosTransport(chaos.LoseReply().First(1)), cfg), newPOST(t.Context(), apiURL+"/audio")).requireOK(t, "ok")
	})
}

func TestSilentFailuresAreLogged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		rt := newStack(t, newChaosTransport(chaos.Sequence(chaos.Download.Cut(1), chaos.Status(500))), policies.Config{},
			roundtripper.WithFallback(apiURL, roundtripper.Route{URL: backupURL}),
			roundtripper.WithObserver(roundtripper.LogTo(slog.New(slog.NewTextHandler(&log, nil)))))
		sendGET(t.Context(), rt, apiURL)
		assert.Equal(t, policies.RouteUnsafe, sendRequest(rt, newPOST(t.Context(), apiURL)).getReport().Declined)
		abandoned := openResponse(t.Context(), t, rt, apiURL)
		time.Sleep(time.Hour)
		synctest.Wait()
		abandoned.Body.Close()
		for _, expected := range []string{"body was truncated", "route was skipped", "neither read nor closed"} {
			assert.Equal(t, 1, strings.Count(log.String(), expected), expected)
		}
	})
	assert.ErrorContains(t, sendGET(t.Context(), newStack(t, &http.Transport{}, policies.Config{}), "localhost/v1").err, "http:// or https://")
}

func TestDisabledSectionsDoNothing(t *testing.T) {
	runInBubble(t, "Breaker", func(t *testing.T) {
		server := newChaosTransport(chaos.Status(500))
		sendGET(t.Context(), newStack(t, server, policies.Config{Breaker: policies.Breaker{Disabled: true, Failures: 1, OpenFor: time.Hour}}), apiURL)
		assert.Equal(t, 6, countRequests(server))
	})
	runInBubble(t, "Resume", func(t *testing.T) {
		rt := newStack(t, chaos.New(chaos.Handler(etagFileHandler), chaos.Download.Cut(10).First(1)), policies.Config{Resume: policies.Resume{Disabled: true}})
		assert.ErrorIs(t, sendGET(t.Context(), rt, apiURL).readErr, io.ErrUnexpectedEOF)
	})
}
