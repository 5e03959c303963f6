package roundtripper

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"

	"github.com/holdfast/holdfast/policies"
)

// OriginStats is the state of one origin. Its counts start when the origin is
// first called, and start again if it was evicted: after ten idle minutes, or
// as the least recently used of 16,384.
type OriginStats struct {
	// Origin is a scheme, host and port, or the result of a section's Key. A row
	// for a key has only that section's state.
	Origin string `json:"origin"`
	// IsKey is whether Origin is the result of a Key, which may be a secret.
	IsKey bool `json:"is_key,omitempty"`
	// Prefix is the key in Config.Prefixes that the row belongs to, if any.
	Prefix string `json:"prefix,omitempty"`
	// Service and Endpoint are set in the row of an [Endpoint]: its service's URL, and its position in the list, from 1.
	Service  string `json:"service,omitempty"`
	Endpoint int    `json:"endpoint,omitempty"`
	// Ejected is whether the load balancer sends that endpoint only probes.
	Ejected bool `json:"ejected,omitempty"`
	// Breaker is the state of the widest scope that is not closed, and BreakerScope is that scope.
	Breaker      policies.BreakerState `json:"breaker"`
	BreakerScope policies.Scope        `json:"breaker_scope,omitempty"`
	// OpenScopes counts the scopes that are not closed.
	OpenScopes int `json:"open_scopes,omitempty"`
	// Forced is whether ForceBreaker set that state.
	Forced bool `json:"forced,omitempty"`
	// InFlight calls hold a bulkhead permit.
	InFlight int `json:"in_flight"`
	// Queued calls wait before an attempt: for the breaker, a hold-off, a rate limit or the bulkhead.
	Queued int `json:"queued"`
	// BudgetLeft is the retries that could be made now.
	BudgetLeft float64 `json:"budget_left"`
	// Attempts counts what was passed to the transport, Retries included.
	Attempts int64 `json:"attempts"`
	Retries  int64 `json:"retries"`
	Timeouts int64 `json:"timeouts"`
	Refusals int64 `json:"refusals"`
	// UnknownOutcomes counts the calls to this origin that failed and may have been processed, and the
	// successful responses from it whose body was truncated or stalled, unless that body is resumable.
	UnknownOutcomes int64 `json:"unknown_outcomes"`
}

// Stats returns a row for each origin in use and each [Endpoint], sorted by origin.
func (t *Transport) Stats() []OriginStats {
	rows := []OriginStats{}
	services := t.services.Load()
	for _, b := range t.options.balancers {
		endpoints := &services.find(&http.Request{URL: b.service.Join("", new(url.URL))}).tables.endpoints
		for _, backend := range b.listBackends() {
			endpoints.getForBackend(backend)
		}
	}
	for prefix, service := range services.byName {
		for entry := range service.tables.endpoints.entries.All() {
			e := &entry.Value
			breaker, scope, openCount := e.breaker.State()
			forced := t.forced.get(e)
			if service.config.Breaker.Disabled || forced != "" {
				breaker, scope, openCount = policies.BreakerClosed, "", 0
			}
			if forced == policies.BreakerOpen {
				scope = policies.ScopeOrigin
			} else if scope != "" && service.config.Breaker.Key != nil {
				scope = policies.ScopeKey
			}
			row := OriginStats{
				Origin: e.name, Prefix: prefix, Breaker: cmp.Or(forced, breaker), BreakerScope: scope, OpenScopes: openCount, Forced: forced != "",
				InFlight: e.concurrency.InFlight(), Queued: int(e.waiterCount.Load()),
				BudgetLeft: e.budget.Balance(&service.config.Retry.Budget),
				Attempts:   e.attemptCount.Load(), Retries: e.retryCount.Load(), Timeouts: e.timeoutCount.Load(), Refusals: e.rejectionCount.Load(),
				UnknownOutcomes: e.unknownOutcomeCount.Load(), IsKey: e.key.isPartition(),
			}
			if b := e.key.backend; b != nil {
				if b.Value.balancer.findBackend(b.ID) != b {
					continue // it has been removed
				}
				row.Service, row.Endpoint, row.Ejected = b.Value.balancer.service.String(), getEndpointNumber(b), b.Value.balancer.IsEjected(b)
			}
			rows = append(rows, row)
		}
	}
	slices.SortFunc(rows, func(a, b OriginStats) int {
		return cmp.Or(cmp.Compare(a.Origin, b.Origin), cmp.Compare(a.Prefix, b.Prefix), cmp.Compare(a.Service, b.Service), cmp.Compare(a.Endpoint, b.Endpoint))
	})
	return rows
}
