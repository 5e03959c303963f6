// Package nethttp holds every reliance on undocumented behaviour of net/http and
// package context: error texts, private keys and types, and when a request is
// resent. Each has a test that fails if the toolchain changes it.
package nethttp

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptrace"
	"time"

	"github.com/holdfast/holdfast/internal/sentinel"
)

var (
	// TraceKey is the context key of httptrace's hooks. A context that handles it
	// can build its hooks only for transports that ask.
	TraceKey = recordKey(func(ctx context.Context) { httptrace.ContextClientTrace(ctx) })
	// CancelKey is the key under which package context finds its own cancelable type.
	CancelKey = recordKey(func(ctx context.Context) { _ = context.Cause(ctx) })
)

func recordKey(lookUp func(context.Context)) any {
	canceled, cancel := context.WithCancel(context.Background())
	cancel()
	recorder := &keyRecorder{Context: canceled}
	lookUp(recorder)
	return recorder.key
}

type keyRecorder struct {
	context.Context
	key any
}

func (r *keyRecorder) Value(key any) any {
	r.key = key
	return nil
}

// IsStandardContext reports whether context.AfterFunc can watch ctx without a goroutine.
func IsStandardContext(ctx context.Context) bool {
	canceler, ok := ctx.Value(CancelKey).(context.Context)
	return ok && canceler.Done() == ctx.Done()
}

// CancellationError returns why the caller of req no longer needs a response, or nil.
func CancellationError(req *http.Request) error {
	ctx := req.Context()
	if ctx.Err() != nil {
		return ContextError(ctx)
	}
	// http.Client.Timeout closes this channel, often just before the context ends.
	select {
	case <-CancelChannel(req):
		if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= 0 {
			return context.DeadlineExceeded
		}
		return context.Canceled
	default:
		return nil
	}
}

// CancelChannel returns the channel that an http.Client with a Timeout sets on req.
func CancelChannel(req *http.Request) <-chan struct{} {
	return req.Cancel //nolint:staticcheck // deprecated, but net/http still uses it
}

// TimeoutCause is the cause with which a timeout cancels the layers under it, for which it is a deadline.
type TimeoutCause struct{ Err error }

func (c *TimeoutCause) Error() string { return c.Err.Error() }
func (c *TimeoutCause) Unwrap() error { return c.Err }

// ContextError returns an error that matches both ctx.Err() and the cause of a finished context.
func ContextError(ctx context.Context) error {
	err, cause := ctx.Err(), context.Cause(ctx)
	if timeout, ok := cause.(*TimeoutCause); ok { //nolint:errorlint // a wrapped one belongs to another call
		if errors.Is(timeout.Err, context.DeadlineExceeded) {
			return timeout.Err
		}
		return &contextError{context.DeadlineExceeded, timeout, false}
	}
	switch {
	case errors.Is(cause, sentinel.ErrNotSent):
		// In an errgroup the cause is another call's error, which proves nothing about this one.
		return &contextError{err, cause, false}
	case errors.Is(cause, err):
		return cause
	}
	return &contextError{err, cause, true}
}

// contextError matches every other that describes the same end of a context, since each layer makes its own.
type contextError struct {
	err, cause   error
	matchesCause bool
}

func (e *contextError) Error() string { return e.err.Error() + ": " + e.cause.Error() }

func (e *contextError) Unwrap() []error {
	if e.matchesCause {
		return []error{e.err, e.cause}
	}
	return []error{e.err}
}

func (e *contextError) Is(target error) bool {
	other, ok := target.(*contextError)
	return ok && other.Error() == e.Error() // errors.Is panics on a cause that holds a slice in an interface
}

// HasClientTimeout reports whether req comes from an http.Client with a Timeout.
func HasClientTimeout(req *http.Request) bool {
	if CancelChannel(req) == nil {
		return false
	}
	_, hasDeadline := req.Context().Deadline()
	return hasDeadline
}
