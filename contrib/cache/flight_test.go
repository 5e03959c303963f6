package cache_test

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/cache"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestConcurrentMissesAreCoalesced(t *testing.T) {
	for name, tc := range map[string]struct {
		origin   handler
		expected string
	}{
		"200":                       {respondVersion(), "miss v1"},
		"404":                       {respondStatus(404), "miss v1"},
		"503":                       {respondStatus(503), "miss v1"},
		"an error":                  {abortResponse, "error"},
		"chunked":                   {flushThen("a", respondAfter(time.Second/2, respondVersion())), "miss av1"},
		"slow, with Content-Length": {flushThen("a", respondAfter(time.Minute, respondVersion()), "Content-Length", "3"), "miss av1"},
		"truncated":                 {flushThen("a", respondAfter(time.Second, abortResponse), "Content-Length", "3"), "error"},
	} {
		runSynctest(t, name, func(t *testing.T) {
			f := newFixture(ttlConfig, respondAfter(time.Second, tc.origin))
			for _, actual := range runConcurrently(1000, func(int) result { return f.get() }) {
				require.Equal(t, tc.expected, actual.formatSummary())
			}
			assert.Equal(t, 1, f.requestCount())
		})
	}
}

func TestCancellationDoesNotAffectOtherCalls(t *testing.T) {
	for name, origin := range map[string]handler{
		"before the headers": respondAfter(time.Second, flushThen("a", respondVersion())),
		"during the body":    flushThen("a", respondAfter(time.Second, respondVersion()), "Content-Length", "3"),
	} {
		runSynctest(t, name, func(t *testing.T) {
			f := newFixture(ttlConfig, origin)
			ctx, cancel := context.WithCancel(t.Context())
			leader, shortTimeout, longTimeout := startFetch(f, withContext(ctx)), startFetch(f, withTimeout(t, time.Millisecond)), startFetch(f)
			cancel()
			require.ErrorIs(t, (<-leader).err, context.Canceled)
			require.ErrorIs(t, (<-shortTimeout).err, context.DeadlineExceeded)
			assert.Equal(t, "miss av1", (<-longTimeout).formatSummary())
			assert.Equal(t, "hit av1", f.get().formatSummary())
		})
	}
}

func TestCallsWithDifferentTimeoutsAreNotCoalesced(t *testing.T) {
	shortTimeout := withContext(roundtripper.WithTimeouts(context.Background(), policies.Timeouts{Total: time.Millisecond}))
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(ttlConfig, respondAfter(time.Second, respondVersion()), roundtripper.TotalTimeout(time.Minute))
		first, longTimeout := startFetch(f, shortTimeout), startFetch(f)
		require.ErrorIs(t, (<-first).err, policies.ErrTotalTimeout)
		require.ErrorIs(t, f.get(shortTimeout).err, policies.ErrTotalTimeout)
		require.NoError(t, (<-longTimeout).err)
	})
}

func TestLastCancellationCancelsRequest(t *testing.T) {
	for name, origin := range map[string]handler{"headers": blockUntilCanceled, "body": flushThen("a", blockUntilCanceled, "Content-Length", "3")} {
		runSynctest(t, "a deadline during the "+name+" counts against the origin", func(t *testing.T) {
			f := newFixture(ttlConfig, origin, roundtripper.Breaker(policies.Breaker{Failures: 1, OpenFor: time.Minute, Grace: policies.Off}))
			require.ErrorIs(t, f.get(withTimeout(t, time.Second)).err, context.DeadlineExceeded)
			time.Sleep(time.Second)
			require.ErrorIs(t, f.get(withTimeout(t, time.Second)).err, policies.ErrBreakerOpen)
		})
	}
}

func TestBackoffBeyondDeadlineIsSkipped(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(ttlConfig, respondStatus(429, "Retry-After", "20"), roundtripper.Retry(policies.Retry{}))
		actual := f.get(withTimeout(t, 2*time.Second))
		require.NoError(t, actual.err)
		assert.Zero(t, actual.elapsed)
	})
}

func TestFollowerWaitEndsAtRefreshTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(ttlConfig, respondInSequence(blockUntilCanceled, respondVersion()))
		stalledCall := startFetch(f, withTimeout(t, time.Hour))
		time.Sleep(20 * time.Second)
		waiter := startFetch(f)
		time.Sleep(11 * time.Second)
		assert.Equal(t, "miss v2", f.get().formatSummary(), "a new call must not join the stalled flight")
		actual := <-waiter
		assert.Equal(t, "hit v2", actual.formatSummary())
		assert.Equal(t, 30*time.Second, actual.elapsed)
		require.Error(t, (<-stalledCall).err)
	})
}

func TestOlderResponseDoesNotReplaceNewer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(ttlConfig, respondInSequence(respondAfter(5*time.Second, respondVersion()), respondVersion()))
		slow := startFetch(f)
		time.Sleep(time.Second)
		f.get(withHeader(cacheControl, "no-cache"))
		<-slow
		assert.Equal(t, "hit v2", f.get().formatSummary())
	})
}

func TestEachCallerHasItsOwnResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(ttlConfig, respondAfter(time.Second, respondVersion("X-Tag", "clean")))
		for range 2 {
			runConcurrently(20, func(int) result {
				req := newRequest(withHeader("Accept", "text/plain"))
				resp, err := f.RoundTrip(req)
				if assert.NoError(t, err) {
					text, _ := io.ReadAll(resp.Body)
					assert.Equal(t, "clean v1", resp.Header.Get("X-Tag")+" "+string(text))
					assert.Len(t, resp.Header["Cache-Status"], 1)
					assert.Same(t, req, resp.Request)
					resp.Body.Close()
					resp.Header["X-Tag"][0], req.Header["Accept"][0] = "dirty", "dirty"
				}
				return result{}
			})
		}
		assert.Equal(t, 1, f.requestCount())
	})
}

func TestStreamsAreNotDelayed(t *testing.T) {
	for contentType, followerWait := range map[string]time.Duration{"text/event-stream": 0, "application/x-ndjson": 0, "application/octet-stream": time.Second} {
		runSynctest(t, contentType, func(t *testing.T) {
			f := newFixture(ttlConfig, flushThen("first", blockUntilCanceled, "Content-Type", contentType))
			for _, wait := range []time.Duration{0, followerWait, 0} {
				startedAt := time.Now()
				resp := openResponse(t, f)
				defer resp.Body.Close()
				_, err := io.ReadFull(resp.Body, make([]byte, len("first")))
				require.NoError(t, err)
				assert.Equal(t, wait, time.Since(startedAt))
			}
			assert.Equal(t, 3, f.requestCount())
		})
	}
}

func TestSlowBodyIsStoredAtEOF(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(ttlConfig, flushThen("a", respondAfter(10*time.Second, respondVersion())))
		f.get()
		assert.Equal(t, "hit av1", f.get().formatSummary())
	})
}

func TestCloseOfUnreadBody(t *testing.T) {
	for name, tc := range map[string]struct {
		remainderDelay time.Duration
		expected       string
	}{
		"is stored within the drain timeout":   {time.Millisecond, "hit av1"},
		"is discarded after the drain timeout": {time.Hour, "miss av2"},
	} {
		runSynctest(t, name, func(t *testing.T) {
			f := newFixture(ttlConfig, flushThen("a", respondAfter(tc.remainderDelay, respondVersion())))
			resp, startedAt := openResponse(t, f), time.Now()
			resp.Body.Close()
			assert.LessOrEqual(t, time.Since(startedAt), 50*time.Millisecond)
			_, err := resp.Body.Read(make([]byte, 1))
			require.ErrorIs(t, err, http.ErrBodyReadAfterClose)
			assert.Equal(t, tc.expected, f.get().formatSummary())
		})
	}
}

func TestContentLengthOfConstructedResponses(t *testing.T) {
	for name, tc := range map[string]struct {
		length         int64
		expected, next string
	}{
		"with no length":        {0, "miss text", "hit text"},
		"shorter than declared": {9, "error", "error"},
		"longer than declared":  {2, "error", "error"},
	} {
		rt := cache.New(ttlConfig)(transportFunc(func(*http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: http.StatusOK, ContentLength: tc.length, Body: io.NopCloser(strings.NewReader("text"))}, nil
		}))
		assert.Equal(t, tc.expected, fetch(rt).formatSummary(), name)
		assert.Equal(t, tc.next, fetch(rt).formatSummary(), name)
	}
}

func TestTransportPanicBecomesError(t *testing.T) {
	rt := cache.New(ttlConfig)(transportFunc(func(*http.Request) (*http.Response, error) { panic("test panic") }))
	require.ErrorContains(t, fetch(rt).err, "test panic")
}

func TestCancelledCallIsNotSent(t *testing.T) {
	f := newFixture(ttlConfig, respondVersion())
	err := f.get(withTimeout(t, 0)).err
	require.ErrorIs(t, err, context.DeadlineExceeded)
	require.ErrorIs(t, err, policies.ErrNotSent)
	assert.Zero(t, f.requestCount())
}
