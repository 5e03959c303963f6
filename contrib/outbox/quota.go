package outbox

import (
	"fmt"
	"sync"
)

// Usage is what counts against Config.MaxEntries and Config.MaxBytes, including requests that are still being stored.
type Usage struct {
	Entries int
	Bytes   int64
}

type quota struct {
	mu            sync.Mutex
	used, limit   Usage
	responseBytes int64 // included in used.Bytes
}

// reserve adds to the usage, or names the limit that would be exceeded.
func (q *quota) reserve(entryCount int, requestBytes int64) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case entryCount > 0 && entryCount > q.limit.Entries-q.used.Entries:
		return fmt.Errorf("%w (Config.MaxEntries = %d)", ErrFull, q.limit.Entries)
	case requestBytes > q.limit.Bytes-q.used.Bytes:
		return fmt.Errorf("%w (Config.MaxBytes = %d)", ErrFull, q.limit.Bytes)
	}
	q.used.Entries += entryCount
	q.used.Bytes += requestBytes
	return nil
}

// add adjusts the usage without checking the limits. Negative arguments release it.
func (q *quota) add(entryCount int, requestBytes, responseBytes int64) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.used.Entries += entryCount
	q.used.Bytes += requestBytes + responseBytes
	q.responseBytes += responseBytes
}

// checkResponseBytes bounds the responses that accumulate while Config.Handle fails.
func (q *quota) checkResponseBytes() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.responseBytes >= q.limit.Bytes {
		return fmt.Errorf("%w: it holds %d bytes of unhandled responses (Config.MaxBytes = %d)", ErrFull, q.responseBytes, q.limit.Bytes)
	}
	return nil
}

// Usage returns the current usage.
func (o *Outbox) Usage() Usage {
	o.quota.mu.Lock()
	defer o.quota.mu.Unlock()
	return o.quota.used
}
