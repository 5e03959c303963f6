package outbox_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/outbox"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// enqueueMany stores count requests, each with its own URL under prefix.
func (r *testOutbox) enqueueMany(count int, method, prefix string, header ...string) {
	for i := range count {
		r.enqueue(newRequest(r.t, method, fmt.Sprint(prefix, "/", i), strings.NewReader("audio"), header...))
	}
}

func (r *testOutbox) countEntries(state outbox.State) int {
	return len(slices.DeleteFunc(r.listEntries(), func(entry outbox.Entry) bool { return entry.State != state }))
}

// failUntil returns the results of failure for duration, and 200 afterwards.
func failUntil(duration time.Duration, failure transportFunc) transportFunc {
	recoveryTime := time.Now().Add(duration)
	return func(req *http.Request) (*http.Response, error) {
		if time.Now().Before(recoveryTime) {
			return failure(req)
		}
		return respondOK(req)
	}
}

func TestOriginOutageLeavesMostUnkeyedEntriesPending(t *testing.T) {
	for name, tc := range map[string]struct {
		concurrency int
		isSameURL   bool
	}{"distinct URLs": {}, "one URL": {isSameURL: true}, "Concurrency 32": {concurrency: 32}} {
		t.Run(name, func(t *testing.T) {
			forEachProtocol(t, func(t *testing.T, serve func(http.HandlerFunc) http.RoundTripper) {
				var isUp atomic.Bool
				var requestCount atomic.Int64
				r := newTestOutbox(t, outbox.Config{Concurrency: tc.concurrency, Transport: serve(func(w http.ResponseWriter, _ *http.Request) {
					if requestCount.Add(1); !isUp.Load() {
						w.WriteHeader(http.StatusServiceUnavailable)
					}
				})})
				for i := range 50 {
					url := "https://primary.test/jobs"
					if !tc.isSameURL {
						url += fmt.Sprint("/", i)
					}
					r.enqueue(newRequest(t, http.MethodPost, url, strings.NewReader("audio")))
				}
				defer r.start()()
				synctest.Sleep(30 * time.Minute)
				pendingCount := r.countEntries(outbox.Pending)
				t.Logf("%d of 50 pending", pendingCount)
				assert.GreaterOrEqual(t, pendingCount, 28)

				isUp.Store(true)
				synctest.Sleep(5 * time.Minute)
				assert.Len(t, r.handled.snapshot(), pendingCount)
				assert.EqualValues(t, 50, requestCount.Load(), "no entry is sent twice")
			})
		})
	}
}

func TestOutageOfNewlyEnqueuedEntriesBacksOff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{}, respondWith(503, ""))
		defer r.start()()
		for range 50 {
			r.enqueue(newPost(t, "audio"))
			synctest.Sleep(10 * time.Second)
		}
		assert.GreaterOrEqual(t, r.countEntries(outbox.Pending), 35)
	})
}

func TestProbesPreferRepeatableEntries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{}, respondWith(503, ""))
		r.enqueueMany(30, http.MethodPost, jobsURL+"/a")
		r.enqueueMany(30, http.MethodPut, jobsURL+"/b")
		for i := range 30 {
			r.enqueue(newRequest(t, http.MethodPut, fmt.Sprint(jobsURL, "/a/put", i), nil))
		}
		r.runFor(30 * time.Minute)
		assert.LessOrEqual(t, r.countEntries(outbox.Parked), 6, "only deliveries that started before the backoff")
	})
}

func TestBacklogResumesAfterFirstSuccess(t *testing.T) {
	for name, restartsDuringOutage := range map[string]bool{"one process": false, "restart": true} {
		runSynctest(t, name, func(t *testing.T) {
			r := newTestOutbox(t, outbox.Config{}, failUntil(3*time.Hour, refuseConnection))
			r.enqueueMany(40, http.MethodPut, jobsURL)
			if restartsDuringOutage {
				r.runFor(3*time.Hour - time.Minute)
				r.reopen()
			}
			r.runFor(4 * time.Hour)

			sent := r.sent.snapshot()
			require.Len(t, r.handled.snapshot(), 40)
			successes := sent[len(sent)-40:]
			t.Logf("%d failed requests; backlog delivered %v after the first success", len(sent)-40, successes[39].at.Sub(successes[0].at))
			assert.Less(t, len(sent)-40, 170, "failed requests in 3 hours")
			assert.WithinDuration(t, successes[0].at, successes[39].at, time.Minute)
		})
	}
}

func TestRecoveryKeepsRetryAfterOfEntry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{Concurrency: 1}, respondWith(429, "", "Retry-After", "3600"), failUntil(time.Minute, refuseConnection))
		id := r.enqueue(newPost(t, "audio"))
		r.enqueueMany(10, http.MethodPut, jobsURL)
		r.runFor(59 * time.Minute)
		assert.Len(t, r.handled.snapshot(), 10)
		assert.Equal(t, 1, r.getEntry(id).Attempts)
	})
}

func TestOriginBackoffFollowsRetryAfter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{Concurrency: 1}, respondWith(429, "", "Retry-After", "120"))
		r.enqueueMany(20, http.MethodPost, jobsURL)
		r.runFor(119 * time.Second)
		assert.Len(t, r.sent.snapshot(), 3)
	})
}

func TestFailingEntriesDoNotDelayOthersOfTheirOrigin(t *testing.T) {
	for name, tc := range map[string]struct{ failingPrefix, failingAccount string }{
		"another path":    {"http://primary.test/failing", "healthy"},
		"another account": {jobsURL, "failing"},
	} {
		runSynctest(t, name, func(t *testing.T) {
			r := newTestOutbox(t, outbox.Config{}, func(req *http.Request) (*http.Response, error) {
				if strings.Contains(req.URL.Path+req.Header.Get("Stripe-Account"), "failing") {
					return respondWith(500, "")(req)
				}
				return respondOK(req)
			})
			r.enqueueMany(100, http.MethodPut, tc.failingPrefix, "Stripe-Account", tc.failingAccount)
			r.enqueue(newRequest(t, http.MethodPut, jobsURL+"/healthy", nil, "Stripe-Account", "healthy"))
			r.runFor(10 * time.Second)
			assert.Len(t, r.handled.snapshot(), 1)
		})
	}
	runSynctest(t, "a new entry after their retries have backed off", func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{}, failUntil(time.Hour, respondWith(500, "")))
		r.enqueueMany(2, http.MethodPut, jobsURL)
		defer r.start()()
		synctest.Sleep(time.Hour)
		r.enqueue(newPost(t, "audio"))
		synctest.Wait()
		assert.NotEmpty(t, r.handled.snapshot())
	})
}

func TestRetryBypassesOriginBackoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{}, failUntil(time.Hour, refuseConnection))
		r.enqueueMany(40, http.MethodPost, jobsURL)
		defer r.start()()
		synctest.Sleep(time.Hour)
		require.NoError(t, r.Retry(r.listEntries()[39].ID))
		synctest.Wait()
		assert.NotEmpty(t, r.handled.snapshot())
	})
}

func TestHungOriginsDoNotHoldEveryWorker(t *testing.T) {
	for name, tc := range map[string]struct{ concurrency, hungOriginCount int }{
		"default, 1 origin": {0, 1}, "default, 20 origins": {0, 20}, "Concurrency 2": {2, 1}, "Concurrency 8": {8, 2},
	} {
		t.Run(name, func(t *testing.T) {
			forEachProtocol(t, func(t *testing.T, serve func(http.HandlerFunc) http.RoundTripper) {
				r := newTestOutbox(t, outbox.Config{Concurrency: tc.concurrency, Transport: serve(func(_ http.ResponseWriter, req *http.Request) {
					if req.Host != "healthy.test" {
						<-req.Context().Done()
					}
				})})
				defer r.start()()
				for i := range tc.hungOriginCount {
					for j := range max(20/tc.hungOriginCount, 5) {
						r.enqueue(newRequest(t, http.MethodDelete, fmt.Sprintf("https://hung%d.test/%d", i, j), nil))
					}
					synctest.Wait()
				}
				r.enqueueMany(3, http.MethodPost, "https://healthy.test")
				synctest.Sleep(time.Second)
				assert.Len(t, r.handled.snapshot(), 3)
			})
		})
	}
}

func TestConcurrencyLimits(t *testing.T) {
	for name, tc := range map[string]struct{ concurrency, originCount, expectedPeak int }{
		"default, one origin":    {0, 1, 4},
		"default, many origins":  {0, 80, 64},
		"explicit, one origin":   {8, 1, 6},
		"explicit, many origins": {8, 10, 8},
		"1":                      {1, 2, 1},
	} {
		runSynctest(t, name, func(t *testing.T) {
			r := newTestOutbox(t, outbox.Config{Concurrency: tc.concurrency}, delayResponse(time.Second, respondOK))
			for i := range tc.originCount {
				r.enqueueMany(80/tc.originCount, http.MethodPost, fmt.Sprintf("http://origin%d.test", i))
			}
			defer r.start()()
			actualPeak := 0
			for synctest.Wait(); r.Usage().Entries > 0; synctest.Sleep(time.Second) {
				actualPeak = max(actualPeak, r.countEntries(outbox.Active))
			}
			assert.Equal(t, tc.expectedPeak, actualPeak)
		})
	}
}

func TestEntriesForOneURLAreDeliveredInOrder(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, serve func(http.HandlerFunc) http.RoundTripper) {
		var mu sync.Mutex
		methodsByPath := map[string][]string{}
		r := newTestOutbox(t, outbox.Config{Query: []string{"force"}, Transport: serve(func(w http.ResponseWriter, req *http.Request) {
			time.Sleep(rand.N(time.Second))
			if rand.N(3) == 0 {
				w.WriteHeader(http.StatusTooManyRequests)
				return
			}
			mu.Lock()
			defer mu.Unlock()
			methodsByPath[req.URL.Path] = append(methodsByPath[req.URL.Path], req.Method)
		})})
		for i := range 30 {
			r.enqueue(newRequest(t, http.MethodPut, fmt.Sprint("https://primary.test/documents/", i), nil))
			r.enqueue(newRequest(t, http.MethodPatch, fmt.Sprint("https://PRIMARY.test:443/documents/", i), nil))
			r.enqueue(newRequest(t, http.MethodDelete, fmt.Sprint("https://primary.test/documents/", i, "?force=1"), nil))
		}
		r.runFor(week)

		require.Len(t, methodsByPath, 30)
		for path, methods := range methodsByPath {
			assert.Equal(t, []string{http.MethodPut, http.MethodPatch, http.MethodDelete}, methods, path)
		}
	})
}

func (r *testOutbox) listSentBodies() (bodies []string) {
	for _, sent := range r.sent.snapshot() {
		bodies = append(bodies, sent.body)
	}
	return bodies
}

func TestOrderHoldsWhenClockIsSetBack(t *testing.T) {
	dir := t.TempDir()
	box := must(outbox.Open(dir, outbox.Config{}))
	must(box.Enqueue(newPost(t, "first")))
	require.NoError(t, box.Close())
	synctest.Test(t, func(t *testing.T) { // its clock starts in the year 2000
		r := newTestOutbox(t, outbox.Config{}, respondOK)
		r.dir = dir
		r.reopen()
		r.enqueue(newPost(t, "second"))
		r.runFor(time.Second)
		assert.Equal(t, []string{"first", "second"}, r.listSentBodies())
	})
}

func TestOnlyUndeliveredEntryBlocksItsURL(t *testing.T) {
	for name, tc := range map[string]struct {
		firstResult transportFunc
		orderKey    func(*http.Request) string
		expected    []string
	}{
		"pending":                  {respondWith(429, "", "Retry-After", "3600"), nil, []string{"first"}},
		"pending, empty order key": {respondWith(429, "", "Retry-After", "3600"), func(*http.Request) string { return "" }, []string{"first", "second"}},
		"parked":                   {dropResponse, nil, []string{"first", "second"}},
		"dead":                     {respondWith(422, ""), nil, []string{"first", "second"}},
		"answered":                 {respondOK, nil, []string{"first", "second"}},
	} {
		runSynctest(t, name, func(t *testing.T) {
			r := newTestOutbox(t, outbox.Config{
				Concurrency: 1, OrderKey: tc.orderKey,
				Handle: func(context.Context, outbox.Entry, *http.Response) error { return assert.AnError },
			}, tc.firstResult, respondOK)
			firstID := r.enqueue(newPost(t, "first"))
			r.enqueue(newPost(t, "second"))
			r.runFor(time.Minute)
			assert.Equal(t, tc.expected, r.listSentBodies())

			require.NoError(t, r.Delete(firstID))
			r.runFor(time.Minute)
			assert.Equal(t, []string{"first", "second"}, r.listSentBodies())
		})
	}
}

func TestRequeuedEntryWaitsForActiveEntryAndPrecedesLaterOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newTestOutbox(t, outbox.Config{}, respondWith(422, ""), delayResponse(time.Second, respondOK))
		id := r.enqueue(newPost(t, "first"))
		r.enqueue(newPost(t, "second"))
		r.enqueue(newPost(t, "third"))
		defer r.start()()
		synctest.Wait()
		require.NoError(t, r.Retry(id))
		synctest.Wait()
		assert.Equal(t, []string{"first", "second"}, r.listSentBodies())
		synctest.Sleep(time.Minute)
		assert.Equal(t, []string{"first", "second", "first", "third"}, r.listSentBodies())
	})
}

func TestNewWriteStaysBehindStoredOne(t *testing.T) {
	t.Run("route", func(t *testing.T) { checkWriteOrder(t, false) })
	t.Run("layer", func(t *testing.T) { checkWriteOrder(t, true) })
}

func checkWriteOrder(t *testing.T, hasLayer bool) {
	forEachProtocol(t, func(t *testing.T, serve func(http.HandlerFunc) http.RoundTripper) {
		var isUp atomic.Bool
		var processed eventRecorder[string]
		base := serve(func(w http.ResponseWriter, req *http.Request) {
			if !isUp.Load() {
				w.WriteHeader(http.StatusTooManyRequests)
				return
			}
			processed.add(readAll(t, req.Body))
		})
		var client *http.Client
		r := newTestOutbox(t, outbox.Config{Transport: transportFunc(func(req *http.Request) (*http.Response, error) {
			return client.Transport.RoundTrip(req)
		})})
		opts := []roundtripper.Option{roundtripper.WithFallback("https://primary.test", r.Route())}
		if hasLayer {
			opts = append(opts, roundtripper.WithCallLayers(r.Layer()))
		}
		client = must(roundtripper.Wrap(&http.Client{Transport: base}, policies.Default(), opts...))
		sendRequest := func(method, path, body string) (isStored bool) {
			resp, err := client.Do(newRequest(t, method, "https://primary.test"+path, strings.NewReader(body)))
			require.NoError(t, err)
			defer resp.Body.Close()
			assert.False(t, roundtripper.OutcomeUnknown(resp, nil))
			_, isStored = outbox.Stored(resp)
			assert.Equal(t, isStored, roundtripper.ReportOf(resp, nil).Route > 0)
			return isStored
		}

		require.True(t, sendRequest(http.MethodPut, "/a", "version 1"))
		isUp.Store(true)
		assert.True(t, sendRequest(http.MethodPatch, "/a", "version 2"))
		assert.False(t, sendRequest(http.MethodGet, "/a", "read"))
		assert.False(t, sendRequest(http.MethodPut, "/b", "other URL"))
		_, err := client.Do(newRequest(t, http.MethodDelete, "https://primary.test/a", nil, "X-Dry-Run", "1"))
		require.ErrorIs(t, err, policies.ErrNotSent)
		require.ErrorContains(t, err, "X-Dry-Run")
		r.runFor(time.Minute)
		assert.False(t, sendRequest(http.MethodPut, "/a", "version 3"))
		assert.Equal(t, []string{"read", "other URL", "version 1", "version 2", "version 3"}, processed.snapshot())
	})
}

func TestRandomOperatorCallsKeepOneDeliveryPerURLAndDrain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		results := []transportFunc{respondOK, respondOK, refuseConnection, dropResponse, respondWith(422, ""), respondWith(429, "")}
		var inFlightURLs sync.Map
		r := newTestOutbox(t, outbox.Config{MaxDelay: 4 * time.Second}, func(req *http.Request) (*http.Response, error) {
			_, isDuplicate := inFlightURLs.LoadOrStore(req.URL.String(), true)
			assert.False(t, isDuplicate, "concurrent deliveries to %s", req.URL)
			defer inFlightURLs.Delete(req.URL.String())
			return delayResponse(rand.N(time.Second), results[rand.N(len(results))])(req)
		})
		defer r.start()()
		var ids []string
		for range 150 {
			url := fmt.Sprintf("http://origin%d.test/%d", rand.N(3), rand.N(4))
			ids = append(ids, r.enqueue(newRequest(t, http.MethodPost, url, nil)))
			operation := []func(string) error{r.Retry, r.Resend, r.Delete}[rand.N(3)]
			_ = operation(ids[max(len(ids)-1-rand.N(20), 0)]) // fails for an active or delivered entry
			time.Sleep(rand.N(200 * time.Millisecond))
		}
		synctest.Sleep(time.Hour)
		assert.Equal(t, r.Usage().Entries, r.countEntries(outbox.Parked)+r.countEntries(outbox.Dead))
		assert.NotEmpty(t, r.handled.snapshot())
	})
}
