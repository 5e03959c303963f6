package cache

import (
	"errors"
	"io"
	"slices"

	"github.com/holdfast/holdfast/internal/nethttp"
)

var errBodyTooLong = errors.New("holdfast: cache: the response body is longer than ContentLength")

// readAhead appends the body to buffer as it arrives. It returns the read error, or nil if the body
// exceeds maxBodyBytes.
func (f *flight) readAhead() error {
	ctx, declared := f.request.req.Context(), f.entry.length
	// The extra byte is for the Read that returns EOF. Unlike make, Grow includes the allocator's rounding
	// in the capacity, which is what MaxBytes counts.
	buf := slices.Grow([]byte(nil), int(min(max(declared, 511), 1<<20))+1)
	for {
		buf = slices.Grow(buf, 1)
		n, err := f.source.Read(buf[len(buf):cap(buf)])
		buf = buf[:len(buf)+n]
		f.mu.Lock()
		f.buffer = buf
		f.wakeReaders()
		f.mu.Unlock()
		switch size := int64(len(buf)); {
		case err != nil && ctx.Err() != nil:
			// A cancelled HTTP/1.1 body can end in a clean EOF.
			return nethttp.ContextError(ctx)
		case declared >= 0 && size > declared:
			return errBodyTooLong
		case isEOF(err) && size < declared:
			return io.ErrUnexpectedEOF
		case size > f.entry.maxBodyBytes && !isTruncated(err):
			return nil
		case err != nil:
			return err
		}
	}
}

func (f *flight) wakeReaders() {
	if f.dataReady != nil {
		close(f.dataReady)
		f.dataReady = nil
	}
}

func isEOF(err error) bool { return err == io.EOF } //nolint:errorlint // only EOF itself is a clean end

func isTruncated(err error) bool { return err != nil && !isEOF(err) }
