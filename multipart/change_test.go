package multipart_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/multipart"
)

// requireFailure reads until an error, which must precede the part's closing boundary.
func requireFailure(t *testing.T, body *multipart.Body, r io.Reader, expected error) {
	t.Helper()
	rest, err := io.ReadAll(r)
	require.ErrorIs(t, err, expected)
	require.ErrorContains(t, err, `part "file"`)
	require.NotContains(t, string(rest), "\r\n--"+getBoundary(t, body))
	_, repeatedErr := r.Read(make([]byte, 1))
	require.Equal(t, err, repeatedErr)
}

// Each change alters one attribute, so that only one check can detect it.
var fileChanges = map[string]func(path string, modTime time.Time) error{
	"removed": func(path string, _ time.Time) error { return os.Remove(path) },
	"touched": func(path string, modTime time.Time) error {
		return os.Chtimes(path, modTime, modTime.Add(time.Minute))
	},
	"shorter": func(path string, modTime time.Time) error {
		return errors.Join(os.Truncate(path, 5000), os.Chtimes(path, modTime, modTime))
	},
	"longer": func(path string, modTime time.Time) error {
		return errors.Join(os.Truncate(path, 10_001), os.Chtimes(path, modTime, modTime))
	},
	"replaced": func(path string, modTime time.Time) error {
		other := path + ".new"
		return errors.Join(os.WriteFile(other, make([]byte, 10_000), 0o600),
			os.Chtimes(other, modTime, modTime), os.Rename(other, path))
	},
}

func newFileForm(t *testing.T) (body *multipart.Body, path string, modTime time.Time) {
	path = writeFile(t, "a.wav", generateRandomBytes(10_000))
	info, err := os.Stat(path)
	require.NoError(t, err)
	return newBody(t, multipart.File("file", path)), path, info.ModTime()
}

func TestFileChangedBeforeTheReadSendsNoneOfIt(t *testing.T) {
	for name, change := range fileChanges {
		t.Run(name, func(t *testing.T) {
			body, path, modTime := newFileForm(t)
			require.NoError(t, change(path, modTime))
			sent, err := io.ReadAll(openBody(t, body))
			require.ErrorIs(t, err, multipart.ErrChanged)
			assert.True(t, bytes.HasSuffix(sent, []byte("\r\n\r\n")), "only the part's headers are sent")
		})
	}
}

func TestFileChangedDuringTheReadFailsBeforeTheBoundary(t *testing.T) {
	for name, change := range fileChanges {
		t.Run(name, func(t *testing.T) {
			body, path, modTime := newFileForm(t)
			r := openBody(t, body)
			_, err := io.CopyN(io.Discard, r, 1000)
			require.NoError(t, err)
			if err := change(path, modTime); err != nil && os.PathSeparator == '\\' {
				t.Skip("Windows protects an open file from this change")
			}
			requireFailure(t, body, r, multipart.ErrChanged)
		})
	}
}

func TestFileRewrittenWithSameModTimeFailsPermanently(t *testing.T) {
	body, path, modTime := newFileForm(t)
	readAll(t, body)
	for _, data := range [][]byte{make([]byte, 10_000), generateRandomBytes(10_000)} { // the second restores it
		require.NoError(t, os.WriteFile(path, data, 0o600))
		require.NoError(t, os.Chtimes(path, modTime, modTime))
		requireFailure(t, body, openBody(t, body), multipart.ErrChanged)
	}
}

func TestSourceOfTheWrongLengthFails(t *testing.T) {
	newReader := func() io.Reader { return strings.NewReader("four") }
	for name, part := range map[string]multipart.Part{
		"shorter":           newOpenerPart(5, newReader),
		"longer":            newOpenerPart(3, newReader),
		"longer than empty": newOpenerPart(0, newReader),
		"longer, bytewise":  newOpenerPart(3, func() io.Reader { return iotest.OneByteReader(newReader()) }),
		"short ReaderAt":    multipart.ReaderAt("file", strings.NewReader("four"), 5),
	} {
		t.Run(name, func(t *testing.T) {
			body := newBody(t, part)
			requireFailure(t, body, openBody(t, body), multipart.ErrChanged)
		})
	}
}

func TestSourceThatDiffersBetweenAttemptsFails(t *testing.T) {
	data := []byte("four")
	newReader := func() io.Reader { return bytes.NewReader(data) }
	for name, part := range map[string]multipart.Part{
		"Bytes":        multipart.Bytes("file", data),
		"ReaderAt":     multipart.ReaderAt("file", bytes.NewReader(data), 4),
		"Opener":       newOpenerPart(4, newReader),
		"unknown size": newOpenerPart(-1, newReader),
	} {
		t.Run(name, func(t *testing.T) {
			body := newBody(t, part)
			readAll(t, body)
			data[0]++
			requireFailure(t, body, openBody(t, body), multipart.ErrChanged)
		})
	}
}

func TestSourceErrorFailsOnlyThatAttempt(t *testing.T) {
	sourceErr, wrappedEOF := errors.New("broken"), fmt.Errorf("truncated: %w", io.EOF)
	emptyReader := readFunc(func([]byte) (int, error) { return 0, nil })
	for name, tc := range map[string]struct {
		content           io.ReadCloser
		openErr, expected error
	}{
		"open":        {nil, sourceErr, sourceErr},
		"read":        {io.NopCloser(iotest.ErrReader(sourceErr)), nil, sourceErr},
		"wrapped EOF": {io.NopCloser(iotest.ErrReader(wrappedEOF)), nil, wrappedEOF},
		"close":       {&closeCounter{Reader: strings.NewReader("fo"), err: sourceErr}, nil, sourceErr},
		"no progress": {io.NopCloser(emptyReader), nil, io.ErrNoProgress},
	} {
		t.Run(name, func(t *testing.T) {
			content, err := tc.content, tc.openErr
			body := newBody(t, multipart.Opener("file", -1, func() (io.ReadCloser, error) { return content, err }))
			requireFailure(t, body, openBody(t, body), tc.expected)

			content, err = io.NopCloser(strings.NewReader("four")), nil
			assert.Contains(t, string(readAll(t, body)), "four")
		})
	}
}
