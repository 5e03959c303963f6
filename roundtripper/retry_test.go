package roundtripper_test

import (
	"context"
	"errors"
	"io"
	"math"
	"net/http"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestRetriesShareOneConnection(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(n int, w http.ResponseWriter, _ *http.Request) {
			if n <= 2 {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
			wiretest.WriteAndFlush(w, strconv.Itoa(n))
		})
		r := sendGET(t.Context(), newStack(t, s.Base, newFastConfig()), s.URL)
		r.requireOK(t, "3")
		assert.Equal(t, roundtripper.Report{Attempts: 3}, r.getReport())
		assert.Equal(t, 1, s.ConnectionCount())
	})
}

func TestLastResponseIsComplete(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		errorBody := strings.Repeat("text", 100_000)
		s := p.StartServer(t, func(n int, w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusServiceUnavailable)
			wiretest.WriteAndFlush(w, errorBody+strconv.Itoa(n))
		})
		r := sendGET(t.Context(), newStack(t, s.Base, newFastConfig()), s.URL)
		require.NoError(t, errors.Join(r.err, r.readErr))
		assert.Equal(t, errorBody+"6", r.body)
		assert.Equal(t, roundtripper.Report{Attempts: 6, Declined: policies.AttemptsUsed}, r.getReport())
	})
}

func TestRetryDeclineReasons(t *testing.T) {
	newUnavailableRule := func(opts ...chaos.StatusOption) chaos.Rule {
		return chaos.Status(503, append(opts, chaos.Body("busy"))...)
	}
	getTestContext := func(t *testing.T) context.Context { return t.Context() }
	for _, tc := range []struct {
		reason      policies.Reason
		cfg         policies.Config
		ctx         func(*testing.T) context.Context
		rule        chaos.Rule
		attempts    int
		maxDuration time.Duration
	}{
		{policies.AttemptsUsed, policies.Config{}, getTestContext, newUnavailableRule(), 6, 16 * time.Second},
		{policies.RetryDisabled, policies.Config{Retry: policies.Retry{Disabled: true}}, getTestContext, newUnavailableRule(), 1, 0},
		{policies.RetryDisabled, policies.Config{}, func(t *testing.T) context.Context { return roundtripper.WithoutRetry(t.Context()) }, newUnavailableRule(), 1, 0},
		{policies.RetryAfterTooLong, policies.Config{}, getTestContext, newUnavailableRule(chaos.RetryAfter(61 * time.Second)), 1, 0},
		{policies.RetryAfterTooLong, policies.Config{}, getTestContext, newUnavailableRule(chaos.Header("Retry-After", strings.Repeat("9", 400))), 1, 0},
		{policies.NoTimeLeft, policies.Config{}, func(t *testing.T) context.Context { return newTimeoutContext(t, 2*time.Second) }, newUnavailableRule(chaos.RetryAfter(20 * time.Second)), 1, 0},
		{policies.NoTimeLeft, policies.Config{Timeouts: policies.Timeouts{Total: 2 * time.Second}}, getTestContext, newUnavailableRule(chaos.RetryAfter(20 * time.Second)), 1, 0},
		{policies.BudgetEmpty, policies.Config{Retry: policies.Retry{Budget: policies.Budget{Tokens: 1}}}, getTestContext, newUnavailableRule(), 2, 150 * time.Millisecond},
		{policies.AttemptRefused, policies.Config{Breaker: policies.Breaker{Failures: 2, OpenFor: time.Hour}}, getTestContext, newUnavailableRule(), 2, time.Second},
		{policies.AttemptRefused, policies.Config{RateLimit: policies.RateLimit{PerSecond: 0.01, MaxWait: 5 * time.Second}}, getTestContext, newUnavailableRule(), 1, time.Second},
		{policies.PermanentFailure, policies.Config{}, getTestContext, chaos.Status(501, chaos.Body("busy")), 1, 0},
	} {
		runInBubble(t, string(tc.reason), func(t *testing.T) {
			var events eventRecorder
			server := newChaosTransport(tc.rule)
			r := sendGET(tc.ctx(t), newStack(t, server, tc.cfg, roundtripper.WithObserver(events.observe)), apiURL)
			require.NoError(t, r.err)
			assert.Equal(t, "busy", r.body)
			assert.Equal(t, roundtripper.Report{Attempts: tc.attempts, Declined: tc.reason}, r.getReport())
			assert.Equal(t, tc.attempts, countRequests(server))
			assert.LessOrEqual(t, r.duration, tc.maxDuration)
			declined := filterEvents[policies.RetryDeclined](&events)
			require.Len(t, declined, 1)
			assert.Equal(t, tc.reason, declined[0].Reason)
		})
	}
}

func TestResponseTakesPrecedenceOverLaterUnsentAttempts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sendCall := func(body string) callResult {
			server := newChaosTransport(chaos.Sequence(chaos.Status(502, chaos.Body(body)), chaos.Refuse(), chaos.Refuse(), chaos.Refuse(), chaos.Refuse(), chaos.Refuse()))
			return sendGET(t.Context(), newStack(t, server, policies.Config{}), apiURL)
		}
		maxBufferedBody := strings.Repeat("x", 64<<10)
		assert.Equal(t, maxBufferedBody, sendCall(maxBufferedBody).body)

		r := sendCall(maxBufferedBody + "x")
		assertOutcomeUnknown(t, r.err)
		assert.ErrorContains(t, r.err, "6 attempts, last status 502")
	})
}

func TestRetryAfterIsALowerBound(t *testing.T) {
	runInBubble(t, "retries are jittered after it", func(t *testing.T) {
		server := newChaosTransport(chaos.Status(503, chaos.RetryAfter(time.Second)).First(15))
		distinct := map[time.Duration]bool{}
		for _, r := range getConcurrently(t.Context(), newStack(t, server, policies.Config{}), apiURL, 15) {
			r.requireOK(t, "ok")
			assert.GreaterOrEqual(t, r.duration, time.Second)
			assert.LessOrEqual(t, r.duration, 1250*time.Millisecond)
			distinct[r.duration.Round(time.Millisecond)] = true
		}
		assert.Greater(t, len(distinct), 8)
	})
	runInBubble(t, "as a date", func(t *testing.T) {
		date := time.Now().Add(8 * time.Second).UTC().Format(http.TimeFormat)
		r := sendGET(t.Context(), newStack(t, newChaosTransport(chaos.Status(429, chaos.Header("Retry-After", date)).First(1)), policies.Config{}), apiURL)
		assert.InDelta(t, 9, r.duration.Seconds(), 1)
	})
	runInBubble(t, "an invalid value leaves the backoff unchanged", func(t *testing.T) {
		for _, value := range []string{"-5", "0", "soon", "Mon, 02 Jan 1995 15:04:05 GMT"} {
			r := sendGET(t.Context(), newStack(t, newChaosTransport(chaos.Status(503, chaos.Header("Retry-After", value)).First(1)), policies.Config{}), apiURL)
			assert.InDelta(t, 0.1, r.duration.Seconds(), 0.05, value)
		}
	})
	runInBubble(t, "from a hint in the body", func(t *testing.T) {
		cfg := policies.Config{Retry: policies.Retry{Hint: func(_ *http.Response, start []byte) (time.Duration, bool) {
			wait, err := time.ParseDuration(strings.TrimSpace(string(start)))
			return wait, err == nil
		}}}
		r := sendGET(t.Context(), newStack(t, newChaosTransport(chaos.Status(429, chaos.Body("8s")).First(1)), cfg), apiURL)
		assert.InDelta(t, 9, r.duration.Seconds(), 1)

		long := "2h" + strings.Repeat(" ", 100_000)
		r = sendGET(t.Context(), newStack(t, newChaosTransport(chaos.Status(429, chaos.Body(long))), cfg), apiURL)
		assert.Equal(t, long, r.body, "the hint must not consume the body")
		assert.Equal(t, policies.RetryAfterTooLong, r.getReport().Declined)
	})
}

func TestExtremeSettingsNeitherOverflowNorSpin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newChaosTransport(chaos.Status(503))
		r := sendGET(t.Context(), roundtripper.Chain(server, roundtripper.Retry(policies.Retry{MaxAttempts: 200})), apiURL)
		assert.Equal(t, 200, countRequests(server))
		assert.Greater(t, r.duration, 190*5*time.Second)

		const maxDuration = time.Duration(math.MaxInt64)
		cfg := policies.Config{
			Timeouts: policies.Timeouts{Connect: maxDuration, Attempt: maxDuration, BodyIdle: maxDuration, Total: maxDuration},
			Retry:    policies.Retry{BaseDelay: maxDuration, MaxDelay: maxDuration, MaxRetryAfter: maxDuration},
			Breaker:  policies.Breaker{Failures: 1, OpenFor: maxDuration, Grace: maxDuration},
		}
		server = newChaosTransport(chaos.Status(503).First(1))
		sendGET(newCancelingContext(t, time.Hour), newStack(t, server, cfg), apiURL)
		assert.Equal(t, 1, countRequests(server))
		sendGET(t.Context(), newStack(t, server, cfg), apiURL).requireOK(t, "ok")
	})
}

func TestStalledErrorBodyDelaysTheRetryByAtMostOneSecond(t *testing.T) {
	for name, build := range retryBuilders {
		runInBubble(t, name, func(t *testing.T) {
			server := newChaosTransport(chaos.All(chaos.Status(503, chaos.Body("never")), chaos.Download.Stall(1, chaos.Forever)).First(1))
			r := sendGET(t.Context(), build(t, server, policies.Retry{}), apiURL)
			r.requireOK(t, "ok")
			assert.Equal(t, time.Second, r.duration)
		})
	}
}

func TestCancelEndsABackoffImmediately(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := policies.Config{Retry: policies.Retry{BaseDelay: 5 * time.Second}}
		for _, rule := range []chaos.Rule{chaos.Status(503), chaos.Reset()} {
			r := sendGET(newCancelingContext(t, time.Second), newStack(t, newChaosTransport(rule), cfg), apiURL)
			require.ErrorIs(t, r.err, context.Canceled)
			assertOutcomeUnknown(t, r.err)
			assert.Equal(t, time.Second, r.duration)
		}
		assertNotSent(t, sendRequest(newStack(t, newChaosTransport(chaos.Status(429)), cfg), newPOST(newCancelingContext(t, time.Second), apiURL)).err)
	})
}

func TestBudgetBoundsRetriesAndRefills(t *testing.T) {
	for name, build := range retryBuilders {
		runInBubble(t, name, func(t *testing.T) {
			server := newChaosTransport(chaos.Status(429).Path("/busy"))
			rt := build(t, server, policies.Retry{BaseDelay: 1, Budget: policies.Budget{Tokens: 5, PerSecond: 0.1}})
			countRetries := func(url string) int {
				before := countRequests(server)
				getConcurrently(t.Context(), rt, url+"/busy", 10)
				return countRequests(server) - before - 10
			}
			assert.Equal(t, 5, countRetries(apiURL))
			assert.Equal(t, 0, countRetries(apiURL))
			assert.Equal(t, 5, countRetries(backupURL), "another origin")
			getConcurrently(t.Context(), rt, apiURL, 4)
			assert.Equal(t, 2, countRetries(apiURL), "deposited by successes")
			time.Sleep(30 * time.Second)
			assert.Equal(t, 3, countRetries(apiURL), "refilled over time")
		})
	}
}

func TestClassifierExtendsRetriesButCannotDuplicate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := policies.Config{Retry: policies.Retry{Classify: func(resp *http.Response, err error) policies.Class {
			if err == nil && resp.StatusCode == http.StatusNotFound {
				return policies.Transient
			}
			return policies.Classify(resp, err)
		}}}
		sendGET(t.Context(), newStack(t, newChaosTransport(chaos.Status(404).First(2)), cfg), apiURL).requireOK(t, "ok")
		assert.Equal(t, 404, sendRequest(newStack(t, newChaosTransport(chaos.Status(404).First(1)), cfg), newPOST(t.Context(), apiURL)).status)
	})
}

func TestUploadIsNeverBuffered(t *testing.T) {
	const size = 128 << 20
	s := wiretest.HTTP1.StartServer(t, func(n int, w http.ResponseWriter, r *http.Request) {
		if assert.EqualValues(t, size, wiretest.DrainBody(r)); n == 1 {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	})
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	sendRequest(newStack(t, s.Base, newFastConfig()), newUpload(t.Context(), http.MethodPut, s.URL, size)).requireOK(t, "")
	runtime.ReadMemStats(&after)
	assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(2<<20))
}

func TestPipeStreamsAndIsSentOnce(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		pr, pw := io.Pipe()
		s := p.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) {
			_, err := io.ReadFull(r.Body, make([]byte, 5))
			assert.NoError(t, errors.Join(err, pw.Close())) // the pipe ends only once its start has arrived
			wiretest.DrainBody(r)
			w.WriteHeader(http.StatusServiceUnavailable)
		})
		go io.WriteString(pw, "first") //nolint:errcheck // the server checks
		r := sendRequest(newStack(t, s.Base, newFastConfig()), newRequest(t.Context(), http.MethodPut, s.URL, pr))
		assert.Equal(t, 503, r.status)
		assert.Equal(t, roundtripper.Report{Attempts: 1, Declined: policies.BodyNotReplayable}, r.getReport())
	})
}

func TestEarlyRejectionLeavesTheNextAttemptIntact(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		payload := strings.Repeat("0123456789abcdef", 1<<18)
		s := p.StartServer(t, func(n int, w http.ResponseWriter, r *http.Request) {
			if n == 1 {
				_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/2 always is
				w.Header().Set("Content-Length", "4")
				w.WriteHeader(http.StatusServiceUnavailable)
				wiretest.WriteAndFlush(w, "busy")
				wiretest.DrainBody(r)
				return
			}
			body, _ := io.ReadAll(r.Body)
			wiretest.WriteAndFlush(w, strconv.FormatBool(string(body) == payload))
		})
		sendRequest(newStack(t, s.Base, newFastConfig()), newRequest(t.Context(), http.MethodPut, s.URL, strings.NewReader(payload))).requireOK(t, "true")
	})
}

func TestFaultOfTheSourceIsNotRetriedOrAttributedToTheOrigin(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(_ int, _ http.ResponseWriter, r *http.Request) {
			if _, err := io.Copy(io.Discard, r.Body); err != nil {
				wiretest.AbortResponse()
			}
		})
		cfg := newFastConfig()
		cfg.Breaker.Failures = 1
		rt := newStack(t, s.Base, cfg)
		for text, source := range map[string]io.Reader{
			"disk failure":       io.MultiReader(readerFunc(func([]byte) (int, error) { return 0, errors.New("disk failure") })),
			"not the 1000 bytes": strings.NewReader("short"),
		} {
			req := newUpload(t.Context(), http.MethodPut, s.URL, 1000)
			req.Body = io.NopCloser(source)
			r := sendRequest(rt, req)
			require.ErrorContains(t, r.err, text)
			assert.Equal(t, 1, r.getReport().Attempts)
			assert.Equal(t, policies.BreakerClosed, rt.Stats()[0].Breaker)
		}
	})
}

func TestFailingGetBodyEndsTheRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		errDeleted := errors.New("the file was deleted")
		sendCall := func(rule chaos.Rule) callResult {
			req := newUpload(t.Context(), http.MethodPut, apiURL, 10)
			req.GetBody = func() (io.ReadCloser, error) { return nil, errDeleted }
			return sendRequest(newStack(t, newChaosTransport(rule), policies.Config{}), req)
		}
		assert.Equal(t, "busy", sendCall(chaos.Status(503, chaos.Body("busy"))).body)
		require.ErrorIs(t, sendCall(chaos.Reset()).err, errDeleted)
	})
}

func TestInnerLayerSignsEachAttemptSeparately(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var sent requestRecorder
		var signatureCount atomic.Int32
		sign := func(next http.RoundTripper) http.RoundTripper {
			return transportFunc(func(req *http.Request) (*http.Response, error) {
				assert.Empty(t, req.Header.Values("Signature"))
				assert.EqualValues(t, signatureCount.Add(1), roundtripper.CallInfoFrom(req.Context()).Attempt)
				body, err := req.GetBody()
				require.NoError(t, err)
				size, _ := io.Copy(io.Discard, body)
				req = req.Clone(req.Context())
				req.Header.Add("Signature", strconv.Itoa(int(size)+int(signatureCount.Load())))
				return next.RoundTrip(req)
			})
		}
		rt := newStack(t, sign(sent.wrap(newChaosTransport(chaos.Status(503).First(2)))), policies.Config{})
		sendRequest(rt, newUpload(t.Context(), http.MethodPut, apiURL, 100)).requireOK(t, "ok")
		assert.Equal(t, []string{"101", "102", "103"}, sent.getHeaderValues("Signature"))
	})
}

func TestCancelDuringABackoffNamesTheReasonAndTheStatus(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := sendGET(newCancelingContext(t, time.Second), newStack(t, newChaosTransport(chaos.Status(503, chaos.RetryAfter(5*time.Second))), policies.Config{}), apiURL)
		assert.Equal(t, policies.CallCanceled, r.getReport().Declined)
		assert.ErrorContains(t, r.err, "last status 503")
	})
}
