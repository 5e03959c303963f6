package tus

import (
	"io"
	"net/http"
	"sync"
)

// chunk is the content of one PATCH. A redirect or a resend opens another body for
// it, and a transport may read any of them after it has returned the response.
type chunk struct {
	source     *verifiedSource
	progress   func(sent, total int64)
	start, end int64

	mu         sync.Mutex
	isStopped  bool
	readOffset int64 // the highest offset that a body has reached
	sourceErr  error
}

func (c *chunk) openBody() (io.ReadCloser, error) {
	return io.NopCloser(&chunkReader{chunk: c, offset: c.start}), nil
}

// stop waits for a Read in progress and fails later ones, so the fields of c can then be read without mu.
func (c *chunk) stop() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.isStopped = true
}

type chunkReader struct {
	*chunk
	offset int64
}

func (r *chunkReader) Read(p []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.offset == r.end { // also after stop, so that the connection stays reusable
		return 0, io.EOF
	}
	if r.isStopped {
		return 0, http.ErrBodyReadAfterClose
	}
	data, err := r.source.readVerified(r.offset)
	if err != nil {
		r.sourceErr = err
		return 0, err
	}
	n := copy(p, data[:min(int64(len(data)), r.end-r.offset)])
	r.offset += int64(n)
	r.readOffset = max(r.readOffset, r.offset)
	r.progress(r.offset, r.source.size)
	return n, nil
}
