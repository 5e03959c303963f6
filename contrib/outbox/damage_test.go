package outbox_test

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/outbox"
)

func editFile(path string, edit func([]byte) []byte) error {
	content, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	return os.WriteFile(path, edit(content), 0o600)
}

func newReplacer(old, replacement string) func([]byte) []byte {
	return func(content []byte) []byte { return bytes.ReplaceAll(content, []byte(old), []byte(replacement)) }
}

func TestDamagedEntryIsNotSentAndBlocksNoOther(t *testing.T) {
	for name, corrupt := range map[string]func(body, index string) error{
		"a missing body":   func(body, _ string) error { return os.Remove(body) },
		"a truncated body": func(body, _ string) error { return os.Truncate(body, 2) },
		"a changed body":   func(body, _ string) error { return editFile(body, newReplacer("10", "99")) },
		"a changed record": func(_, index string) error { return editFile(index, newReplacer("/alice", "/blice")) },
	} {
		runSynctest(t, name, func(t *testing.T) {
			r := newTestOutbox(t, outbox.Config{Concurrency: 1}, respondOK)
			r.enqueue(newPost(t, "before"))
			id := r.enqueue(newRequest(t, http.MethodPost, jobsURL+"/alice", strings.NewReader("pay 10")))
			r.enqueue(newPost(t, "after"))
			require.NoError(t, r.Close())
			require.NoError(t, corrupt(r.getBodyPath(id+".request"), filepath.Join(r.dir, "index.db")))
			r.reopen()
			r.runFor(week)

			assert.Len(t, r.sent.snapshot(), 2)
			assert.Len(t, r.handled.snapshot(), 2)
			require.Len(t, r.listEntries(), 1)
			assert.Equal(t, outbox.Dead, r.getEntry(id).State)
			assert.Equal(t, "damaged", r.getEntry(id).Failure)
			require.Len(t, r.failures.snapshot(), 1)
			require.ErrorIs(t, r.failures.snapshot()[0], outbox.ErrDamaged)
			_, err := r.Body(id)
			require.ErrorIs(t, err, outbox.ErrDamaged)
			if name != "a missing body" {
				assert.FileExists(t, r.getBodyPath(id+".request"), "the body is kept for the operator")
			}

			require.NoError(t, r.Delete(id))
			r.assertEmpty()
		})
	}
}

func TestDamagedResponseIsNeitherHandledNorRefetched(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var calls eventRecorder[bool]
		r := newTestOutbox(t, outbox.Config{Handle: func(context.Context, outbox.Entry, *http.Response) error {
			calls.add(true)
			return errors.New("later")
		}}, respondWith(200, strings.Repeat("text", 1000)))
		id := r.enqueue(newPost(t, "audio"))
		r.runFor(0)
		require.NoError(t, editFile(r.getBodyPath(id+".response"), newReplacer("x", "s")))
		r.runFor(time.Hour)

		assert.Equal(t, outbox.Dead, r.getEntry(id).State)
		assert.Len(t, calls.snapshot(), 1)
		assert.Len(t, r.sent.snapshot(), 1)
	})
}

func TestDamagedIndexFailsOpenAndKeepsBodies(t *testing.T) {
	metaPages := 2 * os.Getpagesize()
	for name, corrupt := range map[string]func([]byte) []byte{
		"emptied":     func([]byte) []byte { return nil },
		"overwritten": func(b []byte) []byte { return bytes.Repeat([]byte("x"), len(b)) },
		"truncated":   func(b []byte) []byte { return b[:metaPages] },
		"zeroed pages": func(b []byte) []byte {
			clear(b[metaPages:])
			return b
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newTestOutbox(t, outbox.Config{})
			id := r.enqueue(newPost(t, "audio"))
			require.NoError(t, r.Close())
			require.NoError(t, editFile(filepath.Join(r.dir, "index.db"), corrupt))
			for range 2 {
				_, err := outbox.Open(r.dir, outbox.Config{})
				require.ErrorContains(t, err, "index.db")
				require.ErrorIs(t, err, outbox.ErrDamaged)
			}
			assert.FileExists(t, r.getBodyPath(id+".request"))
		})
	}
}

func TestOpenRemovesOnlyOrphanedBodies(t *testing.T) {
	r := newTestOutbox(t, outbox.Config{})
	id := r.enqueue(newPost(t, "audio"))
	for _, name := range []string{"0123.request", id + ".response", "notes.txt"} {
		require.NoError(t, os.WriteFile(r.getBodyPath(name), []byte("half"), 0o600))
	}
	_, err := outbox.Open(r.dir, outbox.Config{})
	require.ErrorIs(t, err, outbox.ErrLocked)
	require.FileExists(t, r.getBodyPath("0123.request"), "the holder of the lock may be writing it")

	r.reopen()
	remainingFiles, err := filepath.Glob(r.getBodyPath("*"))
	require.NoError(t, err)
	assert.Equal(t, []string{r.getBodyPath(id + ".request"), r.getBodyPath("notes.txt")}, remainingFiles)
}

func TestIndexKeyOutOfOrderIsDamagedAndReleasesLock(t *testing.T) {
	for name, entryCount := range map[string]int{"inline bucket": 2, "leaf page": 8, "branch page": 80} {
		t.Run(name, func(t *testing.T) {
			r := newTestOutbox(t, outbox.Config{})
			for range entryCount {
				r.enqueue(newPost(t, ""))
			}
			id, path := r.listEntries()[0].ID, filepath.Join(r.dir, "index.db")
			require.NoError(t, r.Close())
			original := must(os.ReadFile(path))
			require.NoError(t, editFile(path, newReplacer(id, "f"+id[1:])))
			for range 2 {
				_, err := outbox.Open(r.dir, outbox.Config{})
				require.ErrorIs(t, err, outbox.ErrDamaged)
			}

			require.NoError(t, os.WriteFile(path, original, 0o600))
			r.reopen()
			assert.Len(t, r.listEntries(), entryCount)
		})
	}
}

var corruptionStride = flag.Int("outbox.stride", 5, "the distance between corrupted offsets in an index page; 1 tests every offset")

func TestCorruptPageStructureNeverPanicsOrLeaksLock(t *testing.T) {
	const pageSize, corruptedBytesPerPage = 4096, 128 // covers the header, the first elements and the inline bucket
	original := must(os.ReadFile(filepath.Join("testdata", "v1-backlog", "index.db")))
	dir := t.TempDir()
	path := filepath.Join(dir, "index.db")
	require.NoError(t, os.WriteFile(path, original, 0o600))
	file := must(os.OpenFile(path, os.O_WRONLY, 0))
	defer func() { assert.NoError(t, file.Close()) }()

	damagedCount := 0
	for page := 2 * pageSize; page < len(original) && original[page] != 0; page += pageSize {
		// The first offset differs between pages, so that together they cover every field.
		for offset := page + page/pageSize%*corruptionStride; offset < page+corruptedBytesPerPage; offset += *corruptionStride {
			must(file.WriteAt([]byte{original[offset] ^ 1<<(offset%3)}, int64(offset)))
			if box, err := outbox.Open(dir, outbox.Config{}); err == nil {
				require.NoError(t, box.Close())
			} else {
				require.ErrorIs(t, err, outbox.ErrDamaged, "offset %d", offset)
				damagedCount++
			}
			must(file.WriteAt(original[offset:offset+1], int64(offset)))
		}
	}
	assert.Greater(t, damagedCount, 100)
}
