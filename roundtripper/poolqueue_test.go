package roundtripper_test

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/url"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// newLimitedPool returns a transport whose dialer fires no httptrace hooks.
func newLimitedPool(t *testing.T, connectionCount int, latency time.Duration) *http.Transport {
	base := httptest.NewTestServer(t, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { time.Sleep(latency) })).Client().Transport.(*http.Transport)
	base.MaxConnsPerHost = connectionCount
	return base
}

func assertSucceededWithoutRetry(t *testing.T, results []callResult) {
	t.Helper()
	for _, r := range results {
		r.requireOK(t, "")
		assert.Equal(t, 1, r.getReport().Attempts)
	}
}

func TestPoolQueueOutlastsTheConnectTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := newStack(t, newLimitedPool(t, 4, 2*time.Second), policies.Default())
		assertSucceededWithoutRetry(t, getConcurrently(newTimeoutContext(t, 5*time.Minute), rt, "http://api.test", 200))
	})
}

func TestPoolQueueIsDetectedWhenALaterCallTakesTheConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := newLimitedPool(t, 1, 20*time.Second)
		base.Proxy = func(req *http.Request) (*url.URL, error) {
			if req.URL.Path == "/delayed" {
				time.Sleep(2 * time.Second)
			}
			return nil, nil
		}
		rt := newStack(t, base, policies.Default())
		assertSucceededWithoutRetry(t, sendAtRate(2, time.Second, func(index int) callResult {
			return sendGET(t.Context(), rt, "http://api.test"+[]string{"/delayed", "/"}[index])
		}))
	})
}

func TestPoolQueueIsDetectedWhenAnotherClientFillsThePool(t *testing.T) {
	const connectTimeout = 300 * time.Millisecond
	server := wiretest.HTTP1.StartServer(t, func(requestNumber int, _ http.ResponseWriter, _ *http.Request) {
		if requestNumber == 1 {
			time.Sleep(2 * connectTimeout)
		}
	})
	base := &http.Transport{MaxConnsPerHost: 1}
	defer base.CloseIdleConnections()
	assertSucceededWithoutRetry(t, sendAtRate(2, 0, func(int) callResult {
		return sendGET(t.Context(), newStack(t, base, policies.Config{Timeouts: policies.Timeouts{Connect: connectTimeout}}), server.URL)
	}))
}

func TestConnectTimeoutAppliesToAnUntracedDialInALimitedPool(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := &http.Transport{MaxConnsPerHost: 4, DialContext: func(context.Context, string, string) (net.Conn, error) {
			<-t.Context().Done()
			return nil, net.ErrClosed
		}}
		rt := newStack(t, base, policies.Config{Retry: policies.Retry{Disabled: true}})
		for _, r := range getConcurrently(t.Context(), rt, "http://api.test", 2*base.MaxConnsPerHost) {
			requireTimeout(t, r.err, policies.ErrConnectTimeout)
			assert.Equal(t, policies.Default().Timeouts.Connect, r.duration)
		}
	})
}

func TestConnectTimeoutAppliesBehindADialThatHangs(t *testing.T) {
	base, url := newHangingDialPool(t)
	cfg := policies.Config{Timeouts: policies.Timeouts{Connect: 50 * time.Millisecond}, Retry: policies.Retry{MaxAttempts: 2}}
	r := getWithTimeout(newStack(t, base, cfg), url, 5*time.Second)
	requireTimeout(t, r.err, policies.ErrConnectTimeout)
	assert.Equal(t, 2, r.getReport().Attempts)
}

func TestPoolQueueOfAWrappedBaseLosesNoCall(t *testing.T) {
	for _, latency := range []time.Duration{2 * time.Second, 20 * time.Second} {
		runInBubble(t, latency.String(), func(t *testing.T) {
			rt := newStack(t, thirdPartyLayer(newLimitedPool(t, 4, latency)), policies.Default())
			assertAllSucceeded(t, getConcurrently(t.Context(), rt, "http://api.test", int(400*time.Second/latency)))
		})
	}
}

func TestPoolQueuesOfEndpointsLoseNoCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var endpoints []roundtripper.Endpoint
		for _, letter := range "abcdefgh" { // more than Retry.MaxAttempts
			endpoints = append(endpoints, roundtripper.Endpoint{URL: "http://" + string(letter) + ".test"})
		}
		rt := newStack(t, newLimitedPool(t, 1, 4*time.Second), policies.Default(), roundtripper.WithLoadBalancer("http://api.test", endpoints...))
		assertAllSucceeded(t, getConcurrently(t.Context(), rt, "http://api.test", 200))
	})
}

func TestCallLeavesAnEndpointWhosePoolIsFull(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/stream" {
				wiretest.WriteAndFlush(w, "event")
				<-r.Context().Done()
			} else if r.Host == "b.test" {
				time.Sleep(time.Second) // so that the balancer prefers a.test
			}
		})).Client().Transport.(*http.Transport)
		base.MaxConnsPerHost = 1
		rt := newStack(t, base, policies.Default(),
			roundtripper.WithLoadBalancer("http://api.test", roundtripper.Endpoint{URL: "http://a.test"}, roundtripper.Endpoint{URL: "http://b.test"}))
		for range 10 {
			sendGET(t.Context(), rt, "http://api.test").requireOK(t, "")
		}
		stream := openResponse(t.Context(), t, rt, "http://api.test/stream")
		defer stream.Body.Close()
		getWithTimeout(rt, "http://api.test/other", time.Minute).requireOK(t, "")
	})
}

// newHangingDialPool returns a transport with one connection, and a URL at which its TLS handshake hangs.
func newHangingDialPool(t *testing.T) (base *http.Transport, url string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return &http.Transport{MaxConnsPerHost: 1}, "https://" + listener.Addr().String()
}

func TestConnectTimeoutAppliesBehindTheHungDialOfAnotherCall(t *testing.T) {
	for name, isCanceled := range map[string]bool{"which times out": false, "which is canceled": true} {
		t.Run(name, func(t *testing.T) {
			base, url := newHangingDialPool(t)
			rt := newStack(t, base, policies.Config{Retry: policies.Retry{Disabled: true}})
			withConnectTimeout := func(timeout time.Duration) context.Context {
				return roundtripper.WithTimeouts(newTimeoutContext(t, 10*time.Second), policies.Timeouts{Connect: timeout})
			}
			isDialing := make(chan struct{})
			ctx, cancel := context.WithCancel(httptrace.WithClientTrace(withConnectTimeout(time.Second), &httptrace.ClientTrace{TLSHandshakeStart: func() { close(isDialing) }}))
			defer cancel()
			var wg sync.WaitGroup
			defer wg.Wait()
			wg.Go(func() { sendGET(ctx, rt, url) })
			if <-isDialing; isCanceled {
				cancel()
			}
			requireTimeout(t, sendGET(withConnectTimeout(50*time.Millisecond), rt, url).err, policies.ErrConnectTimeout)
		})
	}
}
