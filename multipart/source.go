package multipart

import (
	"fmt"
	"hash/crc32"
	"io"
	"sync/atomic"
)

const (
	unknownSize = -1

	// maxEmptyReads is bufio's limit on reads that return neither data nor an error.
	maxEmptyReads = 100
)

// A source is the content of one part, shared by all attempts.
type source struct {
	name string
	size int64
	open func() (io.ReadCloser, error)

	// mayBlock marks content whose Read can block indefinitely, and whose Close
	// interrupts it. Other readers may not be safe for a concurrent Close.
	mayBlock bool
	oneShot  *oneShot     // nil if the content can be opened again
	file     *fileVersion // nil unless the content is a file

	// checksum is that of the first complete read, and zero until then. It detects
	// the changes that a size and a modification time miss.
	checksum atomic.Uint64
}

// A sourceReader is the state of one attempt's read of a source.
type sourceReader struct {
	readBytes  int64
	crc        uint32
	emptyReads int32
}

// read returns the next bytes of the content, and never more than its size.
func (r *sourceReader) read(src *source, content io.Reader, buf []byte) (int, error) {
	hasSize, remaining := src.size != unknownSize, src.size-r.readBytes
	if hasSize && remaining < int64(len(buf)) {
		buf = buf[:remaining+1] // the extra byte detects content that grew
	}
	n, err := content.Read(buf)
	if hasSize && int64(n) > remaining {
		return 0, fmt.Errorf("%w: it is longer than %d bytes", ErrChanged, src.size)
	}
	if n == 0 && err == nil {
		if r.emptyReads++; r.emptyReads == maxEmptyReads {
			return 0, io.ErrNoProgress
		}
		return 0, nil
	}
	r.emptyReads = 0
	r.readBytes += int64(n)
	// Castagnoli has its own instruction on amd64 and arm64; the table is built once.
	r.crc = crc32.Update(r.crc, crc32.MakeTable(crc32.Castagnoli), buf[:n])
	return n, err
}

// verify checks the size, file version and checksum of a completely read source.
func (r *sourceReader) verify(src *source) error {
	if r.readBytes < src.size {
		return fmt.Errorf("%w: it ended after %d of %d bytes", ErrChanged, r.readBytes, src.size)
	}
	if src.file != nil {
		if err := src.file.checkUnchanged(); err != nil {
			return err
		}
	}
	sum := 1<<32 | uint64(r.crc) // never zero
	if !src.checksum.CompareAndSwap(0, sum) && src.checksum.Load() != sum {
		return fmt.Errorf("%w: its bytes differ from an earlier attempt's", ErrChanged)
	}
	return nil
}

// A oneShot is the reader of a [Reader] part, shared by every form that has the part.
type oneShot struct {
	io.Reader
	claimed, closed atomic.Bool
}

// Close closes the reader if it can be closed, once.
func (o *oneShot) Close() error {
	if c, ok := o.Reader.(io.Closer); ok && !o.closed.Swap(true) {
		return c.Close()
	}
	return nil
}
