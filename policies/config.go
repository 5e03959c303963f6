// Package policies defines holdfast's configuration and presets, failure
// classification, backoff, and the errors and events that the layers produce. It
// sends no requests.
//
// In every section a zero field means its default, so Config{} behaves as
// [Default]. An explicit value is applied exactly. A default that is automatic
// stays zero in Default. State is kept for each origin (scheme, host and port) unless the
// section's Key is set.
package policies

import (
	"context"
	"net/http"
	"time"
)

// Off removes a timeout, Timeouts.MinRate, a MaxWait, Breaker.Grace or Bulkhead.MaxQueue. It is invalid elsewhere in a Config.
const Off = -1

// Config configures the standard stack.
type Config struct {
	Timeouts  Timeouts
	Retry     Retry
	Breaker   Breaker
	HoldOff   HoldOff
	RateLimit RateLimit
	Bulkhead  Bulkhead
	Resume    Resume

	// Prefixes gives requests under a URL prefix, such as
	// "https://api.example.com/v1/audio", a Config and state of their own. The
	// longest prefix wins. Its zero fields mean the defaults, not this Config's
	// values, except that a nil Retry.IdempotencyHeaders is inherited.
	Prefixes map[string]Config

	// RequireCode makes Transport.Update fail if this Config leaves nil a function or
	// Limiter that the last Config without RequireCode set, or replaces it with a preset's. configfile.Watch sets it,
	// because a file cannot hold those. It has no effect under Prefixes.
	RequireCode bool
}

// Timeouts limit each phase of a call. [Off] removes one.
type Timeouts struct {
	// Connect limits getting a connection: DNS, dial and TLS. Default 10s. The queue of
	// http.Transport.MaxConnsPerHost counts only if a fallback route is next.
	// At the default, a retry gets 4 times as long under http.Transport.DisableKeepAlives.
	Connect time.Duration
	// Attempt limits the wait for response headers. Time in which the upload
	// progresses, or its source is producing, is not counted. The default is automatic.
	// A request that cannot be resent waits until the caller's deadline, or 10m
	// without one. Any other gets the larger of 30s and 10 times its route's recent
	// peak latency, and 4 times as long after each timeout; with a deadline, only
	// if its route has latency data. Each 4 KiB of request body adds 1s. Both increases stop at 10m.
	Attempt time.Duration
	// BodyIdle limits how long the peer may read or send no body bytes. The default
	// is automatic: 60s, and a MinRate of 1, for a body of declared length; 5m for a stream.
	BodyIdle time.Duration
	// Total limits the whole call: waits, retries and the body. Default Off.
	Total time.Duration

	// MinRate is the fewest bytes a second that a body must average over each
	// BodyIdle spent waiting on the peer. Default none, but see BodyIdle.
	MinRate int
	// AttemptFloor, when set, makes the wait for headers follow twice the
	// origin's recent p99, between this floor and Attempt. Each retry waits four
	// times as long, and a breaker's probe waits for Attempt.
	AttemptFloor time.Duration
	// FirstByte, when set, holds a successful response until the first byte of its
	// body, and fails the attempt if that takes longer, so that a silent stream can be retried.
	FirstByte time.Duration
}

// Retry configures when a request is sent again. A request that is not
// repeatable is resent only with proof that it was not processed.
type Retry struct {
	Disabled bool
	// MaxAttempts includes the first. Default 6.
	MaxAttempts int
	// BaseDelay is the first wait. It doubles while the origin has successes, and
	// otherwise triples, with ±50% jitter. Default 100ms.
	BaseDelay time.Duration
	// MaxDelay caps that wait. Default 10s.
	MaxDelay time.Duration
	// MaxRetryAfter is the longest wait that a server may request. After a
	// longer one, the call returns that response immediately. Default 60s.
	MaxRetryAfter time.Duration
	// IdempotencyHeaders maps a URL prefix to the header on which that server
	// deduplicates. A request that needs a key and has none is given one.
	IdempotencyHeaders map[string]string
	Budget             Budget
	// Key names the budget that a request uses.
	Key KeyFunc

	// Classify selects the outcomes that are retried, or that cause
	// a fallback in the standard stack. Default [Classify].
	Classify Classifier
	// IsIdempotent reports additional requests that are safe to repeat, on any
	// route, such as a POST that only searches. It must not read the body.
	IsIdempotent func(*http.Request) bool
	// IsUnprocessed reports a response, other than a 2xx, which proves that the
	// request had no effect, as a 429 does. A 503 is no proof by default, because
	// proxies send it after the backend has committed. It may use roundtripper.PeekBody.
	// Like Reconcile, it does not apply to a fallback route to another provider.
	IsUnprocessed func(*http.Response) bool
	// ResendIncompleteUploads declares that the server processes only complete request
	// bodies. An attempt that fails before its final byte was read by the transport is
	// then unprocessed, so it can be resent or fall back. It does not apply to another provider.
	ResendIncompleteUploads bool
	// Hint reads a server-requested wait from outside Retry-After. It
	// gets up to 64 KiB of the body and must not read resp.Body. The longer of
	// the two waits is used, in every layer.
	Hint func(resp *http.Response, bodyStart []byte) (wait time.Duration, ok bool)
	// Reconcile queries the server for a request that is not repeatable and whose
	// outcome is unknown. It returns the response to use if the request was
	// processed, [ErrAbsent] if it was not and never will be, or another error if
	// unknown. It runs after the backoff and has 30s. sent has no body.
	// Requests under ctx neither fall back nor use the cache. It is not called for
	// a fallback route to another provider, unless it is in that provider's prefix.
	Reconcile func(ctx context.Context, sent *http.Request) (*http.Response, error)
}

// Budget bounds retries across calls, so that they cannot amplify an outage.
// A retry costs one token.
type Budget struct {
	// Tokens is the capacity of the bucket, which starts full. Default 250.
	Tokens int
	// PerSuccess tokens are added by each successful call. Default 0.5.
	PerSuccess float64
	// PerSecond tokens are added each second. Default 1.
	PerSecond float64
}

// Breaker configures when calls to a failing [Scope] are rejected.
type Breaker struct {
	Disabled bool
	// Failures (consecutive) open a scope's breaker. Default 20. A first connect timeout
	// that is retried, and a transfer that is interrupted after substantial progress, do not count.
	Failures int
	// FailureRate, when set, also opens the origin's breaker once that fraction of calls in Window failed.
	FailureRate float64
	// SlowCall, when set, also opens it once SlowCallRate of the calls in Window
	// took that long from the end of their upload to their headers.
	SlowCall time.Duration
	// SlowCallRate defaults to 0.5.
	SlowCallRate float64
	// Window is the interval for computing rates. Default 10s.
	Window time.Duration
	// MinCalls in Window are required for a rate to apply. Default 20.
	MinCalls int
	// OpenFor is the time to the first probe. It doubles, with ±20% jitter. Default 100ms.
	OpenFor time.Duration
	// MaxOpenFor caps that time, and is at least OpenFor. Default 1s.
	MaxOpenFor time.Duration
	// Successes (consecutive) close the breaker. Default 1.
	Successes int
	// Grace is how long after the breaker opens calls wait for the breaker to close, up to
	// 5,000 at a time. Later ones fail immediately. Default 6s.
	Grace time.Duration
	// Key selects the breaker for a request, instead of the nested scopes.
	Key KeyFunc
	// Classify selects the failures of an origin. Default [Classify], except outcomes Throttled by Retry.Classify.
	Classify Classifier
}

// HoldOff configures the pause that calls share when a server keeps responding with
// 429 with Retry-After.
type HoldOff struct {
	Disabled bool
	// MaxPause is the longest shared pause. Default 5s.
	MaxPause time.Duration
	// MaxWait is the longest that one attempt waits. The default is automatic: the
	// caller's deadline, or 10m without one.
	MaxWait time.Duration
	// Key names the calls that pause together. By default they share an origin
	// and a credential.
	Key KeyFunc
}

// RateLimit configures how fast attempts may start. It is on when PerSecond or Limiter is set.
type RateLimit struct {
	Disabled  bool
	PerSecond float64
	// Burst is how many attempts may start at once after an idle period. Default 1.
	Burst int
	// Smooth spaces attempts evenly, instead of a
	// token bucket. It excludes a Burst above 1.
	Smooth bool
	// MaxWait is the longest that an attempt waits for its reservation. The default is
	// automatic: the caller's deadline, or 10m without one.
	MaxWait time.Duration
	// Key names the quota that a request uses.
	Key KeyFunc
	// Limiter replaces PerSecond, Burst and Smooth.
	Limiter Limiter
}

// Limiter is a custom rate limiter. It must be safe for concurrent use.
type Limiter interface {
	// Wait returns nil when one request under key may start. ctx has a deadline;
	// Wait should fail immediately if the wait would exceed it.
	Wait(ctx context.Context, key string) error
}

// Bulkhead configures how many calls may be in flight.
type Bulkhead struct {
	Disabled bool
	// MaxConcurrent calls hold a permit each until their response body ends. The default
	// is automatic: 10,000, and about 256 in a [Scope] that has stopped responding.
	MaxConcurrent int
	// MaxQueue limits waiting calls. Default 5000.
	MaxQueue int
	// MaxWait is the longest that a call waits. A call is rejected sooner if the
	// time to its deadline is too short for the origin's mean latency. Default 5s. It does
	// not apply in a scope that has stopped responding, where calls wait until their deadline.
	MaxWait time.Duration
	// Adaptive keeps the limit at twice the demand, up to MaxConcurrent, and halves
	// it, down to 5, while latency shows that the origin is queueing.
	Adaptive bool
	// Key names the pool of permits that a request uses.
	Key KeyFunc
}

// Resume configures how a download that is truncated or stalls is resumed.
type Resume struct {
	Disabled bool
	// MaxResumes limits consecutive resumes without substantial progress, which is 16 KiB, or
	// 2% of the body if that is less. A range that Timeouts.MinRate ends is no progress. Default 3.
	MaxResumes int
}

// KeyFunc groups requests that share state; nil groups them by origin. The keys
// of Retry, Breaker and Bulkhead are shown by Stats, so they should hold no secret.
type KeyFunc = func(*http.Request) string

// Overall is a KeyFunc that puts all requests in one group.
func Overall(*http.Request) string { return "overall" }
