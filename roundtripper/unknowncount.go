package roundtripper

import (
	"net/http"

	"github.com/holdfast/holdfast/internal/exchange"
)

// countUnknownOutcome adds the call to Stats if o is unknown, or later if its body fails.
func (s *service) countUnknownOutcome(req *http.Request, o *outcome) {
	if o.isUnknown() {
		s.tables.endpoints.get(nil, req, nil).Value.unknownOutcomeCount.Add(1)
	} else if a := o.attempt; a != nil && o.isSuccessStatus() {
		a.isFinalSuccess.Store(true)
		a.mu.Lock()
		result := a.bodyResult
		a.mu.Unlock()
		a.countBodyFailure(result) // a classifier may already have read the body
	}
}

func (a *attempt) countBodyFailure(result exchange.BodyResult) {
	if result == exchange.PeerFailure && a.basics.endpoint != nil && a.isFinalSuccess.Swap(false) {
		a.basics.endpoint.Value.unknownOutcomeCount.Add(1)
	}
}
