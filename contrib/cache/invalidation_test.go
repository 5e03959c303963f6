package cache_test

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"strconv"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/contrib/cache"
)

func TestInvalidationByUnsafeMethod(t *testing.T) {
	const invalidated, markedStale, kept = "error, miss v4", "stale v1, miss v4", "hit v1, hit v1"
	for name, tc := range map[string]struct {
		method, url string
		response    handler
		expected    string // with the origin down, and then up
	}{
		"PUT":                        {"PUT", targetURL, respondStatus(204), invalidated},
		"DELETE":                     {"DELETE", targetURL, respondStatus(200), invalidated},
		"POST with a redirect":       {"POST", targetURL, respondStatus(303), invalidated},
		"an unknown method":          {"FROB", targetURL, respondStatus(200), invalidated},
		"an equivalent URL":          {"PATCH", "http://u:p@ORIGIN.test:80/item#top", respondStatus(200), invalidated},
		"Location":                   {"POST", "/items", respondStatus(201, "Location", "/item"), invalidated},
		"Content-Location":           {"POST", "/items", respondStatus(200, "Content-Location", targetURL), invalidated},
		"Location on another origin": {"POST", "http://other.test/", respondStatus(201, "Location", targetURL), kept},
		"another URL":                {"PUT", "/item/2", respondStatus(200), kept},
		"rejected":                   {"PUT", targetURL, respondStatus(403), kept},
		"of a deleted resource":      {"DELETE", targetURL, respondStatus(404), markedStale},
		"OPTIONS":                    {"OPTIONS", targetURL, respondStatus(200), kept},
		"of unknown outcome":         {"PUT", targetURL, abortResponse, markedStale},
		"status 500":                 {"PUT", targetURL, respondStatus(500), markedStale},
		"whose precondition fails":   {"PUT", targetURL, respondStatus(412), markedStale},
	} {
		runSynctest(t, name, func(t *testing.T) {
			f := newAgedFixture(0, respondVersion(), tc.response, abortResponse, respondVersion())
			f.get(withMethod(tc.method), withURL(tc.url), withHeader("Authorization", "someone else"))
			assert.Equal(t, tc.expected, f.get().formatSummary()+", "+f.get().formatSummary())
		})
	}
}

func TestWriteInvalidatesMissInFlight(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(ttlConfig, respondInSequence(respondAfter(time.Second, respondVersion()), respondVersion()))
		earlierCall := startFetch(f)
		f.get(withMethod("PUT"))
		assert.Equal(t, "miss v3", f.get().formatSummary(), "the call must not join the earlier flight")
		assert.Equal(t, "miss v1", (<-earlierCall).formatSummary())
		assert.Equal(t, "hit v3", f.get().formatSummary())
	})
}

func TestWriteInvalidatesRefreshInFlight(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newAgedFixture(ageJustExpired, respondVersion(), respondAfter(time.Second, respondVersion()), respondVersion())
		f.get()
		synctest.Wait()
		f.get(withMethod("PUT"))
		time.Sleep(2 * time.Second)
		assert.Equal(t, "miss v4", f.get().formatSummary())
	})
}

func TestWriteInvalidatesStaleEntryOfWaitingCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newAgedFixture(ageLongExpired, respondVersion(), respondAfter(time.Second, respondStatus(503)), respondVersion())
		waiting := startFetch(f)
		f.get(withMethod("DELETE"))
		assert.Equal(t, "miss v2", (<-waiting).formatSummary())
	})
}

func TestReadsObserveCompletedWrites(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var version, acknowledged atomic.Int64
		f := newFixture(cache.Config{TTL: 20 * time.Millisecond, StaleWhileRevalidate: time.Second}, func(w http.ResponseWriter, req *http.Request, n int) {
			if req.Method == http.MethodPut {
				version.Add(1)
			}
			text := fmt.Sprint(version.Load())
			time.Sleep(time.Duration(n%4) * time.Millisecond)
			fmt.Fprint(w, text)
		})
		runConcurrently(8, func(worker int) result {
			random := rand.New(rand.NewPCG(1, uint64(worker)))
			for range 300 {
				time.Sleep(time.Duration(random.IntN(3)) * time.Millisecond)
				if worker == 0 && random.IntN(8) == 0 {
					f.get(withMethod("PUT"))
					acknowledged.Add(1)
				}
				minVersion := acknowledged.Load()
				actual, _ := strconv.ParseInt(f.get(withHeader("Cookie", fmt.Sprint(worker%2))).text, 10, 64)
				assert.GreaterOrEqual(t, actual, minVersion)
			}
			return result{}
		})
		time.Sleep(time.Second)
		assert.Less(t, f.requestCount(), 8*300/4)
	})
}
