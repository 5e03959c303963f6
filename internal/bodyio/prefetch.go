package bodyio

import (
	"bytes"
	"io"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// prefetchedBody returns the same bytes and the same error as the body that it replaced.
type prefetchedBody struct {
	source io.ReadCloser
	limit  int64
	closed atomic.Bool

	mu        sync.Mutex
	prefix    []byte // not yet read by the caller
	err       error  // nil when the source has more
	isFilled  bool
	isStopped bool          // fill must start no further Read
	filling   chan struct{} // nil unless fill runs on a goroutine, which closes it
}

// Prefetch reads up to limit bytes of the body of resp into memory, and closes the source if it ends
// there. The caller still reads the whole body. The error is io.EOF if the prefix is the whole body,
// and nil if there is more or timeout expired. A zero timeout is none.
func Prefetch(resp *http.Response, limit int64, timeout time.Duration) (prefix []byte, err error) {
	if resp.Body == nil || resp.Body == http.NoBody {
		return nil, io.EOF
	}
	if earlier, ok := resp.Body.(*prefetchedBody); ok && (earlier.limit >= limit || IsBuffered(earlier)) {
		return earlier.getResult(limit)
	}
	body := &prefetchedBody{source: resp.Body, limit: limit}
	if resp.Body = body; resp.ContentLength > 0 {
		body.prefix = make([]byte, 0, min(resp.ContentLength, limit, 1<<20)+1)
	}
	if timeout == 0 {
		body.fill()
		return body.getResult(limit)
	}
	timer, done := time.NewTimer(timeout), make(chan struct{})
	defer timer.Stop()
	body.filling = done
	go func() {
		defer close(done)
		body.fill()
	}()
	select {
	case <-done:
	case <-timer.C:
	}
	return body.getResult(limit)
}

// IsBuffered reports whether Prefetch has read all of body.
func IsBuffered(body io.ReadCloser) bool {
	prefetched, ok := body.(*prefetchedBody)
	if !ok {
		return false
	}
	_, err := prefetched.getResult(0)
	return err == io.EOF //nolint:errorlint // only EOF itself is a clean end
}

// ReadPrefixAndClose returns up to limit bytes of the body of resp that arrive within timeout.
func ReadPrefixAndClose(resp *http.Response, limit int64, timeout time.Duration) []byte {
	if resp.Body == nil {
		return nil
	}
	closeBody := sync.OnceFunc(func() { resp.Body.Close() })
	defer closeBody()
	defer time.AfterFunc(timeout, closeBody).Stop()
	prefix, _ := io.ReadAll(io.LimitReader(resp.Body, limit)) // a partial result is enough
	return prefix
}

// fill reads one byte past the limit, which distinguishes a body of exactly that size from a longer one.
func (b *prefetchedBody) fill() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.err == nil && !b.isStopped && int64(len(b.prefix)) <= b.limit {
		if len(b.prefix) == cap(b.prefix) {
			b.prefix = slices.Grow(b.prefix, bytes.MinRead)
		}
		spare := b.prefix[len(b.prefix):cap(b.prefix)]
		spare = spare[:min(int64(len(spare))-1, b.limit-int64(len(b.prefix)))+1]
		n, err := b.readUnlocked(spare)
		b.prefix, b.err = b.prefix[:len(b.prefix)+n], err
	}
	b.isFilled = true
}

func (b *prefetchedBody) readUnlocked(p []byte) (int, error) {
	b.mu.Unlock()
	defer b.mu.Lock()
	n, err := b.source.Read(p)
	if err != nil {
		b.Close() //nolint:errcheck // the body has been read
	}
	return n, err
}

func (b *prefetchedBody) getResult(limit int64) ([]byte, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.isFilled {
		return nil, nil
	}
	return b.prefix[:min(int64(len(b.prefix)), limit)], b.err
}

// Read returns what has arrived. It ends a prefetch that is still running, and waits only for its pending Read.
func (b *prefetchedBody) Read(p []byte) (int, error) {
	b.mu.Lock()
	if b.isStopped = true; len(b.prefix) == 0 && b.filling != nil {
		b.mu.Unlock()
		<-b.filling
		b.mu.Lock()
	}
	n, hasPrefix, err := copy(p, b.prefix), len(b.prefix) > 0, b.err
	b.prefix = b.prefix[n:]
	b.mu.Unlock()
	switch {
	case hasPrefix:
		return n, nil
	case err != nil:
		return 0, err
	}
	return b.source.Read(p)
}

// Close closes the source, which ends a prefetch that is still blocked.
func (b *prefetchedBody) Close() error {
	if b.closed.Swap(true) {
		return nil
	}
	return b.source.Close()
}
