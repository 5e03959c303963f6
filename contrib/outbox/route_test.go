package outbox_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/outbox"
	"github.com/holdfast/holdfast/multipart"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// newFallbackClient returns a client with a primary, a backup on another origin, and the outbox.
func newFallbackClient(t *testing.T, box *outbox.Outbox, primary, backup transportFunc) *http.Client {
	client, err := roundtripper.Wrap(&http.Client{Transport: primary}, policies.Default(),
		roundtripper.WithFallback("http://primary.test", roundtripper.Route{URL: "http://backup.test", Transport: backup}, box.Route()))
	require.NoError(t, err)
	return client
}

func requireStored(t *testing.T, client *http.Client, req *http.Request) string {
	resp, err := client.Do(req)
	require.NoError(t, err)
	id, ok := outbox.Stored(resp)
	require.True(t, ok)
	assert.Equal(t, http.StatusAccepted, resp.StatusCode)
	assert.Contains(t, readAll(t, resp.Body), id)
	return id
}

func TestRouteStoresOutcomeOfEarlierRoutes(t *testing.T) {
	key := []string{"Idempotency-Key", "k"}
	for _, tc := range []struct {
		name            string
		header          []string
		primary, backup transportFunc
		restartAfter    time.Duration
		sent            bool
	}{
		{"both connections refused", nil, refuseConnection, refuseConnection, week, true},
		{"both return 429", nil, respondWith(429, ""), respondWith(429, ""), 0, true},
		{"the primary may have processed it", nil, dropResponse, respondOK, 0, false},
		{"the backup may have processed it", nil, refuseConnection, respondWith(502, ""), 0, false},
		{"the key covers the primary", key, dropResponse, respondOK, 0, true},
		{"the key has expired", key, dropResponse, respondOK, 2 * time.Hour, false},
		{"the key does not cover the backup", key, refuseConnection, dropResponse, 0, false},
	} {
		runSynctest(t, tc.name, func(t *testing.T) {
			r := newTestOutbox(t, outbox.Config{}, respondOK)
			id := requireStored(t, newFallbackClient(t, r.Outbox, tc.primary, tc.backup), newPost(t, "audio", tc.header...))
			time.Sleep(tc.restartAfter)
			r.reopen()
			r.runFor(time.Minute)
			if tc.sent {
				require.Len(t, r.sent.snapshot(), 1)
				assert.Equal(t, "audio", r.sent.snapshot()[0].body)
				r.assertEmpty()
				return
			}
			assert.Empty(t, r.sent.snapshot())
			assert.Equal(t, outbox.Parked, r.getEntry(id).State)
			require.Len(t, r.failures.snapshot(), 1)
			assert.ErrorIs(t, r.failures.snapshot()[0], policies.ErrOutcomeUnknown)
		})
	}
}

func TestStoredResponseReportsUnknownOutcome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{})
		for unknown, primary := range map[bool]transportFunc{true: dropResponse, false: refuseConnection} {
			resp, err := newFallbackClient(t, r.Outbox, primary, refuseConnection).Do(newPost(t, "audio"))
			require.NoError(t, err)
			resp.Body.Close()
			assert.Equal(t, http.StatusAccepted, resp.StatusCode)
			assert.Equal(t, unknown, roundtripper.OutcomeUnknown(resp, nil))
		}
	})
}

func TestFirstDeliveryWaitsForPrimaryRetryAfter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{}, respondOK)
		requireStored(t, newFallbackClient(t, r.Outbox, respondWith(429, "", "Retry-After", "3600"), refuseConnection), newPost(t, "audio"))
		r.runFor(59 * time.Minute)
		assert.Empty(t, r.sent.snapshot())
		r.runFor(time.Hour)
		assert.Len(t, r.sent.snapshot(), 1)
	})
}

func TestDeliveryThroughSameClientSkipsFallback(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var client *http.Client
		r := newTestOutbox(t, outbox.Config{Transport: transportFunc(func(req *http.Request) (*http.Response, error) {
			return client.Transport.RoundTrip(req)
		})})
		id := requireStored(t, newFallbackClient(t, r.Outbox, dropResponse, respondOK), newKeyedPost(t, "audio"))
		client = newFallbackClient(t, r.Outbox, refuseConnection, respondOK)
		r.runFor(time.Minute)

		assert.NotEmpty(t, r.failures.snapshot())
		assert.Empty(t, r.handled.snapshot(), "the backup does not know the key")
		require.Len(t, r.listEntries(), 1)
		assert.Equal(t, id, r.listEntries()[0].ID)
	})
}

func TestUnstoredRequestReturnsEarlierFailure(t *testing.T) {
	readPrefixAndReject := func(req *http.Request) (*http.Response, error) {
		_, _ = io.CopyN(io.Discard, req.Body, 2)
		req.Body.Close()
		return respondWith(429, "")(req)
	}
	runSynctest(t, "a GET", func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{})
		_, err := newFallbackClient(t, r.Outbox, refuseConnection, refuseConnection).Get(jobsURL)
		require.ErrorIs(t, err, policies.ErrNotSent)
		r.assertEmpty()
	})
	runSynctest(t, "the outbox is full", func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{MaxBytes: 1})
		_, err := newFallbackClient(t, r.Outbox, refuseConnection, refuseConnection).Do(newPost(t, "audio"))
		require.ErrorIs(t, err, outbox.ErrFull)
		require.ErrorIs(t, err, policies.ErrNotSent)
	})
	runSynctest(t, "a one-shot body that has been read", func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{})
		resp, err := newFallbackClient(t, r.Outbox, readPrefixAndReject, respondOK).Do(newRequest(t, http.MethodPost, jobsURL, io.LimitReader(zeroReader{}, 9)))
		require.NoError(t, err)
		defer resp.Body.Close()
		assert.Equal(t, http.StatusTooManyRequests, resp.StatusCode)
		require.Len(t, r.failures.snapshot(), 1)
		require.ErrorContains(t, r.failures.snapshot()[0], "GetBody")
		r.assertEmpty()
	})
}

func TestUnreadOneShotBodyIsStored(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{})
		id := requireStored(t, newFallbackClient(t, r.Outbox, refuseConnection, refuseConnection), newRequest(t, http.MethodPost, jobsURL, io.LimitReader(zeroReader{}, 9)))
		assert.EqualValues(t, 9, r.getEntry(id).Size)
	})
}

func TestStoredRejectsServerResponses(t *testing.T) {
	r := newTestOutbox(t, outbox.Config{})
	localResponse, err := r.Route().Respond(newPost(t, "audio"))
	require.NoError(t, err)
	id, _ := outbox.Stored(localResponse)

	for name, tc := range map[string]struct {
		ctx context.Context
		id  string
	}{
		"with its header":              {t.Context(), id},
		"under the context of its 202": {localResponse.Request.Context(), ""},
	} {
		resp, err := newFallbackClient(t, r.Outbox, respondWith(202, "", "Holdfast-Outbox-Id", tc.id), respondOK).Do(newPost(t, "audio").WithContext(tc.ctx))
		require.NoError(t, err)
		resp.Body.Close()
		_, ok := outbox.Stored(resp)
		assert.False(t, ok, name)
	}
	_, ok := outbox.Stored(nil)
	assert.False(t, ok)
}

func TestUploadIsDeliveredWithGeneratedKey(t *testing.T) {
	for name, http2 := range map[string]bool{"HTTP/1.1": false, "HTTP/2": true} {
		t.Run(name, func(t *testing.T) {
			var keys, bodies eventRecorder[string]
			var up atomic.Bool
			server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
				bodies.add(req.Header.Get("Content-Type") + readAll(t, req.Body))
				if keys.add(req.Header.Get("X-Job-Key"))%3 != 0 || !up.Load() {
					panic(http.ErrAbortHandler)
				}
				_, _ = io.WriteString(w, "the transcript")
			}))
			server.EnableHTTP2 = http2
			server.StartTLS()
			defer server.Close()

			r := newTestOutbox(t, outbox.Config{Transport: server.Client().Transport, BaseDelay: time.Millisecond})
			client, err := roundtripper.Wrap(server.Client(), policies.Config{Retry: policies.Retry{
				MaxAttempts: 1, IdempotencyHeaders: map[string]string{server.URL: "X-Job-Key"},
			}}, roundtripper.WithFallback(server.URL, r.Route()))
			require.NoError(t, err)
			form, err := multipart.New(multipart.Bytes("file", []byte(strings.Repeat("audio", 50_000))))
			require.NoError(t, err)
			req, err := form.NewRequest(t.Context(), http.MethodPost, server.URL)
			require.NoError(t, err)

			key := r.getEntry(requireStored(t, client, req)).Key
			up.Store(true)
			r.reopen()
			r.drain()

			require.NotEmpty(t, key)
			assert.Equal(t, []string{key, key, key}, keys.snapshot())
			assert.Equal(t, bodies.snapshot()[0], bodies.snapshot()[2])
			assert.Equal(t, []string{"the transcript"}, r.handled.snapshot())
		})
	}
}
