package outbox

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/holdfast/holdfast/policies"
)

var errUnsafeToSend = fmt.Errorf("%w, and a resend could duplicate a side effect", policies.ErrOutcomeUnknown)

// Enqueue stores req for delivery, and returns its id once all of it is durable.
// After an error nothing is stored. It reads and closes the body, within req's context.
// The URL and stored headers may have 64 KiB and 1,000 values, and trailers are rejected.
//
// It assumes that no server has processed req. For a request that has been
// attempted use [Outbox.Route], which stores the outcome of those attempts.
func (o *Outbox) Enqueue(req *http.Request) (id string, err error) {
	entry, err := o.storeRequest(req, 0)
	return entry.ID, err
}

func (o *Outbox) storeRequest(req *http.Request, delay time.Duration) (Entry, error) {
	ctx, cancel := o.withCloseCancel(req.Context())
	defer cancel()
	source := &requestBodyReader{ctx: ctx, body: req.Body, contentLength: req.ContentLength, quota: &o.quota}
	if source.body == nil {
		source.body = http.NoBody
	}
	closeBody := sync.OnceFunc(func() { source.body.Close() })
	defer closeBody()
	defer context.AfterFunc(ctx, closeBody)() // interrupts a blocked Read

	id := o.newID()
	r, err := o.config.captureRequest(req)
	if err == nil {
		err = o.writeEntry(id, r, source, delay)
	}
	if err != nil {
		return Entry{Method: req.Method}, fmt.Errorf("outbox: the request was not stored: %w", err)
	}
	o.queue.add(id, r, r.getDueTime(time.Now()))
	return r.toEntry(id), nil
}

// writeEntry writes the body, and then the record that commits it.
func (o *Outbox) writeEntry(id string, r *record, source *requestBodyReader, delay time.Duration) (err error) {
	if err = context.Cause(source.ctx); err != nil {
		return err
	}
	source.reservedBytes = max(source.contentLength, 0)
	if err = o.quota.reserve(1, source.reservedBytes); err != nil {
		return err
	}
	defer func() {
		if err != nil {
			o.bodies.remove(id + requestSuffix)
			o.quota.add(-1, -source.reservedBytes, 0)
		}
	}()
	_ = o.reserve.allocate() // first, so that the backlog cannot use the space needed to drain it; Run reports a failure
	if r.Body, err = o.bodies.write(id+requestSuffix, source, 0, writeOnce); err != nil {
		return err
	}
	if o.requiresOperator(r) {
		r.State, r.Failure = Parked, failureUnknown
	} else if delay > 0 {
		r.Due = time.Now().Add(delay)
	}
	if err = context.Cause(source.ctx); err != nil {
		return err
	}
	if err = o.index.put(id, r, r.Body.hasFile()); err != nil {
		_ = o.index.delete(id) // a commit that failed only in its last sync may be visible
	}
	return err
}

// requestBodyReader enforces the request's context, its declared length and the quota.
type requestBodyReader struct {
	ctx           context.Context
	body          io.ReadCloser
	contentLength int64 // unknown unless positive
	quota         *quota

	readBytes, reservedBytes int64
}

func (r *requestBodyReader) Read(p []byte) (int, error) {
	if r.ctx.Err() != nil {
		return 0, context.Cause(r.ctx)
	}
	n, err := r.body.Read(p)
	r.readBytes += int64(n)
	isEOF := err == io.EOF // a wrapped EOF is a truncation
	switch {
	case r.ctx.Err() != nil: // a body that was closed on cancellation may return EOF
		return 0, context.Cause(r.ctx)
	case err != nil && !isEOF:
		return 0, fmt.Errorf("reading its body: %w", err)
	case r.contentLength > 0 && (r.readBytes > r.contentLength || isEOF && r.readBytes < r.contentLength):
		return 0, fmt.Errorf("its body is not the %d bytes of Request.ContentLength", r.contentLength)
	case r.readBytes > r.reservedBytes:
		if quotaErr := r.quota.reserve(0, r.readBytes-r.reservedBytes); quotaErr != nil {
			return 0, quotaErr
		}
		r.reservedBytes = r.readBytes
	}
	return n, err
}
