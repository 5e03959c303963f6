package roundtripper

import (
	"net/http"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/internal/state"
)

// quotaTable finds the pacer of a request. A quota may cover one route or many, so a route
// waits only for one that its own responses announced, or that the server named as shared.
type quotaTable struct {
	pacers state.Table[quotaKey, atomic.Pointer[state.QuotaPacer]]
}

type quotaKey struct {
	throttleKey
	// One of these is set. An explicit HoldOff.Key sets none.
	route, firstSegment, resource uint64
}

// quotaPermit is a call's admission by a pacer. The zero permit is none.
type quotaPermit struct {
	pacer  *state.QuotaPacer
	ticket state.QuotaTicket
}

func (p *quotaPermit) release() {
	if p.pacer != nil {
		p.pacer.Finish(p.ticket, nil, false)
		p.pacer = nil
	}
}

func (h *holdOffAdmitter) getQuotaKeys(c *call, req *http.Request) (byRoute, bySegment quotaKey) {
	byRoute.throttleKey = h.getKey(c, req)
	if bySegment = byRoute; h.policy.Key == nil {
		byRoute.route, bySegment.firstSegment = c.scopes.Route, httpsyntax.HashString(httpsyntax.GetQuotaSegment(req.URL.Path))
	}
	return byRoute, bySegment
}

// waitForQuota reports whether the call waited. A permit that it sets must be released.
func (h *holdOffAdmitter) waitForQuota(c *call, req *http.Request, permit *quotaPermit) (hasWaited bool, err error) {
	if httpsyntax.IsQuotaStatusPath(req.URL.Path) {
		return false, nil
	}
	byRoute, bySegment := h.getQuotaKeys(c, req)
	pacer := h.throttles.quotas.find(byRoute)
	if pacer == nil {
		if pacer = h.throttles.quotas.find(bySegment); pacer == nil {
			return false, nil
		}
	}
	// A call that is admitted too late for its response would spend quota on a timeout.
	timeLeft := c.getTimeLeft(req)
	reserve := timeLeft / 10
	if c.endpoint != nil {
		reserve = max(reserve, c.endpoint.Value.routeLatency.Peak(c.scopes.Route, clock.Now())*3/2)
	}
	maxWait := min(c.getQueueTimeout(req, h.policy.MaxWait), timeLeft-reserve)
	ticket, waiter := pacer.Enter(clock.Now().Add(maxWait))
	if waiter != nil {
		err = c.waitInQueue(req, maxWait, waiter.Admitted)
		var isAdmitted bool
		if ticket, isAdmitted = pacer.Leave(waiter); !isAdmitted {
			return true, h.errTimeout
		}
	}
	if *permit, c.isDeferred = (quotaPermit{pacer, ticket}), false; err != nil {
		return true, h.errTimeout
	}
	return waiter != nil, nil
}

// recordQuotas passes what resp announces to its pacer, and releases permit if it is of that pacer.
func (h *holdOffAdmitter) recordQuotas(c *call, req *http.Request, resp *http.Response, isRejected bool, permit *quotaPermit) {
	if age := resp.Header["Age"]; len(age) > 0 && age[0] != "0" {
		return // a cached count is out of date
	}
	table := &h.throttles.quotas
	byRoute, bySegment := h.getQuotaKeys(c, req)
	owner := byRoute
	if resource := httpsyntax.GetQuotaResource(resp.Header); resource != "" {
		owner = quotaKey{throttleKey: byRoute.throttleKey, resource: httpsyntax.HashString(resource)}
	}
	entry := table.get(owner)
	if entry.Load() == nil {
		entry.CompareAndSwap(nil, new(state.QuotaPacer))
	}
	pacer, ticket := entry.Load(), state.QuotaTicket{}
	if owner != byRoute {
		table.get(byRoute).Store(pacer)
		table.get(bySegment).Store(pacer)
	}
	if pacer == permit.pacer {
		ticket, permit.pacer = permit.ticket, nil
	}
	pacer.Finish(ticket, httpsyntax.ListQuotas(resp.Header, time.Now()), isRejected)
}

func (t *quotaTable) find(key quotaKey) *state.QuotaPacer {
	if entry := t.pacers.Find(key); entry != nil {
		return entry.Value.Load()
	}
	return nil
}

func (t *quotaTable) get(key quotaKey) *atomic.Pointer[state.QuotaPacer] {
	entry := t.pacers.Find(key)
	if entry == nil {
		entry = t.pacers.Add(key, func(*atomic.Pointer[state.QuotaPacer]) {})
	}
	return &entry.Value
}
