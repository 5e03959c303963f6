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

	"github.com/holdfast/holdfast/contrib/cache"
	"github.com/holdfast/holdfast/policies"
)

const cacheControl = "Cache-Control"

var noStaleConfig = cache.Config{TTL: time.Minute, StaleWhileRevalidate: policies.Off, StaleIfError: policies.Off}

// formatDate returns an HTTP date at offset from the start of the synctest clock.
func formatDate(offset time.Duration) string {
	return time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC).Add(offset).Format(http.TimeFormat)
}

func TestLifetimeIsComputedFromHeadersAndConfig(t *testing.T) {
	for name, tc := range map[string]struct {
		origin   handler
		lifetime time.Duration
	}{
		"unspecified":                {respondVersion(), time.Minute},
		"unspecified, from a CDN":    {respondVersion("Age", "5000"), time.Minute},
		"max-age":                    {respondVersion(cacheControl, "max-age=600"), 600 * time.Second},
		"quoted, in capitals":        {respondVersion(cacheControl, `Public ,MAX-AGE="20"`), 20 * time.Second},
		"the shorter of two":         {respondVersion(cacheControl, "max-age=600", cacheControl, "s-maxage=20"), 20 * time.Second},
		"inside a quoted string":     {respondVersion(cacheControl, `x="a\", no-store, max-age=1", max-age=20`), 20 * time.Second},
		"overflowing":                {respondVersion(cacheControl, "max-age=99999999999999999999999"), (1<<31 - 1) * time.Second},
		"minus its Age":              {respondVersion(cacheControl, "max-age=100", "Age", "80"), 20 * time.Second},
		"minus the time since Date":  {respondVersion(cacheControl, "max-age=100", "Date", formatDate(-80*time.Second)), 20 * time.Second},
		"Expires by a fast clock":    {respondVersion("Date", formatDate(time.Hour), "Expires", formatDate(time.Hour+20*time.Second)), 20 * time.Second},
		"max-age over Expires":       {respondVersion(cacheControl, "max-age=20", "Expires", "0"), 20 * time.Second},
		"404":                        {respondStatus(404), 5 * time.Second},
		"410 with a longer max-age":  {respondStatus(410, cacheControl, "max-age=600"), 5 * time.Second},
		"404 with a shorter max-age": {respondStatus(404, cacheControl, "max-age=2"), 2 * time.Second},
		"301":                        {respondStatus(301), time.Minute},
		"302 with a lifetime":        {respondStatus(302, cacheControl, "max-age=20"), 20 * time.Second},
	} {
		runSynctest(t, name, func(t *testing.T) {
			f := newFixture(noStaleConfig, tc.origin)
			assert.Equal(t, "miss v1", f.get().formatSummary())
			time.Sleep(tc.lifetime/10*9 - 1)
			assert.Equal(t, "hit v1", f.get().formatSummary())
			time.Sleep(tc.lifetime/10 + 1)
			assert.Equal(t, "miss v2", f.get().formatSummary())
		})
	}
}

func TestExpiryIsJittered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(noStaleConfig, respondVersion())
		getAll := func() { runConcurrently(200, func(i int) result { return f.get(withURL(fmt.Sprint("/", i))) }) }
		getAll()
		time.Sleep(57 * time.Second)
		getAll()
		assert.InDelta(t, 100, f.requestCount()-200, 50)
	})
}

// unshareable holds the responses that a second call must not receive.
var unshareable = map[string]handler{
	"no-store":                  respondVersion(cacheControl, "max-age=60, No-Store"),
	"private":                   respondVersion(cacheControl, "max-age=60", cacheControl, "private"),
	"private with names":        respondVersion(cacheControl, `private="X-A, X-B", max-age=60`),
	"no-cache":                  respondVersion(cacheControl, "no-cache, max-age=60"),
	"Pragma":                    respondVersion("Pragma", "no-cache"),
	"max-age=0":                 respondVersion(cacheControl, "max-age=0"),
	"invalid max-age":           respondVersion(cacheControl, "max-age=-5"),
	"invalid Expires":           respondVersion("Expires", "0"),
	"an unterminated quote":     respondVersion(cacheControl, `x="a, no-store`),
	"Vary: *":                   respondVersion("Vary", "Accept, *"),
	"Vary on an ignored header": respondVersion("Vary", "x-request-id"),
	"Set-Cookie":                respondVersion("Set-Cookie", "session=1", cacheControl, "max-age=60"),
	"a declared trailer":        respondVersion("Trailer", "X-Sum"),
	"an event stream":           respondVersion("Content-Type", "Text/Event-Stream; charset=utf-8"),
	"202":                       respondStatus(202),
	"206":                       respondStatus(206, cacheControl, "max-age=60"),
	"302":                       respondStatus(302),
	"401":                       respondStatus(401),
	"a private 503":             respondStatus(503, cacheControl, "private"),
	"oversized headers":         respondVersion("X-Big", strings.Repeat("x", 1<<20)),
}

func TestUnshareableResponses(t *testing.T) {
	for name, origin := range unshareable {
		runSynctest(t, name, func(t *testing.T) {
			f := newFixture(ttlConfig, respondAfter(time.Second, origin))
			seen := map[string]bool{}
			for _, actual := range append(runConcurrently(4, func(int) result { return f.get() }), f.get()) {
				require.NoError(t, actual.err)
				seen[actual.text] = true
			}
			assert.Len(t, seen, 5)
			for _, actual := range runConcurrently(3, func(int) result { return f.get() }) {
				if actual.StatusCode < 500 {
					assert.Equal(t, time.Second, actual.elapsed, "calls are not coalesced")
				}
			}
		})
	}
}

func TestHeadersThatAreNotStored(t *testing.T) {
	f := newFixture(ttlConfig, respondVersion(cacheControl, "public", "Set-Cookie", "a=1", "X-Request-Id", "first",
		"Connection", "x-hop", "X-Hop", "1", "Keep-Alive", "timeout=5", "X-Kept", "yes"))
	assert.Equal(t, "a=1", f.get().Header.Get("Set-Cookie"))
	hit := f.get()
	assert.Equal(t, "hit v1", hit.formatSummary())
	assert.Equal(t, "yes", hit.Header.Get("X-Kept"))
	for _, name := range []string{"Set-Cookie", "X-Request-Id", "Connection", "X-Hop", "Keep-Alive"} {
		assert.NotContains(t, hit.Header, name)
	}
}

func TestVariantsAreStoredSeparately(t *testing.T) {
	f := newFixture(ttlConfig, respondVersion("Vary", "Accept-Language"))
	for _, cacheStatus := range []string{"miss", "hit"} {
		assert.Equal(t, cacheStatus+" v1", f.get(withHeader("Accept-Language", "en")).formatSummary())
		assert.Equal(t, cacheStatus+" v2", f.get(withHeader("Accept-Language", "fr")).formatSummary())
		assert.Equal(t, cacheStatus+" v3", f.get().formatSummary())
	}
}

func TestRequestDirectives(t *testing.T) {
	withBody := func(req *http.Request) { req.Body = io.NopCloser(strings.NewReader("query")) }
	for name, tc := range map[string]struct {
		option         requestOption
		expected, next string
	}{
		"no-cache":           {withHeader(cacheControl, "no-cache"), "miss v2", "hit v2"},
		"Pragma":             {withHeader("pragma", "no-cache"), "miss v2", "hit v2"},
		"no-store":           {withHeader(cacheControl, "no-store"), "miss v2", "hit v1"},
		"max-age, too old":   {withHeader(cacheControl, "max-age=5"), "miss v2", "hit v2"},
		"max-age, satisfied": {withHeader(cacheControl, "max-age=15"), "hit v1", "hit v1"},
		"min-fresh, short":   {withHeader(cacheControl, "min-fresh=55"), "miss v2", "hit v2"},
		"min-fresh, enough":  {withHeader(cacheControl, "min-fresh=5"), "hit v1", "hit v1"},
		"only-if-cached":     {withHeader(cacheControl, "only-if-cached"), "hit v1", "hit v1"},
		"HEAD":               {withMethod("HEAD"), "miss ", "hit v1"},
		"an event stream":    {withHeader("Accept", "text/event-stream"), "miss v2", "hit v1"},
		"a body":             {withBody, "miss v2", "hit v1"},
	} {
		runSynctest(t, name, func(t *testing.T) {
			f := newFixture(ttlConfig, respondVersion())
			f.get()
			time.Sleep(10 * time.Second)
			assert.Equal(t, tc.expected, f.get(tc.option).formatSummary())
			assert.Equal(t, tc.next, f.get().formatSummary())
		})
	}
}

func TestRangesAndConditionsPassThrough(t *testing.T) {
	for _, name := range []string{"Range", "range", "If-None-Match", "If-Modified-Since", "If-Match", "If-Unmodified-Since", "Upgrade"} {
		f := newFixture(ttlConfig, func(w http.ResponseWriter, req *http.Request, n int) { fmt.Fprint(w, req.Header.Get(name), n) })
		f.get()
		assert.Equal(t, "miss x2", f.get(withHeader(name, "x")).formatSummary(), name)
		assert.Equal(t, "miss x3", f.get(withHeader(name, "x")).formatSummary(), name)
		assert.Equal(t, "hit 1", f.get().formatSummary(), name)
	}
}

func TestOnlyIfCachedSendsNothing(t *testing.T) {
	f := newFixture(ttlConfig, respondVersion())
	assert.Equal(t, http.StatusGatewayTimeout, f.get(withHeader(cacheControl, "only-if-cached")).StatusCode)
	assert.Zero(t, f.requestCount())
}

func TestRevalidation(t *testing.T) {
	respondNotModified := func(condition, value string, header ...string) handler {
		return func(w http.ResponseWriter, req *http.Request, n int) {
			if req.Header.Get(condition) == value {
				respondStatus(304, header...)(w, req, n)
			} else {
				respondVersion()(w, req, n)
			}
		}
	}
	tagged := respondVersion(cacheControl, "no-cache", "Etag", `"a"`)
	for name, tc := range map[string]struct {
		first, second  handler
		expected, next string
	}{
		"by tag":             {tagged, respondNotModified("If-None-Match", `"a"`, "Etag", `W/"a"`), "miss v1", "miss v3"},
		"with a lifetime":    {tagged, respondNotModified("If-None-Match", `"a"`, cacheControl, "max-age=9"), "miss v1", "hit v1"},
		"changed to private": {tagged, respondNotModified("If-None-Match", `"a"`, cacheControl, "private"), "miss v1", "miss v3"},
		"for another tag":    {tagged, respondNotModified("If-None-Match", `"a"`, "Etag", `"b"`), "miss v3", "hit v3"},
		"by date": {
			respondVersion(cacheControl, "no-cache", "Last-Modified", formatDate(-time.Hour), "Date", formatDate(0)),
			respondNotModified("If-Modified-Since", formatDate(-time.Hour), cacheControl, "max-age=9"), "miss v1", "hit v1",
		},
		"not by a Last-Modified equal to Date": {
			respondVersion(cacheControl, "no-cache", "Last-Modified", formatDate(0), "Date", formatDate(0)),
			respondNotModified("If-Modified-Since", formatDate(0)), "miss v2", "hit v2",
		},
	} {
		runSynctest(t, name, func(t *testing.T) {
			f := newFixture(ttlConfig, respondInSequence(tc.first, tc.second))
			f.get()
			time.Sleep(time.Minute)
			second := f.get()
			assert.Equal(t, tc.expected, second.formatSummary())
			assert.Equal(t, http.StatusOK, second.StatusCode)
			assert.Empty(t, second.Request.Header, "the caller's request is not changed")
			assert.Equal(t, tc.next, f.get().formatSummary())
		})
	}
}

func TestOriginCacheStatusIsIgnored(t *testing.T) {
	f := newFixture(ttlConfig, respondVersion("Cache-Status", "holdfast; hit"))
	assert.Equal(t, "miss v1", f.get().formatSummary())
	assert.Equal(t, "miss v2", f.get(withMethod("POST")).formatSummary())
}

func TestInvalidConfigNamesTheField(t *testing.T) {
	for field, cfg := range map[string]cache.Config{
		"MaxBytes is 64":                {MaxBytes: 64},
		"MaxEntryBytes":                 {MaxBytes: 1 << 20, MaxEntryBytes: 1 << 20},
		" TTL":                          {TTL: -time.Second},
		"NotFoundTTL":                   {NotFoundTTL: -2},
		"TTL is 60ns":                   {TTL: 60},
		"StaleWhileRevalidate":          {StaleWhileRevalidate: -2},
		"StaleIfError":                  {StaleIfError: -2},
		"Patience":                      {Patience: policies.Off},
		"RefreshTimeout":                {RefreshTimeout: policies.Off},
		"IgnoreHeaders[0]":              {IgnoreHeaders: []string{"X Y"}},
		"IgnoreHeaders[1]":              {IgnoreHeaders: []string{"X-Y", "authorization"}},
		"IgnoreHeaders[0] is x-api-key": {IgnoreHeaders: []string{"x-api-key"}},
	} {
		require.ErrorContains(t, cfg.Validate(), field)
		assert.Panics(t, func() { cache.New(cfg) })
	}
}
