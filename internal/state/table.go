// Package state holds what the layers keep between calls: the table of
// origins, and the state machines kept for each. None of it depends on HTTP, and none
// of it runs a goroutine.
package state

import (
	"cmp"
	"iter"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

const (
	// MaxEntries bounds a Table, apart from entries that are pinned or retained.
	MaxEntries = 16384
	// IdleTime is how long an unused entry is kept.
	IdleTime = 10 * time.Minute

	maxRetainedEntries = 1 << 20
	sweepInterval      = time.Minute
	evicted            = math.MinInt32
)

// Entry is one value of a Table.
type Entry[V any] struct {
	usedAt atomic.Int64
	pins   atomic.Int32

	Value V

	retainUntil atomic.Int64
}

// Pin keeps e in its table until Unpin. It fails if e has already left.
func (e *Entry[V]) Pin() bool { return e.pins.Add(1) > 0 }

// Unpin undoes a successful Pin.
func (e *Entry[V]) Unpin() { e.pins.Add(-1) }

// MarkUsedUntil counts e as in use up to at, which may lie ahead.
func (e *Entry[V]) MarkUsedUntil(at clock.Instant) {
	// Writing rarely keeps the entry in every core's cache.
	if at.Sub(clock.Instant(e.usedAt.Load())) > time.Second {
		e.usedAt.Store(int64(at))
	}
}

// RetainUntil keeps e in a full table up to at, while the table has under maxRetainedEntries.
func (e *Entry[V]) RetainUntil(at clock.Instant) {
	if at > clock.Instant(e.retainUntil.Load()) {
		e.retainUntil.Store(int64(at.Add(time.Second)))
		e.MarkUsedUntil(at)
	}
}

// Table is a bounded concurrent map that evicts idle entries. Its zero value is empty.
type Table[K comparable, V any] struct {
	entries hashIndex[K, Entry[V]]
	size    atomic.Int64
	sweepAt atomic.Int64
	recent  atomic.Pointer[keyedEntry[K, V]] // the last added: a client of one origin never hashes

	mu        sync.Mutex // orders additions and sweeps
	sweepSize int64      // the size at which to sweep, when pins hold it above MaxEntries
}

type keyedEntry[K comparable, V any] struct {
	key   K
	entry *Entry[V]
}

// Find returns the entry for key, or nil. It is nearly free while the table is empty.
func (t *Table[K, V]) Find(key K) *Entry[V] {
	if t.IsEmpty() {
		return nil
	}
	return t.FindAt(key, clock.Now())
}

// FindAt is Find for a caller who knows the time to within a second.
func (t *Table[K, V]) FindAt(key K, now clock.Instant) *Entry[V] {
	if int64(now) > t.sweepAt.Load() {
		t.mu.Lock()
		if int64(now) > t.sweepAt.Load() {
			t.sweep(now)
		}
		t.mu.Unlock()
	}
	if r := t.recent.Load(); r != nil && r.key == key && r.entry.pins.Load() >= 0 {
		r.entry.MarkUsedUntil(now)
		return r.entry
	}
	entry := t.entries.find(key)
	if entry != nil {
		entry.MarkUsedUntil(now)
	}
	return entry
}

// IsEmpty reports whether the table has no entries.
func (t *Table[K, V]) IsEmpty() bool { return t.Len() == 0 }

// Len returns the number of entries.
func (t *Table[K, V]) Len() int { return int(t.size.Load()) }

// Add returns the entry for key, first making one with init if there is none.
func (t *Table[K, V]) Add(key K, init func(*V)) *Entry[V] {
	now := clock.Now()
	t.mu.Lock()
	defer t.mu.Unlock()
	if entry := t.entries.find(key); entry != nil {
		return entry
	}
	if t.IsEmpty() || t.size.Load() >= max(MaxEntries, t.sweepSize) {
		t.sweep(now)
	}
	entry := new(Entry[V])
	init(&entry.Value)
	entry.usedAt.Store(int64(now))
	t.entries.add(key, entry, t.Len())
	t.size.Add(1)
	t.recent.Store(&keyedEntry[K, V]{key, entry})
	return entry
}

// All yields the entries that are not yet due for eviction.
func (t *Table[K, V]) All() iter.Seq[*Entry[V]] {
	return func(yield func(*Entry[V]) bool) {
		t.mu.Lock()
		t.sweep(clock.Now())
		t.mu.Unlock()
		for _, entry := range t.entries.all {
			if !yield(entry) {
				return
			}
		}
	}
}

// sweep drops idle entries and, from a full table, the least recently used quarter.
func (t *Table[K, V]) sweep(now clock.Instant) {
	t.sweepAt.Store(int64(now.Add(sweepInterval)))
	type candidate struct {
		key    K
		entry  *Entry[V]
		usedAt clock.Instant
	}
	isFull := t.size.Load() >= MaxEntries
	isIdle := func(c candidate) bool { return now.Sub(c.usedAt) >= IdleTime }
	var candidates []candidate
	for key, entry := range t.entries.all {
		if c := (candidate{key, entry, clock.Instant(entry.usedAt.Load())}); isFull || isIdle(c) {
			candidates = append(candidates, c)
		}
	}
	slices.SortFunc(candidates, func(a, b candidate) int { return cmp.Compare(a.usedAt, b.usedAt) })
	for _, c := range candidates {
		isRetained := clock.Instant(c.entry.retainUntil.Load()) > now && t.size.Load() < maxRetainedEntries
		if (isIdle(c) || t.size.Load() > MaxEntries*3/4 && !isRetained) && c.entry.pins.CompareAndSwap(0, evicted) {
			t.entries.remove(c.key)
			t.size.Add(-1)
		}
	}
	t.sweepSize = t.size.Load() * 5 / 4
}
