package outbox

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"strings"
	"time"
)

// backoffThreshold is the number of consecutive failures at which a lane backs off.
const backoffThreshold = 3

// laneKind partitions an origin's entries. Each lane backs off separately, so that
// entries that keep failing do not delay new ones, or ones that an operator requeued.
type laneKind int

const (
	firstAttemptLane laneKind = iota
	retryLane
	requeuedLane
	laneCount
)

// originState exists as long as its origin has an entry in any state.
type originState struct {
	name        string
	itemCount   int
	activeCount int
	isHealthy   bool // the last outcome was a success
	lanes       [laneCount]lane
}

func newOriginState(name string) *originState {
	origin := &originState{name: name}
	for kind := range origin.lanes {
		origin.lanes[kind] = lane{origin: origin, heapIndex: -1}
	}
	return origin
}

// lane holds the entries of one origin and laneKind that no earlier entry blocks.
type lane struct {
	origin  *originState
	items   minHeap[*queueItem]
	backoff laneBackoff

	// The position in queue.lanes. Lanes that are ready are served round-robin.
	heapIndex      int
	readyAt        time.Time
	dispatchedAt   time.Time
	dispatchNumber uint64
}

func (l *lane) setHeapIndex(index int) { l.heapIndex = index }

func (l *lane) isBefore(other *lane) bool {
	return cmp.Or(l.readyAt.Compare(other.readyAt), cmp.Compare(l.dispatchNumber, other.dispatchNumber),
		cmp.Compare(l.items[0].id, other.items[0].id)) < 0
}

func (l *lane) updateReadyAt() {
	l.readyAt = slices.MaxFunc([]time.Time{l.items[0].due, l.backoff.until, l.dispatchedAt}, time.Time.Compare)
}

// laneBackoff admits one probe per delay once backoffThreshold is reached. The zero value admits everything.
type laneBackoff struct {
	failureCount int
	exponent     int
	until        time.Time
	probe        *queueItem // in flight
	lastFailed   requestTarget
}

func (b *laneBackoff) isActive() bool { return b.failureCount >= backoffThreshold }

// recordFailure reports whether a new delay starts. Deliveries that were already in
// flight when the backoff began share its cause, and do not lengthen it.
func (b *laneBackoff) recordFailure(item *queueItem, isTerminal bool) bool {
	b.failureCount++
	b.lastFailed = item.target
	if !b.isActive() || b.failureCount > backoffThreshold && item != b.probe {
		return false
	}
	b.exponent = max(b.exponent+1, item.failureCount)
	if isTerminal { // the probed entry now requires an operator
		b.exponent++
	}
	return true
}

// selectProbe returns the due item that is most likely to succeed and, among those, safest to lose a response for.
func (l *lane) selectProbe(now time.Time) *queueItem {
	best, bestScore := l.items[0], []int(nil)
	start := rand.N(len(l.items)) // breaks ties, so that no group of failing entries gets every probe
	for i := range l.items {
		item := l.items[(start+i)%len(l.items)]
		if item.due.After(now) {
			continue
		}
		score := [...]int{item.target.measureSimilarity(l.backoff.lastFailed), 1, item.failureCount}
		if item.isRepeatable {
			score[1] = 0
		}
		if bestScore == nil || slices.Compare(score[:], bestScore) < 0 {
			best, bestScore = item, append(bestScore[:0], score[:]...)
		}
	}
	return best
}

// requestTarget holds the request attributes that a partial outage can depend on.
type requestTarget struct {
	path        string
	accountHash uint32 // of the headers that can select an account
}

// measureSimilarity counts the parent path segments that t shares with other, plus one for the same account.
func (t requestTarget) measureSimilarity(other requestTarget) int {
	length := 0
	for length < min(len(t.path), len(other.path)) && t.path[length] == other.path[length] {
		length++
	}
	similarity := strings.Count(t.path[:length], "/")
	if t.accountHash == other.accountHash {
		similarity++
	}
	return similarity
}
