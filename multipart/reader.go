package multipart

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"sync"
)

var errClosed = fmt.Errorf("multipart: read after Close: %w", fs.ErrClosed)

// A reader is one attempt at sending a form. Close may run during a Read, so
// the two share only the fields under mu, which is never held across I/O.
type reader struct {
	ctx     context.Context
	form    *form
	counter *progressCounter // nil unless progress is reported

	segmentIndex int // the segment being read
	offset       int // into its text
	source       sourceReader
	err          error

	mu         sync.Mutex
	closeCause error // nil until the reader is closed
	isReading  bool
	// content is the open source. Code that sets it to nil closes it.
	content io.ReadCloser
	// stopAfterFunc is set while the open source is one that may block.
	stopAfterFunc func() bool
}

func (r *reader) Read(p []byte) (int, error) {
	if r.err != nil {
		return 0, r.err
	}
	n := 0
	if r.err = r.setReading(true); r.err == nil {
		n, r.err = r.fill(p)
	}
	if closeCause := r.setReading(false); closeCause != nil {
		n, r.err = 0, closeCause
	} else if errors.Is(r.err, ErrChanged) {
		changed := r.err
		r.form.changedErr.CompareAndSwap(nil, &changed)
	}
	if r.err != nil {
		_ = r.release() // the read error takes precedence
	}
	if r.counter != nil && n > 0 {
		r.counter.add(n)
	}
	return n, r.err
}

// fill reads across parts, so that a small form takes one write to the network.
func (r *reader) fill(p []byte) (n int, err error) {
	if changed := r.form.changedErr.Load(); changed != nil {
		return 0, *changed
	}
	for r.segmentIndex < len(r.form.segments) {
		seg := r.form.segments[r.segmentIndex]
		copied := copy(p[n:], seg.text[r.offset:])
		n += copied
		r.offset += copied
		if r.offset < len(seg.text) {
			return n, nil
		}
		if seg.src != nil {
			// Return the copied bytes before reading a source that may block.
			if n == len(p) || n > 0 && seg.src.mayBlock {
				return n, nil
			}
			read, done, err := r.readContent(seg.src, p[n:])
			n += read
			if err != nil {
				return n, wrapPartError(seg.src.name, err)
			}
			if !done {
				continue
			}
		}
		r.segmentIndex, r.offset, r.source = r.segmentIndex+1, 0, sourceReader{}
	}
	return n, io.EOF
}

// readContent reads once from src, opening it first if necessary. When done is
// true, the content is complete, verified and closed.
func (r *reader) readContent(src *source, p []byte) (n int, done bool, err error) {
	content, err := r.acquire(src)
	if err != nil {
		return 0, false, err
	}
	n, err = r.source.read(src, content, p)
	// A source that Close interrupted may return EOF.
	if closeCause := r.setReading(true); closeCause != nil {
		return 0, false, closeCause
	}
	if err != io.EOF { //nolint:errorlint // a wrapped EOF is a failure, not the end
		return n, false, err
	}
	if err := r.release(); err != nil {
		return 0, false, err
	}
	if err := r.source.verify(src); err != nil {
		return 0, false, err
	}
	return n, true, nil
}

// acquire returns the open content of src.
func (r *reader) acquire(src *source) (io.Reader, error) {
	r.mu.Lock()
	content, closeCause := r.content, r.closeCause
	r.mu.Unlock()
	if content != nil || closeCause != nil {
		return content, closeCause
	}

	content, err := src.open()
	if err != nil {
		return nil, err
	}
	if content == nil {
		return nil, errNilReader
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.content = content
	if src.mayBlock {
		r.stopAfterFunc = context.AfterFunc(r.ctx, func() {
			_ = r.close(wrapPartError(src.name, context.Cause(r.ctx)))
		})
	}
	return content, r.closeCause
}

// setReading records for Close whether a Read is running, and returns closeCause.
func (r *reader) setReading(isReading bool) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.isReading = isReading
	return r.closeCause
}

// release closes the open source, if there is one.
func (r *reader) release() error {
	r.mu.Lock()
	content, stopAfterFunc := r.content, r.stopAfterFunc
	r.content, r.stopAfterFunc = nil, nil
	r.mu.Unlock()

	if stopAfterFunc != nil {
		stopAfterFunc()
	}
	if content == nil {
		return nil
	}
	return content.Close()
}

func (r *reader) Close() error { return r.close(errClosed) }

func (r *reader) close(cause error) error {
	r.mu.Lock()
	first := r.closeCause == nil
	if first {
		r.closeCause = cause
	}
	isClosedByRead := r.isReading && r.stopAfterFunc == nil
	r.mu.Unlock()
	if !first {
		return nil
	}

	var err error
	if !isClosedByRead {
		err = r.release()
	}
	for src := range r.form.listOneShots() {
		err = errors.Join(err, src.oneShot.Close())
	}
	return err
}
