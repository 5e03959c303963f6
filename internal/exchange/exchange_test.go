package exchange_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptrace"
	"runtime"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/exchange"
)

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// slowListener takes a second to convert a timeout before the headers, so that they can arrive meanwhile.
type slowListener struct{ exchange.NopListener }

func (slowListener) TimeoutError(_ exchange.Phase, hasHeaders bool) error {
	if !hasHeaders {
		time.Sleep(time.Second)
	}
	return assert.AnError
}

func newExchange(t *testing.T, timeouts exchange.Timeouts) *exchange.Exchange {
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://api.test", nil)
	require.NoError(t, err)
	x := new(exchange.Exchange)
	x.Init(req, &timeouts, slowListener{})
	return x
}

func TestBodyTimesOutAfterHeadersRaceWithADeadline(t *testing.T) {
	for name, isTotal := range map[string]bool{"Total": true, "HeaderDeadline": false} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				timeouts := exchange.Timeouts{Idle: time.Minute, HeaderDeadline: clock.Now().Add(time.Second)}
				if isTotal {
					timeouts = exchange.Timeouts{Total: timeouts.HeaderDeadline}
				}
				body, writer := io.Pipe()
				defer time.AfterFunc(time.Hour, func() { _ = writer.Close() }).Stop()
				resp, err := newExchange(t, timeouts).Send(transportFunc(func(*http.Request) (*http.Response, error) {
					time.Sleep(1500 * time.Millisecond)
					return &http.Response{StatusCode: http.StatusOK, Body: body}, nil
				}), clock.Now())
				require.NoError(t, err)
				defer resp.Body.Close()
				start := time.Now()
				_, err = io.ReadAll(resp.Body)
				assert.ErrorIs(t, err, assert.AnError)
				assert.LessOrEqual(t, time.Since(start), time.Minute)
			})
		})
	}
}

func TestContextRetainsNoCanceledChild(t *testing.T) {
	var children []context.Context
	var canceled weak.Pointer[[64]byte]
	_, err := newExchange(t, exchange.Timeouts{}).Send(transportFunc(func(req *http.Request) (*http.Response, error) {
		for range 3 {
			child, cancel := context.WithCancel(req.Context())
			t.Cleanup(cancel)
			children = append(children, child)
		}
		captured := new([64]byte)
		canceled = weak.Make(captured)
		context.AfterFunc(req.Context(), func() { captured[0]++ })()
		runtime.GC()
		assert.Nil(t, canceled.Value())
		return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
	}), clock.Now())
	require.NoError(t, err)
	for _, child := range children {
		assert.ErrorIs(t, child.Err(), context.Canceled)
	}
}

// slowCloseBody blocks its Read until a delay after Close, as a pipe does on a busy machine.
type slowCloseBody struct{ closed chan struct{} }

func (b slowCloseBody) Read([]byte) (int, error) {
	<-b.closed
	time.Sleep(20 * time.Millisecond)
	return 0, io.ErrClosedPipe
}

func (b slowCloseBody) Close() error {
	close(b.closed)
	return nil
}

func TestReadThatCloseIsUnblockingDoesNotAbortAResend(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://api.test", slowCloseBody{make(chan struct{})})
		require.NoError(t, err)
		x := new(exchange.Exchange)
		x.Init(req, new(exchange.Timeouts), slowListener{})
		resp, err := x.Send(transportFunc(func(req *http.Request) (*http.Response, error) {
			httptrace.ContextClientTrace(req.Context()).GotConn(httptrace.GotConnInfo{})
			time.AfterFunc(990*time.Millisecond, func() { req.Body.Close() }) // GOAWAY, just before the connection is checked
			_, _ = req.Body.Read(make([]byte, 1))
			time.Sleep(time.Second)
			return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
		}), clock.Now())
		require.NoError(t, err)
		resp.Body.Close()
	})
}
