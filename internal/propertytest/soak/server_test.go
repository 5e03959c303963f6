package soak_test

import (
	"bytes"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync/atomic"
	"testing"
	"time"
)

// payload is every response's body, and the file of every upload.
var payload = func() []byte {
	data := make([]byte, 20_000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // never fails
	return data
}()

// billingServer uses constant memory: an order is a caller ID and an increasing sequence number.
type billingServer struct {
	lastBilled                 [callerCount]atomic.Int64
	isBilledTwice              [callerCount]atomic.Bool
	successCount, failureCount atomic.Int64
	connections                [2]atomic.Int64 // HTTP/1.1 and HTTP/2
}

func (s *billingServer) billOrder(r *http.Request) {
	var caller int
	var order int64
	if _, err := fmt.Sscan(r.Header.Get("X-Order"), &caller, &order); err == nil && s.lastBilled[caller].Swap(order) == order {
		s.isBilledTwice[caller].Store(true)
	}
}

func (s *billingServer) listBilledTwice() (callerIDs []int) {
	for caller := range s.isBilledTwice {
		if s.isBilledTwice[caller].Load() {
			callerIDs = append(callerIDs, caller)
		}
	}
	return callerIDs
}

func (s *billingServer) String() string {
	return fmt.Sprintf("%d calls succeeded and %d failed, over %d HTTP/1.1 and %d HTTP/2 connections",
		s.successCount.Load(), s.failureCount.Load(), s.connections[0].Load(), s.connections[1].Load())
}

func startServer(t *testing.T, s *billingServer, isHTTP2 bool) *httptest.Server {
	server := httptest.NewUnstartedServer(s)
	server.Config.ErrorLog = log.New(io.Discard, "", 0) // dropped connections are expected
	connections := &s.connections[0]
	server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			connections.Add(1)
		}
	}
	if server.EnableHTTP2 = isHTTP2; isHTTP2 {
		connections = &s.connections[1]
		server.StartTLS()
	} else {
		server.Start()
	}
	t.Cleanup(server.Close)
	return server
}

// ServeHTTP takes half a second on average, and fails one request in eight.
func (s *billingServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	faultPercentile := rand.N(100)
	if _, err := io.Copy(io.Discard, r.Body); err != nil {
		panic(http.ErrAbortHandler)
	}
	if faultPercentile < 3 {
		w.Header().Set("Retry-After", "1")
		http.Error(w, "busy", []int{http.StatusTooManyRequests, http.StatusServiceUnavailable}[faultPercentile%2])
		return
	}
	s.billOrder(r)
	select {
	case <-time.After(rand.N(time.Second)):
	case <-r.Context().Done():
	}
	w.Header().Set("Etag", `"v1"`)
	switch {
	case faultPercentile < 6:
		http.Error(w, "broken", http.StatusInternalServerError)
	case faultPercentile < 8:
		panic(http.ErrAbortHandler)
	case faultPercentile < 9:
		<-r.Context().Done()
		panic(http.ErrAbortHandler)
	case faultPercentile < 12:
		w.Header().Set("Content-Length", strconv.Itoa(len(payload)))
		_, _ = w.Write(payload[:len(payload)/2]) // the client may have disconnected
		w.(http.Flusher).Flush()
		if faultPercentile == 11 {
			<-r.Context().Done()
		}
		panic(http.ErrAbortHandler)
	default:
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(payload))
	}
}
