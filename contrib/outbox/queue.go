package outbox

import (
	"cmp"
	"container/heap"
	"context"
	"hash/crc32"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/holdfast/holdfast/internal/urlprefix"
)

// queue is the in-memory schedule, which Open rebuilds from the index. It also locks
// entries, so that one goroutine at a time modifies each.
//
// A pending item is in the sequence of its order key. The first item of each
// sequence is in a lane of its origin, and the lanes that have items are in a heap.
type queue struct {
	config  *Config
	changed chan struct{}

	mu            sync.Mutex
	items         map[string]*queueItem
	sequences     map[string]*sequence
	origins       map[string]*originState
	local         *originState // for work that sends no request
	lanes         minHeap[*lane]
	activeCount   int
	dispatchCount uint64
	pausedUntil   time.Time // until then, only local work is dispatched
	pauseCount    int       // consecutive
}

type queueItem struct {
	id           string
	orderKey     string
	origin       *originState
	target       requestTarget
	isRepeatable bool

	due          time.Time // zero if it requires an operator
	lane         *lane
	heapIndex    int
	isLocked     bool
	isActive     bool // locked by Run
	failureCount int  // excludes probes, so that an outage does not lengthen the item's own backoff
}

func (item *queueItem) setHeapIndex(index int) { item.heapIndex = index }

func (item *queueItem) isBefore(other *queueItem) bool {
	return cmp.Or(item.due.Compare(other.due), cmp.Compare(item.id, other.id)) < 0
}

// sequence holds the undelivered items of one order key, sorted by id.
type sequence struct {
	items []*queueItem
	head  *queueItem // scheduled or locked; it differs from items[0] only while it is active
}

func newQueue(config *Config) *queue {
	return &queue{
		config: config, changed: make(chan struct{}, 1), local: newOriginState(""),
		items: map[string]*queueItem{}, sequences: map[string]*sequence{}, origins: map[string]*originState{},
	}
}

// getDefaultOrderKey ignores the query, since requests that differ in it can modify the same resource.
func getDefaultOrderKey(req *http.Request) string {
	origin := urlprefix.OriginOf(&url.URL{Scheme: req.URL.Scheme, Host: cmp.Or(req.Host, req.URL.Host)})
	return origin.String() + strings.TrimSuffix(req.URL.Path, "/")
}

// add registers an entry. r is nil if its record is damaged.
func (q *queue) add(id string, r *record, due time.Time) {
	item, originName := &queueItem{id: id, heapIndex: -1}, ""
	if r != nil {
		if req, err := r.newRequest(context.Background()); err == nil { // the attempt reports the error
			originName, item.orderKey = urlprefix.OriginOf(req.URL).String(), q.config.OrderKey(req)
			item.isRepeatable, item.target.path = r.isRepeatable(), req.URL.Path
			for _, name := range slices.Concat(accountHeaders, q.config.Headers) {
				item.target.accountHash = crc32.Update(item.target.accountHash, castagnoliTable, []byte(req.Header.Get(name)))
			}
		}
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.origins[originName] == nil {
		q.origins[originName] = newOriginState(originName)
	}
	item.origin, q.items[id] = q.origins[originName], item
	item.origin.itemCount++
	q.schedule(item, q.selectLane(item, r), due)
}

func (q *queue) selectLane(item *queueItem, r *record) *lane {
	switch {
	case r == nil || r.Response != nil:
		return &q.local.lanes[firstAttemptLane]
	case r.Attempts > 0 || r.Failure != "":
		return &item.origin.lanes[retryLane]
	}
	return &item.origin.lanes[firstAttemptLane]
}

// lock excludes an entry from Run. One of unlock, reschedule, requeue and remove must follow.
func (q *queue) lock(id string) (*queueItem, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	item := q.items[id]
	switch {
	case item == nil:
		return nil, ErrNotFound
	case item.isLocked:
		return nil, ErrBusy
	}
	item.isLocked = true
	q.removeFromLane(item)
	return item, nil
}

// unlock restores the item's schedule.
func (q *queue) unlock(item *queueItem) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.schedule(item, item.lane, item.due)
}

// reschedule unlocks item after an attempt that left its record as r.
func (q *queue) reschedule(item *queueItem, r *record, due time.Time) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.schedule(item, q.selectLane(item, r), due)
}

// requeue unlocks item and makes it due now, regardless of its origin's backoff.
func (q *queue) requeue(item *queueItem, r *record) {
	q.mu.Lock()
	defer q.mu.Unlock()
	target := q.selectLane(item, r)
	if target.origin != q.local {
		target = &item.origin.lanes[requeuedLane]
		target.backoff = laneBackoff{}
		q.updateLane(target)
	}
	item.failureCount = 0
	q.schedule(item, target, time.Now())
}

// remove deletes a locked item.
func (q *queue) remove(item *queueItem) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.schedule(item, item.lane, time.Time{})
	delete(q.items, item.id)
	if item.origin.itemCount--; item.origin.itemCount == 0 {
		delete(q.origins, item.origin.name)
	}
}

// hasSequence reports whether an undelivered entry has orderKey.
func (q *queue) hasSequence(orderKey string) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.sequences[orderKey] != nil
}

func (q *queue) isActive(id string) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	item := q.items[id]
	return item != nil && item.isActive
}

// schedule unlocks an item that is in no lane, and assigns its lane and due time.
func (q *queue) schedule(item *queueItem, target *lane, due time.Time) {
	if item.isActive {
		q.deactivate(item)
	}
	item.isLocked, item.lane, item.due = false, target, due
	isOrdered := !due.IsZero() && item.orderKey != "" && target.origin != q.local
	if !isOrdered && !due.IsZero() {
		defer q.addToLane(item) // after it has left its sequence
	}
	q.updateSequence(item, isOrdered)
	q.notifyChanged()
}

// updateSequence inserts or removes item, and schedules the first item of its sequence.
func (q *queue) updateSequence(item *queueItem, isMember bool) {
	s := cmp.Or(q.sequences[item.orderKey], new(sequence))
	index, isFound := slices.BinarySearchFunc(s.items, item.id, func(other *queueItem, id string) int { return cmp.Compare(other.id, id) })
	switch {
	case isMember && !isFound:
		s.items = slices.Insert(s.items, index, item)
	case !isMember && isFound && index == 0: // the usual case, in constant time
		s.items[0], s.items = nil, s.items[1:]
	case !isMember && isFound:
		s.items = slices.Delete(s.items, index, index+1)
	}
	if len(s.items) == 0 {
		delete(q.sequences, item.orderKey)
		return
	}
	q.sequences[item.orderKey] = s
	if s.head != nil {
		if s.head.isActive {
			return
		}
		q.removeFromLane(s.head)
	}
	if s.head = s.items[0]; !s.head.isLocked {
		q.addToLane(s.head)
	}
}

func (q *queue) addToLane(item *queueItem) {
	heap.Push(&item.lane.items, item)
	q.updateLane(item.lane)
}

func (q *queue) removeFromLane(item *queueItem) {
	if item.heapIndex >= 0 {
		heap.Remove(&item.lane.items, item.heapIndex)
		q.updateLane(item.lane)
	}
}

// updateLane restores the position of l in q.lanes after a change to its items or backoff.
func (q *queue) updateLane(l *lane) {
	if l.heapIndex >= 0 {
		heap.Remove(&q.lanes, l.heapIndex)
	}
	if len(l.items) > 0 {
		l.updateReadyAt()
		heap.Push(&q.lanes, l)
	}
}

func (q *queue) notifyChanged() {
	select {
	case q.changed <- struct{}{}:
	default:
	}
}
