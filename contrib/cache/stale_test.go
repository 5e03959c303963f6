package cache_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/contrib/cache"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// Ages within and beyond the StaleWhileRevalidate window.
const ageJustExpired, ageLongExpired = 61 * time.Second, 10 * time.Minute

// newAgedFixture returns a cache that stored the origin's first response age ago.
func newAgedFixture(age time.Duration, origin ...handler) *fixture {
	f := newFixture(ttlConfig, respondInSequence(origin...))
	f.get()
	time.Sleep(age)
	return f
}

func TestStaleIsServedWhileOneRefreshRuns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newAgedFixture(ageJustExpired, respondVersion(), respondAfter(5*time.Second, respondVersion()))
		assert.Equal(t, "61", f.get(withTimeout(t, time.Millisecond)).Header.Get("Age"))
		for range 3 {
			for _, actual := range runConcurrently(50, func(int) result { return f.get() }) {
				assert.Equal(t, "stale v1", actual.formatSummary())
				assert.Zero(t, actual.elapsed)
			}
			time.Sleep(2 * time.Second)
		}
		assert.Equal(t, "hit v2", f.get().formatSummary())
		assert.Equal(t, 2, f.requestCount())
	})
}

func TestRefreshResultDeterminesStoredEntry(t *testing.T) {
	for name, tc := range map[string]struct {
		refresh  handler
		expected string
	}{
		"a failure":        {respondStatus(500), "stale v1"},
		"a truncated body": {flushThen("a", abortResponse), "stale v1"},
		"a 404":            {respondStatus(404), "hit v2"},
		"a 403":            {respondStatus(403), "miss v3"},
		"no-store":         {respondVersion(cacheControl, "no-store"), "miss v3"},
		"too large":        {respondInSequence(nil, flushThen(strings.Repeat("x", 2<<20), blockUntilCanceled), respondVersion()), "miss v3"},
	} {
		runSynctest(t, name, func(t *testing.T) {
			f := newAgedFixture(ageJustExpired, respondVersion(), tc.refresh)
			f.get()
			synctest.Wait()
			assert.Equal(t, tc.expected, f.get().formatSummary())
			synctest.Wait()
			assert.LessOrEqual(t, f.requestCount(), 3)
		})
	}
}

func TestFailingRefreshesAreRateLimited(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newAgedFixture(ageJustExpired, respondVersion(), respondStatus(500))
		for range 30 {
			f.get()
			time.Sleep(100 * time.Millisecond)
		}
		assert.Equal(t, 1+3, f.requestCount())
	})
}

func TestRefreshesAreBoundedInNumberAndTime(t *testing.T) {
	for name, stall := range map[string]handler{"headers": blockUntilCanceled, "body": flushThen("a", blockUntilCanceled)} {
		runSynctest(t, name, func(t *testing.T) {
			const urls = 100
			f := newFixture(cache.Config{TTL: time.Minute, StaleWhileRevalidate: time.Hour}, func(w http.ResponseWriter, req *http.Request, n int) {
				if n > urls {
					stall(w, req, n)
				}
			})
			for round := range 3 {
				runConcurrently(urls, func(i int) result { return f.get(withURL(fmt.Sprint("/", i))) })
				time.Sleep(ageJustExpired)
				assert.Equal(t, urls+64*round, f.requestCount())
			}
		})
	}
}

func TestStaleIsServedDuringOutage(t *testing.T) {
	for name, tc := range map[string]struct {
		failure handler
		elapsed time.Duration
	}{
		"500":              {respondStatus(500), 0},
		"503":              {respondStatus(503), 0},
		"429":              {respondStatus(429), 0},
		"an error":         {abortResponse, 0},
		"a truncated body": {flushThen("a", abortResponse), 0},
		"no response":      {blockUntilCanceled, time.Minute},
		"a stalled body":   {flushThen("a", blockUntilCanceled, "Content-Length", "2"), time.Minute},
	} {
		runSynctest(t, name, func(t *testing.T) {
			f := newAgedFixture(ageLongExpired, respondVersion(), tc.failure)
			for _, actual := range runConcurrently(3, func(int) result { return f.get() }) {
				assert.Equal(t, "stale v1", actual.formatSummary())
				assert.Equal(t, tc.elapsed, actual.elapsed)
			}
			time.Sleep(time.Hour)
			assert.NotEqual(t, cache.Stale, cache.StatusOf(f.get(withTimeout(t, time.Minute)).Response))
		})
	}
}

func TestStaleIsServedBeforeDeadlineAndRequestContinues(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newAgedFixture(ageLongExpired, respondVersion(), respondAfter(10*time.Second, respondVersion()))
		actual := f.get(withTimeout(t, 2*time.Second))
		assert.Equal(t, "stale v1", actual.formatSummary())
		assert.Equal(t, 1800*time.Millisecond, actual.elapsed)
		time.Sleep(10 * time.Second)
		assert.Equal(t, "hit v2", f.get().formatSummary())
	})
}

func TestDirectivesAndLimitsForbidStale(t *testing.T) {
	for name, tc := range map[string]struct {
		stored         handler
		age            time.Duration
		requestControl string
	}{
		"must-revalidate":                   {respondVersion(cacheControl, "max-age=60, must-revalidate, stale-if-error=99"), ageJustExpired, ""},
		"proxy-revalidate":                  {respondVersion(cacheControl, "max-age=60, proxy-revalidate"), ageJustExpired, ""},
		"s-maxage":                          {respondVersion(cacheControl, "s-maxage=60"), ageJustExpired, ""},
		"no-cache":                          {respondVersion(cacheControl, "no-cache", "Etag", `"a"`), 0, ""},
		"the origin's limits":               {respondVersion(cacheControl, "max-age=60, stale-while-revalidate=1, stale-if-error=1"), ageJustExpired, ""},
		"StaleIfError limits the directive": {respondVersion(cacheControl, "max-age=60, stale-if-error=999999"), time.Hour + ageJustExpired, ""},
		"a 404":                             {respondStatus(404), 6 * time.Second, ""},
		"the request's limit":               {respondVersion(), ageLongExpired, "stale-if-error=60"},
		"the request's no-cache":            {respondVersion(), 0, "no-cache"},
		"the request's max-age=1":           {respondVersion(), ageJustExpired, "max-age=1"},
	} {
		runSynctest(t, name, func(t *testing.T) {
			assert.Equal(t, "miss v2", newAgedFixture(tc.age, tc.stored, respondStatus(503)).get(withHeader(cacheControl, tc.requestControl)).formatSummary())
		})
	}
}

func TestNoLifetimeIsStaleOnlyOnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newAgedFixture(0, respondVersion(cacheControl, "max-age=0"), respondVersion(cacheControl, "max-age=0"), abortResponse)
		assert.Equal(t, "miss v2", f.get().formatSummary())
		assert.Equal(t, "stale v2", f.get().formatSummary())
	})
}

func TestStaleWhileTheBreakerIsOpen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		base := chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "ok") }))
		rt, err := roundtripper.New(base, policies.Default(), roundtripper.WithCallLayers(cache.New(ttlConfig)))
		require.NoError(t, err)
		fetch(rt)
		time.Sleep(ageLongExpired)
		require.NoError(t, rt.ForceBreaker("http://origin.test", policies.BreakerOpen))
		assert.Equal(t, "stale ok", fetch(rt).formatSummary())
		require.ErrorIs(t, fetch(rt, withURL("/other")).err, policies.ErrBreakerOpen)
	})
}

func TestFallbackResponseIsNotStored(t *testing.T) {
	f := newFixture(ttlConfig, respondInSequence(abortResponse, respondVersion()), roundtripper.Fallback("http://origin.test", roundtripper.Route{
		Respond: func(*http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader("fallback"))}, nil
		},
	}))
	actual := f.get()
	assert.Equal(t, "miss fallback", actual.formatSummary())
	assert.Equal(t, 1, roundtripper.ReportOf(actual.Response, nil).Route)
	assert.Equal(t, "miss v2", f.get().formatSummary())
}
