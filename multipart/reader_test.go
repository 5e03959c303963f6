package multipart_test

import (
	"context"
	"io"
	"io/fs"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/fstest"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/multipart"
)

// countingFS holds one file, "a", and counts how often it is open.
type countingFS struct {
	fstest.MapFS
	beforeRead func()
	openCount  atomic.Int32
	overlapped atomic.Bool
}

func newCountingFS() *countingFS {
	return &countingFS{MapFS: fstest.MapFS{"a": {Data: generateRandomBytes(1000)}}, beforeRead: func() {}}
}

func (w *countingFS) Open(name string) (fs.File, error) {
	if w.openCount.Add(1) > 1 {
		w.overlapped.Store(true)
	}
	f, err := w.MapFS.Open(name)
	return &countingFile{File: f, fsys: w}, err
}

type countingFile struct {
	fs.File
	fsys  *countingFS
	calls int // unguarded, so that the race detector finds a Close during a Read
}

func (f *countingFile) Read(p []byte) (int, error) {
	f.fsys.beforeRead()
	f.calls++
	return f.File.Read(p)
}

func (f *countingFile) Close() error {
	f.calls++
	f.fsys.openCount.Add(-1)
	return f.File.Close()
}

// readInBackground reads r to its end, and delivers the error.
func readInBackground(r io.Reader) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := io.ReadAll(r)
		done <- err
	}()
	return done
}

func TestFilesAreOpenOneAtATimeAndOnlyWhileRead(t *testing.T) {
	files := newCountingFS()
	body := newBody(t, slices.Repeat([]multipart.Part{multipart.FS("file", files, "a")}, 10_000)...)
	req, err := body.NewRequest(t.Context(), http.MethodPost, "http://localhost/")
	require.NoError(t, err)
	for range 1000 {
		_, err := req.GetBody()
		require.NoError(t, err)
	}
	assert.Zero(t, files.openCount.Load(), "unread bodies hold no open file")

	_, err = io.Copy(io.Discard, openBody(t, body))
	require.NoError(t, err)
	assert.Zero(t, files.openCount.Load(), "a body read to EOF holds no open file")

	_, err = io.CopyN(io.Discard, req.Body, 500)
	require.NoError(t, err)
	assert.EqualValues(t, 1, files.openCount.Load())
	require.NoError(t, req.Body.Close())
	require.NoError(t, req.Body.Close())
	assert.Zero(t, files.openCount.Load())
	assert.False(t, files.overlapped.Load())
	_, err = req.Body.Read(make([]byte, 1))
	assert.ErrorIs(t, err, fs.ErrClosed)
}

func TestFailedReadClosesItsFile(t *testing.T) {
	files := newCountingFS()
	body := newBody(t, multipart.FS("file", files, "a"))
	files.beforeRead = func() { files.MapFS["a"].Data = generateRandomBytes(2000) }
	requireFailure(t, body, openBody(t, body), multipart.ErrChanged)
	assert.Zero(t, files.openCount.Load())
}

func TestCloseRacingWithReadClosesEverythingOnce(t *testing.T) {
	files := newCountingFS()
	file := multipart.FS("file", files, "a")
	for i := range 500 {
		stream := &closeCounter{Reader: strings.NewReader("text")}
		r := openBody(t, newBody(t, file, multipart.Reader("stream", stream), file))
		_, err := io.CopyN(io.Discard, r, int64(4*i))
		require.NoError(t, err)

		var wg sync.WaitGroup
		wg.Go(func() { _, _ = drainBody(r, make([]byte, 16)) })
		wg.Go(func() { r.Close() })
		wg.Go(func() { r.Close() })
		wg.Wait()
		require.Zero(t, files.openCount.Load())
		require.EqualValues(t, 1, stream.closes.Load())
	}
}

func TestCloseDoesNotWaitForABlockedFile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		files, unblock := newCountingFS(), make(chan struct{})
		files.beforeRead = func() { <-unblock }
		r := openBody(t, newBody(t, multipart.FS("file", files, "a")))
		done := readInBackground(r)
		synctest.Wait()

		require.NoError(t, r.Close())
		assert.EqualValues(t, 1, files.openCount.Load(), "the file is not closed under its Read")
		close(unblock)
		require.ErrorIs(t, <-done, fs.ErrClosed)
		assert.Zero(t, files.openCount.Load())
	})
}

func TestSourceThatOpensAfterCloseIsClosedUnread(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		blockedReader, _ := io.Pipe()
		content, unblock := &closeCounter{Reader: blockedReader}, make(chan struct{})
		r := openBody(t, newBody(t, multipart.Opener("file", -1, func() (io.ReadCloser, error) {
			<-unblock
			return content, nil
		})))
		done := readInBackground(r)
		synctest.Wait()

		require.NoError(t, r.Close())
		close(unblock)
		require.ErrorIs(t, <-done, fs.ErrClosed)
		assert.EqualValues(t, 1, content.closes.Load())
	})
}

// eofOnCloseReader blocks until it is closed, and then returns io.EOF.
type eofOnCloseReader chan struct{}

func (c eofOnCloseReader) Read([]byte) (int, error) { <-c; return 0, io.EOF }
func (c eofOnCloseReader) Close() error             { close(c); return nil }

func TestCloseUnblocksSourceAndIsNotReportedAsEOF(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var content io.ReadCloser = make(eofOnCloseReader)
		reopened := newBody(t, multipart.Opener("file", 4, func() (io.ReadCloser, error) { return content, nil }))
		for _, body := range []*multipart.Body{reopened, newBody(t, multipart.Reader("file", make(eofOnCloseReader)))} {
			r := openBody(t, body)
			done := readInBackground(r)
			synctest.Wait()
			require.NoError(t, r.Close())
			require.ErrorIs(t, <-done, fs.ErrClosed)
		}

		content = io.NopCloser(strings.NewReader("four"))
		assert.Contains(t, string(readAll(t, reopened)), "four")
	})
}

func TestAvailableBytesAreReturnedBeforeSourceBlocks(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		blockingReader := io.MultiReader(strings.NewReader("first"), make(eofOnCloseReader))
		r, buf := openBody(t, newBody(t, multipart.Reader("file", blockingReader))), make([]byte, 4096)
		for _, expected := range []string{"Content-Disposition", "first"} {
			n, err := r.Read(buf)
			require.NoError(t, err)
			assert.Contains(t, string(buf[:n]), expected)
		}
	})
}

func TestReaderPartIsSentOnce(t *testing.T) {
	stream := &closeCounter{Reader: strings.NewReader("text")}
	part, other := multipart.Reader("file", stream), multipart.Reader("other", strings.NewReader("more"))
	body := newBody(t, part)
	_, err := body.NewRequest(t.Context(), http.MethodPost, ":bad")
	require.Error(t, err)

	req, err := body.NewRequest(t.Context(), http.MethodPost, "http://localhost/")
	require.NoError(t, err, "a request that was not built consumes nothing")
	assert.Nil(t, req.GetBody)
	for _, consumedBody := range []*multipart.Body{body, body.WithProgress(nil), newBody(t, other, part)} {
		_, err = consumedBody.Open()
		require.ErrorIs(t, err, multipart.ErrConsumed)
	}
	assert.Len(t, encodeAndParse(t, other), 1, "a failed Open consumes nothing")

	require.NoError(t, req.Body.Close())
	assert.EqualValues(t, 1, stream.closes.Load(), "a source that was never reached is closed")
}

func TestProgressFollowsTheLatestAttempt(t *testing.T) {
	bytesBody := newBody(t, multipart.Bytes("file", generateRandomBytes(1000)))
	var reports []int64
	body := bytesBody.WithProgress(func(sent, total int64) {
		assert.Equal(t, bytesBody.Len(), total)
		reports = append(reports, sent)
	})
	first, second := openBody(t, body), openBody(t, body)
	for _, r := range []io.Reader{first, first, openBody(t, bytesBody), second, first, second} {
		_, err := r.Read(make([]byte, 100))
		require.NoError(t, err)
	}
	_, err := drainBody(second, make([]byte, 4096))
	require.NoError(t, err)
	assert.Equal(t, []int64{100, 200, 100, 200, body.Len()}, reports)
}

func TestConcurrentAttemptsAreIndependent(t *testing.T) {
	parts, _ := newMixedForm(t)
	reports := 0 // unguarded, so that the race detector sees calls that overlap
	body := newBody(t, parts...).WithProgress(func(_, _ int64) { reports++ })
	actual := make([][]byte, 8)
	var wg sync.WaitGroup
	for i := range actual {
		r := openBody(t, body)
		wg.Go(func() { actual[i], _ = io.ReadAll(r) })
	}
	wg.Wait()
	assert.Positive(t, reports)
	assert.Equal(t, slices.Repeat([][]byte{readAll(t, body)}, len(actual)), actual)
}

func TestCancellationCauseIsNotTreatedAsSourceError(t *testing.T) {
	for _, cause := range []error{io.EOF, multipart.ErrChanged} {
		synctest.Test(t, func(t *testing.T) {
			var content io.ReadCloser = make(eofOnCloseReader)
			body := newBody(t, multipart.Opener("file", -1, func() (io.ReadCloser, error) { return content, nil }))
			ctx, cancel := context.WithCancelCause(t.Context())
			req, err := body.NewRequest(ctx, http.MethodPost, "http://localhost/")
			require.NoError(t, err)
			cancel(cause)
			require.ErrorIs(t, <-readInBackground(req.Body), cause)

			content = io.NopCloser(strings.NewReader("four"))
			assert.Contains(t, string(readAll(t, body)), "four")
		})
	}
}
