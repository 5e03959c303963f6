package roundtripper

import (
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

// StatusError is a response that was not a 2xx.
type StatusError struct {
	Report
	Origin     string
	StatusCode int
	Header     http.Header
	// RetryAfter is the wait that the response asked for, or zero.
	RetryAfter time.Duration
	// Body is up to 4 KiB of the start of the body. The error's text leaves it
	// out, since servers echo secrets there.
	Body []byte

	outcomeUnknown bool
}

// CheckStatus returns nil for a 2xx, and does not touch the response. For any other
// status it closes the body, after waiting at most a second for its start, and
// returns a [*StatusError].
func CheckStatus(resp *http.Response) error {
	if resp == nil {
		return errors.New("holdfast: CheckStatus: the response is nil; check the call's error first")
	}
	if resp.StatusCode/100 == 2 {
		return nil
	}
	const maxBodyBytes = 4 << 10
	e := &StatusError{
		Report: ReportOf(resp, nil), StatusCode: resp.StatusCode, Header: resp.Header,
		outcomeUnknown: OutcomeUnknown(resp, nil),
	}
	if resp.Request != nil {
		e.Origin = urlprefix.OriginOf(resp.Request.URL).String()
	}
	e.RetryAfter = max(getOutcome(resp).retryAfter, 0)
	e.Body = bodyio.ReadPrefixAndClose(resp, maxBodyBytes, maxBufferingTime)
	return e
}

func (e *StatusError) Error() string {
	text := fmt.Sprintf("holdfast: %s: status %d %s", e.Origin, e.StatusCode, http.StatusText(e.StatusCode))
	if e.RetryAfter > 0 {
		text += fmt.Sprint(", asked to wait ", e.RetryAfter)
	}
	if e.Declined != "" {
		text += "; not retried: " + string(e.Declined)
	}
	return text
}

// Is matches [policies.ErrOutcomeUnknown] when the server may have processed the request.
func (e *StatusError) Is(target error) bool {
	return e.outcomeUnknown && target == policies.ErrOutcomeUnknown
}
