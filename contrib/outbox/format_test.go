package outbox_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	bolt "go.etcd.io/bbolt"

	"github.com/holdfast/holdfast/contrib/outbox"
)

var newFixture = flag.String("outbox.fixture", "", "output directory for a fixture of the current format; existing fixtures are never rewritten")

var longResponse = strings.Repeat("long ", 500)

// writeFixture stores an entry of each kind. It runs in synctest, whose clock always starts at the same time.
func writeFixture(t *testing.T) string {
	r := newTestOutbox(t, outbox.Config{
		OrderKey:    func(*http.Request) string { return "" },
		Concurrency: 1, Query: []string{"lang"}, KeyHeaders: []string{"X-Job"},
		Handle: func(context.Context, outbox.Entry, *http.Response) error { return errors.New("later") },
	}, dropResponse, dropResponse, dropResponse, respondWith(422, ""), respondWith(200, "short", "Content-Type", "text/plain"), respondWith(201, longResponse), respondWith(429, "", "Retry-After", "600"))
	r.enqueue(newPost(t, "keyed", "X-Job", "7"))
	r.enqueue(newRequest(t, http.MethodDelete, jobsURL, nil))
	for _, body := range []string{"parked", "dead", "answered", "answered at length", "told to wait"} {
		r.runFor(0)
		r.reopen() // resets the origin's backoff
		r.enqueue(newPost(t, body))
	}
	r.runFor(0)
	requireStored(t, newFallbackClient(t, r.Outbox, refuseConnection, dropResponse), newKeyedPost(t, "key spent"))
	unsentRequest := newRequest(t, http.MethodPost, jobsURL+"?lang=de", strings.NewReader("fresh"), "Content-Type", "audio/wav")
	unsentRequest.Host = "virtual.test"
	r.enqueue(unsentRequest)
	require.NoError(t, r.Close())
	return r.dir
}

func TestFixturesAreReadAndDelivered(t *testing.T) {
	for name, getDirectory := range map[string]func(*testing.T) string{
		"version 1":                func(*testing.T) string { return filepath.Join("testdata", "v1") },
		"version 1, first release": func(*testing.T) string { return filepath.Join("testdata", "v1-released") },
		"current writer":           writeFixture,
	} {
		runSynctest(t, name, func(t *testing.T) {
			r := newTestOutbox(t, outbox.Config{}, respondOK)
			r.dir = t.TempDir()
			require.NoError(t, os.CopyFS(r.dir, os.DirFS(getDirectory(t))))
			r.reopen()

			var states []outbox.State
			for _, entry := range r.listEntries() {
				states = append(states, entry.State)
			}
			require.Equal(t, []outbox.State{"pending", "pending", "parked", "dead", "answered", "answered", "pending", "parked", "pending"}, states)
			assert.Equal(t, "status 422", r.listEntries()[3].Failure)
			assert.Equal(t, 1, r.listEntries()[3].Attempts)
			assert.True(t, r.listEntries()[2].OutcomeUnknown)
			assert.True(t, r.listEntries()[7].KeySpent)

			r.runFor(time.Minute)
			sent := map[string]*http.Request{}
			for _, d := range r.sent.snapshot() {
				sent[d.body] = d.req
			}
			require.Len(t, sent, 3)
			assert.Equal(t, "7", sent["keyed"].Header.Get("X-Job"))
			assert.Equal(t, http.MethodDelete, sent[""].Method)
			assert.Equal(t, jobsURL+"?lang=de", sent["fresh"].URL.String())
			assert.Equal(t, "virtual.test", sent["fresh"].Host)
			assert.ElementsMatch(t, []string{"done", "done", "done", "short", longResponse}, r.handled.snapshot())
			r.runFor(time.Hour)
			assert.Len(t, r.listEntries(), 3)
		})
	}
}

func TestWriteFixture(t *testing.T) {
	if *newFixture == "" {
		t.Skip("needs -outbox.fixture")
	}
	synctest.Test(t, func(t *testing.T) { require.NoError(t, os.CopyFS(*newFixture, os.DirFS(writeFixture(t)))) })
}

func TestUnknownFormatVersionIsRejectedUnmodified(t *testing.T) {
	r := newTestOutbox(t, outbox.Config{})
	r.enqueue(newPost(t, "audio"))
	require.NoError(t, r.Close())
	db, err := bolt.Open(filepath.Join(r.dir, "index.db"), 0, &bolt.Options{NoFreelistSync: true})
	require.NoError(t, err)
	require.NoError(t, db.Update(func(tx *bolt.Tx) error { return tx.Bucket([]byte("meta")).Put([]byte("version"), []byte("2")) }))
	require.NoError(t, db.Close())
	before := r.readAllFiles()

	_, err = outbox.Open(r.dir, outbox.Config{})
	require.ErrorContains(t, err, `format version "2", and this release reads only version 1`)
	assert.Equal(t, before, r.readAllFiles())
}

// The first release wrote this fixture: a POST that got 401, then a PUT and later a DELETE
// for each of 30 URLs, all with refused connections and unrelated due times.
func TestVersion1BacklogIsDeliveredInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{}, respondOK)
		r.dir = t.TempDir()
		require.NoError(t, os.CopyFS(r.dir, os.DirFS(filepath.Join("testdata", "v1-backlog"))))
		time.Sleep(time.Hour) // the time at which the fixture was closed
		r.reopen()
		require.Len(t, r.listEntries(), 61)
		require.NoError(t, r.Retry(r.listEntries()[0].ID))
		r.runFor(5 * time.Minute)

		r.assertEmpty()
		methodsByPath := map[string][]string{}
		for _, sent := range r.sent.snapshot() {
			methodsByPath[sent.req.URL.Path] = append(methodsByPath[sent.req.URL.Path], sent.req.Method)
		}
		for i := range 30 {
			assert.Equal(t, []string{http.MethodPut, http.MethodDelete}, methodsByPath[fmt.Sprint("/documents/", i)])
		}
	})
}
