package roundtripper

import (
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/policies"
)

// awaitFirstByte fails a 2xx whose body does not start within timeout.
func (c *call) awaitFirstByte(req *http.Request, o *outcome, timeout time.Duration) {
	if o.resp.StatusCode/100 != 2 || c.isResuming {
		return
	}
	if prefix, err := bodyio.Prefetch(o.resp, 0, timeout); err != nil && err != io.EOF { //nolint:errorlint // only EOF itself is a clean end
		c.failRead(req, o, err)
	} else if prefix == nil && err == nil {
		limit := newLimit(policies.ErrAttemptTimeout, "Timeouts.FirstByte", timeout)
		c.reportTimeout(req, limit)
		o.fail(c.newError(req, limit))
	}
}

// failRead replaces a response whose body failed before the caller received it.
func (c *call) failRead(req *http.Request, o *outcome, err error) {
	if timeout := policies.AsError(err); timeout != nil {
		err = timeout.Err
	}
	o.fail(c.newError(req, fmt.Errorf("reading the response: %w", err)))
}
