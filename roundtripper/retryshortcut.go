package roundtripper

import (
	"net/http"

	"github.com/holdfast/holdfast/internal/callopts"
)

// retryShortcut sends a plain GET through a lone Retry layer, and creates the call only if that fails.
type retryShortcut struct {
	layer *retryLayer
	base  *transportAdapter
}

// newRetryShortcut returns nil unless s is a Retry layer directly over a base, that runs no user code on a success.
func newRetryShortcut(s sender) *retryShortcut {
	if l, ok := s.(*retryLayer); ok && l.policy.Classify == nil && l.policy.Key == nil && l.policy.IsUnprocessed == nil {
		if base, ok := l.next.(*transportAdapter); ok && base.inner == nil {
			return &retryShortcut{l, base}
		}
	}
	return nil
}

// accepts reports a request that transportAdapter.send would pass on unchanged. s may be nil.
func (s *retryShortcut) accepts(req *http.Request) bool {
	if s == nil || !isPlainFetch(req) || req.URL == nil || req.Response != nil {
		return false
	}
	ctx := req.Context()
	return ctx.Value(attemptKey{}) == nil && callopts.From(ctx).IsDefault() && ctx.Err() == nil
}

func (s *retryShortcut) roundTrip(req *http.Request) (*http.Response, error) {
	resp, err := s.base.transport.RoundTrip(req)
	if err == nil && resp != nil && resp.StatusCode < http.StatusBadRequest && resp.Request == req {
		s.layer.depositBudget(nil, req)
		return resp, nil
	}
	layer := *s.layer
	layer.next = &firstResult{s.base, resp, err}
	o := layer.send(call{options: callopts.From(req.Context())}, req)
	return o.export()
}

// firstResult is the base, except that its first attempt has already been made.
type firstResult struct {
	base *transportAdapter
	resp *http.Response
	err  error
}

func (f *firstResult) send(c call, req *http.Request) outcome {
	if c.attemptNumber > 1 {
		return f.base.send(c, req)
	}
	return c.newUnwatchedOutcome(&sendResult{transport: f.base.transport, req: req, sent: req, resp: f.resp, err: f.err})
}
