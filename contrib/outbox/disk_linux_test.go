package outbox_test

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/outbox"
)

var smallDisk = flag.String("outbox.disk", "", "a file system of 16 to 64 MiB to fill, instead of using RLIMIT_FSIZE")

// fillDisk leaves freeBytes writable until freeSpace runs.
func fillDisk(t *testing.T, freeBytes int64) (freeSpace func(), fullErr error) {
	if *smallDisk == "" {
		var before syscall.Rlimit
		require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &before))
		require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: uint64(freeBytes), Max: before.Max}))
		return func() { assert.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &before)) }, syscall.EFBIG
	}
	fillerFile := must(os.Create(filepath.Join(t.TempDir(), "filler")))
	defer fillerFile.Close() //nolint:errcheck // its content does not matter
	size, err := io.CopyN(fillerFile, zeroReader{}, 64<<20)
	require.ErrorIs(t, err, syscall.ENOSPC)
	require.NoError(t, fillerFile.Truncate(size-freeBytes))
	return func() { assert.NoError(t, os.Remove(fillerFile.Name())) }, syscall.ENOSPC
}

// removeReserve leaves the outbox no space to release when a write fails.
func (r *testOutbox) removeReserve() { assert.NoError(r.t, os.Remove(filepath.Join(r.dir, "reserve"))) }

func TestFullDisk(t *testing.T) {
	const subprocessVariable = "HOLDFAST_OUTBOX_SUBPROCESS"
	switch {
	case *smallDisk != "":
		t.Setenv("TMPDIR", *smallDisk)
	case os.Getenv(subprocessVariable) == "": // the limit would also apply to the files of go test
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), subprocessVariable+"=1", "GORACE=atexit_sleep_ms=0")
		output, err := child.CombinedOutput()
		require.NoError(t, err, "%s", output)
		return
	}
	largeHeader := []string{"Accept", strings.Repeat("x", 60_000)} // needs pages that the index does not have yet

	for name, req := range map[string]*http.Request{"the body": newPost(t, strings.Repeat("x", 1<<20)), "the record": newPost(t, "audio", largeHeader...)} {
		t.Run("no space for "+name, func(t *testing.T) {
			r := newTestOutbox(t, outbox.Config{}, respondOK)
			r.enqueue(newPost(t, "before"))
			freeSpace, fullErr := fillDisk(t, 8<<10)
			_, err := r.Enqueue(req)
			freeSpace()
			require.ErrorContains(t, err, fullErr.Error())
			assert.Equal(t, outbox.Usage{Entries: 1, Bytes: 6}, r.Usage())

			r.enqueue(newPost(t, "after"))
			r.drain()
			assert.Len(t, r.sent.snapshot(), 2)
			r.assertEmpty()
		})
	}

	t.Run("no space for a new index", func(t *testing.T) {
		dir := t.TempDir()
		freeSpace, fullErr := fillDisk(t, 8<<10)
		_, err := outbox.Open(dir, outbox.Config{})
		freeSpace()
		require.ErrorIs(t, err, fullErr)
		box, err := outbox.Open(dir, outbox.Config{})
		require.NoError(t, err)
		assert.NoError(t, box.Close())
	})

	runSynctest(t, "delivery waits for its checkpoint", func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{}, respondOK)
		r.enqueue(newPost(t, "audio", largeHeader...))
		r.removeReserve()
		freeSpace, fullErr := fillDisk(t, 0)
		defer r.start()()
		time.Sleep(time.Minute)
		synctest.Wait()
		freeSpace()
		assert.Empty(t, r.sent.snapshot())
		require.ErrorContains(t, r.failures.snapshot()[0], fullErr.Error())

		time.Sleep(time.Minute)
		assert.Equal(t, []string{"done"}, r.handled.snapshot())
	})

	runSynctest(t, "inline response is not lost", func(t *testing.T) {
		freeSpaceFuncs := make(chan func(), 1)
		var r *testOutbox
		r = newTestOutbox(t, outbox.Config{}, func(req *http.Request) (*http.Response, error) {
			r.removeReserve()
			freeSpace, _ := fillDisk(t, 0)
			freeSpaceFuncs <- freeSpace
			return respondWith(200, "done", largeHeader...)(req)
		})
		r.enqueue(newPost(t, "audio"))
		defer r.start()()
		time.Sleep(time.Minute)
		synctest.Wait()
		(<-freeSpaceFuncs)()
		assert.Empty(t, r.handled.snapshot())

		time.Sleep(time.Minute)
		assert.Equal(t, []string{"done"}, r.handled.snapshot())
		assert.Len(t, r.sent.snapshot(), 1)
	})

	t.Run("sending pauses while a response cannot be written", func(t *testing.T) {
		forEachProtocol(t, func(t *testing.T, serve func(http.HandlerFunc) http.RoundTripper) {
			expectedBody := strings.Repeat("0123456789", 150_000)
			var requestCount, handledCount atomic.Int64
			r := newTestOutbox(t, outbox.Config{
				Timeout: time.Minute, // the connection closes during the wait
				Transport: serve(func(w http.ResponseWriter, _ *http.Request) {
					requestCount.Add(1)
					_, _ = io.WriteString(w, expectedBody)
				}),
				Handle: func(_ context.Context, _ outbox.Entry, resp *http.Response) error {
					if readAll(t, resp.Body) == expectedBody {
						handledCount.Add(1)
					}
					return nil
				},
			})
			r.enqueueMany(10, http.MethodPost, "https://primary.test/jobs")
			freeSpace, fullErr := fillDisk(t, 256<<10)
			defer r.start()()
			synctest.Sleep(10 * time.Minute)
			freeSpace()
			assert.LessOrEqual(t, requestCount.Load(), int64(4))
			require.ErrorContains(t, r.failures.snapshot()[0], fullErr.Error())

			synctest.Sleep(time.Minute)
			assert.EqualValues(t, 10, requestCount.Load())
			assert.EqualValues(t, 10, handledCount.Load())
			r.assertEmpty()
		})
	})

	runSynctest(t, "nothing is sent without the reserve", func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{}, respondOK)
		r.enqueueMany(10, http.MethodPost, jobsURL)
		r.removeReserve()
		r.reopen()
		freeSpace, fullErr := fillDisk(t, 256<<10)
		defer r.start()()
		synctest.Sleep(10 * time.Minute)
		freeSpace()
		assert.Empty(t, r.sent.snapshot())
		require.ErrorContains(t, r.failures.snapshot()[0], fullErr.Error())

		synctest.Sleep(time.Minute)
		assert.Len(t, r.handled.snapshot(), 10)
	})

	runSynctest(t, "a backlog that filled the disk drains", func(t *testing.T) {
		if *smallDisk == "" {
			t.Skip("needs -outbox.disk")
		}
		r := newTestOutbox(t, outbox.Config{}, respondWith(200, strings.Repeat("x", 100_000)))
		r.enqueue(newPost(t, "audio"))
		freeSpace, fullErr := fillDisk(t, 512<<10)
		defer freeSpace()
		var err error
		for i := 0; err == nil; i++ {
			_, err = r.Enqueue(newRequest(t, http.MethodPost, fmt.Sprint(jobsURL, "/", i), strings.NewReader("audio")))
		}
		require.ErrorContains(t, err, fullErr.Error())
		require.NoError(t, r.Delete(r.listEntries()[0].ID))
		entryCount := r.Usage().Entries
		r.runFor(time.Hour)
		assert.Len(t, r.sent.snapshot(), entryCount)
		assert.Len(t, r.handled.snapshot(), entryCount)
	})
}
