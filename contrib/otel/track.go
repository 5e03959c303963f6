package otel

import (
	"context"
	"maps"
	"math"
	"slices"
	"sync"

	"go.opentelemetry.io/otel/metric"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// Track reports transport's Stats at each collection, until stop is called: calls
// in flight and queued, retry budget left, breakers in each state, and ejected endpoints.
//
// Values are summed over an origin's prefixes and transports, except the budget, which is the
// lowest. An origin has the breaker state of its widest scope that is not closed, and a breaker
// that has been idle for a minute counts as closed. State under a Key function is one series,
// with holdfast.scope "key" instead of the server, since a key may be a credential.
func (t *Telemetry) Track(transport *roundtripper.Transport) (stop func()) {
	if transport == nil {
		panic("otel: Track needs a transport")
	}
	t.stats.mu.Lock()
	defer t.stats.mu.Unlock()
	t.stats.transports[transport] = true
	return func() {
		t.stats.mu.Lock()
		defer t.stats.mu.Unlock()
		delete(t.stats.transports, transport)
	}
}

// statsCollector holds the observable instruments, whose values come from Transport.Stats.
type statsCollector struct {
	labels                              *labeler
	inFlight, queued, breakers, ejected metric.Int64ObservableUpDownCounter
	budget                              metric.Float64ObservableGauge

	mu         sync.Mutex
	transports map[*roundtripper.Transport]bool
}

func (t *statsCollector) register(m *instrumentFactory) {
	newUpDownCounter := func(name, unit, description string) metric.Int64ObservableUpDownCounter {
		instrument, err := m.meter.Int64ObservableUpDownCounter(name, metric.WithUnit(unit), metric.WithDescription(description))
		m.errs = append(m.errs, err)
		return instrument
	}
	t.labels, t.transports = m.labels, map[*roundtripper.Transport]bool{}
	t.inFlight = newUpDownCounter("holdfast.calls.in_flight", "{call}", "Calls that hold a bulkhead permit.")
	t.queued = newUpDownCounter("holdfast.calls.queued", "{call}", "Calls that wait for a breaker, a hold-off, a rate limit or a bulkhead permit.")
	t.breakers = newUpDownCounter("holdfast.breakers", "{breaker}", "Breakers in each state.")
	t.ejected = newUpDownCounter("holdfast.endpoints.ejected", "{endpoint}", "Endpoints that a load balancer sends only probes.")
	var budgetErr error
	t.budget, budgetErr = m.meter.Float64ObservableGauge("holdfast.retry.budget",
		metric.WithUnit("{retry}"), metric.WithDescription("Retries available in the lowest budget."))
	_, err := m.meter.RegisterCallback(t.collect, t.inFlight, t.queued, t.breakers, t.ejected, t.budget)
	m.errs = append(m.errs, budgetErr, err)
}

var breakerStates = []policies.BreakerState{policies.BreakerClosed, policies.BreakerOpen, policies.BreakerHalfOpen}

// statsTotal sums the rows of Stats that share a label, over prefixes, transports and "_OTHER"
// origins.
type statsTotal struct {
	inFlight, queued, ejected int64
	hasEndpoints              bool
	budget                    float64
	breakers                  map[policies.BreakerState]int64
}

func (t *statsCollector) collect(_ context.Context, o metric.Observer) error {
	for name, sum := range t.sumStats() {
		option := t.labels.newAttributeOption(name)
		o.ObserveInt64(t.inFlight, sum.inFlight, option)
		o.ObserveInt64(t.queued, sum.queued, option)
		o.ObserveFloat64(t.budget, sum.budget, option)
		if sum.hasEndpoints {
			o.ObserveInt64(t.ejected, sum.ejected, option)
		}
		for _, state := range breakerStates {
			name.detail = detail{stateKey, string(state)}
			o.ObserveInt64(t.breakers, sum.breakers[state], t.labels.newAttributeOption(name))
		}
	}
	return nil
}

func (t *statsCollector) sumStats() map[label]*statsTotal {
	t.mu.Lock()
	transports := slices.Collect(maps.Keys(t.transports))
	t.mu.Unlock()
	totals := map[label]*statsTotal{}
	for _, transport := range transports {
		for _, row := range transport.Stats() {
			name := label{scope: policies.ScopeKey} // the result of a Key may be a credential
			if !row.IsKey {
				name = label{origin: t.labels.resolveOrigin(row.Origin), endpoint: getEndpointLabel(row.Endpoint)}
			}
			sum := totals[name]
			if sum == nil {
				sum = &statsTotal{budget: math.Inf(1), breakers: map[policies.BreakerState]int64{}}
				totals[name] = sum
			}
			sum.inFlight += int64(row.InFlight)
			sum.queued += int64(row.Queued)
			sum.budget = min(sum.budget, row.BudgetLeft)
			sum.breakers[row.Breaker]++
			if sum.hasEndpoints = sum.hasEndpoints || row.Endpoint != 0; row.Ejected {
				sum.ejected++
			}
		}
	}
	return totals
}
