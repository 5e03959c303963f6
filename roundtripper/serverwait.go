package roundtripper

import (
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/httpsyntax"
)

// parseRetryAfter returns the wait that the headers of resp ask for, or -1.
func parseRetryAfter(resp *http.Response) time.Duration {
	if wait, ok := httpsyntax.ParseWait(resp); ok {
		return wait
	}
	return -1
}

// applyHint completes the wait of a retryable response, and runs Retry.Hint once for all layers.
func (c *call) applyHint(req *http.Request, o *outcome) {
	if o.retryAfter = o.getRetryAfter(); o.resp == nil || o.hasHintApplied || c.rules == nil || c.rules.hint == nil {
		return
	}
	defer closeOnPanic(nil, o.resp)
	o.hasHintApplied = true
	prefix, _ := c.prefetch(req, o.resp)
	if hint, ok := c.rules.hint(o.resp, prefix); ok {
		o.retryAfter = max(o.retryAfter, hint, 0)
	}
}

// getRetryAfter also covers a 200, whose headers are not parsed in advance.
func (o *outcome) getRetryAfter() time.Duration {
	if o.resp != nil && o.resp.StatusCode == http.StatusOK {
		return max(o.retryAfter, parseRetryAfter(o.resp))
	}
	return o.retryAfter
}
