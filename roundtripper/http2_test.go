package roundtripper_test

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// blackholeConn discards writes after isBlackholed is set, as a dropped NAT entry does.
type blackholeConn struct {
	net.Conn
	isBlackholed atomic.Bool
}

func (c *blackholeConn) Write(p []byte) (int, error) {
	if c.isBlackholed.Load() {
		return len(p), nil
	}
	return c.Conn.Write(p)
}

func TestUnresponsiveHTTP2ConnectionIsReplaced(t *testing.T) {
	const timeout = 300 * time.Millisecond
	for name, thirdAttempt := range map[string]func(*testing.T, *memoryServer) callResult{
		"by retrying": func(t *testing.T, s *memoryServer) callResult {
			cfg := newFastConfig()
			cfg.Timeouts.Attempt, cfg.Retry.MaxAttempts = timeout, 3
			return sendGET(t.Context(), newStack(t, s.base, cfg), apiURL)
		},
		"with standalone Retry": func(t *testing.T, s *memoryServer) callResult {
			return sendGET(t.Context(), roundtripper.Chain(s.base, roundtripper.Retry(policies.Retry{BaseDelay: 1, MaxAttempts: 3}),
				func(next http.RoundTripper) http.RoundTripper {
					return transportFunc(func(req *http.Request) (*http.Response, error) {
						return next.RoundTrip(req.WithContext(newTimeoutContext(t, timeout)))
					})
				}), apiURL)
		},
		"across calls that are not retried": func(t *testing.T, s *memoryServer) callResult {
			rt := newStack(t, s.base, newFastConfig())
			for range 2 {
				require.ErrorIs(t, sendRequest(rt, newPOST(newTimeoutContext(t, timeout), apiURL)).err, context.DeadlineExceeded)
			}
			return sendRequest(rt, newPOST(t.Context(), apiURL))
		},
	} {
		runInBubble(t, name, func(t *testing.T) {
			s := newMemoryServer(t, true, func(int32, http.ResponseWriter, *http.Request) {})
			conns := make(chan *blackholeConn, 10)
			dial := s.base.DialTLSContext
			s.base.DialTLSContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
				conn, err := dial(ctx, network, addr)
				if err != nil {
					return nil, err
				}
				blackholed := &blackholeConn{Conn: conn.(*tls.Conn).NetConn()} // the handshake has not started
				conns <- blackholed
				return tls.Client(blackholed, s.base.TLSClientConfig), nil
			}
			sendGET(t.Context(), s.base, apiURL).requireOK(t, "")
			(<-conns).isBlackholed.Store(true)
			thirdAttempt(t, s).requireOK(t, "")
		})
	}
}

// newFrame is an HTTP/2 frame (RFC 9113, section 4.1).
func newFrame(kind, flags byte, stream uint32, payload ...byte) []byte {
	return append(binary.BigEndian.AppendUint32([]byte{0, 0, byte(len(payload)), kind, flags}, stream), payload...)
}

func newProtocolErrorFrame(stream uint32) []byte { return newFrame(3, 0, stream, 0, 0, 0, 1) }
func newRefusedStreamFrame(stream uint32) []byte { return newFrame(3, 0, stream, 0, 0, 0, 7) }
func newGracefulGoAwayFrame(uint32) []byte       { return newFrame(7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0) }
func newEmptyOKFrame(stream uint32) []byte       { return newFrame(1, 5, stream, 0x88) }

// serveRawHTTP2 serves cleartext HTTP/2, and writes the frame from respond(n) after the nth complete request.
func serveRawHTTP2(t *testing.T, respond func(n int) func(uint32) []byte) (url string, base *http.Transport, received *atomic.Int32) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	received = new(atomic.Int32)
	var wg sync.WaitGroup
	wg.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			wg.Go(func() { _ = serveRawHTTP2Conn(t, conn, received, respond) })
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		wg.Wait()
	})
	base = &http.Transport{Protocols: new(http.Protocols)}
	base.Protocols.SetUnencryptedHTTP2(true)
	return "http://" + listener.Addr().String(), base, received
}

func serveRawHTTP2Conn(t *testing.T, conn net.Conn, received *atomic.Int32, respond func(n int) func(uint32) []byte) (err error) {
	defer context.AfterFunc(t.Context(), func() { _ = conn.Close() })()
	const preface, endStream = 24, 1
	_, _ = io.CopyN(io.Discard, conn, preface)
	_, _ = conn.Write(newFrame(4, 0, 0))
	for head := make([]byte, 9); err == nil; {
		if _, err = io.ReadFull(conn, head); err == nil {
			_, err = io.CopyN(io.Discard, conn, int64(binary.BigEndian.Uint32(head)>>8))
		}
		if isDataOrHeaders := head[3] <= 1; err == nil && isDataOrHeaders && head[4]&endStream != 0 {
			_, err = conn.Write(respond(int(received.Add(1)))(binary.BigEndian.Uint32(head[5:])))
		}
	}
	return conn.Close()
}

func TestResendsOfNetHTTPAreCapped(t *testing.T) {
	t.Parallel()
	url, base, received := serveRawHTTP2(t, func(int) func(uint32) []byte { return newGracefulGoAwayFrame })
	r := sendGET(roundtripper.WithoutRetry(t.Context()), newStack(t, base, newFastConfig()), url)
	assertNotSent(t, r.err)
	assert.Equal(t, 3, r.getReport().Attempts)
	assert.EqualValues(t, 3, received.Load())
}

func TestPOSTIsResentOnlyAfterAnHTTP2RejectionThatProvesItSafe(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		first  func(uint32) []byte
		isSafe bool
	}{
		"REFUSED_STREAM": {newRefusedStreamFrame, true},
		"GOAWAY":         {newGracefulGoAwayFrame, true},
		"PROTOCOL_ERROR": {newProtocolErrorFrame, false},
	} {
		url, base, received := serveRawHTTP2(t, func(n int) func(uint32) []byte {
			if n%2 == 1 || !tc.isSafe {
				return tc.first
			}
			return newEmptyOKFrame
		})
		ctx := roundtripper.WithoutRetry(t.Context())
		for i, req := range []*http.Request{newPOST(ctx, url), newUpload(ctx, "POST", url, 1000)} {
			r := sendRequest(newStack(t, base, newFastConfig()), req)
			if tc.isSafe {
				r.requireOK(t, "")
				continue
			}
			assertOutcomeUnknown(t, r.err)
			assert.EqualValues(t, i+1, received.Load(), name)
			assert.ErrorContains(t, r.err, name)
			assert.NotContains(t, r.err.Error(), "GetBody")
		}
	}
}

// asyncWriteConn adds a send buffer to a net.Pipe, on which simultaneous writes from both ends would deadlock.
type asyncWriteConn struct {
	net.Conn
	previousWrite chan struct{}
}

func (c *asyncWriteConn) Write(p []byte) (int, error) {
	previous, done, data := c.previousWrite, make(chan struct{}), bytes.Clone(p)
	c.previousWrite = done
	go func() {
		defer close(done)
		if previous != nil {
			<-previous
		}
		_, _ = c.Conn.Write(data)
	}()
	return len(p), nil
}

func TestRepeatedHTTP2RejectionsAreCapped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // net/http waits for seconds between its resends
		var received atomic.Int32
		base := &http.Transport{Protocols: new(http.Protocols), DialContext: func(context.Context, string, string) (net.Conn, error) {
			client, server := net.Pipe()
			go func() {
				_ = serveRawHTTP2Conn(t, &asyncWriteConn{Conn: server}, &received, func(int) func(uint32) []byte { return newRefusedStreamFrame })
			}()
			return client, nil
		}}
		base.Protocols.SetUnencryptedHTTP2(true)
		cfg := newFastConfig()
		cfg.Retry.MaxAttempts = 2
		assertNotSent(t, sendRequest(newStack(t, base, cfg), newPOST(t.Context(), cleartextAPIURL)).err)
		assert.EqualValues(t, 2*3, received.Load(), "three in each attempt")
	})
}

func TestPOSTSurvivesAConnectionThatRetiresAsItStarts(t *testing.T) {
	t.Parallel()
	for _, hasOtherConnection := range []bool{false, true} {
		s := wiretest.HTTP2.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) })
		retire := sync.OnceFunc(func() {
			last := newRequest(t.Context(), "GET", s.URL, nil)
			last.Close = true
			sendRequest(s.Base, last).requireOK(t, "")
			if hasOtherConnection {
				sendGET(t.Context(), s.Base, s.URL).requireOK(t, "")
			}
		})
		ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { retire() }})
		req, first := newPOST(ctx, s.URL), new(nonReplayableBody)
		payload := req.Body
		first.Reader = readerFunc(func(p []byte) (int, error) {
			assert.Zero(t, first.closeCount.Load(), "read after Close")
			return payload.Read(p)
		})
		req.Body = first

		sendRequest(newStack(t, s.Base, newFastConfig()), req).requireOK(t, "payload")
		assert.Eventually(t, func() bool { return first.closeCount.Load() == 1 }, 10*time.Second, time.Millisecond)
	}
}

func TestRoundTripsOfAnInnerLayerAreNotResends(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(n int, _ http.ResponseWriter, _ *http.Request) {
			if n <= 5 {
				wiretest.AbortResponse()
			}
		})
		retry := roundtripper.Retry(policies.Retry{MaxAttempts: 6, BaseDelay: 1})
		sendGET(t.Context(), roundtripper.Chain(s.Base, roundtripper.AttemptTimeout(policies.Timeouts{}), retry), s.URL).requireOK(t, "")

		multiRequest := transportFunc(func(req *http.Request) (*http.Response, error) {
			for range 5 {
				sendGET(req.Context(), s.Base, s.URL).requireOK(t, "")
			}
			return s.Base.RoundTrip(req)
		})
		sendGET(roundtripper.WithoutRetry(t.Context()), newStack(t, multiRequest, newFastConfig()), s.URL).requireOK(t, "")
	})
}

func TestNewBase(t *testing.T) {
	s := wiretest.HTTP2.StartServer(t, func(int, http.ResponseWriter, *http.Request) {})
	s.TLS.NextProtos = append(s.TLS.NextProtos, "http/1.1")
	for major, base := range map[int]*http.Transport{2: roundtripper.NewBase(), 1: roundtripper.NewBase(roundtripper.HTTP1Only())} {
		base.TLSClientConfig = &tls.Config{RootCAs: s.Base.TLSClientConfig.RootCAs}
		r := sendGET(t.Context(), base, s.URL)
		r.requireOK(t, "")
		assert.Equal(t, major, r.resp.ProtoMajor)
		base.CloseIdleConnections()
	}

	const callerCount = 32
	var arrived [2]sync.WaitGroup
	arrived[0].Add(callerCount)
	arrived[1].Add(callerCount)
	cleartext := wiretest.HTTP1.StartServer(t, func(n int, _ http.ResponseWriter, _ *http.Request) {
		arrived[(n-1)/callerCount].Done()
		arrived[(n-1)/callerCount].Wait()
	})
	base := roundtripper.NewBase()
	defer base.CloseIdleConnections()
	for range arrived {
		getConcurrently(t.Context(), base, cleartext.URL, callerCount)
	}
	assert.Equal(t, callerCount, cleartext.ConnectionCount(), "the second batch reuses the connections of the first")
}

// brokenConn fails its writes after isBroken is set, as a connection that the peer has reset does.
type brokenConn struct {
	net.Conn
	isBroken atomic.Bool
}

func (c *brokenConn) Write(p []byte) (int, error) {
	if c.isBroken.Load() {
		return 0, io.ErrClosedPipe
	}
	return c.Conn.Write(p)
}

func TestStaleHTTP1ConnectionsFailNoCall(t *testing.T) {
	t.Parallel()
	const poolSize = 30
	var arrived sync.WaitGroup
	arrived.Add(poolSize)
	s := wiretest.TLS.StartServer(t, func(n int, _ http.ResponseWriter, _ *http.Request) {
		if n <= poolSize {
			arrived.Done()
			arrived.Wait()
		}
	})
	conns := make(chan *brokenConn, 2*poolSize)
	s.Base.MaxIdleConnsPerHost = poolSize
	s.Base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		breakable := &brokenConn{Conn: conn}
		conns <- breakable
		return breakable, err
	}
	breakAll := func() {
		for len(conns) > 0 {
			(<-conns).isBroken.Store(true)
		}
	}
	rt := newStack(t, s.Base, newFastConfig())
	getConcurrently(t.Context(), rt, s.URL, poolSize)
	breakAll()
	sendGET(t.Context(), rt, s.URL).requireOK(t, "")
	breakAll()
	sendRequest(rt, newPOST(t.Context(), s.URL)).requireOK(t, "")
}
