package chaos

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"strconv"
	"time"
)

// Status responds with code, from 200 to 999, instead of the base. A real
// server may send any 5xx, with or without Retry-After, after processing the request.
func Status(code int, opts ...StatusOption) Rule {
	must(200 <= code && code <= 999, "Status: %d is not between 200 and 999", code)
	r := statusResponse{header: http.Header{}}
	for _, opt := range opts {
		opt(&r)
	}
	return newHandlerRule(fmt.Sprintf("Status(%d)", code), func(w http.ResponseWriter, _ *http.Request) {
		maps.Copy(w.Header(), r.header)
		w.WriteHeader(code)
		_, _ = io.WriteString(w, r.body) // the client may have disconnected
	})
}

// A StatusOption adds to the response of [Status].
type StatusOption func(*statusResponse)

type statusResponse struct {
	header http.Header
	body   string
}

// Body sets the response's body.
func Body(text string) StatusOption { return func(r *statusResponse) { r.body = text } }

// Header adds a header to the response.
func Header(name, value string) StatusOption {
	return func(r *statusResponse) { r.header.Add(name, value) }
}

// RetryAfter sets Retry-After to d, rounded up to whole seconds.
func RetryAfter(d time.Duration) StatusOption {
	mustBeNonNegative("RetryAfter", d)
	seconds := int64(d / time.Second)
	if d%time.Second != 0 {
		seconds++
	}
	return func(r *statusResponse) { r.header.Set("Retry-After", strconv.FormatInt(seconds, 10)) }
}

// Respond lets h respond instead of the base, as under [Handler].
func Respond(h http.Handler) Rule {
	must(h != nil, "Respond: the handler is nil")
	return newHandlerRule("Respond", h.ServeHTTP)
}

// Hang reads the whole request and never responds. The base is not called; for
// a server that processes it and then hangs, use Latency(Forever).
func Hang() Rule {
	return newHandlerRule("Hang", func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		<-r.Context().Done()
	})
}

// Drop reads the whole request and closes the connection: the error is io.EOF.
// The base is not called. To the caller it is identical to [LoseReply].
func Drop() Rule { return newHandlerRule("Drop", abortAfterRequest) }

// Reset reads the whole request and resets the connection, and skips the base.
func Reset() Rule {
	server := Handler(http.HandlerFunc(abortAfterRequest))
	return newRule("Reset", stageRespond, func(req *http.Request, _ nextTransport) (*http.Response, error) {
		resp, err := server.RoundTrip(req)
		if errors.Is(err, io.EOF) {
			err = newSimulatedConn(req).reset("read")
		}
		return resp, err
	})
}

// Fail returns err instead of the base. It fires no trace hook, so it is unknown
// whether the request was sent.
func Fail(err error) Rule {
	must(err != nil, "Fail: the error is nil")
	return newRule("Fail", stageRespond, func(req *http.Request, _ nextTransport) (*http.Response, error) {
		return nil, failRequest(req, err)
	})
}

func abortAfterRequest(_ http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	panic(http.ErrAbortHandler)
}

func newHandlerRule(name string, h http.HandlerFunc) Rule {
	server := Handler(h)
	return newRule(name, stageRespond, func(req *http.Request, _ nextTransport) (*http.Response, error) {
		return server.RoundTrip(req)
	})
}
