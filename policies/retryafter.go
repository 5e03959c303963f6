package policies

import (
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/httpsyntax"
)

// RetryAfter returns the wait that a response's Retry-After header requests, in seconds, as a
// date or as a Unix time. Retry-After-Ms, X-Ms-Retry-After-Ms and X-Amz-Retry-After, in
// milliseconds, take precedence. A time is compared with the response's own Date, so that
// clock skew has no effect, and with now when there is none.
// A time in the past is a wait of zero. ok is false without a valid value.
func RetryAfter(header http.Header, now time.Time) (wait time.Duration, ok bool) {
	return httpsyntax.ParseRetryAfter(header, now)
}

// HeaderHint returns a Retry.Hint that reads a number of units from a header, as
// in HeaderHint("X-Wait-Minutes", time.Minute).
func HeaderHint(name string, unit time.Duration) func(*http.Response, []byte) (time.Duration, bool) {
	return func(resp *http.Response, _ []byte) (time.Duration, bool) {
		return httpsyntax.ParseDuration(resp.Header.Get(name), unit)
	}
}
