package benchmarks

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/policies"
)

const apiURL = "https://api.example.com/v1/things"

var payload = bytes.Repeat([]byte("x"), 512)

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

type stubResponse struct {
	http.Response
	body stubBody
}

type stubBody struct {
	bytes.Reader
	cancel context.CancelCauseFunc // may be nil
}

func (b *stubBody) Close() error {
	if b.cancel != nil {
		b.cancel(nil)
	}
	return nil
}

var responseHeader = http.Header{
	"Content-Type": {"application/json"}, "Content-Length": {"512"}, "Date": {"Fri, 01 Jan 2027 00:00:00 GMT"}, "Server": {"stub"},
}

func newResponse(req *http.Request, status int) *stubResponse {
	if req.Body != nil {
		_, _ = io.Copy(io.Discard, req.Body)
		req.Body.Close()
	}
	r := &stubResponse{StatusCode: status, ProtoMajor: 1, Header: responseHeader, ContentLength: int64(len(payload)), Request: req}
	r.body.Reset(payload)
	r.Body = &r.body
	return r
}

func newStubResponse(req *http.Request, status int) *http.Response {
	return &newResponse(req, status).Response
}

// stub responds immediately, so a library's overhead is its time minus that of the bare client.
var stub = transportFunc(func(req *http.Request) (*http.Response, error) { return newStubResponse(req, http.StatusOK), nil })

var stubConn = new(net.TCPConn)

// tracingStub also uses the context and the trace as net/http's HTTP/1.1 transport does.
var tracingStub = transportFunc(func(req *http.Request) (*http.Response, error) {
	trace := httptrace.ContextClientTrace(req.Context())
	ctx, cancel := context.WithCancelCause(req.Context())
	select {
	case <-ctx.Done():
		cancel(nil)
		return nil, context.Cause(ctx)
	default:
	}
	if trace != nil && trace.GetConn != nil {
		trace.GetConn(req.URL.Host)
	}
	if trace != nil && trace.GotConn != nil {
		trace.GotConn(httptrace.GotConnInfo{Conn: stubConn, Reused: true, WasIdle: true})
	}
	r := newResponse(req, http.StatusOK)
	if trace != nil && trace.WroteRequest != nil {
		trace.WroteRequest(httptrace.WroteRequestInfo{})
	}
	if trace != nil && trace.GotFirstResponseByte != nil {
		trace.GotFirstResponseByte()
	}
	r.body.cancel = cancel
	return &r.Response, nil
})

// newGETWorkload repeats one GET, under a context that can be canceled.
func newGETWorkload(base http.RoundTripper) workload {
	return func(tb testing.TB, lib library) func(int) {
		return newConcurrentGETs(tb, 1, lib.newSender(tb, base), apiURL)
	}
}

func newGETBenchmark(base http.RoundTripper) func(*testing.B, library) {
	return newGETWorkload(base).benchmark
}

var stackLibraries = []library{bare, defaultStack, failsafeStack, restyStack}

func BenchmarkStackGET(b *testing.B) {
	forEachLibrary(b, append(stackLibraries, newHoldfastLibrary("holdfast-rpc", policies.RPC())), newGETBenchmark(stub))
}

func BenchmarkRetryAlone(b *testing.B) {
	compareLibraries(b, []library{bare, standaloneRetry, retryable, retryableTransport, failsafeRetry, restyRetry}, newGETWorkload(stub))
}

func BenchmarkRefusal(b *testing.B) {
	openBreaker := newHoldfastLibrary("holdfast", policies.Config{Retry: policies.Retry{BaseDelay: 1}, Breaker: policies.Breaker{OpenFor: time.Hour, Grace: policies.Off}})
	forEachLibrary(b, []library{bare, openBreaker, failsafeStack, restyStack}, func(b *testing.B, lib library) {
		errDown, requestCount := errors.New("down"), 0
		send := lib.newSender(b, transportFunc(func(req *http.Request) (*http.Response, error) {
			if requestCount++; lib.name == "resty" { // its breaker counts only responses
				return newStubResponse(req, http.StatusInternalServerError), nil
			}
			return nil, errDown
		}))
		req := newRequest(b.Context(), http.MethodGet, apiURL, nil)
		for range 30 {
			_, _ = send(req)
		}
		requestCount = 0
		for b.Loop() {
			if _, err := send(req); err == nil {
				b.Fatal("the call was not rejected")
			}
		}
		require.Equal(b, lib.name == "bare", requestCount > 0)
	})
}
