// Package wiretest runs a test against a loopback server on each protocol.
package wiretest

import (
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
)

// Protocol is an HTTP version, with or without TLS.
type Protocol string

// The protocols.
const (
	HTTP1 Protocol = "http1"
	TLS   Protocol = "tls"
	HTTP2 Protocol = "http2"
)

// ForEachProtocol runs test once for each protocol, in parallel.
func ForEachProtocol(t *testing.T, test func(*testing.T, Protocol)) {
	t.Parallel()
	for _, p := range []Protocol{HTTP1, TLS, HTTP2} {
		t.Run(string(p), func(t *testing.T) {
			t.Parallel()
			test(t, p)
		})
	}
}

// Server is a test server that counts its requests and connections.
type Server struct {
	*httptest.Server
	// Base is a transport that trusts the server.
	Base *http.Transport

	requestCount, connectionCount atomic.Int32
}

// StartServer starts a server that ends with the test. handle is also given the request's number, from 1.
func (p Protocol) StartServer(tb testing.TB, handle func(requestNumber int, w http.ResponseWriter, r *http.Request)) *Server {
	s := new(Server)
	s.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		handle(int(s.requestCount.Add(1)), w, r)
	}))
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			s.connectionCount.Add(1)
		}
	}
	s.EnableHTTP2 = p == HTTP2
	if p == HTTP1 {
		s.Start()
	} else {
		s.StartTLS()
	}
	s.Base = s.Client().Transport.(*http.Transport)
	tb.Cleanup(func() {
		s.CloseClientConnections()
		s.Close()
	})
	return s
}

// RequestCount returns how many requests have arrived.
func (s *Server) RequestCount() int { return int(s.requestCount.Load()) }

// ConnectionCount returns how many connections have been accepted.
func (s *Server) ConnectionCount() int { return int(s.connectionCount.Load()) }

// WriteAndFlush writes text and flushes it.
func WriteAndFlush(w http.ResponseWriter, text string) {
	_, _ = io.WriteString(w, text) // the client may have disconnected, as the test intends
	_ = http.NewResponseController(w).Flush()
}

// BlockUntilCanceled reads the request body and blocks until the request's context is done.
func BlockUntilCanceled(r *http.Request) {
	DrainBody(r)
	<-r.Context().Done()
}

// DrainBody reads the request's body and returns its length.
func DrainBody(r *http.Request) int64 {
	n, _ := io.Copy(io.Discard, r.Body)
	return n
}

// AbortResponse closes the connection, or on HTTP/2 resets the stream.
func AbortResponse() { panic(http.ErrAbortHandler) }
