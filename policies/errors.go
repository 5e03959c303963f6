package policies

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"

	"github.com/failsafe-go/failsafe-go/bulkhead"
	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/ratelimiter"

	"github.com/holdfast/holdfast/internal/sentinel"
)

// A layer's error matches exactly one of these two. http.Client's own, such as for a redirect loop, match neither.
var (
	// ErrNotSent means that no attempt was processed, so the request is safe to send again.
	// A transport under the layers may wrap it too, when it fails before it sends anything.
	ErrNotSent = sentinel.ErrNotSent
	// ErrOutcomeUnknown means that the server may have processed the request.
	ErrOutcomeUnknown = errors.New("outcome unknown")
)

// Rejections. Each also matches failsafe-go's error of the same meaning.
var (
	ErrBreakerOpen  error = &sentinelError{text: "breaker open", alias: circuitbreaker.ErrOpen}
	ErrBulkheadFull error = &sentinelError{text: "bulkhead full", alias: bulkhead.ErrFull}
	ErrRateLimited  error = &sentinelError{text: "rate limited", alias: ratelimiter.ErrExceeded}
)

// Timeouts. Only ErrTotalTimeout also matches [context.DeadlineExceeded].
var (
	ErrConnectTimeout error = &sentinelError{text: "timed out connecting", timeout: true}
	ErrAttemptTimeout error = &sentinelError{text: "timed out waiting for a response", timeout: true}
	ErrTotalTimeout   error = &sentinelError{text: "the call timed out", timeout: true, alias: context.DeadlineExceeded}
)

// ErrAbsent is what Retry.Reconcile returns when the server has no record of the request.
var ErrAbsent = errors.New("the server did not process the request")

// ErrPollsUsed means that a job was incomplete after the maximum number of polls.
var ErrPollsUsed = errors.New("the job is not done yet")

type sentinelError struct {
	text    string
	timeout bool
	alias   error
}

func (s *sentinelError) Error() string   { return s.text }
func (s *sentinelError) Unwrap() error   { return s.alias }
func (s *sentinelError) Timeout() bool   { return s.timeout }
func (s *sentinelError) Temporary() bool { return true }

// LimitError is a rejection or a timeout, with the setting that caused it.
type LimitError struct {
	// Err is a sentinel such as ErrBulkheadFull.
	Err error
	// Field is a name such as "Bulkhead.MaxWait", and Limit its value, such as "5s".
	Field, Limit string
	// With names other contributing settings, if any.
	With []string
	// Scope is the group of calls whose state caused a rejection, if any.
	Scope Scope
}

func (e *LimitError) Error() string {
	text := e.Err.Error()
	if e.Scope != "" {
		text += " for this " + string(e.Scope)
	}
	return text + " (" + strings.Join(append([]string{e.Field + " = " + e.Limit}, e.With...), ", ") + ")"
}

func (e *LimitError) Unwrap() error { return e.Err }

// Error is the error of a call. holdfast's own part of its text never holds a
// path, query, userinfo or header value.
type Error struct {
	// Origin is the scheme, host and port that was called.
	Origin string
	// Attempts counts the times that the request was sent, including net/http's own resends.
	Attempts int
	// Status is that of the last response, if there was one that was not returned.
	Status int
	// Declined is why no further attempt was made, if a Retry layer decided so.
	Declined Reason
	// NotSent is whether this request was provably never processed. Callers should
	// use errors.Is with ErrNotSent, which also considers Redirected.
	NotSent bool
	// Redirected is whether an earlier request of the same call received a redirect.
	Redirected bool
	// Local is whether the fault was in the client, independent of the server's health.
	Local bool
	// Err is the cause.
	Err error
	// IdempotencyKey is the request's value for the header in Retry.IdempotencyHeaders, if any.
	// A later call can resend the request under it.
	IdempotencyKey string
}

// AsError returns the outermost [*Error] in err's chain, or nil.
func AsError(err error) *Error {
	if e, ok := err.(*Error); ok || err == nil { //nolint:errorlint // saves rejections the reflection below
		return e
	}
	e, _ := errors.AsType[*Error](err)
	return e
}

func (e *Error) Error() string {
	var text strings.Builder
	cause := strings.TrimPrefix(fmt.Sprint(e.Err), "holdfast: ")
	fmt.Fprintf(&text, "holdfast: %s: %s; %d attempt", e.Origin, cause, e.Attempts)
	if e.Attempts != 1 {
		text.WriteByte('s')
	}
	if e.Status != 0 {
		text.WriteString(", last status " + strconv.Itoa(e.Status))
	}
	outcome, _ := e.getOutcome()
	text.WriteString(", " + outcome.Error())
	if e.Declined != "" {
		text.WriteString("; not retried: " + string(e.Declined))
	}
	return text.String()
}

func (e *Error) getOutcome() (outcome, opposite error) {
	if e.NotSent && !e.Redirected {
		return ErrNotSent, ErrOutcomeUnknown
	}
	return ErrOutcomeUnknown, ErrNotSent
}

// Is matches either ErrNotSent or ErrOutcomeUnknown.
func (e *Error) Is(target error) bool {
	outcome, _ := e.getOutcome()
	return target == outcome
}

// Unwrap returns the cause. Its outcome sentinel is masked if it contradicts the
// outcome of the whole call.
func (e *Error) Unwrap() error {
	if _, opposite := e.getOutcome(); errors.Is(e.Err, opposite) {
		return maskedError{e.Err, opposite}
	}
	return e.Err
}

// Timeout reports whether the cause is a timeout.
func (e *Error) Timeout() bool {
	cause, ok := errors.AsType[interface {
		error
		Timeout() bool
	}](e.Err)
	return ok && cause.Timeout()
}

// Temporary implements [net.Error]. It is false, or SDKs would resend unsafe requests.
func (e *Error) Temporary() bool { return false }

var _ net.Error = (*Error)(nil)

// maskedError matches every target of its error except masked.
type maskedError struct {
	error
	masked error
}

func (m maskedError) Is(target error) bool { return target != m.masked && errors.Is(m.error, target) }
func (m maskedError) As(target any) bool   { return errors.As(m.error, target) }
