package cache

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"slices"

	"github.com/failsafe-go/failsafe-go/adaptivelimiter"
	"github.com/failsafe-go/failsafe-go/adaptivethrottler"
	"github.com/failsafe-go/failsafe-go/bulkhead"
	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/ratelimiter"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// isOutageStatus reports whether code describes the origin's condition instead of the resource or the user.
func isOutageStatus(code int) bool {
	return code >= http.StatusInternalServerError || code == http.StatusRequestTimeout || code == http.StatusTooManyRequests
}

// outageErrors are matched with errors.Is. holdfast's rejections match failsafe-go's.
var outageErrors = []error{
	io.EOF, io.ErrUnexpectedEOF, context.Canceled, context.DeadlineExceeded,
	circuitbreaker.ErrOpen, bulkhead.ErrFull, ratelimiter.ErrExceeded, adaptivelimiter.ErrExceeded, adaptivethrottler.ErrExceeded,
}

// isOutageError reports whether err is a network error, a timeout or a rejection by a policy. Token
// sources share no error type, so every other error may be an authentication failure.
func (f *flight) isOutageError(err error) bool {
	opErr, isNetworkError := errors.AsType[*net.OpError](err)
	if isNetworkError && opErr.Op == "remote error" {
		return policies.Classify(nil, opErr).Retryable() // a TLS alert may reject the client certificate
	}
	_, isLimitError := errors.AsType[*policies.LimitError](err)
	// Many of net/http's errors have no type, but occur while it awaits a response.
	return isNetworkError || isLimitError || f.awaitingResponse.Load() || (&policies.Error{Err: err}).Timeout() ||
		slices.ContainsFunc(outageErrors, func(target error) bool { return errors.Is(err, target) })
}

// observeAttempt classifies each attempt of a Retry layer under the cache. The final error is not
// enough: retries can exceed Patience, and repeated authentication failures can open a breaker.
func (f *flight) observeAttempt(ctx context.Context, event policies.Event) {
	if roundtripper.CallInfoFrom(ctx).Route > 0 {
		return
	}
	switch event := event.(type) {
	case policies.AttemptStarted:
		f.awaitingResponse.Store(false)
	case policies.AttemptEnded:
		if event.Err != nil && !f.isOutageError(event.Err) {
			f.revokeStale()
		} else if event.Err != nil || isOutageStatus(event.Status) {
			f.signalProgress()
		}
	}
}

// revokeStale handles a possible authentication failure. It removes the previous entry, and suspends the
// user's stale entries for the origin until the origin responds to that user.
func (f *flight) revokeStale() {
	f.discardPrevious()
	f.store.setAuthenticated(&f.request, false)
}
