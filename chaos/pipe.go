package chaos

import (
	"bytes"
	"errors"
	"io"
	"maps"
	"net/http"
	"sync"
)

// pipeSize simulates a socket's buffers: Write blocks once this many bytes are unread.
const pipeSize = 64 << 10

// A pipe is one direction of an exchange. It waits on a sync.Cond, which synctest treats as
// durably blocking.
type pipe struct {
	mu      sync.Mutex
	changed sync.Cond
	buf     bytes.Buffer
	err     error       // returned once buf is empty
	trailer http.Header // sent with io.EOF
	// readerTrailer receives trailer on the reader's goroutine, where net/http does it.
	readerTrailer *http.Header
}

func (p *pipe) init(readerTrailer *http.Header) {
	p.changed.L, p.readerTrailer = &p.mu, readerTrailer
}

func (p *pipe) Write(b []byte) (written int, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for written < len(b) {
		for p.err == nil && p.buf.Len() == pipeSize {
			p.changed.Wait()
		}
		if p.err != nil {
			return written, io.ErrClosedPipe
		}
		n := min(len(b)-written, pipeSize-p.buf.Len())
		p.buf.Write(b[written : written+n])
		written += n
		p.changed.Broadcast()
	}
	return written, nil
}

func (p *pipe) Read(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.err == nil && p.buf.Len() == 0 && len(b) > 0 {
		p.changed.Wait()
	}
	if p.buf.Len() > 0 {
		p.changed.Broadcast()
		return p.buf.Read(b)
	}
	if errors.Is(p.err, io.EOF) && len(p.trailer) > 0 {
		if *p.readerTrailer == nil {
			*p.readerTrailer = http.Header{}
		}
		maps.Copy(*p.readerTrailer, p.trailer)
		p.trailer = nil
	}
	return 0, p.err
}

// end stops the writer. The reader gets the buffered bytes, and then the first
// err passed to end.
func (p *pipe) end(err error, trailer http.Header) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err == nil {
		p.err, p.trailer = err, trailer
		p.changed.Broadcast()
	}
}

func (p *pipe) isEnded() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.err != nil
}
