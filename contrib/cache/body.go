package cache

import (
	"context"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/nethttp"
)

// drainTimeout is how long Close waits for the rest of a storable body. A JSON decoder does not read
// to EOF, and few callers read the body of a 404.
const drainTimeout = 50 * time.Millisecond

// body is one call's reader of a flight, and holds that call's reference. Close may be called during a
// Read.
type body struct {
	flight        *flight
	offset        int
	stopAfterFunc func() bool
	terminalErr   atomic.Pointer[error] // returned by every later Read
	done          chan struct{}
}

func newBody(f *flight, req *http.Request) *body {
	b := &body{flight: f, done: make(chan struct{})}
	b.stopAfterFunc = context.AfterFunc(req.Context(), func() { b.finish(nethttp.ContextError(req.Context())) })
	return b
}

func (b *body) Read(p []byte) (int, error) {
	f := b.flight
	for {
		if terminalErr := b.terminalErr.Load(); terminalErr != nil {
			return 0, *terminalErr
		}
		f.mu.Lock()
		ready, completed, end := f.buffer[b.offset:], f.completed, f.end
		if len(ready) == 0 && !completed && f.dataReady == nil {
			f.dataReady = make(chan struct{})
		}
		dataReady := f.dataReady
		f.mu.Unlock()

		switch {
		case len(ready) > 0 || len(p) == 0:
			n := copy(p, ready)
			b.offset += n
			return n, nil
		case end != nil:
			return 0, b.fail(end)
		case completed: // only the leader reaches this case
			n, err := f.source.Read(p)
			if err != nil {
				err = b.fail(err)
			}
			return n, err
		}
		select {
		case <-dataReady:
		case <-b.done:
		}
	}
}

// fail sets the terminal error to err, unless one is set, and returns the terminal error.
func (b *body) fail(err error) error {
	b.stopAfterFunc()
	b.finish(err)
	return *b.terminalErr.Load()
}

func (b *body) finish(err error) {
	if b.terminalErr.CompareAndSwap(nil, &err) {
		close(b.done)
		b.flight.release(err)
	}
}

func (b *body) Close() error {
	f := b.flight
	f.mu.Lock()
	isLastReader := f.refCount == 1 && !f.completed
	f.mu.Unlock()
	if isLastReader {
		timer := time.NewTimer(drainTimeout)
		defer timer.Stop()
		select {
		case <-f.done:
		case <-b.done:
		case <-timer.C:
		}
	}
	b.stopAfterFunc()
	b.finish(http.ErrBodyReadAfterClose)
	return nil
}
