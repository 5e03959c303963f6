package policies

import (
	"context"
	"time"
)

// Observer receives the events of the layers. It is called concurrently, with the
// request's context and under no lock, and the call waits for it.
type Observer = func(ctx context.Context, event Event)

// Event is one of the types in this package that embed [Call]. None holds a
// path, query or body, or any header but a request ID. The text of an Err is the transport's own; see [ErrorType].
type Event interface {
	// Subject returns the call in which the event happened.
	Subject() Call
}

// Call holds the fields of every event.
type Call struct {
	Method string
	Origin string
	// Attempt counts from 1 on each route.
	Attempt int
	// Endpoint is the position, from 1, of the attempt's endpoint in the list of its load balancer, or 0.
	Endpoint int
}

// Subject implements [Event].
func (c Call) Subject() Call { return c }

// AttemptStarted is emitted before an attempt passes the breaker and the limits.
type AttemptStarted struct{ Call }

// AttemptEnded is emitted when an attempt has headers or has failed.
type AttemptEnded struct {
	Call
	Status   int // zero with an error
	Err      error
	Duration time.Duration
}

// RetryScheduled is emitted before the wait that leads to another attempt.
type RetryScheduled struct {
	Call
	Wait time.Duration
}

// RetryDeclined is emitted when a failure is final.
type RetryDeclined struct {
	Call
	Reason Reason
}

// TimedOut is emitted when a timeout ends an attempt, body or wait.
type TimedOut struct {
	Call
	// Limit names the phase by its field, such as "Timeouts.Connect".
	Limit *LimitError
}

// Refused is emitted when a layer rejects an attempt.
type Refused struct {
	Call
	Limit *LimitError
}

// BreakerChanged is emitted when a breaker changes state.
type BreakerChanged struct {
	Call
	From, To BreakerState
	// Scope is that of the breaker, and the widest of several.
	Scope Scope
}

// EndpointChanged is emitted when a load balancer ejects an endpoint, or restores it.
type EndpointChanged struct {
	Call
	Ejected bool
}

// HoldOffStarted is emitted when calls begin a shared pause.
type HoldOffStarted struct {
	Call
	Pause time.Duration
}

// RouteTaken is emitted when a call moves to a fallback route. Origin is the primary's.
type RouteTaken struct {
	Call
	// Route counts the fallback routes from 1.
	Route int
}

// Resumed is emitted when a download continues.
type Resumed struct {
	Call
	Offset int64
}

// BodyCut is emitted when reading a response body fails other than by a timeout or a cancellation.
type BodyCut struct {
	Call
	Err error
}

// BodyNeglected is emitted when a response body has been neither read nor closed for
// Timeouts.BodyIdle, and its permit is released. A Close is probably missing.
type BodyNeglected struct{ Call }

// CallEnded is emitted once for each call, with all its redirects: when it fails, or when its
// response body reaches EOF, fails or is closed. Method, Origin and Prefix are those of the
// first request, and Attempt is Attempts, or 1 if nothing was sent.
type CallEnded struct {
	Call
	Status int   // zero if there was no response
	Err    error // of the call, or of reading its body
	// Attempts counts the sends on all routes and redirects.
	Attempts int
	// Route is the fallback route that responded, counted from 1, or 0 for the primary.
	Route int
	// OutcomeUnknown is whether the server may have processed a call that did not succeed.
	OutcomeUnknown bool
	Timing         Timing
	// RequestID is the value that the RequestID layer or the caller's X-Request-Id sent.
	// ServerRequestID is the one in the response. Each has at most 128 bytes.
	RequestID, ServerRequestID string
	// Prefix is the key in Config.Prefixes that the call matched, if any.
	Prefix string
}

// Scope is a group of calls that fail together. Each of these is nested in the one before.
// A scope is named by its kind alone, so that no path or credential is revealed.
type Scope string

// The scopes.
const (
	ScopeOrigin Scope = "origin"
	// ScopeCredential is one value of Authorization and the other known credential headers.
	ScopeCredential Scope = "credential"
	// ScopeRoute is a path with its ID-like segments replaced.
	ScopeRoute Scope = "route"
	// ScopePath is one path and query.
	ScopePath Scope = "path"
	// ScopeKey is one result of a section's Key, which replaces the others.
	ScopeKey Scope = "key"
)

// BreakerState is the state of a circuit breaker.
type BreakerState string

// The states of a breaker. It is half-open from the start of a probe until one fails or enough succeed.
const (
	BreakerClosed   BreakerState = "closed"
	BreakerOpen     BreakerState = "open"
	BreakerHalfOpen BreakerState = "half-open"
)
