package roundtripper

import (
	"context"
	"io"
	"sync"
	"sync/atomic"

	"github.com/holdfast/holdfast/internal/httpsyntax"
)

// resumableBody is a response body that is read as one range after another. Every GET with a
// validator allocates one, so the state that only an interrupted download needs is in resumer.
type resumableBody struct {
	downloadHop
	version version
	span    httpsyntax.ContentRange // that the caller expects; Last and Total are -1 while unknown
	resumer *resumer                // nil until the first interruption

	offset         int64       // of the next byte, in the representation
	progressOffset int64       // at which the download has made substantial progress
	hasProgressed  atomic.Bool // to that offset; an attempt's timer reads it

	mu        sync.Mutex // Close may be called during a Read
	isClosed  bool
	rangeBody io.ReadCloser
	cancel    context.CancelFunc // of the resumer's requests
}

func newResumableBody(hop downloadHop, o *outcome, span httpsyntax.ContentRange) *resumableBody {
	b := &resumableBody{downloadHop: hop, version: getVersion(o.resp.Header), span: span, offset: span.First, rangeBody: o.resp.Body}
	b.resetProgress()
	b.attachTo(o.attempt)
	return b
}

func (b *resumableBody) Read(p []byte) (int, error) {
	if b.resumer == nil {
		n, err := b.rangeBody.Read(p)
		if b.advance(n); err == nil || err == io.EOF {
			return n, err
		}
		if b.resumer = (&resumer{body: b, rangeErr: err}); n > 0 {
			return n, nil
		}
	}
	return b.resumer.read(p)
}

func (b *resumableBody) Close() error {
	b.mu.Lock()
	body, cancel := b.rangeBody, b.cancel
	b.isClosed = true
	b.mu.Unlock()
	if cancel != nil {
		defer cancel()
	}
	return body.Close()
}

// setRange installs body, and cancel for Close to call. After Close it releases both and returns false.
func (b *resumableBody) setRange(body io.ReadCloser, cancel context.CancelFunc) bool {
	b.mu.Lock()
	isClosed := b.isClosed
	if !isClosed {
		b.rangeBody, b.cancel = body, cancel
	}
	b.mu.Unlock()
	if isClosed {
		body.Close()
		cancel()
	}
	return !isClosed
}

// getProgressOffset defines substantial progress as a further 16 KiB, or 2% of the body if that is less.
func (b *resumableBody) getProgressOffset() int64 {
	byteCount := int64(16 << 10)
	if b.span.Last >= 0 {
		byteCount = min(byteCount, (b.span.Last-b.span.First)/50+1)
	}
	return b.offset + byteCount
}

func (b *resumableBody) resetProgress() {
	b.progressOffset = b.getProgressOffset()
	b.hasProgressed.Store(false)
}

func (b *resumableBody) advance(byteCount int) {
	if b.offset += int64(byteCount); b.offset >= b.progressOffset && !b.hasProgressed.Load() {
		b.hasProgressed.Store(true)
	}
}

// attachTo lets a, which may be nil, tell an interruption of its range from a failure.
func (b *resumableBody) attachTo(a *attempt) {
	if a != nil {
		a.download.Store(b)
	}
}
