package chaos

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"
)

const (
	logSize      = 4096
	printedLines = 50
)

// An Entry is the record of one request. It holds no query, userinfo or header.
type Entry struct {
	N      int64 // 1 for the transport's first request
	Time   time.Time
	Method string
	Host   string
	Path   string

	// Faults names those applied to the request, such as "Status(503)". A fault
	// at a byte that the body never reaches is listed, and has no effect.
	Faults []string
	// Deliveries counts the request's sends to the base.
	Deliveries int

	// Status and Err are what RoundTrip returned. Both are zero while the request is in flight.
	Status int
	Err    error
}

// String describes e on one line.
func (e Entry) String() string {
	outcome := "in flight"
	if e.Err != nil {
		outcome = fmt.Sprintf("%q", e.Err)
	} else if e.Status != 0 {
		outcome = fmt.Sprint(e.Status)
	}
	return fmt.Sprintf("#%d %s %q %v delivered %d: %s", e.N, e.Method, e.Host+e.Path, e.Faults, e.Deliveries, outcome)
}

// Stats are a transport's totals since New.
type Stats struct {
	Requests   int64 // calls to RoundTrip
	Faults     int64 // faults applied to them
	Deliveries int64 // calls to the base
}

// Log returns a copy of the entries for the last 4,096 requests, oldest first.
func (t *Transport) Log() []Entry {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.log.copyLatest(logSize)
}

// Stats returns the totals, which include requests evicted from the log.
func (t *Transport) Stats() Stats {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.log.Stats
}

// String returns the seed, the totals and the last 50 entries, for a failing
// test to print.
func (t *Transport) String() string {
	t.mu.Lock()
	seed, stats, entries := t.seeder.seed, t.log.Stats, t.log.copyLatest(printedLines)
	t.mu.Unlock()

	var b strings.Builder
	fmt.Fprintf(&b, "chaos: seed %d, requests %d, faults %d, deliveries %d", seed, stats.Requests, stats.Faults, stats.Deliveries)
	for _, e := range entries {
		fmt.Fprint(&b, "\n", e)
	}
	return b.String()
}

func (t *Transport) recordFault(n int64, name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.log.Faults++
	if e := t.log.findEntry(n); e != nil {
		e.Faults = append(e.Faults, name)
	}
}

func (t *Transport) recordDelivery(n int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.log.Deliveries++
	if e := t.log.findEntry(n); e != nil {
		e.Deliveries++
	}
}

func (t *Transport) recordOutcome(n int64, resp *http.Response, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if e := t.log.findEntry(n); e != nil {
		e.Err = err
		if resp != nil {
			e.Status = resp.StatusCode
		}
	}
}

// requestLog is a ring buffer of the latest entries.
type requestLog struct {
	Stats
	ring []Entry
}

func (l *requestLog) add(req *http.Request, now time.Time) int64 {
	if len(l.ring) < logSize {
		l.ring = append(l.ring, Entry{})
	}
	l.Requests++
	*l.findEntry(l.Requests) = Entry{N: l.Requests, Time: now, Method: getMethod(req), Host: req.URL.Host, Path: req.URL.Path}
	return l.Requests
}

// findEntry returns the nth request's entry, or nil once a later one has overwritten it.
func (l *requestLog) findEntry(n int64) *Entry {
	if n <= l.Requests-logSize {
		return nil
	}
	return &l.ring[(n-1)%logSize]
}

func (l *requestLog) copyLatest(count int) []Entry {
	entries := make([]Entry, min(count, len(l.ring)))
	for i := range entries {
		entries[i] = *l.findEntry(l.Requests - int64(len(entries)-1-i))
		entries[i].Faults = slices.Clone(entries[i].Faults)
	}
	return entries
}
