package bodyio

import (
	"errors"
	"io"
	"net/http"
	"sync"

	"github.com/holdfast/holdfast/internal/nethttp"
)

var errBodyConsumed = errors.New("the request body has been read and Request.GetBody is nil")

// Replay gives each attempt of a request its own body, and never buffers one.
type Replay struct {
	req    *http.Request
	stream *stream     // set for a body without GetBody
	file   *sharedFile // set for a regular file
	used   bool
}

// NewReplay takes ownership of the body of req, until Close.
func NewReplay(req *http.Request) Replay {
	if out, file := adoptFile(req); file != nil {
		return Replay{req: out, file: file}
	}
	if req.GetBody == nil && nethttp.HasBody(req) {
		return Replay{req: req, stream: &stream{source: req.Body}}
	}
	return Replay{req: req}
}

// Reserve reports whether Next can be called again. If so, no earlier attempt can read the body any more.
func (r *Replay) Reserve() bool { return r.stream == nil || r.stream.revokeLease() }

// Next returns the request for another attempt. The first call cannot fail.
func (r *Replay) Next() (*http.Request, error) {
	isFirst := !r.used
	r.used = true
	if r.stream == nil && (isFirst || !nethttp.HasBody(r.req)) {
		return r.req, nil
	}
	getBody, out := r.req.GetBody, *r.req
	if r.stream != nil {
		getBody = r.stream.acquireLease
	}
	var err error
	if out.Body, err = getBody(); err != nil {
		return nil, err
	}
	return &out, nil
}

// Close declares that there will be no further attempt.
func (r *Replay) Close() {
	if r.file != nil {
		defer r.file.addReferences(-1)
	}
	switch {
	case r.stream != nil:
		_ = r.stream.update(func(s *stream) { s.released = true }) // net/http ignores this error too
	case !r.used:
		CloseRequest(r.req)
	}
}

// stream leases a body without GetBody to one attempt after another, until one reads from it.
type stream struct {
	source io.ReadCloser

	mu                         sync.Mutex
	lease                      *bodyLease // nil when no attempt may read
	consumed, released, closed bool
}

func (s *stream) revokeLease() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.consumed {
		s.lease = nil
	}
	return !s.consumed
}

func (s *stream) acquireLease() (io.ReadCloser, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.consumed {
		return nil, errBodyConsumed
	}
	s.lease = &bodyLease{s}
	return s.lease, nil
}

// update applies change, and closes the source if nothing can read it any more.
func (s *stream) update(change func(*stream)) error {
	s.mu.Lock()
	change(s)
	mustClose := !s.closed && s.lease == nil && (s.consumed || s.released)
	s.closed = s.closed || mustClose
	s.mu.Unlock()
	if !mustClose {
		return nil
	}
	return s.source.Close()
}

type bodyLease struct{ stream *stream }

func (l *bodyLease) Read(p []byte) (int, error) {
	s := l.stream
	s.mu.Lock()
	isCurrent := s.lease == l
	s.consumed = s.consumed || isCurrent
	s.mu.Unlock()
	if !isCurrent {
		return 0, http.ErrBodyReadAfterClose
	}
	return s.source.Read(p)
}

func (l *bodyLease) Close() error {
	return l.stream.update(func(s *stream) {
		if s.lease == l {
			s.lease = nil
		}
	})
}

// Request returns the request that attempts copy.
func (r *Replay) Request() *http.Request { return r.req }

// SetRequest makes later attempts copy req, which has the same body.
func (r *Replay) SetRequest(req *http.Request) { r.req = req }
