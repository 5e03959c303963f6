package roundtripper

import (
	"cmp"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/policies"
)

// isCredentialRejected reports a response that may concern only the credential of its endpoint.
func (o *outcome) isCredentialRejected() bool {
	return o.backend != nil && o.resp != nil && o.resp.StatusCode >= http.StatusUnauthorized &&
		o.resp.StatusCode <= http.StatusForbidden && o.backend.Value.setsHeader(o.resp.Request)
}

// isBackendFailure reports an outcome that another endpoint might not have had.
func (o *outcome) isBackendFailure(class policies.Class) bool {
	return class == policies.Transient || class != policies.Throttled && o.isCredentialRejected() ||
		class == policies.Permanent && (o.resp == nil || o.resp.StatusCode == http.StatusTooManyRequests)
}

// recordBackendResult releases held, or passes it to the response body.
func (c *call) recordBackendResult(req *http.Request, o *outcome, held *permits) {
	const defaultThrottleTime = 100 * time.Millisecond
	b, balancer, result := held.backend, held.backend.Value.balancer, exchange.Ignored
	switch class := o.classify(c.rules); {
	case class == policies.Throttled:
		if c.applyHint(req, o); o.resp != nil && o.resp.StatusCode != http.StatusConflict {
			balancer.RecordThrottle(b, min(cmp.Or(max(o.retryAfter, 0), defaultThrottleTime), c.service.config.HoldOff.MaxPause))
		}
	case o.isBackendFailure(class) && !o.isInconclusive:
		result = exchange.PeerFailure
	case o.isSuccessStatus():
		if balancer.RecordLatency(b, o.latency, false); !balancer.IsEjected(b) {
			c.holdUntilBodyEnds(req, o, held)
			return
		}
		result = exchange.Complete // a probe's stream may last for hours
	case o.resp != nil:
		result = exchange.Complete // but it may be fast for having done nothing
	}
	if o.err != nil {
		balancer.RecordLatency(b, o.latency, true)
	}
	c.reportEjection(req, held.releaseBackend(result), result)
}

// releaseBackend records result, and reports whether that ejected or restored the backend.
func (p *permits) releaseBackend(result exchange.BodyResult) (hasChanged bool) {
	b := p.backend
	if b == nil {
		return false
	}
	p.backend = nil
	b.Release()
	return result == exchange.Complete && b.Value.balancer.RecordSuccess(b) || result == exchange.PeerFailure && b.Value.balancer.RecordFailure(b)
}

func (c *call) reportEjection(req *http.Request, hasChanged bool, result exchange.BodyResult) {
	if hasChanged {
		emit(c, req, policies.EndpointChanged{Call: c.describeCall(req), Ejected: result == exchange.PeerFailure})
	}
}
