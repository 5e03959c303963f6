package roundtripper_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestLostReportCausesNoDuplicateAndNoLeak(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fallback := roundtripper.Fallback(apiURL, route{URL: backupURL})
		server := newChaosTransport(chaos.Sequence(chaos.LoseReply(), chaos.Status(429)))
		rt := roundtripper.Chain(server, fallback, dropResponseRequest, roundtripper.Retry(policies.Retry{MaxAttempts: 2}))
		assert.Equal(t, 429, sendRequest(rt, newPOST(t.Context(), apiURL, "Idempotency-Key", "k")).status)

		var sent requestRecorder
		server = newChaosTransport(chaos.Sequence(chaos.Refuse(), chaos.Status(302, chaos.Header("Location", "/moved"))))
		rt = roundtripper.Chain(sent.wrap(server), dropResponseRequest, fallback)
		sendRequest(rt, newRequest(t.Context(), "GET", apiURL, nil, "X-Api-Key", "secret")).requireOK(t, "ok")
		assert.Equal(t, []string{"secret", "", ""}, sent.getHeaderValues("X-Api-Key"))
	})
}

func TestOuterTimeoutKeepsTheDeliveryStateOfInnerLayers(t *testing.T) {
	runInBubble(t, "a deadline in the queue is unsent, and not attributed to the origin", func(t *testing.T) {
		cfg := policies.Config{Breaker: policies.Breaker{Failures: 1}, Bulkhead: policies.Bulkhead{MaxConcurrent: 1}}
		rt := newStack(t, newChaosTransport(), cfg, roundtripper.WithAttemptLayers(thirdPartyLayer))
		defer openResponse(t.Context(), t, rt, apiURL).Body.Close()
		assertNotSent(t, sendRequest(rt, newPOST(newTimeoutContext(t, time.Second), apiURL)).err)
		assert.Equal(t, policies.BreakerClosed, rt.Stats()[0].Breaker)
	})
	runInBubble(t, "After during a backoff falls back", func(t *testing.T) {
		rt := roundtripper.Chain(newChaosTransport(chaos.Status(429, chaos.Body("x"), chaos.RetryAfter(5*time.Second)).First(1)),
			roundtripper.Fallback(apiURL, route{URL: backupURL, After: time.Second}), thirdPartyLayer, roundtripper.Retry(policies.Retry{}))
		sendRequest(rt, newPOST(t.Context(), apiURL)).requireOK(t, "ok")
	})
	for name, rule := range map[string]chaos.Rule{"a hang": chaos.Hang(), "a stall": chaos.Download.Stall(1, chaos.Forever)} {
		runInBubble(t, name+" counts for an inner breaker", func(t *testing.T) {
			rt := roundtripper.Chain(newChaosTransport(rule), roundtripper.AttemptTimeout(policies.Timeouts{}), thirdPartyLayer,
				roundtripper.Breaker(policies.Breaker{Failures: 1, OpenFor: time.Hour}))
			sendGET(t.Context(), rt, apiURL)
			synctest.Wait()
			require.ErrorIs(t, sendGET(t.Context(), rt, apiURL).err, policies.ErrBreakerOpen)
		})
	}
}

func TestStandaloneLayerProvesThatAWriteWasNotSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, layer := range newLayers(t, apiURL, 0) {
			assertNotSent(t, sendRequest(layer(newChaosTransport(chaos.Refuse())), newRequest(t.Context(), "DELETE", apiURL, nil)).err)
		}
	})
}

func TestRouteWithoutTraceHooksIsNotMistakenForUnsent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		deliveryCount := 0
		untraced := transportFunc(func(req *http.Request) (*http.Response, error) {
			deliveryCount++
			req.Body.Close()
			return nil, io.ErrUnexpectedEOF
		})
		flattenErrors := func(next http.RoundTripper) http.RoundTripper {
			return transportFunc(func(req *http.Request) (*http.Response, error) {
				_, err := next.RoundTrip(req)
				return nil, errors.New(err.Error())
			})
		}
		rt := roundtripper.Chain(newChaosTransport(chaos.Refuse()),
			roundtripper.Retry(policies.Retry{}), flattenErrors, roundtripper.TotalTimeout(time.Minute), flattenErrors,
			roundtripper.Fallback(apiURL, route{URL: backupURL, Transport: untraced}))
		assertOutcomeUnknown(t, sendRequest(rt, newPOST(t.Context(), apiURL)).err)
		assert.Equal(t, 1, deliveryCount)
	})
}

func TestTransportMayReportErrNotSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		newFailingStack := func(err error) http.RoundTripper {
			return newStack(t, transportFunc(func(*http.Request) (*http.Response, error) { return nil, err }), policies.Config{})
		}
		assertNotSent(t, sendRequest(newFailingStack(fmt.Errorf("no token: %w", policies.ErrNotSent)), newPOST(t.Context(), apiURL)).err)

		otherCallErr := sendGET(t.Context(), newStack(t, newChaosTransport(chaos.Refuse()), noRetryConfig), backupURL).err
		assertOutcomeUnknown(t, sendRequest(newFailingStack(otherCallErr), newPOST(t.Context(), apiURL)).err)
	})
}

func TestReadAfterCloseFailsEvenIfTheBaseBodyIgnoresClose(t *testing.T) {
	resp := openResponse(t.Context(), t, newStack(t, transportFunc(respondLocally), policies.Config{}), apiURL)
	resp.Body.Close()
	_, err := resp.Body.Read(make([]byte, 1))
	require.ErrorIs(t, err, http.ErrBodyReadAfterClose)
}

func TestQueuedCallsRevalidateTheBreakerUnderAnAttemptLayer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := newBreakerConfig(policies.Breaker{Failures: 2, OpenFor: time.Hour, Grace: policies.Off})
		cfg.Bulkhead.MaxConcurrent = 1
		for _, layers := range [][]roundtripper.Layer{nil, {thirdPartyLayer}} {
			for _, fault := range []chaos.Rule{chaos.Status(500, chaos.Body("x")), chaos.Status(500), chaos.Reset()} {
				server := newChaosTransport(fault, chaos.Latency(time.Millisecond))
				getConcurrently(t.Context(), newStack(t, server, cfg, roundtripper.WithAttemptLayers(layers...)), apiURL, 50)
				assert.Equal(t, 2, countRequests(server))
			}
		}
	})
}

func TestQueueTimeUnderAnAttemptLayerIsNotASlowCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := newBreakerConfig(policies.Breaker{SlowCall: 100 * time.Millisecond, OpenFor: time.Hour})
		cfg.Bulkhead.MaxConcurrent = 1
		rt := newStack(t, newChaosTransport(chaos.Latency(50*time.Millisecond)), cfg, roundtripper.WithAttemptLayers(thirdPartyLayer))
		for _, r := range getConcurrently(t.Context(), rt, apiURL, 50) {
			r.requireOK(t, "ok")
		}
	})
}

func TestCallKeepsItsServiceThroughAnAttemptLayer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var rt *roundtripper.Transport
		rewriteHost := func(next http.RoundTripper) http.RoundTripper {
			return transportFunc(func(req *http.Request) (*http.Response, error) {
				assert.NoError(t, rt.Update(newTimeoutConfig(policies.Timeouts{Attempt: time.Hour})))
				req = req.Clone(req.Context())
				req.URL.Host = "replica.test"
				return next.RoundTrip(req)
			})
		}
		cfg := policies.Config{Prefixes: map[string]policies.Config{apiURL + "/v1": newTimeoutConfig(policies.Timeouts{Attempt: time.Second})}}
		rt = newStack(t, newChaosTransport(chaos.Hang()), cfg, roundtripper.WithAttemptLayers(rewriteHost))
		r := sendGET(t.Context(), rt, apiURL+"/v1")
		requireTimeout(t, r.err, policies.ErrAttemptTimeout)
		assert.Equal(t, time.Second, r.duration)
	})
}

func TestThirdPartyLayerMayCallNextConcurrently(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		duplicate := func(next http.RoundTripper) http.RoundTripper {
			return transportFunc(func(req *http.Request) (*http.Response, error) {
				var group sync.WaitGroup
				group.Go(func() { _, _ = next.RoundTrip(req) })
				time.Sleep(time.Millisecond)
				defer group.Wait()
				return next.RoundTrip(req)
			})
		}
		server := newChaosTransport(chaos.Sequence(chaos.All(chaos.Latency(time.Second), chaos.LoseReply()), chaos.Refuse()))
		r := sendRequest(newStack(t, server, policies.Config{}, roundtripper.WithAttemptLayers(duplicate)), newRequest(t.Context(), "POST", apiURL, nil))
		assertOutcomeUnknown(t, r.err)
		assert.Equal(t, 2, r.getReport().Attempts)
	})
}

func TestTokenFetchOfAnAttemptLayerIsNotAnAttempt(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, isHTTP2 bool) {
		var requestCount atomic.Int32
		s := newMemoryServer(t, isHTTP2, func(_ int32, w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != "/token" && requestCount.Add(1) == 1 {
				w.WriteHeader(http.StatusTooManyRequests)
			}
		})
		fetchToken := func(next http.RoundTripper) http.RoundTripper {
			return transportFunc(func(req *http.Request) (*http.Response, error) {
				sendRequest(s.base, newPOST(req.Context(), "https://auth.test/token"))
				return next.RoundTrip(req)
			})
		}
		r := sendRequest(newStack(t, s.base, policies.Default(), roundtripper.WithAttemptLayers(fetchToken)), newPOST(t.Context(), apiURL))
		r.requireOK(t, "")
		assert.Equal(t, 2, r.getReport().Attempts)
	})
}

func TestBufferedBodyReleasesItsPermitThroughAWrapper(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := roundtripper.Chain(newChaosTransport(), roundtripper.Bulkhead(singlePermitBulkhead), thirdPartyLayer, roundtripper.ReadWhole(1<<10))
		defer openResponse(t.Context(), t, rt, apiURL).Body.Close()
		r := sendGET(t.Context(), rt, apiURL)
		r.requireOK(t, "ok")
		assert.Zero(t, r.duration)
	})
}

func TestRetainedResponseOutranksAnOuterTimeoutUnderAnObserver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var events eventRecorder
		inner := roundtripper.Chain(newChaosTransport(chaos.Status(503, chaos.Body("busy"), chaos.RetryAfter(2*time.Second))),
			roundtripper.Observe(events.observe), roundtripper.Retry(policies.Retry{}))
		rt := roundtripper.AttemptTimeout(policies.Timeouts{Attempt: time.Second})(thirdPartyLayer(inner))
		assert.Equal(t, "busy", sendGET(t.Context(), rt, apiURL).body)
	})
}
