package cache_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/contrib/cache"
	"github.com/holdfast/holdfast/policies"
)

func TestWriteToAnotherURLIsVisibleByDefault(t *testing.T) {
	for name, statusBefore := range map[string]int{"200": http.StatusOK, "404": http.StatusNotFound} {
		forEachProtocol(t, name, func(t *testing.T, p protocol) {
			var paid atomic.Bool
			f := p.newFixture(t, func(w http.ResponseWriter, req *http.Request, _ int) {
				if req.Method == http.MethodPost {
					paid.Store(true)
				} else if !paid.Load() {
					w.WriteHeader(statusBefore)
				}
				fmt.Fprint(w, "paid=", paid.Load())
			}, withCache(cache.Config{}))
			assert.Equal(t, "miss paid=false", f.get(withURL("/invoices/1")).formatSummary())
			f.get(withMethod(http.MethodPost), withURL("/invoices/1/pay"))
			assert.Equal(t, "miss paid=true", f.get(withURL("/invoices/1")).formatSummary())
		})
	}
}

func TestExpiredResponseIsFetchedByDefault(t *testing.T) {
	forEachProtocol(t, "max-age=1, Age 29", func(t *testing.T, p protocol) {
		f := p.newFixture(t, respondVersion(cacheControl, "max-age=1", "Age", "29"), withCache(cache.Config{}))
		assert.Equal(t, "miss v1, miss v2", f.get().formatSummary()+", "+f.get().formatSummary())
	})
}

func TestReuseRequiresPermission(t *testing.T) {
	const reused, fetched, stale = "hit v1", "miss v2", "stale v1"
	var defaults cache.Config
	for name, tc := range map[string]struct {
		cfg      cache.Config
		origin   handler
		expected string // 3s later
	}{
		"no headers":                   {defaults, respondVersion(), fetched},
		"Last-Modified":                {defaults, respondVersion("Last-Modified", formatDate(-time.Hour)), fetched},
		"301":                          {defaults, respondStatus(301), fetched},
		"404":                          {defaults, respondStatus(404), fetched},
		"404 with max-age":             {defaults, respondStatus(404, cacheControl, "max-age=60"), reused},
		"404 with NotFoundTTL":         {cache.Config{NotFoundTTL: time.Minute}, respondStatus(404), reused},
		"404 with a short TTL":         {cache.Config{TTL: time.Second}, respondStatus(404), fetched},
		"404 with NotFoundTTL off":     {cache.Config{NotFoundTTL: policies.Off}, respondStatus(404, cacheControl, "max-age=60"), fetched},
		"TTL":                          {cache.Config{TTL: time.Minute}, respondVersion(), reused},
		"expired TTL":                  {cache.Config{TTL: time.Second}, respondVersion(), fetched},
		"s-maxage":                     {defaults, respondVersion(cacheControl, "s-maxage=60"), fetched},
		"s-maxage shorter than TTL":    {cache.Config{TTL: time.Minute}, respondVersion(cacheControl, "s-maxage=1"), fetched},
		"max-age in Pragma":            {defaults, respondVersion("Pragma", "max-age=60"), fetched},
		"expired max-age":              {defaults, respondVersion(cacheControl, "max-age=1"), fetched},
		"stale-while-revalidate":       {defaults, respondVersion(cacheControl, "max-age=1, stale-while-revalidate=60"), stale},
		"StaleWhileRevalidate":         {ttlConfig, respondVersion(cacheControl, "max-age=1"), stale},
		"StaleWhileRevalidate off":     {noStaleConfig, respondVersion(cacheControl, "max-age=1, stale-while-revalidate=60"), fetched},
		"Age with a fraction":          {defaults, respondVersion(cacheControl, "max-age=60", "Age", "7200.0"), fetched},
		"Age with a parameter":         {defaults, respondVersion(cacheControl, "max-age=60", "Age", "7200;a=b"), fetched},
		"Age without a number ignored": {defaults, respondVersion(cacheControl, "max-age=60", "Age", "abc"), reused},
	} {
		runSynctest(t, name, func(t *testing.T) {
			f := newFixture(tc.cfg, tc.origin)
			f.get()
			synctest.Sleep(3 * time.Second)
			assert.Equal(t, tc.expected, f.get().formatSummary())
			synctest.Wait()
		})
	}
}

func TestExpiresMustBeAnHTTPDate(t *testing.T) {
	const valid, invalid = "hit v1", "miss v2"
	for expires, expected := range map[string]string{
		"Thu, 18 Aug 2050 02:01:18 GMT":     valid,
		"Thursday, 18-Aug-50 02:01:18 GMT":  valid,
		"Mon Aug  8 02:01:18 2050":          valid,
		"Thu, 18 Aug 2050 2:01:18 GMT":      invalid,
		"Thu, 18  Aug  2050 02:01:18 GMT":   invalid,
		"Thu, 18 Aug 2050 02:01:18.5 GMT":   invalid,
		"Thursday, 18-Aug-50 02:01:18 AEST": invalid,
		"0":                                 invalid,
		"Thu, 18 Aug 2050 02:01:18 GMT|0":   invalid, // two header lines
	} {
		runOnBothProtocols(t, expires, func(w http.ResponseWriter, req *http.Request, n int) {
			w.Header()["Expires"] = strings.Split(expires, "|")
			respondVersion()(w, req, n)
		}, func(t *testing.T, f *fixture) {
			f.get()
			assert.Equal(t, expected, f.get().formatSummary())
		})
	}
}

func TestCallDoesNotJoinExpiredResponseInFlight(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slowBody := flushThen("a", respondAfter(20*time.Second, respondVersion()), cacheControl, "max-age=1", "Content-Length", "3")
		f := newFixture(cache.Config{}, respondInSequence(slowBody, respondVersion()))
		leader := startFetch(f)
		synctest.Sleep(10 * time.Second)
		assert.Equal(t, "miss v2", f.get().formatSummary())
		assert.Equal(t, "miss av1", (<-leader).formatSummary())
	})
}

func TestPrivateResponseIsStoredForKnownUser(t *testing.T) {
	origin := respondVersion(cacheControl, "private, max-age=60")
	f := newFixture(cache.Config{}, origin)
	for _, status := range []string{"miss", "hit"} {
		assert.Equal(t, status+" v1", f.get(withHeader("Authorization", "ann")).formatSummary())
		assert.Equal(t, status+" v2", f.get(withHeader("Authorization", "bob")).formatSummary())
	}
	f = newFixture(cache.Config{Identity: func(*http.Request) string { return "ann" }}, origin)
	assert.Equal(t, "miss v1, hit v1", f.get().formatSummary()+", "+f.get().formatSummary())
}
