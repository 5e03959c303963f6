package outbox_test

import (
	"context"
	"errors"
	"log"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/outbox"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestDeadLetterCanBeInspectedAndRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{}, respondWith(422, "invalid audio"), respondOK)
		created := time.Now()
		id := r.enqueue(newKeyedPost(t, "audio"))
		r.runFor(week)

		entry := r.getEntry(id)
		assert.WithinDuration(t, created, entry.Created, 0)
		assert.Equal(t, outbox.Entry{
			ID: id, State: outbox.Dead, Created: entry.Created, Method: http.MethodPost, URL: jobsURL,
			Header: http.Header{"Idempotency-Key": {"key-1"}}, Size: 5, Key: "key-1", Attempts: 1, Failure: "status 422",
		}, entry)
		body, err := r.Body(id)
		require.NoError(t, err)
		assert.Equal(t, "audio", readAll(t, body))
		var status *roundtripper.StatusError
		require.ErrorAs(t, r.failures.snapshot()[0], &status)
		assert.Equal(t, "invalid audio", string(status.Body))

		require.NoError(t, r.Retry(id))
		r.runFor(0)
		r.assertEmpty()
	})
}

func TestDefaultOnFailureLogsEveryFailure(t *testing.T) {
	var logged strings.Builder
	defer log.SetOutput(log.Writer())
	log.SetOutput(&logged)
	synctest.Test(t, func(t *testing.T) {
		secretError := func(*http.Request) (*http.Response, error) { return nil, errors.New("Post /?key=s3cret: failed") }
		r := newTestOutbox(t, outbox.Config{MaxEntries: 1}, secretError, respondWith(422, "s3cret"))
		r.config.OnFailure = nil
		r.reopen()
		r.enqueue(newKeyedPost(t, "audio"))
		r.runFor(time.Minute)
		_, err := r.Route().Respond(newPost(t, "audio"))
		require.ErrorIs(t, err, outbox.ErrFull)
	})
	assert.Regexp(t, `INFO .*retried.*\n.*ERROR .*state=dead failure="status 422".*\n.*ERROR .*Config.MaxEntries`, logged.String())
	assert.NotContains(t, logged.String(), "s3cret")
}

func TestUnknownOutcomeRequiresResend(t *testing.T) {
	for name, first := range map[string]transportFunc{"parked": dropResponse, "dead with unknown outcome": respondWith(302, "")} {
		runSynctest(t, name, func(t *testing.T) {
			r := newTestOutbox(t, outbox.Config{}, first, respondOK)
			id := r.enqueue(newPost(t, "audio"))
			r.runFor(week)
			require.ErrorIs(t, r.Retry(id), policies.ErrOutcomeUnknown)
			r.runFor(week)
			assert.Len(t, r.sent.snapshot(), 1)

			require.NoError(t, r.Resend(id))
			r.runFor(0)
			assert.Equal(t, []string{"done"}, r.handled.snapshot())
		})
	}
}

func TestResendDiscardsStoredResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{Handle: func(context.Context, outbox.Entry, *http.Response) error {
			return errors.New("not a transcript")
		}}, respondWith(200, strings.Repeat("<html>", 1000)))
		id := r.enqueue(newPost(t, "audio"))
		r.runFor(0)
		require.FileExists(t, r.getBodyPath(id+".response"))

		require.NoError(t, r.Resend(id))
		assert.NoFileExists(t, r.getBodyPath(id+".response"))
		assert.Equal(t, outbox.Usage{Entries: 1, Bytes: 5}, r.Usage())
		r.runFor(0)
		assert.Len(t, r.sent.snapshot(), 2)
	})
}

func TestOnlyInactiveEntryCanBeModified(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{Concurrency: 1}, delayResponse(time.Second, respondOK))
		active, waiting := r.enqueue(newPost(t, "first")), r.enqueue(newPost(t, "second"))
		defer r.start()()
		synctest.Wait()

		assert.Equal(t, outbox.Active, r.getEntry(active).State)
		require.NoError(t, r.Delete(waiting))
		for _, operation := range []func(string) error{r.Retry, r.Resend, r.Delete} {
			require.ErrorIs(t, operation(active), outbox.ErrBusy)
			require.ErrorIs(t, operation(waiting), outbox.ErrNotFound)
			require.ErrorIs(t, operation("../index.db"), outbox.ErrNotFound)
		}
		_, err := r.Get("")
		require.ErrorIs(t, err, outbox.ErrNotFound)

		time.Sleep(time.Minute)
		assert.Len(t, r.sent.snapshot(), 1)
		r.assertEmpty()
	})
}

func TestListIsOldestFirstAndAllowsConcurrentModification(t *testing.T) {
	r := newTestOutbox(t, outbox.Config{})
	var ids eventRecorder[string]
	var wg sync.WaitGroup
	for range 300 {
		req := newPost(t, "")
		wg.Go(func() {
			if id, err := r.Enqueue(req); assert.NoError(t, err) {
				ids.add(id)
			}
		})
	}
	wg.Wait()
	expected := append(slices.Sorted(slices.Values(ids.snapshot())), r.enqueue(newPost(t, "newest")))

	var listedIDs []string
	for entry, err := range r.List() {
		require.NoError(t, err)
		if listedIDs = append(listedIDs, entry.ID); len(listedIDs)%64 == 0 {
			require.NoError(t, r.Delete(entry.ID))
		}
	}
	assert.Equal(t, expected, listedIDs)
	assert.Equal(t, 297, r.Usage().Entries)
}
