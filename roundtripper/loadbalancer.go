package roundtripper

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"

	"github.com/holdfast/holdfast/internal/state"
	"github.com/holdfast/holdfast/internal/urlprefix"
)

// Endpoint is one replica, region or API key of a service. It receives the request's own headers and query.
type Endpoint struct {
	// URL replaces the service's part of the request URL. Several endpoints may share one.
	URL string
	// Header is set on this endpoint's requests: its API key, for example, or Host.
	Header http.Header
}

// WithLoadBalancer spreads the requests under serviceURL over endpoints, by latency and calls in
// flight. An endpoint that keeps failing is ejected until a probe succeeds, and a retry goes to another
// one. Each has its own breaker, quota and limits. A request that may have been processed stays with its
// endpoint, unless it is idempotent by its method, [WithIdempotent] or Retry.IsIdempotent.
func WithLoadBalancer(serviceURL string, endpoints ...Endpoint) Option {
	return func(o *options) {
		prefix, err := urlprefix.Parse(serviceURL)
		if err != nil {
			o.errs = append(o.errs, fmt.Errorf("holdfast: WithLoadBalancer: serviceURL %w", err))
			return
		}
		b := &balancer{service: prefix}
		o.errs, o.balancers = append(o.errs, b.replace(endpoints)), append(o.balancers, b)
	}
}

// UpdateEndpoints replaces the endpoints that [WithLoadBalancer] gave serviceURL; an invalid list changes nothing.
// One whose URL and Header are unchanged keeps its state, and calls in flight on a removed one finish there.
func (t *Transport) UpdateEndpoints(serviceURL string, endpoints ...Endpoint) error {
	prefix, err := urlprefix.Parse(serviceURL)
	if err != nil {
		return fmt.Errorf("holdfast: UpdateEndpoints: serviceURL %w", err)
	}
	b, ok := t.balancers.Get(prefix)
	if !ok {
		return fmt.Errorf("holdfast: UpdateEndpoints: WithLoadBalancer was not given for %v", prefix)
	}
	return b.replace(endpoints)
}

// balancer is one service and its endpoints.
type balancer struct {
	state.Balancer[target]
	service   urlprefix.Prefix
	keyOwners state.Table[uint64, keyOwner]

	mu   sync.Mutex
	byID map[string]*state.Backend[target]
}

func (b *balancer) replace(endpoints []Endpoint) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(endpoints) == 0 {
		return fmt.Errorf("holdfast: the load balancer of %v has no endpoints", b.service)
	}
	var errs []error
	backends, byID := make([]*backend, len(endpoints)), make(map[string]*backend, len(endpoints))
	for i, given := range endpoints {
		created, err := b.newBackend(given)
		if err == nil && byID[created.ID] != nil {
			err = errors.New("URL and Header equal those of an earlier one")
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("holdfast: endpoint %d of %v: %w", i+1, b.service, err))
			continue
		}
		backends[i] = cmp.Or(b.byID[created.ID], created)
		byID[created.ID] = backends[i]
	}
	if errs != nil {
		return errors.Join(errs...)
	}
	for i, backend := range backends {
		backend.Value.number.Store(int32(i + 1))
	}
	b.byID = byID
	b.Replace(backends)
	return nil
}

func (b *balancer) findBackend(id string) *backend {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.byID[id]
}

func (b *balancer) listBackends() []*backend {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.Collect(maps.Values(b.byID))
}
