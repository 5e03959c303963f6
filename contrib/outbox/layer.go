package outbox

import (
	"fmt"
	"net/http"

	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// Layer returns a layer for roundtripper.WithCallLayers that orders every new write after the
// stored ones. While an entry with the same Config.OrderKey is undelivered, it stores the request as [Outbox.Route]
// does instead of sending it. Requests with a safe method, or under roundtripper.WithoutFallback, are always sent.
func (o *Outbox) Layer() roundtripper.Layer {
	return func(next http.RoundTripper) http.RoundTripper {
		return transportFunc(func(req *http.Request) (*http.Response, error) {
			if req.URL == nil || roundtripper.CallInfoFrom(req.Context()).NoFallback || !o.wouldOvertake(req) {
				return next.RoundTrip(req)
			}
			origin := urlprefix.OriginOf(req.URL).String()
			if _, err := urlprefix.Parse(origin); err != nil {
				return rejectOutOfOrder(req)
			}
			// Fallback marks the 202 as local, which OutcomeUnknown and ReportOf depend on.
			return roundtripper.Chain(transportFunc(rejectOutOfOrder), roundtripper.Fallback(origin, o.Route())).RoundTrip(req)
		})
	}
}

func rejectOutOfOrder(req *http.Request) (*http.Response, error) {
	if req.Body != nil {
		req.Body.Close()
	}
	return nil, fmt.Errorf("%w: the outbox holds an earlier request with the same order key", policies.ErrNotSent)
}

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }
