package roundtripper

import (
	"hash/maphash"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/internal/state"
	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

// stateKey names the requests that share state: an origin, or the result of a KeyFunc.
type stateKey struct {
	origin    urlprefix.Origin
	partition string
	backend   *backend // which has state of its own, although its origin may be shared
}

func getStateKey(req *http.Request, getKey policies.KeyFunc) stateKey {
	if getKey != nil {
		return stateKey{partition: getKey(req)}
	}
	return stateKey{origin: urlprefix.OriginOf(req.URL)}
}

// clone returns a key that does not keep alive the whole URL that it was sliced from.
func (k stateKey) clone() stateKey {
	return stateKey{urlprefix.Origin{Scheme: strings.Clone(k.origin.Scheme), Host: strings.Clone(k.origin.Host)}, strings.Clone(k.partition), k.backend}
}

var hashSeed = maphash.MakeSeed()

func (k stateKey) hash() uint64 { return maphash.Comparable(hashSeed, k) }

func (k stateKey) isPartition() bool { return k.origin == urlprefix.Origin{} }

func (k stateKey) String() string {
	if k.isPartition() {
		return k.partition
	}
	return k.origin.String()
}

type endpoint = state.Entry[endpointState]

// endpointState is the state of one stateKey. The policies share it so that a call needs one look-up.
// With many origins each cache line is a miss, so the small fields that every call uses are together.
type endpointState struct {
	attemptCount                atomic.Int64
	successCount, responseCount atomic.Uint32
	stalls                      state.StallDetector
	table                       *endpointTable
	keyHash                     uint64

	// These describe an origin, and stay zero for a partition.
	usesHTTP1, closesNextConnection atomic.Bool
	meanLatency                     state.EWMA
	lastResponseAt                  atomic.Int64 // a clock.Instant
	pool                            poolState
	connections                     state.Connections

	budget      state.RetryBudget
	concurrency state.Concurrency
	breaker     state.Breaker

	routeLatency state.RouteLatency
	latency      state.Latency

	key                                                                        stateKey
	name                                                                       string
	waiterCount, retryCount, timeoutCount, rejectionCount, unknownOutcomeCount atomic.Int64
}

// activeWindow is how long after a response a table counts as having an active origin.
const activeWindow = time.Second

func (s *endpointState) recordLatency(route uint64, latency time.Duration, now clock.Instant) {
	s.routeLatency.Add(route, latency, now)
	if now.Sub(clock.Instant(s.lastResponseAt.Load())) > activeWindow/10 { // a write for each call would contend
		s.lastResponseAt.Store(int64(now))
		s.table.lastResponseAt.Store(int64(now))
	}
}

func (s *endpointState) hasRecentResponse() bool {
	const maxAge = 5 * time.Minute
	return clock.Now().Sub(clock.Instant(s.lastResponseAt.Load())) < maxAge
}

// getStallBaseline returns the latency that a stall is measured against, or zero if route cannot stall. An origin
// that has never responded may only be slow, but must not take every socket while other origins need them.
func (s *endpointState) getStallBaseline(route uint64, now clock.Instant) time.Duration {
	if last := clock.Instant(s.table.lastResponseAt.Load()); last != 0 && now.Sub(last) < activeWindow && s.routeLatency.IsEmpty() {
		return time.Millisecond
	}
	return s.routeLatency.Peak(route, now)
}

type endpointTable struct {
	lastResponseAt atomic.Int64 // a clock.Instant, for any origin
	entries        state.Table[stateKey, endpointState]
	// sharedTimer is nil for a standalone layer, which can then serve one synctest bubble after another.
	sharedTimer *exchange.SharedTimer
}

// getScopeCapacity divides a bounded number of failure scopes among the origins.
func (t *endpointTable) getScopeCapacity() int {
	const total, least, most = 1 << 16, 16, 1 << 12
	return min(max(total/max(t.entries.Len(), 1), least), most)
}

// isOwnerOf reports whether e, which may be nil, is from t.
func (t *endpointTable) isOwnerOf(e *endpoint) bool { return e != nil && e.Value.table == t }

// find returns the state for req, or nil if there is none yet. known is the call's endpoint, or nil.
func (t *endpointTable) find(known *endpoint, req *http.Request, getKey policies.KeyFunc) *endpoint {
	switch {
	case getKey == nil && t.isOwnerOf(known):
		return known
	case t.entries.IsEmpty():
		return nil
	}
	now := t.sharedTimer.CoarseNow()
	if getKey == nil { // most URLs are canonical already, and checking costs more than a look-up
		if found := t.entries.FindAt(stateKey{origin: urlprefix.Origin{Scheme: req.URL.Scheme, Host: req.URL.Host}}, now); found != nil {
			return found
		}
	}
	return t.entries.FindAt(getStateKey(req, getKey), now)
}

// get is find, but creates the state if there is none.
func (t *endpointTable) get(known *endpoint, req *http.Request, getKey policies.KeyFunc) *endpoint {
	if found := t.find(known, req, getKey); found != nil {
		return found
	}
	return t.add(getStateKey(req, getKey).clone())
}

func (t *endpointTable) getForBackend(b *backend) *endpoint {
	key := stateKey{origin: b.Value.prefix.Origin, backend: b}
	if found := t.entries.FindAt(key, t.sharedTimer.CoarseNow()); found != nil {
		return found
	}
	return t.add(key)
}

func (t *endpointTable) add(key stateKey) *endpoint {
	return t.entries.Add(key, func(s *endpointState) { s.table, s.key, s.keyHash, s.name = t, key, key.hash(), key.String() })
}
