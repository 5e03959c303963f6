package state

import (
	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/policies"
)

// The levels of the scopes that a request is in, widest first.
const (
	originLevel      = iota
	sharedRouteLevel // a route under every credential
	credentialLevel
	routeLevel
	pathLevel
	levelCount
)

var scopeNames = [levelCount]policies.Scope{policies.ScopeOrigin, policies.ScopeRoute, policies.ScopeCredential, policies.ScopeRoute, policies.ScopePath}

// Scopes identifies the nested scopes of a request within its origin. The zero Scopes is only the origin.
type Scopes struct{ Credential, Route, Path uint64 }

func (s Scopes) getDepth() int {
	if s == (Scopes{}) {
		return 1
	}
	return levelCount
}

// getID returns the ID of the scope at level.
func (s Scopes) getID(level int) (id uint64) {
	const multiplier = 0x9e3779b97f4a7c15
	hashes := []uint64{s.Credential, s.Route, s.Path}[:max(level-1, 0)]
	if level == sharedRouteLevel {
		id, hashes = multiplier>>1, []uint64{s.Route}
	}
	for _, hash := range hashes {
		id = (id ^ id>>29 ^ hash + 1) * multiplier
	}
	return id
}

// findHealthyLevel returns the widest level under failingLevel whose scope shows no problem, or levelCount.
func (s Scopes) findHealthyLevel(failingLevel int, isHealthy func(level int) bool) int {
	for level := failingLevel + 1; level < s.getDepth(); level++ {
		// A new route proves nothing about a credential that fails on every route.
		if isHealthy(level) && (level != sharedRouteLevel || isHealthy(credentialLevel)) {
			return level
		}
	}
	return levelCount
}

// probeSchedule holds when the next probe is due, by the level of the widest scope of the request that
// shows no problem, or levelCount if all do. The wider that scope, the likelier the request is to succeed.
type probeSchedule [levelCount + 1]clock.Instant

// postpone sets the next probe at level, and makes the less promising levels yield to it.
func (s *probeSchedule) postpone(level int, now, next clock.Instant) {
	s[level] = next
	for level++; level < len(s); level++ {
		s[level] = max(s[level], next.Add(next.Sub(now)))
	}
}

// scopeMap is a bounded map that keeps the entries used in its last two generations.
type scopeMap[V any] struct{ current, previous map[uint64]*V }

func (m *scopeMap[V]) len() int { return len(m.current) + len(m.previous) }

func (m *scopeMap[V]) find(id uint64) *V {
	value := m.current[id]
	if value == nil {
		if value = m.previous[id]; value != nil {
			delete(m.previous, id)
			m.current[id] = value
		}
	}
	return value
}

// add returns a new entry, and the generation that it evicted.
func (m *scopeMap[V]) add(id uint64, capacity int) (value *V, evicted map[uint64]*V) {
	if m.current == nil || len(m.current) >= capacity {
		evicted, m.previous, m.current = m.previous, m.current, map[uint64]*V{}
	}
	value = new(V)
	m.current[id] = value
	return value, evicted
}

func (m *scopeMap[V]) remove(id uint64) {
	delete(m.current, id)
	delete(m.previous, id)
}
