package chaos_test

import (
	"context"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// A peer returns a transport and the URL of a server on loopback.
type peer func(t *testing.T) (rt http.RoundTripper, url string)

// newSocketTransport gives each request a new connection.
func newSocketTransport(t *testing.T, dialer *net.Dialer) *http.Transport {
	rt := &http.Transport{DialContext: dialer.DialContext, DisableCompression: true, MaxIdleConnsPerHost: -1}
	t.Cleanup(rt.CloseIdleConnections)
	return rt
}

func newUnloggedServer(t *testing.T, h http.Handler) *httptest.Server {
	s := httptest.NewUnstartedServer(h)
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	t.Cleanup(s.Close)
	return s
}

func newHTTPPeer(h http.HandlerFunc) peer {
	return func(t *testing.T) (http.RoundTripper, string) {
		s := newUnloggedServer(t, h)
		s.Start()
		return newSocketTransport(t, &net.Dialer{}), s.URL
	}
}

func newTLSPeer(h http.HandlerFunc, trusted bool) peer {
	return func(t *testing.T) (http.RoundTripper, string) {
		s := newUnloggedServer(t, h)
		s.StartTLS()
		if trusted {
			return s.Client().Transport, s.URL
		}
		return newSocketTransport(t, &net.Dialer{}), s.URL
	}
}

// newTCPPeer calls serve for each connection, and then closes it.
func newTCPPeer(scheme string, serve func(t *testing.T, c *net.TCPConn)) peer {
	return func(t *testing.T) (http.RoundTripper, string) {
		l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
		require.NoError(t, err)
		var wg sync.WaitGroup
		wg.Go(func() {
			for c, err := l.AcceptTCP(); err == nil; c, err = l.AcceptTCP() {
				wg.Go(func() {
					defer c.Close() //nolint:errcheck // the test is about the other side
					serve(t, c)
				})
			}
		})
		t.Cleanup(func() {
			_ = l.Close()
			wg.Wait()
		})
		return newSocketTransport(t, &net.Dialer{}), scheme + "://" + l.Addr().String()
	}
}

// newClosedPortPeer targets the client's end of a connection of the test's own:
// nothing listens there, and no other test can bind the port.
func newClosedPortPeer(t *testing.T) (http.RoundTripper, string) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	c, err := (&net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}}).Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return newSocketTransport(t, &net.Dialer{}), "http://" + c.LocalAddr().String()
}

// newPendingDialPeer holds a real dial until its timeout, or the test's end. Loopback drops no packets.
func newPendingDialPeer(timeout time.Duration) peer {
	return func(t *testing.T) (http.RoundTripper, string) {
		_, url := newClosedPortPeer(t)
		return newSocketTransport(t, &net.Dialer{
			Timeout: timeout,
			ControlContext: func(ctx context.Context, _, _ string, _ syscall.RawConn) error {
				select {
				case <-ctx.Done():
					return nil
				case <-t.Context().Done():
					return net.ErrClosed
				}
			},
		}), url
	}
}

// DNS response codes, from RFC 1035.
const (
	serverFailure = 2
	nameError     = 3
)

// newDNSPeer queries a DNS server on loopback, which responds to every query with code.
func newDNSPeer(code byte) peer {
	return func(t *testing.T) (http.RoundTripper, string) {
		server, err := net.ListenPacket("udp", "127.0.0.1:0")
		require.NoError(t, err)
		t.Cleanup(func() { _ = server.Close() })
		go func() {
			msg := make([]byte, 1500)
			for n, from, err := server.ReadFrom(msg); err == nil; n, from, err = server.ReadFrom(msg) {
				msg[2] |= 0x80       // the query, as a response
				msg[3] = 0x80 | code // from a recursive resolver
				_, _ = server.WriteTo(msg[:n], from)
			}
		}()
		resolver := &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
			return net.Dial("udp", server.LocalAddr().String())
		}}
		return newSocketTransport(t, &net.Dialer{Resolver: resolver}), "http://api.test."
	}
}

// resetOnClose hijacks the connection, and makes its Close send a TCP reset.
func resetOnClose(w http.ResponseWriter) net.Conn {
	c, _, err := http.NewResponseController(w).Hijack()
	if err != nil {
		panic(err)
	}
	_ = c.(*net.TCPConn).SetLinger(0)
	return c
}
