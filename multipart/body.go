// Package multipart builds multipart/form-data request bodies that stream from
// their sources and can be sent again.
//
// A [Body] knows its exact length when its parts do, holds no file in memory,
// starts no goroutine, and gives every retry or redirect the same bytes. It
// works with any [http.Client].
package multipart

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
)

var (
	// ErrChanged reports that a part's content has changed since [New] or an earlier attempt. The
	// read fails before the boundary that ends the part, so no server sees a
	// complete form, and every later read of the Body fails too.
	ErrChanged = errors.New("content changed")

	// ErrConsumed reports a second attempt to send a [Reader] part.
	ErrConsumed = errors.New("a Reader part can be sent only once")
)

// A Body is an encoded form. It is safe for concurrent use, and needs no
// closing: only the readers that it returns hold open sources.
type Body struct {
	form     *form
	progress *progress
}

// New returns a form of the given parts, in order. It reports the first invalid
// part, such as a file that is missing, and leaves nothing open.
func New(parts ...Part) (*Body, error) {
	f, err := encodeForm(parts)
	if err != nil {
		return nil, err
	}
	return &Body{form: f}, nil
}

// ContentType returns the Content-Type header for the form, with its boundary.
func (b *Body) ContentType() string { return b.form.contentType }

// Len returns the form's length in bytes, or -1 if a part's size is unknown.
func (b *Body) Len() int64 { return b.form.length }

// WithProgress returns a copy of b that calls report as it is read, with the
// bytes read by the transport so far and [Body.Len].
//
// The count restarts with each attempt. Calls never overlap, and an attempt
// stops reporting once a later one starts, so give each concurrent upload a
// copy of its own. The upload waits for report to return.
func (b *Body) WithProgress(report func(sent, total int64)) *Body {
	if report == nil {
		return &Body{form: b.form}
	}
	return &Body{form: b.form, progress: &progress{report: report, total: b.form.length}}
}

// Open returns an independent reader of the whole form, which the caller must
// close. Its signature matches [http.Request.GetBody]. Sources are opened as the reader
// reaches them, one at a time. Close may be called during a Read, and does not
// wait for it.
//
// Open fails only with [ErrConsumed].
func (b *Body) Open() (io.ReadCloser, error) {
	return b.open(context.Background())
}

func (b *Body) open(ctx context.Context) (io.ReadCloser, error) {
	if err := b.form.claimOneShots(); err != nil {
		return nil, err
	}
	r := &reader{ctx: ctx, form: b.form}
	if b.progress != nil {
		r.counter = &progressCounter{progress: b.progress}
	}
	return r, nil
}

// NewRequest returns a request that sends the form, with Content-Type,
// ContentLength and GetBody set. GetBody is nil if the form has a [Reader] part.
//
// When ctx ends, a Reader or [Opener] source that is being sent is closed,
// because net/http would otherwise wait for its Read to return.
func (b *Body) NewRequest(ctx context.Context, method, url string) (*http.Request, error) {
	var text io.Reader
	if len(b.form.segments) == 1 && b.progress == nil {
		// net/http sends a reader of this type in the same packet as the headers.
		text = strings.NewReader(b.form.segments[0].text)
	}
	req, err := http.NewRequestWithContext(ctx, method, url, text)
	if err != nil {
		return nil, err
	}
	req.Header["Content-Type"] = []string{b.form.contentType}
	if text != nil {
		return req, nil
	}

	if req.Body, err = b.open(ctx); err != nil {
		return nil, err
	}
	req.ContentLength = b.form.length
	if !b.form.hasOneShot {
		req.GetBody = func() (io.ReadCloser, error) { return b.open(ctx) }
	}
	return req, nil
}
