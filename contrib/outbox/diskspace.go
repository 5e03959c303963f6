package outbox

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"
)

const (
	// reserveSize is the disk space that is held for writes that follow a delivery. Sending
	// requires only minReserveSize, so that index growth cannot stop a full disk from draining.
	reserveSize    = 1 << 20
	minReserveSize = reserveSize / 2
	// maxPrefetchBytes limits the part of one response that is held in memory while the disk is full.
	maxPrefetchBytes = 8 << 20
)

// diskReserve is a file that is deleted to make space when a write fails.
type diskReserve struct {
	path string

	mu           sync.Mutex
	size         int64
	blockedCount int // writes that are being retried
	blockedErr   error
}

// allocate fails if a response received now might not be stored.
func (d *diskReserve) allocate() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case d.blockedCount > 0:
		return d.blockedErr
	case d.size >= reserveSize:
		return nil
	}
	file, err := os.OpenFile(d.path, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	if d.size, err = file.Seek(0, io.SeekEnd); err == nil {
		var written int64
		written, err = io.CopyN(file, rand.Reader, reserveSize-d.size) // zeros could be compressed
		d.size += written
	}
	if err = errors.Join(err, file.Close()); d.size >= minReserveSize {
		return nil
	}
	return err
}

// release frees the space after a write failed with cause. allocate fails until done is called.
func (d *diskReserve) release(cause error) (done func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	_ = os.Remove(d.path) // already missing if another write released it
	d.size, d.blockedErr = 0, cause
	d.blockedCount++
	return func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.blockedCount--
	}
}

// getStorageBackoff is at most about 16 times Config.BaseDelay, since a retry loads no server.
func (c *Config) getStorageBackoff(failureCount int) time.Duration {
	return c.getBackoff(min(failureCount, 5), 0)
}

// checkStorage reports whether there is space for a response, and pauses sending if not.
func (a *attempt) checkStorage() bool {
	err := cmp.Or(a.quota.checkResponseBytes(), a.reserve.allocate())
	a.queue.setSendingPaused(err != nil)
	if err != nil {
		a.reportStorageFailure(fmt.Errorf("no space for a response: %w", err))
	}
	return err == nil
}

// retryWrite repeats write, with sending paused, so that a full disk loses nothing. It fails only when Run stops.
func (a *attempt) retryWrite(name string, write func() error) error {
	err := write()
	if err == nil {
		return nil
	}
	defer a.reserve.release(err)()
	for failureCount := 1; ; failureCount++ {
		if err = write(); err == nil {
			return nil
		}
		a.reportStorageFailure(fmt.Errorf("writing %s: %w", name, err))
		select {
		case <-time.After(a.config.getStorageBackoff(failureCount)):
		case <-a.ctx.Done():
			return err
		}
	}
}

func (a *attempt) reportStorageFailure(err error) {
	entry := a.record.toEntry(a.item.id)
	entry.Failure = failureStorage
	a.config.OnFailure(entry, wrapEntryError(entry.ID, err))
}

// writeResponseBody reads ahead while a write fails, since the connection may time out meanwhile.
func (a *attempt) writeResponseBody(body io.Reader) (storedBody, error) {
	name, source := a.item.id+responseSuffix, &prefetchReader{source: body}
	return a.bodies.write(name, source, maxInlineResponseBytes, func(write func() error) error {
		isRetry := false
		return a.retryWrite(name, func() error {
			err := write()
			if err != nil && isRetry { // sending is paused by now
				source.prefetch()
			}
			isRetry = true
			return err
		})
	})
}

type prefetchReader struct {
	source io.Reader
	buffer bytes.Buffer
	err    error // follows the buffered bytes
}

func (r *prefetchReader) prefetch() {
	if r.err == nil {
		_, r.err = io.CopyN(&r.buffer, r.source, int64(maxPrefetchBytes-r.buffer.Len()))
	}
}

func (r *prefetchReader) Read(p []byte) (int, error) {
	switch {
	case r.buffer.Len() > 0:
		return r.buffer.Read(p)
	case r.err != nil:
		return 0, r.err
	}
	return r.source.Read(p)
}
