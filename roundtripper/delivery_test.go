package roundtripper_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strings"
	"sync"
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

// These tests check what is concluded about a request that may or may not have reached the server.

func TestResendOfNetHTTPCountsAsAnAttempt(t *testing.T) {
	t.Parallel()
	for _, p := range []wiretest.Protocol{wiretest.HTTP1, wiretest.TLS} {
		primary := p.StartServer(t, func(n int, w http.ResponseWriter, r *http.Request) {
			switch wiretest.DrainBody(r); {
			case n == 2: // processed on the reused connection, and the response is lost
				wiretest.AbortResponse()
			case n > 2:
				w.WriteHeader(http.StatusTooManyRequests)
			}
		})
		secondary := p.StartServer(t, func(int, http.ResponseWriter, *http.Request) {})
		rt := newStack(t, primary.Base, noRetryConfig, roundtripper.WithFallback(primary.URL, route{URL: secondary.URL}))
		sendGET(t.Context(), rt, primary.URL).requireOK(t, "")

		r := sendRequest(rt, newPOST(t.Context(), primary.URL, "Idempotency-Key", "k"))
		assert.Equal(t, http.StatusTooManyRequests, r.status)
		assert.True(t, r.isOutcomeUnknown())
		assert.Equal(t, roundtripper.Report{Attempts: 2, Declined: policies.RouteUnsafe}, r.getReport())
		assert.Zero(t, secondary.RequestCount())
	}
}

func TestIsUnprocessed(t *testing.T) {
	unavailable := chaos.Status(503, chaos.RetryAfter(time.Second))
	p := policies.Retry{IsUnprocessed: func(resp *http.Response) bool { return resp.Header.Get("Retry-After") != "" }}
	for name, build := range retryBuilders {
		runInBubble(t, name, func(t *testing.T) {
			r := sendRequest(build(t, newChaosTransport(unavailable), policies.Retry{}), newPOST(t.Context(), apiURL))
			assert.Equal(t, roundtripper.Report{Attempts: 1, Declined: policies.NotRepeatable}, r.getReport())
			assert.True(t, r.isOutcomeUnknown())

			sendRequest(build(t, newChaosTransport(unavailable.First(2)), p), newPOST(t.Context(), apiURL)).requireOK(t, "ok")
			assert.False(t, sendRequest(build(t, newChaosTransport(unavailable), p), newPOST(t.Context(), apiURL)).isOutcomeUnknown())
			assert.True(t, sendRequest(build(t, newChaosTransport(chaos.Status(503)), p), newPOST(t.Context(), apiURL)).isOutcomeUnknown())
		})
	}
	runInBubble(t, "permits a fallback, and does not describe another provider", func(t *testing.T) {
		rt := newStack(t, newChaosTransport(unavailable), policies.Config{Retry: p}, roundtripper.WithFallback(apiURL, route{URL: backupURL}))
		r := sendRequest(rt, newPOST(t.Context(), apiURL))
		assert.Equal(t, 1, r.getReport().Route)
		assert.Equal(t, policies.NotRepeatable, r.getReport().Declined)
		assert.True(t, r.isOutcomeUnknown())
	})
}

func TestEachClassifierRunsOncePerAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var retryCalls, breakerCalls, unprocessedCalls int
		newCountingClassifier := func(calls *int) policies.Classifier {
			return func(resp *http.Response, err error) policies.Class { *calls++; return policies.Classify(resp, err) }
		}
		cfg := policies.Config{
			Retry:   policies.Retry{MaxAttempts: 2, Classify: newCountingClassifier(&retryCalls), IsUnprocessed: func(*http.Response) bool { unprocessedCalls++; return false }},
			Breaker: policies.Breaker{Classify: newCountingClassifier(&breakerCalls)},
		}
		rt := newStack(t, newChaosTransport(chaos.Status(503).Host("api.test")), cfg,
			roundtripper.WithFallback(apiURL, route{URL: backupURL}), roundtripper.WithAttemptLayers(thirdPartyLayer, roundtripper.ReadWhole(100)))
		sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
		assert.Equal(t, [3]int{3, 3, 2}, [3]int{retryCalls, breakerCalls, unprocessedCalls})
	})
}

func TestRedirectFollowedByTheBaseLeavesTheOutcomeUnknown(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		var postCount atomic.Int32
		s := p.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodPost {
				postCount.Add(1)
				http.Redirect(w, r, "/result", http.StatusSeeOther)
			} else {
				w.WriteHeader(http.StatusTooManyRequests)
			}
		})
		client := &http.Client{Transport: s.Base}
		untraced := &http.Client{Transport: transportFunc(func(req *http.Request) (*http.Response, error) {
			return s.Base.RoundTrip(req.WithContext(t.Context()))
		})}
		for _, base := range []http.RoundTripper{transportFunc(client.Do), dropResponseRequest(transportFunc(client.Do)), transportFunc(untraced.Do)} {
			r := sendRequest(newStack(t, base, newFastConfig()), newPOST(t.Context(), s.URL))
			assert.Equal(t, http.StatusTooManyRequests, r.status)
			assert.True(t, r.isOutcomeUnknown())
			assert.EqualValues(t, 1, postCount.Swap(0))
		}
	})
}

// failDials fails each dial whose number, from 1, satisfies shouldFail.
func failDials(base *http.Transport, shouldFail func(number int32) bool) {
	var dialCount atomic.Int32
	base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		if shouldFail(dialCount.Add(1)) {
			return nil, &net.OpError{Op: "dial", Net: network, Err: errors.New("connection refused")}
		}
		return new(net.Dialer).DialContext(ctx, network, addr)
	}
}

func TestPOSTThatGoAwayExcludedIsNotSent(t *testing.T) {
	t.Parallel()
	for name, wrap := range map[string]roundtripper.Layer{"direct": func(base http.RoundTripper) http.RoundTripper { return base }, "wrapped": thirdPartyLayer} {
		url, base, received := serveRawHTTP2(t, func(n int) func(uint32) []byte {
			if n == 1 {
				return newGracefulGoAwayFrame
			}
			return newEmptyOKFrame
		})
		failDials(base, func(number int32) bool { return number == 2 })
		sendRequest(newStack(t, wrap(base), newFastConfig()), newPOST(t.Context(), url)).requireOK(t, "")
		assert.EqualValues(t, 2, received.Load(), name)

		url, base, _ = serveRawHTTP2(t, func(int) func(uint32) []byte { return newGracefulGoAwayFrame })
		failDials(base, func(number int32) bool { return number > 1 })
		assertNotSent(t, sendRequest(newStack(t, wrap(base), newFastConfig()), newPOST(t.Context(), url)).err)
	}

	url, base, _ := serveRawHTTP2(t, func(n int) func(uint32) []byte {
		if n <= 3 {
			return newGracefulGoAwayFrame
		}
		return newEmptyOKFrame
	})
	sendRequest(newStack(t, base, newFastConfig()), newRequest(t.Context(), "POST", url, nil)).requireOK(t, "")
}

func TestRetryByAWrappingTransportLeavesTheOutcomeUnknown(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(_ int, _ http.ResponseWriter, r *http.Request) { wiretest.DrainBody(r); wiretest.AbortResponse() })
		failDials(s.Base, func(number int32) bool { return number > 1 })
		retrying := transportFunc(func(req *http.Request) (*http.Response, error) {
			_, _ = s.Base.RoundTrip(req)
			retried := req.Clone(req.Context())
			retried.Body, _ = req.GetBody()
			retried.URL.Host = "127.0.0.1:1" // failDials never dials it
			return s.Base.RoundTrip(retried)
		})
		assertOutcomeUnknown(t, sendRequest(newStack(t, retrying, newFastConfig()), newPOST(t.Context(), s.URL)).err)
		assert.Equal(t, 1, s.RequestCount())
	})
}

func TestPOSTWithoutGetBodySurvivesAConnectionThatRetires(t *testing.T) {
	t.Parallel()
	for _, hasOtherConnection := range []bool{false, true} {
		s := wiretest.HTTP2.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) })
		sendGET(t.Context(), s.Base, s.URL).requireOK(t, "")
		retire := sync.OnceFunc(func() {
			last := newRequest(t.Context(), "GET", s.URL, nil)
			last.Close = true
			sendRequest(s.Base, last).requireOK(t, "")
			if hasOtherConnection {
				sendGET(t.Context(), s.Base, s.URL).requireOK(t, "")
			}
		})
		ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { retire() }})
		source, writer := io.Pipe() // fails to read after Close
		go func() {
			_, err := io.WriteString(writer, "payload")
			writer.CloseWithError(err)
		}()
		sendRequest(newStack(t, s.Base, newFastConfig()), newRequest(ctx, "POST", s.URL, source)).requireOK(t, "payload")
	}
}

func TestLocalFaultGetsOneAttemptAndIsIgnoredByTheBreaker(t *testing.T) {
	t.Parallel()
	s := wiretest.HTTP2.StartServer(t, func(int, http.ResponseWriter, *http.Request) {})
	sendGET(t.Context(), s.Base, s.URL).requireOK(t, "") // learns the server's limit on headers
	newProxyTransport := func(proxy func(*http.Request) (*url.URL, error)) *http.Transport {
		return &http.Transport{Proxy: proxy}
	}
	newDenyingTransport := func(status int) *http.Transport {
		proxy := wiretest.HTTP1.StartServer(t, func(_ int, w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) })
		return newProxyTransport(func(*http.Request) (*url.URL, error) { return url.Parse(proxy.URL) })
	}
	for text, tc := range map[string]struct {
		base *http.Transport
		edit func(*http.Request)
	}{
		"invalid Host header":           {s.Base, func(req *http.Request) { req.Host = "a b" }},
		"header list larger":            {s.Base, func(req *http.Request) { req.Header.Set("Large", strings.Repeat("x", 2<<20)) }},
		"invalid Trailer key":           {s.Base, func(req *http.Request) { req.Trailer = http.Header{"Content-Length": nil} }},
		"no proxy is configured":        {newProxyTransport(func(*http.Request) (*url.URL, error) { return nil, errors.New("no proxy is configured") }), nil},
		"Proxy Authentication Required": {newDenyingTransport(http.StatusProxyAuthRequired), nil},
		"Bad Request":                   {newDenyingTransport(http.StatusBadRequest), nil},
	} {
		cfg := newFastConfig()
		cfg.Breaker.Failures = 1
		rt := newStack(t, tc.base, cfg)
		for _, method := range []string{"PUT", "POST"} {
			req := newRequest(t.Context(), method, s.URL, strings.NewReader("x"))
			if tc.edit != nil {
				tc.edit(req)
			}
			r := sendRequest(rt, req)
			require.ErrorContains(t, r.err, text)
			assertNotSent(t, r.err)
			assert.Equal(t, 1, r.getReport().Attempts, text)
		}
		assert.Equal(t, policies.BreakerClosed, rt.Stats()[0].Breaker, text)
	}
	assert.Greater(t, sendGET(t.Context(), newStack(t, newDenyingTransport(http.StatusBadGateway), newFastConfig()), s.URL).getReport().Attempts, 1)
}

func TestResponseHeadersOverTheLimitGetOneAttempt(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		for _, size := range []int{5 << 10, 100 << 10} {
			s := p.StartServer(t, func(_ int, w http.ResponseWriter, _ *http.Request) {
				for i := range size / 100 {
					w.Header().Set(fmt.Sprint("Large-", i), strings.Repeat("x", 100))
				}
			})
			s.Base.MaxResponseHeaderBytes = 4 << 10
			r := sendGET(t.Context(), newStack(t, s.Base, newFastConfig()), s.URL)
			require.Error(t, r.err)
			assert.Equal(t, 1, s.RequestCount(), r.err)
		}
	})
}

func TestClientTimeoutKeepsTheOutcome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		send := func(rule chaos.Rule, edit func(*http.Client)) (time.Duration, error) {
			client, err := roundtripper.Wrap(&http.Client{Transport: newChaosTransport(rule), Timeout: time.Second}, policies.Config{})
			require.NoError(t, err)
			edit(client)
			start := time.Now()
			_, err = client.Do(newPOST(roundtripper.WithTimeouts(t.Context(), policies.Timeouts{Total: policies.Off}), apiURL))
			requireTimeout(t, err, context.DeadlineExceeded)
			return time.Since(start), err
		}
		duration, err := send(chaos.Hang(), func(*http.Client) {})
		assertOutcomeUnknown(t, err)
		assert.ErrorContains(t, err, "Client.Timeout = 1s")
		assert.Equal(t, time.Second, duration)

		_, err = send(chaos.DialTimeout(chaos.Forever), func(*http.Client) {})
		assertNotSent(t, err)

		duration, _ = send(chaos.Hang(), func(client *http.Client) { client.Timeout = 5 * time.Second })
		assert.Equal(t, 5*time.Second, duration, "a Timeout that is set after Wrap replaces the first")
	})
}
