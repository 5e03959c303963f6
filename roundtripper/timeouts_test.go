package roundtripper_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/bodydeadline"
	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func newTimeoutConfig(t policies.Timeouts) policies.Config {
	return policies.Config{Timeouts: t, Retry: policies.Retry{Disabled: true}}
}

func TestEachPhaseHasItsTimeout(t *testing.T) {
	const s = time.Second
	long := chaos.Status(200, chaos.Body(strings.Repeat("x", 1000)))
	for _, tc := range []struct {
		name             string
		timeouts         policies.Timeouts
		rule             chaos.Rule
		expected         error
		text             string
		expectedDuration time.Duration
	}{
		{"dial", policies.Timeouts{}, chaos.DialTimeout(chaos.Forever), policies.ErrConnectTimeout, "Timeouts.Connect = 10s", 10 * s},
		{"headers", policies.Timeouts{Attempt: 30 * s}, chaos.Hang(), policies.ErrAttemptTimeout, "Timeouts.Attempt = 30s", 30 * s},
		{"headers after a slow dial", policies.Timeouts{Attempt: s}, chaos.All(chaos.SlowConnect(5*s), chaos.Hang()), policies.ErrAttemptTimeout, "Attempt = 1s", 6 * s},
		{"upload", policies.Timeouts{BodyIdle: s}, chaos.Upload.Stall(10, chaos.Forever), bodydeadline.ErrIdle, "Timeouts.BodyIdle = 1s", s},
		{"upload with a shorter Attempt", policies.Timeouts{Attempt: 30 * s}, chaos.Upload.Stall(10, chaos.Forever), policies.ErrAttemptTimeout, "Attempt = 30s", 30 * s},
		{"headers after the upload", policies.Timeouts{Attempt: 30 * s, BodyIdle: s}, chaos.Hang(), policies.ErrAttemptTimeout, "Attempt = 30s", 30 * s},
		{"body", policies.Timeouts{}, chaos.Download.Stall(1, chaos.Forever), bodydeadline.ErrIdle, "Timeouts.BodyIdle = 1m0s", 60 * s},
		{"low-throughput body", policies.Timeouts{MinRate: 1}, chaos.All(long, chaos.Download.Slice(1, 1, 20*s)), bodydeadline.ErrTooSlow, "Timeouts.MinRate = 1", 60 * s},
		{"total in the dial", policies.Timeouts{Total: s}, chaos.DialTimeout(chaos.Forever), policies.ErrTotalTimeout, "Timeouts.Total = 1s", s},
		{"total in the headers", policies.Timeouts{Total: s}, chaos.Hang(), policies.ErrTotalTimeout, "Timeouts.Total = 1s", s},
		{"total in the body", policies.Timeouts{Total: 90 * s}, chaos.All(long, chaos.Download.Slice(1, 1, s)), policies.ErrTotalTimeout, "Total = 1m30s", 90 * s},
		{"total with the other timeouts off", policies.Timeouts{Attempt: policies.Off, BodyIdle: policies.Off, Total: time.Hour}, chaos.Download.Stall(1, chaos.Forever), policies.ErrTotalTimeout, "Total = 1h", time.Hour},
	} {
		runInBubble(t, tc.name, func(t *testing.T) {
			standalone := roundtripper.Chain(newChaosTransport(tc.rule), roundtripper.TotalTimeout(tc.timeouts.Total), roundtripper.AttemptTimeout(tc.timeouts))
			mixed := roundtripper.Chain(newChaosTransport(tc.rule), roundtripper.TotalTimeout(tc.timeouts.Total), thirdPartyLayer, roundtripper.AttemptTimeout(tc.timeouts), thirdPartyLayer)
			for _, r := range []callResult{
				sendRequest(newStack(t, newChaosTransport(tc.rule), newTimeoutConfig(tc.timeouts)), newUpload(t.Context(), "PUT", apiURL+"/p?secret", 1<<20)),
				sendRequest(newStack(t, newChaosTransport(tc.rule), newTimeoutConfig(policies.Timeouts{})), newUpload(roundtripper.WithTimeouts(t.Context(), tc.timeouts), "PUT", apiURL, 1<<20)),
				sendRequest(standalone, newUpload(t.Context(), "PUT", apiURL, 1<<20)),
				sendRequest(mixed, newUpload(t.Context(), "PUT", apiURL, 1<<20)),
			} {
				err := r.err
				if err == nil {
					err = r.readErr
				}
				requireTimeout(t, err, tc.expected)
				assert.Equal(t, tc.expectedDuration, r.duration)
				text := policies.AsError(err).Error()
				assert.Contains(t, text, "holdfast: "+apiURL+": ")
				assert.Contains(t, text, tc.text)
				assert.Contains(t, text, "1 attempt")
				assert.NotContains(t, text, "secret")
			}
		})
	}
}

func TestHeadersTimeOutByDefault(t *testing.T) {
	for method, expected := range map[string]time.Duration{http.MethodGet: 30 * time.Second, http.MethodPost: 10 * time.Minute} {
		runInBubble(t, method, func(t *testing.T) {
			r := sendRequest(roundtripper.AttemptTimeout(policies.Timeouts{})(newChaosTransport(chaos.Hang())), newRequest(t.Context(), method, apiURL, nil))
			requireTimeout(t, r.err, policies.ErrAttemptTimeout)
			assert.Equal(t, expected, r.duration)
			assert.ErrorContains(t, r.err, "Timeouts.Attempt = "+expected.String())
		})
	}
}

func TestSlowProgressDoesNotTimeOut(t *testing.T) {
	cfg := newTimeoutConfig(policies.Timeouts{Attempt: time.Second, BodyIdle: time.Second, MinRate: 10})
	runInBubble(t, "an upload that outlasts Attempt", func(t *testing.T) {
		r := sendRequest(newStack(t, newChaosTransport(chaos.Upload.Throttle(1<<20)), cfg), newUpload(t.Context(), "PUT", apiURL, 10<<20))
		r.requireOK(t, "ok")
		assert.Greater(t, r.duration, 9*time.Second)
	})
	runInBubble(t, "a source that pauses", func(t *testing.T) {
		text := strings.NewReader("abc")
		slow := readerFunc(func(p []byte) (int, error) {
			time.Sleep(time.Minute)
			return text.Read(p[:1])
		})
		sendRequest(newStack(t, newChaosTransport(), cfg), newRequest(t.Context(), "POST", apiURL, slow)).requireOK(t, "ok")
	})
	runInBubble(t, "low but steady throughput and a reader that pauses", func(t *testing.T) {
		text := strings.Repeat("x", 100)
		resp := openResponse(t.Context(), t, newStack(t, newChaosTransport(chaos.Status(200, chaos.Body(text)), chaos.Download.Slice(1, 1, 40*time.Millisecond)), cfg), apiURL)
		defer resp.Body.Close()
		start := make([]byte, 50)
		_, err := io.ReadFull(resp.Body, start)
		require.NoError(t, err)
		time.Sleep(time.Hour)
		rest, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		assert.Equal(t, text, string(start)+string(rest))
	})
}

func TestTimeoutsStillApplyAfterTheReaderPaused(t *testing.T) {
	for name, tc := range map[string]struct {
		total            time.Duration
		expected         error
		expectedDuration time.Duration
	}{
		"idle":  {0, bodydeadline.ErrIdle, time.Minute},
		"total": {30 * time.Minute, policies.ErrTotalTimeout, 0},
	} {
		runInBubble(t, name, func(t *testing.T) {
			resp := openResponse(t.Context(), t, newStack(t, newChaosTransport(chaos.Download.Stall(1, chaos.Forever)), newTimeoutConfig(policies.Timeouts{Total: tc.total})), apiURL)
			time.Sleep(time.Hour)
			start := time.Now()
			_, err := io.ReadAll(resp.Body)
			requireTimeout(t, err, tc.expected)
			assert.Equal(t, tc.expectedDuration, time.Since(start))
		})
	}
}

func TestTimeoutsOnLoopback(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		release := make(chan struct{})
		s := p.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) {
			switch r.URL.Path {
			case "/silent":
				wiretest.WriteAndFlush(w, "start")
			case "/unread":
				<-release
			}
			wiretest.BlockUntilCanceled(r)
		})
		defer close(release)
		rt := newStack(t, s.Base, newTimeoutConfig(policies.Timeouts{BodyIdle: 200 * time.Millisecond}))

		r := sendGET(roundtripper.WithTimeouts(t.Context(), policies.Timeouts{Attempt: 50 * time.Millisecond}), rt, s.URL)
		requireTimeout(t, r.err, policies.ErrAttemptTimeout)
		require.NotErrorIs(t, r.err, context.DeadlineExceeded)
		require.NotErrorIs(t, r.err, context.Canceled)

		r = sendGET(newTimeoutContext(t, 50*time.Millisecond), rt, s.URL)
		requireTimeout(t, r.err, context.DeadlineExceeded)
		require.NotErrorIs(t, r.err, policies.ErrAttemptTimeout)

		r = sendGET(t.Context(), rt, s.URL+"/silent")
		requireTimeout(t, r.readErr, bodydeadline.ErrIdle)
		_, retried := r.resp.Body.Read(make([]byte, 1))
		assert.Equal(t, r.readErr, retried)

		requireTimeout(t, sendRequest(rt, newUpload(t.Context(), "PUT", s.URL+"/unread", 64<<20)).err, bodydeadline.ErrIdle)
	})
}

func TestHangIsRetriedOnLoopback(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(n int, _ http.ResponseWriter, r *http.Request) {
			if n == 1 {
				wiretest.BlockUntilCanceled(r)
			}
		})
		cfg := newFastConfig()
		cfg.Timeouts.Attempt = 400 * time.Millisecond
		sendGET(t.Context(), newStack(t, s.Base, cfg), s.URL).requireOK(t, "")
	})
}

func TestCanceledBodyIsNeverACleanEOF(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) {
			wiretest.WriteAndFlush(w, "start")
			wiretest.BlockUntilCanceled(r)
		})
		reason := errors.New("shutting down")
		for _, rt := range []http.RoundTripper{newStack(t, s.Base, newFastConfig()), roundtripper.Chain(s.Base, roundtripper.Bulkhead(policies.Bulkhead{}))} {
			for range 15 {
				ctx, cancel := context.WithCancelCause(t.Context())
				resp := openResponse(ctx, t, rt, s.URL)
				time.AfterFunc(time.Millisecond, func() { cancel(reason) })
				_, err := io.ReadAll(resp.Body)
				require.ErrorIs(t, err, context.Canceled)
				require.ErrorIs(t, err, reason)
			}
		}
	})
}

func TestBlockedSourceDoesNotPreventCancellation(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/early" {
				_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/2 always is
				wiretest.WriteAndFlush(w, "start")
			}
			wiretest.BlockUntilCanceled(r)
		})
		rt := newStack(t, s.Base, newFastConfig())
		for _, path := range []string{"/", "/early"} {
			for _, isClosable := range []bool{true, false} {
				pr, pw := io.Pipe()
				source := io.ReadCloser(pr)
				if !isClosable {
					source = io.NopCloser(pr)
				}
				req := newRequest(newCancelingContext(t, 100*time.Millisecond), "POST", s.URL+path, source)
				if !isClosable {
					req.GetBody = func() (io.ReadCloser, error) { return source, nil }
				}
				r := sendRequest(rt, req)
				require.ErrorIs(t, errors.Join(r.err, r.readErr), context.Canceled)
				require.NoError(t, pw.Close())
			}
		}
		assert.Zero(t, rt.Stats()[0].InFlight)
	})
}

func TestClientTimeout(t *testing.T) {
	runInBubble(t, "ends the retries", func(t *testing.T) {
		server := newChaosTransport(chaos.Hang())
		client, err := roundtripper.Wrap(&http.Client{Transport: server, Timeout: time.Second}, policies.Config{})
		require.NoError(t, err)
		_, err = client.Get(apiURL)
		requireTimeout(t, err, context.DeadlineExceeded)
		time.Sleep(time.Minute)
		assert.Equal(t, 1, countRequests(server))
	})
	runInBubble(t, "raises only the default timeouts", func(t *testing.T) {
		slow := &http.Client{Timeout: 10 * time.Minute, Transport: newChaosTransport(chaos.Latency(2*time.Minute), chaos.Download.Stall(1, 2*time.Minute))}
		for _, cfg := range []policies.Config{{}, policies.Default()} {
			client, err := roundtripper.Wrap(slow, cfg)
			require.NoError(t, err)
			sendRequest(client.Transport, newPOST(t.Context(), apiURL)).requireOK(t, "ok")
		}
		client, err := roundtripper.Wrap(slow, policies.RPC())
		require.NoError(t, err)
		requireTimeout(t, sendRequest(client.Transport, newPOST(t.Context(), apiURL)).err, policies.ErrAttemptTimeout)
	})
}

func TestInnerLayersSeeTheDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := transportFunc(func(req *http.Request) (*http.Response, error) {
			deadline, ok := req.Context().Deadline()
			assert.True(t, ok)
			assert.Equal(t, time.Second, time.Until(deadline))
			<-req.Context().Done()
			assert.Equal(t, context.DeadlineExceeded, req.Context().Err())
			return nil, req.Context().Err()
		})
		requireTimeout(t, sendGET(newTimeoutContext(t, time.Hour), newStack(t, base, newTimeoutConfig(policies.Timeouts{Total: time.Second})), apiURL).err, policies.ErrTotalTimeout)
		requireTimeout(t, sendGET(newTimeoutContext(t, time.Second), newStack(t, base, newTimeoutConfig(policies.Timeouts{Total: time.Hour})), apiURL).err, context.DeadlineExceeded)
	})
}

func TestInvalidTimeoutsFailTheCallUnsent(t *testing.T) {
	body := newNonReplayableBody("x")
	ctx := roundtripper.WithTimeouts(t.Context(), policies.Timeouts{Total: -time.Second})
	_, err := newStack(t, newChaosTransport(), policies.Config{}).RoundTrip(newRequest(ctx, "POST", apiURL, body))
	require.ErrorContains(t, err, "Timeouts.Total is -1s")
	assertNotSent(t, err)
	assert.EqualValues(t, 1, body.closeCount.Load())
}

func TestAttemptTimeoutAdaptsToLatency(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newChaosTransport()
		cfg := newTimeoutConfig(policies.Timeouts{AttemptFloor: 50 * time.Millisecond, Attempt: 5 * time.Second})
		cfg.Breaker.Disabled = true
		rt := newStack(t, server, cfg)
		measureTimeout := func(latency time.Duration, callCount int) (timeout time.Duration, failureCount int) {
			server.SetRules(chaos.Latency(latency))
			for range callCount {
				if sendGET(t.Context(), rt, apiURL).err != nil {
					failureCount++
				}
			}
			server.SetRules(chaos.Hang())
			return sendGET(t.Context(), rt, apiURL).duration, failureCount
		}
		timeout, _ := measureTimeout(time.Millisecond, 10)
		assert.Equal(t, 5*time.Second, timeout, "too few samples")
		timeout, _ = measureTimeout(time.Millisecond, 300)
		assert.Equal(t, 50*time.Millisecond, timeout, "AttemptFloor is the minimum")
		timeout, _ = measureTimeout(100*time.Millisecond-1, 300)
		assert.Equal(t, 200*time.Millisecond, timeout.Round(time.Millisecond))
		timeout, failureCount := measureTimeout(3*time.Second, 300)
		assert.Equal(t, 5*time.Second, timeout, "Attempt is the maximum")
		assert.LessOrEqual(t, failureCount, 12, "while the timeout adapts to the higher latency")
	})
}

func TestSlowSourceIsNotAStallAfterTheHeaders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		echo := chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			wiretest.WriteAndFlush(w, "")
			_, _ = io.Copy(w, r.Body)
		}))
		text := strings.NewReader("abc")
		slow := readerFunc(func(p []byte) (int, error) {
			time.Sleep(time.Hour)
			return text.Read(p[:1])
		})
		sendRequest(newStack(t, echo, policies.Config{}), newRequest(t.Context(), "POST", apiURL, slow)).requireOK(t, "abc")
	})
}

func TestUploadProgressIsSeenBetweenLargeReads(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const bytesPerSecond = 4 << 10
		largeReadTransport := transportFunc(func(req *http.Request) (*http.Response, error) {
			defer req.Body.Close()
			for buf := make([]byte, 512<<10); req.Context().Err() == nil; {
				n, err := req.Body.Read(buf)
				if err != nil {
					return respondLocally(req)
				}
				time.Sleep(time.Duration(n) * time.Second / bytesPerSecond)
			}
			return nil, req.Context().Err()
		})
		sendRequest(newStack(t, largeReadTransport, noRetryConfig), newUpload(t.Context(), "PUT", apiURL, 1<<20)).requireOK(t, "local")
	})
}

func TestTotalCoversRedirects(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newChaosTransport(chaos.Status(302, chaos.Header("Location", "/again")), chaos.Latency(400*time.Millisecond))
		r := sendGET(t.Context(), newStack(t, server, newTimeoutConfig(policies.Timeouts{Total: time.Second})), apiURL)
		requireTimeout(t, r.err, policies.ErrTotalTimeout)
		assert.Equal(t, time.Second, r.duration)
	})
}

func TestSlowCallAmongSuccessesKeepsTheConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var sent requestRecorder
		rt := newStack(t, sent.wrap(newChaosTransport(chaos.Hang().First(1))), policies.Config{})
		slow := getInBackground(t.Context(), rt)
		sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
		(<-slow).requireOK(t, "ok")
		assert.False(t, sent.requests[2].Close)
	})
}
