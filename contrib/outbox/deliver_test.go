package outbox_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/outbox"
	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

const (
	delivered outbox.State = ""
	week                   = 7 * 24 * time.Hour
)

func raisePanic(*http.Request) (*http.Response, error) { panic("a bug") }

func truncateResponse(req *http.Request) (*http.Response, error) {
	body := io.MultiReader(strings.NewReader(strings.Repeat("x", 10_000)), iotest.ErrReader(io.ErrUnexpectedEOF))
	return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(body), Request: req}, nil
}

func TestEntryIsResentOnlyWhenSafe(t *testing.T) {
	newUnkeyedPost := func(t testing.TB, body string) *http.Request { return newPost(t, body) }
	newPut := func(t testing.TB, body string) *http.Request {
		return newRequest(t, http.MethodPut, jobsURL, strings.NewReader(body))
	}
	newIdempotentPost := func(t testing.TB, body string) *http.Request {
		return newPost(t, body).WithContext(roundtripper.WithIdempotent(t.Context()))
	}
	newBlankKeyPost := func(t testing.TB, body string) *http.Request { return newPost(t, body, "Idempotency-Key", " ") }
	newCustomKeyPost := func(t testing.TB, body string) *http.Request { return newPost(t, body, "X-Job", "7") }
	failDNSLookup := func(*http.Request) (*http.Response, error) { return nil, &net.DNSError{IsNotFound: true} }
	type responses = []transportFunc

	for _, tc := range []struct {
		name      string
		build     func(testing.TB, string) *http.Request
		responses responses
		sendCount int
		state     outbox.State
		unknown   bool
	}{
		{"no connection", newUnkeyedPost, responses{refuseConnection, refuseConnection, respondOK}, 3, delivered, false},
		{"429", newUnkeyedPost, responses{respondWith(429, ""), respondOK}, 2, delivered, false},
		{"303", newUnkeyedPost, responses{respondWith(303, "done")}, 1, delivered, false},
		{"lost response", newUnkeyedPost, responses{dropResponse, respondOK}, 1, outbox.Parked, true},
		{"503 with Retry-After", newUnkeyedPost, responses{respondWith(503, "", "Retry-After", "1"), respondOK}, 1, outbox.Parked, true},
		{"503", newUnkeyedPost, responses{respondWith(503, ""), respondOK}, 1, outbox.Parked, true},
		{"timeout", newUnkeyedPost, responses{blockUntilCanceled, respondOK}, 1, outbox.Parked, true},
		{"transport panic", newUnkeyedPost, responses{raisePanic, respondOK}, 1, outbox.Parked, true},
		{"truncated response", newUnkeyedPost, responses{truncateResponse, respondOK}, 1, outbox.Parked, true},
		{"blank key", newBlankKeyPost, responses{dropResponse, respondOK}, 1, outbox.Parked, true},
		{"422", newUnkeyedPost, responses{respondWith(422, ""), respondOK}, 1, outbox.Dead, false},
		{"302", newUnkeyedPost, responses{respondWith(302, "", "Location", "/login"), respondOK}, 1, outbox.Dead, true},
		{"MaxAttempts refused connections", newUnkeyedPost, responses{refuseConnection}, 4, outbox.Dead, false},

		{"keyed: lost responses", newKeyedPost, responses{dropResponse, respondWith(522, ""), truncateResponse, respondOK}, 4, delivered, false},
		{"keyed: custom key header", newCustomKeyPost, responses{dropResponse, respondOK}, 2, delivered, false},
		{"keyed: no such host", newKeyedPost, responses{failDNSLookup, respondOK}, 2, delivered, false},
		{"keyed: 409 after a lost response", newKeyedPost, responses{dropResponse, respondWith(409, ""), respondOK}, 3, delivered, false},
		{"keyed: 409 on the first attempt", newKeyedPost, responses{respondWith(409, ""), respondOK}, 1, outbox.Dead, false},
		{"keyed: unknown outcome persists after a refused connection", newKeyedPost, responses{dropResponse, refuseConnection, respondWith(400, "")}, 3, outbox.Dead, true},
		{"keyed: Retry-After exceeds KeyLifetime", newKeyedPost, responses{dropResponse, respondWith(429, "", "Retry-After", "3600"), respondOK}, 2, outbox.Parked, true},
		{"keyed: KeyLifetime starts at the first unknown outcome", newKeyedPost, responses{respondWith(429, "", "Retry-After", "9000"), dropResponse, respondOK}, 3, delivered, false},
		{"PUT ignores KeyLifetime", newPut, responses{dropResponse, respondWith(429, "", "Retry-After", "9000"), respondOK}, 3, delivered, false},
		{"WithIdempotent", newIdempotentPost, responses{dropResponse, respondOK}, 2, delivered, false},
	} {
		runSynctest(t, tc.name, func(t *testing.T) {
			r := newTestOutbox(t, outbox.Config{MaxAttempts: 4, KeyHeaders: []string{"x-job"}}, tc.responses...)
			req := tc.build(t, "audio")
			id := r.enqueue(req)
			r.reopen()
			r.runFor(week)
			r.reopen()
			r.runFor(week)

			require.Len(t, r.sent.snapshot(), tc.sendCount)
			for _, sent := range r.sent.snapshot() {
				assert.Equal(t, "audio", sent.body)
				assert.Equal(t, strings.TrimSpace(req.Header.Get("Idempotency-Key")), sent.req.Header.Get("Idempotency-Key"))
				assert.Equal(t, req.Header.Get("X-Job"), sent.req.Header.Get("X-Job"))
			}
			if tc.state == delivered {
				assert.Equal(t, []string{"done"}, r.handled.snapshot())
				assert.Len(t, r.failures.snapshot(), tc.sendCount-1)
				r.assertEmpty()
				return
			}
			entry := r.getEntry(id)
			assert.Equal(t, tc.state, entry.State)
			assert.Equal(t, tc.unknown, entry.OutcomeUnknown)
			assert.NotEmpty(t, entry.Failure)
			assert.Empty(t, r.handled.snapshot())
			assert.NoFileExists(t, r.getBodyPath(id+".response"))
		})
	}
}

func TestDeliveryIsCanceledAtKeyLifetime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{KeyLifetime: time.Minute}, dropResponse, blockUntilCanceled, respondOK)
		id := r.enqueue(newKeyedPost(t, "audio"))
		r.runFor(61 * time.Second)
		assert.Equal(t, outbox.Parked, r.getEntry(id).State)
		assert.Len(t, r.sent.snapshot(), 2)
	})
}

func TestReconcileResolvesUnknownOutcome(t *testing.T) {
	reportAbsent := func(*http.Request) (*http.Response, error) { return nil, policies.ErrAbsent }
	returnNil := func(*http.Request) (*http.Response, error) { return nil, nil }
	respondWithoutBody := func(*http.Request) (*http.Response, error) { return &http.Response{StatusCode: http.StatusOK}, nil }
	for _, tc := range []struct {
		name      string
		results   []transportFunc
		sendCount int
		handled   []string
	}{
		{"found", []transportFunc{respondWith(200, "found")}, 1, []string{"found"}},
		{"found, with no body", []transportFunc{respondWithoutBody}, 1, []string{""}},
		{"absent", []transportFunc{reportAbsent}, 2, []string{"done"}},
		{"found after failures", []transportFunc{dropResponse, raisePanic, respondWith(200, "found")}, 1, []string{"found"}},
		{"a 404 is not absent", []transportFunc{respondWith(404, ""), returnNil, blockUntilCanceled}, 1, nil},
	} {
		runSynctest(t, tc.name, func(t *testing.T) {
			var reconciled eventRecorder[outbox.Entry]
			r := newTestOutbox(t, outbox.Config{MaxAttempts: 4, Reconcile: func(ctx context.Context, entry outbox.Entry) (*http.Response, error) {
				assert.True(t, roundtripper.CallInfoFrom(ctx).NoFallback && callopts.IsReconciliation(ctx), "Reconcile must bypass fallback routes and caches")
				return tc.results[reconciled.add(entry)-1](new(http.Request).WithContext(ctx))
			}}, dropResponse, respondOK)
			id := r.enqueue(newPost(t, "audio", "X-Request-Id", "r1"))
			r.runFor(week)

			require.Len(t, reconciled.snapshot(), len(tc.results))
			assert.Equal(t, "r1", reconciled.snapshot()[0].Header.Get("X-Request-Id"))
			assert.Len(t, r.sent.snapshot(), tc.sendCount)
			assert.Equal(t, tc.handled, r.handled.snapshot())
			if tc.handled == nil {
				assert.Equal(t, outbox.Parked, r.getEntry(id).State)
			}
		})
	}
}

func TestFailedHandleIsRetriedWithStoredResponse(t *testing.T) {
	for name, responseBody := range map[string]string{"empty": "", "short": "text", "long": strings.Repeat("text ", 100_000)} {
		runSynctest(t, name, func(t *testing.T) {
			var actual eventRecorder[string]
			r := newTestOutbox(t, outbox.Config{MaxAttempts: 2, Handle: func(_ context.Context, _ outbox.Entry, resp *http.Response) error {
				assert.Equal(t, "201 Created", resp.Status)
				assert.Equal(t, newHeader([]string{"Content-Type", "text/plain", "Server", "test"}), resp.Header)
				assert.Equal(t, jobsURL, resp.Request.URL.String())
				switch actual.add(readAll(t, resp.Body)) {
				case 1:
					return errors.New("the database is down")
				case 2:
					panic("a bug")
				}
				return nil
			}}, respondWith(201, responseBody, "Content-Type", "text/plain", "Server", "test"))
			id := r.enqueue(newPost(t, "audio"))

			r.runFor(time.Millisecond)
			assert.Equal(t, outbox.Answered, r.getEntry(id).State)
			assert.Equal(t, outbox.Usage{Entries: 1, Bytes: int64(5 + len(responseBody))}, r.Usage())
			r.reopen()
			r.runFor(week)
			assert.Equal(t, outbox.Dead, r.getEntry(id).State)
			require.NoError(t, r.Retry(id))
			r.runFor(time.Millisecond)

			assert.Equal(t, []string{responseBody, responseBody, responseBody}, actual.snapshot())
			assert.Len(t, r.sent.snapshot(), 1)
			require.ErrorContains(t, r.failures.snapshot()[1], "panic: a bug")
			r.assertEmpty()
		})
	}
}

func TestResponseSizeLimits(t *testing.T) {
	for name, tc := range map[string]struct {
		transport     transportFunc
		expectedError string
	}{
		"above MaxBytes, at MaxResponseBytes": {respondWith(200, strings.Repeat("x", 5000)), ""},
		"body":                                {respondWith(200, strings.Repeat("x", 5001)), "Config.MaxResponseBytes = 5000"},
		"headers":                             {respondWith(200, "", "Etag", strings.Repeat("x", 70_000)), "headers exceed"},
	} {
		runSynctest(t, name, func(t *testing.T) {
			r := newTestOutbox(t, outbox.Config{MaxBytes: 5, MaxResponseBytes: 5000}, tc.transport)
			id := r.enqueue(newKeyedPost(t, "audio"))
			r.runFor(week)
			assert.Len(t, r.sent.snapshot(), 1)
			if tc.expectedError == "" {
				r.assertEmpty()
				return
			}
			assert.Equal(t, outbox.Dead, r.getEntry(id).State)
			assert.ErrorContains(t, r.failures.snapshot()[0], tc.expectedError)
		})
	}
}

func TestSendingPausesWhileUnhandledResponsesExceedMaxBytes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		recoveryTime := time.Now().Add(time.Hour)
		r := newTestOutbox(t, outbox.Config{MaxBytes: 10_000, Concurrency: 1, Handle: func(context.Context, outbox.Entry, *http.Response) error {
			if time.Now().Before(recoveryTime) {
				return errors.New("the database is down")
			}
			return nil
		}}, respondWith(200, strings.Repeat("x", 4000)))
		r.enqueueMany(20, http.MethodPost, jobsURL)
		defer r.start()()
		synctest.Sleep(59 * time.Minute)
		assert.Len(t, r.sent.snapshot(), 3)
		require.ErrorIs(t, errors.Join(r.failures.snapshot()...), outbox.ErrFull)

		synctest.Sleep(10 * time.Minute)
		assert.Len(t, r.sent.snapshot(), 20)
		r.assertEmpty()
	})
}

func TestBackoffDoublesAndRetryAfterPersistsAcrossRestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{MaxDelay: 4 * time.Second}, refuseConnection, refuseConnection, refuseConnection, refuseConnection,
			respondWith(429, "", "Retry-After", "600"), respondWith(429, "", "Retry-After", "99999999"), respondOK)
		r.enqueue(newPost(t, "audio"))
		r.runFor(time.Minute)
		r.reopen()
		r.runFor(week)

		sent := r.sent.snapshot()
		require.Len(t, sent, 7)
		for i, seconds := range [][2]float64{{0.5, 1.5}, {1, 3}, {2, 4}, {2, 4}, {600, 750}, {86400, 86400}} {
			wait := sent[i+1].at.Sub(sent[i].at).Seconds()
			assert.GreaterOrEqual(t, wait, seconds[0])
			assert.LessOrEqual(t, wait, seconds[1])
		}
	})
}

func TestRejectionByLayerConsumesNoAttempt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stack, err := roundtripper.New(respondOK, policies.Default())
		require.NoError(t, err)
		require.NoError(t, stack.ForceBreaker("http://primary.test", policies.BreakerOpen))
		r := newTestOutbox(t, outbox.Config{MaxAttempts: 2, Transport: stack})
		id := r.enqueue(newPost(t, "audio"))
		r.runFor(time.Minute)
		assert.Equal(t, outbox.Pending, r.getEntry(id).State)
		assert.InDelta(t, 6, len(r.failures.snapshot()), 2, "failure count with backoff")

		require.NoError(t, stack.ForceBreaker("http://primary.test", ""))
		r.runFor(time.Hour)
		assert.Equal(t, []string{"done"}, r.handled.snapshot())
	})
}

func delayResponse(d time.Duration, next transportFunc) transportFunc {
	return func(req *http.Request) (*http.Response, error) {
		select {
		case <-time.After(d):
			return next(req)
		case <-req.Context().Done():
			return nil, req.Context().Err()
		}
	}
}

func TestShutdownAppliesGraceOnlyToUnrepeatableDeliveries(t *testing.T) {
	for _, tc := range []struct {
		name         string
		header       []string
		latency      time.Duration
		stopDuration time.Duration
		state        outbox.State
	}{
		{"keyed delivery is canceled immediately", []string{"Idempotency-Key", "k"}, 3 * time.Second, 0, outbox.Pending},
		{"unkeyed delivery completes within Grace", nil, 3 * time.Second, 3 * time.Second, outbox.Answered},
		{"unkeyed delivery is canceled after Grace", nil, time.Minute, 5 * time.Second, outbox.Parked},
	} {
		runSynctest(t, tc.name, func(t *testing.T) {
			r := newTestOutbox(t, outbox.Config{MaxAttempts: 1}, delayResponse(tc.latency, respondOK))
			id := r.enqueue(newPost(t, "audio", tc.header...))
			startTime := time.Now()
			r.runFor(0)
			assert.Equal(t, tc.stopDuration, time.Since(startTime))
			assert.Equal(t, tc.state, r.getEntry(id).State)
			assert.Zero(t, r.getEntry(id).Attempts)
			assert.Equal(t, tc.state == outbox.Parked, len(r.failures.snapshot()) > 0)
		})
	}
}

func TestRunAndClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		unconfiguredOutbox, err := outbox.Open(t.TempDir(), outbox.Config{})
		require.NoError(t, err)
		require.ErrorContains(t, unconfiguredOutbox.Run(t.Context()), "Config.Transport and Config.Handle")
		require.NoError(t, unconfiguredOutbox.Close())

		r := newTestOutbox(t, outbox.Config{}, blockUntilCanceled)
		var returned atomic.Bool
		go func() { returned.Store(r.Run(t.Context()) == nil) }()
		synctest.Wait()
		id := r.enqueue(newKeyedPost(t, "audio"))
		synctest.Wait()
		assert.Len(t, r.sent.snapshot(), 1, "an idle Run wakes for a new entry")
		require.ErrorContains(t, r.Run(t.Context()), "already in progress")

		require.NoError(t, r.Close())
		synctest.Wait()
		assert.True(t, returned.Load())
		require.ErrorIs(t, r.Run(t.Context()), outbox.ErrClosed)
		require.ErrorIs(t, r.Delete(id), outbox.ErrClosed)
		_, err = r.Enqueue(newPost(t, "late"))
		require.ErrorIs(t, err, outbox.ErrClosed)
		for _, err = range r.List() {
			require.ErrorIs(t, err, outbox.ErrClosed)
		}
	})
}
