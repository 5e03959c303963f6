package roundtripper

import (
	"cmp"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/state"
)

// stallPermit counts a call as awaiting headers. The zero permit is none.
type stallPermit struct {
	endpoint *endpointState
	scopes   state.Scopes
	ticket   state.StallTicket
	since    clock.Instant // only outside the standard stack
}

func (p *stallPermit) cancel() {
	if p.endpoint != nil {
		p.release(false, false)
	}
}

func (p *stallPermit) release(hasResponse, isTimeout bool) {
	p.endpoint.stalls.Leave(p.scopes, &p.ticket, hasResponse, isTimeout)
	p.endpoint = nil
}

func (p *stallPermit) recordHeaders(c *call, o *outcome) {
	if p.endpoint == nil {
		return
	}
	if o.resp != nil && c.endpoint == nil { // no AttemptTimeout layer records the history here
		p.endpoint.recordLatency(c.scopes.Route, clock.Now().Sub(p.since), clock.Now())
	}
	p.release(o.resp != nil, o.err != nil && o.err.Timeout())
}

// maxUnconfirmedWait is the longest deadline that a call may spend on a stall that no timeout has confirmed.
// A caller with a longer one may be expecting a slow response, as from a long poll.
const maxUnconfirmedWait = 15 * time.Second

// waitWhileStalled waits until the deadline, since the origin may only have become slower.
func (b *bulkheadAdmitter) waitWhileStalled(c *call, req *http.Request, entry *endpoint, permit *stallPermit) (hasWaited bool, err error) {
	e := &entry.Value
	start := clock.Now()
	peak, waitEnd := cmp.Or(c.endpoint, entry).Value.getStallBaseline(c.scopes.Route, start), start.Add(c.getMaxWait(req, 0))
	waitUntil := waitEnd
	if timeLeft := waitEnd.Sub(start); timeLeft > maxUnconfirmedWait {
		waitUntil = start.Add(timeLeft / 10)
	}
	for ; ; hasWaited = true {
		decision := e.stalls.Enter(permit.scopes, peak, waitUntil, b.policy.Settings.MaxQueue)
		if decision.Admitted {
			permit.endpoint, permit.ticket = e, decision.Ticket
			return hasWaited, nil
		}
		if decision.Wake == nil {
			return true, b.errStalled[decision.Scope]
		}
		if c.isDeferred = c.hasAlternative(); !c.isDeferred {
			err = c.waitInQueue(req, min(decision.Until, waitEnd).Sub(clock.Now()), decision.Wake)
		}
		if e.stalls.StopWaiting(); c.isDeferred || err != nil || clock.Now() >= waitEnd {
			return true, b.errStalled[decision.Scope]
		}
	}
}
