package roundtripper_test

import (
	"bytes"
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/bodydeadline"
	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
)

// memoryServer is net/http's server and transport on the virtual clock. It numbers its connections from 1.
type memoryServer struct {
	base            *http.Transport
	connectionCount atomic.Int32
}

// runOnBothProtocols runs test in virtual time, on HTTP/1.1 and on HTTP/2.
func runOnBothProtocols(t *testing.T, test func(t *testing.T, isHTTP2 bool)) {
	runInBubble(t, "http1", func(t *testing.T) { test(t, false) })
	runInBubble(t, "http2", func(t *testing.T) { test(t, true) })
}

func newMemoryServer(t *testing.T, isHTTP2 bool, handle func(connection int32, w http.ResponseWriter, r *http.Request)) *memoryServer {
	type connectionKey struct{}
	s := new(memoryServer)
	server := httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		handle(r.Context().Value(connectionKey{}).(int32), w, r)
	}))
	server.EnableHTTP2, server.TLS = isHTTP2, wiretest.NewFastTLSConfig(t)
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.Config.ConnContext = func(ctx context.Context, _ net.Conn) context.Context {
		return context.WithValue(ctx, connectionKey{}, s.connectionCount.Add(1))
	}
	s.base = server.Client().Transport.(*http.Transport)
	s.base.MaxIdleConnsPerHost = 100
	return s
}

func failOnConnections(isBroken func(connection int32) bool) func(int32, http.ResponseWriter, *http.Request) {
	return func(connection int32, w http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); isBroken(connection) {
			w.WriteHeader(http.StatusServiceUnavailable)
		} else {
			_, _ = w.Write(body)
		}
	}
}

func TestConnectionToABrokenReplicaIsReplaced(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, isHTTP2 bool) {
		for _, isWrapped := range []bool{false, true} {
			s := newMemoryServer(t, isHTTP2, failOnConnections(func(connection int32) bool { return connection%3 == 1 }))
			base := http.RoundTripper(s.base)
			if isWrapped {
				base = transportFunc(func(req *http.Request) (*http.Response, error) { return s.base.RoundTrip(req.Clone(req.Context())) })
			}
			r := sendGET(t.Context(), newStack(t, base, policies.Default()), apiURL)
			r.requireOK(t, "")
			assert.Equal(t, 4, r.getReport().Attempts)
			assert.EqualValues(t, 2, s.connectionCount.Load())
		}
	})
}

func TestRetiringAConnectionLosesNoPOST(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		for round := range 30 { // net/http resends by itself or fails, depending on a race
			var firstAddress atomic.Value
			s := p.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) {
				firstAddress.CompareAndSwap(nil, r.RemoteAddr)
				failOnConnections(func(int32) bool { return firstAddress.Load() == r.RemoteAddr })(0, w, r)
			})
			rt := newStack(t, s.Base, policies.Config{Retry: policies.Retry{Disabled: true}})
			for range 3 {
				require.Equal(t, http.StatusServiceUnavailable, sendRequest(rt, newPOST(t.Context(), s.URL)).status)
			}
			req, source := newPOST(t.Context(), s.URL), newNonReplayableBody("payload")
			if round%2 == 1 {
				req = newRequest(t.Context(), http.MethodPost, s.URL, source)
			}
			r := sendRequest(rt, req)
			r.requireOK(t, "payload")
			assert.Equal(t, []int{1, 4}, []int{r.getReport().Attempts, s.RequestCount()})
		}
	})
}

func TestRetiringAConnectionDoesNotAffectItsStreamsOrOtherOrigins(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, isHTTP2 bool) {
		var failureCount atomic.Int32
		s := newMemoryServer(t, isHTTP2, func(_ int32, w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/stream" {
				wiretest.WriteAndFlush(w, "first ")
				time.Sleep(time.Minute / 2)
				wiretest.WriteAndFlush(w, "last")
			} else if r.URL.Path == "/flaky" && failureCount.Add(1) <= 3 {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		})
		rt := newStack(t, s.base, policies.Default())
		sendGET(t.Context(), rt, backupURL).requireOK(t, "")
		stream := openResponse(t.Context(), t, rt, apiURL+"/stream")
		defer stream.Body.Close()
		sendGET(t.Context(), rt, apiURL+"/flaky").requireOK(t, "")
		connectionCount := s.connectionCount.Load()
		assert.Equal(t, map[bool]int32{false: 4, true: 3}[isHTTP2], connectionCount)
		sendGET(t.Context(), rt, backupURL).requireOK(t, "")
		assert.Equal(t, connectionCount, s.connectionCount.Load())
		body, err := io.ReadAll(stream.Body)
		require.NoError(t, err)
		assert.Equal(t, "first last", string(body))
	})
}

func TestIsolatedFailuresKeepTheirConnection(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, isHTTP2 bool) {
		var requestCount atomic.Int32
		s := newMemoryServer(t, isHTTP2, failOnConnections(func(int32) bool { return requestCount.Add(1)%2 == 1 }))
		rt := newStack(t, s.base, policies.Default())
		for range 20 {
			sendGET(t.Context(), rt, apiURL).requireOK(t, "")
		}
		assert.EqualValues(t, 1, s.connectionCount.Load())
	})
}

func TestTotalOutageCausesFewHandshakes(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, isHTTP2 bool) {
		s := newMemoryServer(t, isHTTP2, failOnConnections(func(int32) bool { return true }))
		rt := newStack(t, s.base, policies.Config{Breaker: policies.Breaker{Disabled: true}, Retry: policies.Retry{Disabled: true}})
		for range 1200 {
			sendGET(t.Context(), rt, apiURL)
			time.Sleep(50 * time.Millisecond)
		}
		assert.InDelta(t, 20, s.connectionCount.Load(), 2, "a burst of 8, and then one every 5s")
	})
}

// droppedConn is a connection whose NAT entry can expire. Writes are then discarded, or with isReset cause a reset.
type droppedConn struct {
	net.Conn
	isDropped *atomic.Bool
	isReset   bool
}

func (c droppedConn) Write(p []byte) (int, error) {
	if !c.isDropped.Load() {
		return c.Conn.Write(p)
	}
	if c.isReset {
		time.AfterFunc(time.Millisecond, func() { _ = c.Close() })
	}
	return len(p), nil
}

func newDroppedPool(t *testing.T, isReset bool) http.RoundTripper {
	s := newMemoryServer(t, false, func(_ int32, _ http.ResponseWriter, _ *http.Request) { time.Sleep(time.Millisecond) })
	dial, isDropped := s.base.DialContext, new(atomic.Bool)
	s.base.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(ctx, network, address)
		if isDropped.Load() {
			return conn, err
		}
		return droppedConn{conn, isDropped, isReset}, err
	}
	rt := newStack(t, s.base, policies.Default())
	getConcurrently(t.Context(), rt, cleartextAPIURL, 8)
	require.EqualValues(t, 8, s.connectionCount.Load())
	isDropped.Store(true)
	return rt
}

const cleartextAPIURL = "http://api.test"

func TestIdleConnectionsThatANATDroppedCostOneAttempt(t *testing.T) {
	for name, isReset := range map[string]bool{"silent": false, "reset": true} {
		runInBubble(t, name, func(t *testing.T) {
			r := sendRequest(newDroppedPool(t, isReset), newRequest(t.Context(), http.MethodPut, cleartextAPIURL, strings.NewReader("payload")))
			r.requireOK(t, "")
			assert.Equal(t, 2, r.getReport().Attempts)
			sendGET(t.Context(), newDroppedPool(t, isReset), cleartextAPIURL).requireOK(t, "")

			rt := newDroppedPool(t, isReset)
			assertOutcomeUnknown(t, sendRequest(rt, newPOST(newTimeoutContext(t, 5*time.Second), cleartextAPIURL)).err)
			for range 9 {
				sendRequest(rt, newPOST(newTimeoutContext(t, 5*time.Second), cleartextAPIURL)).requireOK(t, "")
			}
		})
	}
}

func TestSlowDialsFailNoCall(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, isHTTP2 bool) {
		// With 200ms, connections arrive at the very instant of a connect timeout.
		for _, test := range []struct {
			interval, latency time.Duration
			isReused          bool
		}{{0, 0, true}, {0, 20 * time.Second, true}, {200 * time.Millisecond, time.Second, true}, {0, 0, false}, {time.Second, time.Second, false}} {
			s := newMemoryServer(t, isHTTP2, func(int32, http.ResponseWriter, *http.Request) { time.Sleep(test.latency) })
			s.base.MaxIdleConnsPerHost, s.base.DisableKeepAlives = 2, !test.isReused
			dialField, url := &s.base.DialContext, cleartextAPIURL
			if isHTTP2 {
				dialField, url = &s.base.DialTLSContext, apiURL
			}
			dial := *dialField
			*dialField = func(ctx context.Context, network, address string) (net.Conn, error) {
				time.Sleep(15 * time.Second)
				return dial(ctx, network, address)
			}
			rt := newStack(t, s.base, policies.Default())
			var wg sync.WaitGroup
			var successCount atomic.Int32
			for range 50 {
				wg.Go(func() {
					if r := sendRequest(rt, newPOST(t.Context(), url)); assert.NoError(t, r.err) && r.status == http.StatusOK {
						successCount.Add(1)
					}
				})
				time.Sleep(test.interval)
			}
			wg.Wait()
			time.Sleep(time.Minute) // for the abandoned dials
			assert.EqualValues(t, 50, successCount.Load(), "%+v", test)
		}
	})
}

func TestUnknownHostIsTransientOnlyAfterAResponse(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		var failureCount int
		server := newChaosTransport()
		rt := newStack(t, transportFunc(func(req *http.Request) (*http.Response, error) {
			if failureCount--; failureCount >= 0 {
				return nil, &net.OpError{Op: "dial", Err: &net.DNSError{Err: "no such host", IsNotFound: true}}
			}
			return server.RoundTrip(req)
		}), policies.Default())
		for _, step := range []struct {
			idleTime                       time.Duration
			failureCount, expectedAttempts int
		}{{0, 2, 1}, {0, 0, 1}, {time.Minute, 2, 3}, {6 * time.Minute, 2, 1}} {
			time.Sleep(step.idleTime)
			failureCount = step.failureCount
			assert.Equal(t, step.expectedAttempts, sendGET(t.Context(), rt, apiURL).getReport().Attempts, "%+v", step)
		}
	})
}

// corruptingConn flips a bit in the next write after isCorrupting is set.
type corruptingConn struct {
	net.Conn
	isCorrupting *atomic.Bool
}

func (c corruptingConn) Write(p []byte) (int, error) {
	if c.isCorrupting.Swap(false) {
		p = bytes.Clone(p)
		p[len(p)-1] ^= 1
	}
	return c.Conn.Write(p)
}

func TestCorruptTLSRecordIsRetried(t *testing.T) {
	s, isCorrupting := wiretest.TLS.StartServer(t, func(int, http.ResponseWriter, *http.Request) {}), new(atomic.Bool)
	s.Base.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		return corruptingConn{conn, isCorrupting}, err
	}
	rt := newStack(t, s.Base, newFastConfig())
	sendGET(t.Context(), rt, s.URL).requireOK(t, "")
	isCorrupting.Store(true)
	r := sendRequest(rt, newRequest(t.Context(), http.MethodPut, s.URL, nil))
	r.requireOK(t, "")
	assert.Equal(t, 2, r.getReport().Attempts)
}

// nonReadingConn blocks in Read after stopped is closed, until released is closed.
type nonReadingConn struct {
	net.Conn
	stopped, released <-chan struct{}
}

func (c nonReadingConn) Read(p []byte) (int, error) {
	select {
	case <-c.stopped:
		<-c.released
	default:
	}
	return c.Conn.Read(p)
}

type wrappingListener struct {
	net.Listener
	wrap func(net.Conn) net.Conn
}

func (l wrappingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	return l.wrap(conn), err
}

func TestDownloadTimesOutWhenAnUploadBlocksTheSharedConnection(t *testing.T) {
	t.Parallel()
	stopped, released := make(chan struct{}), make(chan struct{})
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPut {
			close(stopped)
		} else {
			wiretest.WriteAndFlush(w, strings.Repeat("x", 1<<20))
		}
		<-released
	}))
	server.Listener = wrappingListener{server.Listener, func(conn net.Conn) net.Conn { return nonReadingConn{conn, stopped, released} }}
	server.EnableHTTP2, server.Config.HTTP2 = true, &http.HTTP2Config{MaxReceiveBufferPerConnection: 1 << 30, MaxReceiveBufferPerStream: 1 << 30}
	server.StartTLS()
	defer server.Close()
	defer close(released)
	rt := newStack(t, server.Client().Transport, policies.Config{Timeouts: policies.Timeouts{BodyIdle: 300 * time.Millisecond}, Retry: policies.Retry{Disabled: true}})
	download := openResponse(t.Context(), t, rt, server.URL)
	defer download.Body.Close()
	require.ErrorIs(t, sendRequest(rt, newUpload(t.Context(), http.MethodPut, server.URL, 1<<30)).err, bodydeadline.ErrIdle)
	_, err := io.Copy(io.Discard, download.Body)
	assert.ErrorIs(t, err, bodydeadline.ErrIdle)
}
