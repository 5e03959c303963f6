package bodyio

import (
	"errors"
	"io"
	"io/fs"
	"math"
	"net/http"
	"os"
	"sync"
)

var errFileChanged = errors.New("the file that is the request body has changed since the first attempt")

// sharedFile lets each attempt read a regular file independently, from the offset that it first had.
type sharedFile struct {
	file   *os.File
	info   fs.FileInfo
	offset int64

	mu       sync.Mutex
	refCount int // the Replay, and each open reader
}

// adoptFile makes a request whose body is a regular file replayable. The result is nil for any other
// request. A type that embeds *os.File does not qualify, since it may override Read.
func adoptFile(req *http.Request) (*http.Request, *sharedFile) {
	file, isFile := req.Body.(*os.File)
	if !isFile {
		return req, nil
	}
	info, statErr := file.Stat()
	offset, seekErr := file.Seek(0, io.SeekCurrent)
	if statErr != nil || seekErr != nil || !info.Mode().IsRegular() {
		return req, nil
	}
	shared, out := &sharedFile{file: file, info: info, offset: offset, refCount: 1}, *req
	switch {
	case req.ContentLength == 0 && req.TransferEncoding == nil && shared.isEmpty():
		out.Body, out.GetBody = http.NoBody, nil // net/http would take a length of zero as unknown
	case req.GetBody != nil:
		return req, nil
	default:
		out.Body, out.GetBody = shared.newReader(), shared.reopen
	}
	return &out, shared
}

// isEmpty reads, because a file in /proc has content and a size of zero.
func (f *sharedFile) isEmpty() bool {
	if f.info.Size() > f.offset {
		return false
	}
	n, err := f.file.ReadAt(make([]byte, 1), f.offset)
	return n == 0 && err == io.EOF
}

func (f *sharedFile) reopen() (io.ReadCloser, error) {
	info, err := f.file.Stat()
	if err != nil {
		return nil, err
	}
	if info.Size() != f.info.Size() || !info.ModTime().Equal(f.info.ModTime()) {
		return nil, errFileChanged
	}
	return f.newReader(), nil
}

func (f *sharedFile) newReader() io.ReadCloser {
	f.addReferences(1)
	return struct {
		io.Reader
		io.Closer
	}{io.NewSectionReader(f.file, f.offset, math.MaxInt64-f.offset), CloserFunc(sync.OnceFunc(func() { f.addReferences(-1) }))}
}

func (f *sharedFile) addReferences(delta int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.refCount += delta; f.refCount == 0 {
		_ = f.file.Close() // it was only read
	}
}
