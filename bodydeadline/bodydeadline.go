// Package bodydeadline fails a body whose peer has stalled, without limiting a
// healthy transfer's duration. Only time spent waiting on the peer counts: a
// slow consumer, or a slow source of an upload, never causes a timeout.
//
// The standard stack includes this as Timeouts.BodyIdle and Timeouts.MinRate.
package bodydeadline

import (
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/internal/sentinel"
)

var (
	// ErrIdle matches the error of a body that stalled or had too low a throughput. That
	// error is a [net.Error] whose Timeout is true.
	ErrIdle = sentinel.ErrIdle
	// ErrTooSlow matches the error of a body that fell below its minimum rate.
	ErrTooSlow = sentinel.ErrTooSlow
)

// Idle returns a layer that fails a call when the peer reads none of the request body, or sends
// none of the response body, for timeout. It does not limit the wait for headers after the upload.
// It panics unless timeout is positive.
func Idle(timeout time.Duration) func(http.RoundTripper) http.RoundTripper {
	return MinRate(0, timeout)
}

// MinRate is [Idle] with a minimum throughput: over each window spent waiting on the peer, a
// body must average bytesPerSecond.
func MinRate(bytesPerSecond int, window time.Duration) func(http.RoundTripper) http.RoundTripper {
	p := newPolicy(bytesPerSecond, window)
	return func(next http.RoundTripper) http.RoundTripper {
		if next == nil {
			next = http.DefaultTransport
		}
		t := &transport{timeoutPolicy: p}
		t.Self, t.Next = t, next
		return t
	}
}

// NewReader returns a reader whose Read fails when rc blocks for timeout. It then
// closes rc, so rc must let Close interrupt Read, as network bodies and pipes do.
// It panics unless timeout is positive.
func NewReader(rc io.ReadCloser, timeout time.Duration) io.ReadCloser {
	return NewMinRateReader(rc, 0, timeout)
}

// NewMinRateReader is [NewReader] with the minimum throughput that [MinRate] describes.
func NewMinRateReader(rc io.ReadCloser, bytesPerSecond int, window time.Duration) io.ReadCloser {
	p, x := newPolicy(bytesPerSecond, window), new(exchange.Exchange)
	x.Init(nil, &p.timeouts, p)
	return x.WatchReader(rc)
}

type timeoutPolicy struct {
	exchange.NopListener
	timeouts exchange.Timeouts
}

func newPolicy(bytesPerSecond int, timeout time.Duration) *timeoutPolicy {
	if timeout <= 0 {
		panic(fmt.Sprintf("bodydeadline: the timeout is %v; it must be positive", timeout))
	}
	if bytesPerSecond < 0 {
		panic(fmt.Sprintf("bodydeadline: bytesPerSecond is %d; it must not be negative", bytesPerSecond))
	}
	return &timeoutPolicy{timeouts: exchange.Timeouts{Idle: timeout, MinRate: bytesPerSecond}}
}

func (p *timeoutPolicy) TimeoutError(phase exchange.Phase, _ bool) error {
	if phase == exchange.MinRate {
		return &stallError{ErrTooSlow, fmt.Sprintf("under %d bytes a second for %v", p.timeouts.MinRate, p.timeouts.Idle)}
	}
	return &stallError{ErrIdle, fmt.Sprintf("no bytes for %v", p.timeouts.Idle)}
}

type stallError struct {
	kind   error
	detail string
}

func (s *stallError) Error() string   { return "bodydeadline: " + s.kind.Error() + ": " + s.detail }
func (s *stallError) Unwrap() error   { return s.kind }
func (s *stallError) Timeout() bool   { return true }
func (s *stallError) Temporary() bool { return false }

type transport struct {
	*timeoutPolicy
	nethttp.PassThrough
}

func (t *transport) RoundTrip(req *http.Request) (*http.Response, error) {
	x := &exchange.Exchange{MayWrapRetries: true}
	x.Init(req, &t.timeouts, t)
	resp, err := x.Send(t.Next, clock.Now())
	if err == nil {
		nethttp.RestoreRequest(resp, &x.Request, req)
	}
	return resp, err
}

func (t *transport) CloseIdleConnections() {
	(&http.Client{Transport: t.Next}).CloseIdleConnections()
}
