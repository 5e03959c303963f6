package outbox

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
)

// bodyStore is the directory of body files. A file is an orphan until a record references it.
type bodyStore string

// getPath stays inside the directory even for a name from a damaged index.
func (dir bodyStore) getPath(name string) string {
	return filepath.Join(string(dir), filepath.Base(name))
}

type copyBuffer [128 << 10]byte

var copyBufferPool = sync.Pool{New: func() any { return new(copyBuffer) }}

// copyBuffered copies src to dst, and returns its size and checksum.
func copyBuffered(dst io.Writer, src io.Reader) (storedBody, error) {
	buffer, checksum := copyBufferPool.Get().(*copyBuffer), crc32.New(castagnoliTable)
	defer copyBufferPool.Put(buffer)
	size, err := io.CopyBuffer(io.MultiWriter(dst, checksum), struct{ io.Reader }{src}, buffer[:]) // WriteTo would allocate its own buffer
	return storedBody{Size: size, CRC: checksum.Sum32()}, err
}

// retryFunc calls write until it succeeds, or returns its error.
type retryFunc func(write func() error) error

func writeOnce(write func() error) error { return write() }

// write stores src, in a synced file if it exceeds inlineLimit. On failure it leaves no file.
func (dir bodyStore) write(name string, src io.Reader, inlineLimit int, retry retryFunc) (storedBody, error) {
	writer := spillWriter{path: dir.getPath(name), inlineLimit: inlineLimit, retry: retry}
	body, err := copyBuffered(&writer, src)
	if writer.file == nil {
		body.Inline = writer.inline
		return body, err
	}
	if err == nil {
		err = writer.file.Sync() // never retried: a failed fsync can discard the dirty pages
	}
	if err = errors.Join(err, writer.file.Close()); err != nil {
		dir.remove(name)
	}
	return body, err
}

// spillWriter buffers up to inlineLimit bytes, and spills to a file beyond that.
type spillWriter struct {
	path        string
	inlineLimit int
	retry       retryFunc
	inline      []byte
	file        *os.File
}

func (w *spillWriter) Write(p []byte) (int, error) {
	if w.file == nil && len(w.inline)+len(p) <= w.inlineLimit {
		w.inline = append(w.inline, p...)
		return len(p), nil
	}
	remaining := p
	if len(w.inline) > 0 {
		remaining, w.inline = slices.Concat(w.inline, p), nil
	}
	err := w.retry(func() (err error) {
		if w.file == nil {
			if w.file, err = os.OpenFile(w.path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600); err != nil {
				return err
			}
		}
		n, err := w.file.Write(remaining)
		remaining = remaining[n:]
		return err
	})
	return max(len(p)-len(remaining), 0), err
}

func (dir bodyStore) open(name string, body storedBody) (io.ReadCloser, error) {
	switch {
	case body.Size == 0:
		return http.NoBody, nil
	case !body.hasFile():
		return io.NopCloser(bytes.NewReader(body.Inline)), nil
	}
	file, err := os.Open(dir.getPath(name))
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil, fmt.Errorf("%w: %s is missing", ErrDamaged, name)
	case err != nil:
		return nil, err
	}
	return file, nil
}

// openVerified checks the whole body first, so that no byte of a damaged one is used.
func (dir bodyStore) openVerified(name string, expected storedBody) (io.ReadCloser, error) {
	reader, err := dir.open(name, expected)
	if err != nil {
		return nil, err
	}
	defer reader.Close()
	actual, err := copyBuffered(io.Discard, reader)
	if err != nil {
		return nil, err
	}
	if actual.Size != expected.Size || actual.CRC != expected.CRC {
		return nil, fmt.Errorf("%w: %s does not match its stored size and checksum", ErrDamaged, name)
	}
	return dir.open(name, expected)
}

// remove ignores errors, since the next Open removes orphans.
func (dir bodyStore) remove(name string) { _ = os.Remove(dir.getPath(name)) }

// listNames returns the body files, and ignores files with other suffixes.
func (dir bodyStore) listNames() (names []string, err error) {
	files, err := os.ReadDir(string(dir))
	for _, file := range files {
		if name := file.Name(); strings.HasSuffix(name, requestSuffix) || strings.HasSuffix(name, responseSuffix) {
			names = append(names, name)
		}
	}
	return names, err
}

// removeOrphans removes the files that a crash left without a record.
func (dir bodyStore) removeOrphans(isReferenced map[string]bool) error {
	names, err := dir.listNames()
	for _, name := range names {
		if !isReferenced[name] {
			dir.remove(name)
		}
	}
	return err
}

// requireEmpty prevents the bodies of a lost index from being removed as orphans.
func (dir bodyStore) requireEmpty() error {
	names, err := dir.listNames()
	if len(names) > 0 {
		return fmt.Errorf("the directory is %w: %s is missing or empty, but %s holds %d files", ErrDamaged, indexFile, bodiesDirectory, len(names))
	}
	return err
}

// makeDirectory is a durable os.MkdirAll.
func makeDirectory(path string) error {
	parent := filepath.Dir(path)
	if _, err := os.Stat(path); err == nil || parent == path {
		return err
	}
	if err := makeDirectory(parent); err != nil {
		return err
	}
	if err := os.MkdirAll(path, 0o700); err != nil {
		return err
	}
	return syncDirectory(parent)
}

// syncDirectory makes the directory's entries durable. Windows has no equivalent.
func syncDirectory(path string) error {
	if runtime.GOOS == "windows" {
		return nil
	}
	directory, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(directory.Sync(), directory.Close())
}
