package multipart

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"net/textproto"
	"path/filepath"
)

// A Part describes one entry of a form. It is an immutable value: creating one does no I/O, and
// [New] validates it.
//
// Every part but a [Field] is sent as a file. Its file name is the last element
// of its path, or the part's name if it has no path, and its content type
// follows from the file name's extension.
type Part struct {
	name      string
	value     string
	newSource func() (*source, error) // nil for a field
	// Nil until one is set, which keeps fields small: forms hold thousands.
	customOptions *options
}

type options struct {
	filename    string
	contentType string
	headers     map[string]string
}

func (p Part) getOptions() options {
	switch {
	case p.customOptions != nil:
		return *p.customOptions
	case p.newSource != nil:
		return options{filename: p.name}
	}
	return options{}
}

// Field returns a text field. The value is sent exactly as given.
func Field(name, value string) Part {
	return Part{name: name, value: value}
}

// File returns a part that streams the regular file at path. The file must not change after [New],
// or reading fails with [ErrChanged].
func File(name, path string) Part {
	return newFilePart(name, func() (*source, error) {
		return newFileSource(osFS{}, path)
	}).WithFilename(filepath.Base(path))
}

// FS is like [File] for a file in fsys, such as an embed.FS or a zip archive.
func FS(name string, fsys fs.FS, path string) Part {
	return newFilePart(name, func() (*source, error) {
		if fsys == nil {
			return nil, errors.New("the file system is nil")
		}
		return newFileSource(fsys, path)
	}).WithFilename(filepath.Base(path))
}

// Bytes returns a part that sends data, which is not copied and must not be
// modified while the form is in use.
func Bytes(name string, data []byte) Part {
	return newFilePart(name, func() (*source, error) {
		return &source{size: int64(len(data)), open: func() (io.ReadCloser, error) {
			content := new(bytesContent)
			content.Reset(data)
			return content, nil
		}}, nil
	})
}

type bytesContent struct{ bytes.Reader }

func (*bytesContent) Close() error { return nil }

// ReaderAt returns a part that sends the first size bytes of r, and never
// closes it. Reading fails with [ErrChanged] if r has fewer, or if they differ
// from one attempt to the next.
func ReaderAt(name string, r io.ReaderAt, size int64) Part {
	return newFilePart(name, func() (*source, error) {
		if r == nil {
			return nil, errNilReader
		}
		if size < 0 {
			return nil, fmt.Errorf("size %d is negative", size)
		}
		return &source{size: size, open: func() (io.ReadCloser, error) {
			return io.NopCloser(io.NewSectionReader(r, 0, size)), nil
		}}, nil
	})
}

// Opener returns a part that calls open once in each attempt that reaches it.
// The size is the exact length of the content, or -1 if that is unknown. Reading
// fails with [ErrChanged] if the content has another length, or differs from one
// attempt to the next.
//
// As with any request body, the reader's Close may be called during a Read, and
// should unblock it. An error from Close at the end of the content fails the form.
func Opener(name string, size int64, open func() (io.ReadCloser, error)) Part {
	return newFilePart(name, func() (*source, error) {
		if open == nil {
			return nil, errors.New("the open function is nil")
		}
		if size < unknownSize {
			return nil, fmt.Errorf("size %d is negative; -1 means unknown", size)
		}
		return &source{size: size, open: open, mayBlock: true}, nil
	})
}

// Reader returns a part that streams r to its end, once. A form with such a
// part has no known length and cannot be sent again.
//
// If r is an [io.Closer], it is closed as an [Opener]'s reader is, and also when
// the form's reader is closed before reaching it. Until [Body.Open] or
// [Body.NewRequest] succeeds, the caller is responsible for closing r.
func Reader(name string, r io.Reader) Part {
	oneShotReader := &oneShot{Reader: r}
	return newFilePart(name, func() (*source, error) {
		if r == nil {
			return nil, errNilReader
		}
		open := func() (io.ReadCloser, error) { return oneShotReader, nil }
		return &source{size: unknownSize, open: open, mayBlock: true, oneShot: oneShotReader}, nil
	})
}

var errNilReader = errors.New("the reader is nil")

func newFilePart(name string, newSource func() (*source, error)) Part {
	return Part{name: name, newSource: newSource}
}

// WithFilename returns a copy of p with the given file name. An empty one sends
// none, so that servers parse the part as a field.
func (p Part) WithFilename(name string) Part {
	o := p.getOptions()
	o.filename = name
	p.customOptions = &o
	return p
}

// WithContentType returns a copy of p with the given media type, instead of the one that its file
// name implies.
func (p Part) WithContentType(contentType string) Part {
	o := p.getOptions()
	o.contentType = contentType
	p.customOptions = &o
	return p
}

// WithHeader returns a copy of p with a header set, replacing any earlier value.
// Content-Disposition cannot be set: it comes from the name and the file name.
func (p Part) WithHeader(key, value string) Part {
	key = textproto.CanonicalMIMEHeaderKey(key)
	if key == "Content-Type" {
		return p.WithContentType(value)
	}
	o := p.getOptions()
	headers := make(map[string]string, len(o.headers)+1)
	maps.Copy(headers, o.headers)
	headers[key] = value
	o.headers = headers
	p.customOptions = &o
	return p
}
