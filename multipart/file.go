package multipart

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"time"
)

// A fileVersion is the metadata of a file at the time of New.
type fileVersion struct {
	fsys     fs.FS
	path     string
	size     int64
	modTime  time.Time
	identity fs.FileInfo // nil if the file system has no file identity
}

func newFileSource(fsys fs.FS, path string) (*source, error) {
	// Stat comes before Open, which blocks on a named pipe.
	info, err := fs.Stat(fsys, path)
	if err != nil {
		return nil, err
	}
	if info.IsDir() {
		return nil, fmt.Errorf("%q is a directory", path)
	}
	if !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%q is not a regular file; send a pipe or a device with Reader", path)
	}
	// Only Open verifies read permission.
	f, err := fsys.Open(path)
	if err != nil {
		return nil, err
	}
	if err := f.Close(); err != nil {
		return nil, err
	}

	v := &fileVersion{fsys: fsys, path: path, size: info.Size(), modTime: info.ModTime()}
	// On Windows this call also loads the identity, which must happen now.
	if os.SameFile(info, info) {
		v.identity = info
	}
	return &source{size: v.size, open: v.open, file: v}, nil
}

func (v *fileVersion) open() (io.ReadCloser, error) {
	if err := v.checkUnchanged(); err != nil {
		return nil, err
	}
	return v.fsys.Open(v.path)
}

// checkUnchanged returns an error unless path still resolves to this version.
func (v *fileVersion) checkUnchanged() error {
	info, err := fs.Stat(v.fsys, v.path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%w: %w", ErrChanged, err)
	case err != nil:
		return err
	case !info.Mode().IsRegular(), v.identity != nil && !os.SameFile(v.identity, info):
		return fmt.Errorf("%w: %q was replaced", ErrChanged, v.path)
	case info.Size() != v.size:
		return fmt.Errorf("%w: %q had %d bytes and now has %d", ErrChanged, v.path, v.size, info.Size())
	case !info.ModTime().Equal(v.modTime):
		return fmt.Errorf("%w: %q was modified", ErrChanged, v.path)
	}
	return nil
}

// osFS takes paths as package os does; os.DirFS rejects absolute ones and "..".
type osFS struct{}

func (osFS) Open(path string) (fs.File, error)     { return os.Open(path) }
func (osFS) Stat(path string) (fs.FileInfo, error) { return os.Stat(path) }
