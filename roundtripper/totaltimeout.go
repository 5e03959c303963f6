package roundtripper

import (
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/policies"
)

// TotalTimeout returns a layer that limits all that happens under it: waits,
// retries, redirects and the response body.
// With zero or [policies.Off], only a timeout from [WithTimeouts] applies.
func TotalTimeout(limit time.Duration) Layer {
	mustValidate(policies.Config{Timeouts: policies.Timeouts{Total: limit}})
	return newLayer(func(next sender) sender { return newTotalTimeout(limit, next) })
}

type totalTimeoutLayer struct {
	timeout         time.Duration
	errExpired      *policies.LimitError
	isClientTimeout bool
	next            sender
}

func newTotalTimeout(timeout time.Duration, next sender) *totalTimeoutLayer {
	return &totalTimeoutLayer{timeout, newLimit(policies.ErrTotalTimeout, "Timeouts.Total", timeout), false, next}
}

// newClientTimeout enforces http.Client.Timeout in place of the client, which would reduce the error to text.
func newClientTimeout(timeout time.Duration, next sender) *totalTimeoutLayer {
	return &totalTimeoutLayer{timeout, newLimit(policies.ErrTotalTimeout, "Client.Timeout", timeout), true, next}
}

func (l *totalTimeoutLayer) send(c call, req *http.Request) outcome {
	if override := c.options.Timeouts.Total; override != 0 && !l.isClientTimeout {
		l = newTotalTimeout(override, l.next)
	}
	if l.timeout <= 0 || l.isClientTimeout && nethttp.HasClientTimeout(req) { // a Timeout that was set after Wrap replaces it
		return l.next.send(c, req)
	}
	c.total = c.total.orEarlier(deadline{at: clock.Now().Add(l.timeout), limit: l.errExpired})
	if req.Response != nil {
		c.total = c.total.orEarlier(getOutcome(req.Response).total)
	}
	o := l.next.send(c, req)
	if o.resp != nil && isRedirect(o.resp) {
		o.total = o.total.orEarlier(c.total)
	}
	return o
}
