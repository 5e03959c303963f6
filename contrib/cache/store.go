package cache

import (
	"sync/atomic"

	"github.com/maypok86/otter/v2"
)

// store holds entries and resources within one size limit.
type store struct{ items *otter.Cache[key, item] }

// item has one of its fields set, or neither if it marks a principal as authenticated.
type item struct {
	entry    *entry
	resource *resource
}

// resource represents one URL between two invalidations. An entry is valid only while its resource is
// in the store. Removing a resource therefore invalidates every user's entry, and every response in
// flight, without an index of them.
type resource struct {
	generation atomic.Uint64                  // incremented by markStale
	lookups    atomic.Pointer[contextLookups] // of the latest response
}

// setLookups records which context values distinguish the users of the resource.
func (r *resource) setLookups(lookups contextLookups) {
	if len(lookups) > 0 || r.lookups.Load() != nil {
		r.lookups.Store(&lookups)
	}
}

// Bytes that the runtime and otter allocate for each object, rounded up.
const (
	resourceOverhead = 256 + 2*lookupOverhead
	entryOverhead    = 768
	headerOverhead   = 112
	valueOverhead    = 32
	lookupOverhead   = 64
)

func newStore(maxBytes int64) store {
	// With no expiry calculator and this executor, otter keeps no goroutine.
	return store{otter.Must(&otter.Options[key, item]{
		MaximumWeight: uint64(maxBytes),
		Executor:      func(task func()) { task() },
		Weigher: func(_ key, it item) uint32 {
			if it.entry == nil {
				return resourceOverhead
			}
			return uint32(it.entry.measureOverhead() + cap(it.entry.body))
		},
	})}
}

// location is the store key of a request, with the state of its resource at the time of the lookup.
type location struct {
	resource   *resource
	generation uint64
	key        key
}

// find returns the location for q, and the entry there if it is valid for the context of q.
func (s store) find(q *cacheRequest) (location, *entry) {
	it, ok := s.items.GetIfPresent(q.resource)
	if !ok {
		it, _ = s.items.SetIfAbsent(q.resource, item{resource: new(resource)})
	}
	loc := location{it.resource, it.resource.generation.Load(), q.variant}
	if last := loc.resource.lookups.Load(); last != nil {
		loc.key = last.repeatLookups(q.req.Context()).computeVariantKey(q.variant)
	}
	it, ok = s.items.GetIfPresent(loc.key)
	if !ok || it.entry.location.resource != loc.resource || !it.entry.hitForMiss && !it.entry.lookups.matches(q.req.Context()) {
		return loc, nil
	}
	return loc, it.entry
}

// put stores e, unless an invalidation or the response to a later request has superseded it.
func (s store) put(q *cacheRequest, entryKey key, e *entry) {
	r := e.location.resource
	if it, ok := s.items.GetEntryQuietly(q.resource); !ok || it.Value.resource != r {
		return
	}
	s.items.Compute(entryKey, func(old item, found bool) (item, otter.ComputeOp) {
		if found && old.entry.location.resource == r && old.entry.requestedAt > e.requestedAt {
			return old, otter.CancelOp
		}
		return item{entry: e}, otter.WriteOp
	})
}

func (s store) invalidate(resource key) { s.items.Invalidate(resource) }

// markStale makes the entries of a resource usable only for revalidation and during an outage.
func (s store) markStale(resource key) {
	if it, ok := s.items.GetEntryQuietly(resource); ok {
		it.Value.resource.generation.Add(1)
	}
}

// setAuthenticated records whether the latest authentication of q's principal succeeded. Only success is
// stored, so that an eviction cannot allow a stale response.
func (s store) setAuthenticated(q *cacheRequest, authenticated bool) {
	switch {
	case q.identity == "":
	case authenticated:
		s.items.SetIfAbsent(q.computePrincipalKey(), item{})
	default:
		s.items.Invalidate(q.computePrincipalKey())
	}
}

// isAuthenticated is true without an identity, since the key of such an entry covers its credential.
func (s store) isAuthenticated(q *cacheRequest) bool {
	if q.identity == "" {
		return true
	}
	_, ok := s.items.GetIfPresent(q.computePrincipalKey())
	return ok
}
