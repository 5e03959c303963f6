package roundtripper_test

import (
	"context"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/failsafe-go/failsafe-go/bulkhead"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

var singlePermitBulkhead = policies.Bulkhead{MaxConcurrent: 1, MaxQueue: policies.Off}

func TestPermitIsHeldUntilTheBodyEnds(t *testing.T) {
	for name, end := range map[string]func(*testing.T, io.ReadCloser, context.CancelFunc){
		"Close, twice": func(_ *testing.T, body io.ReadCloser, _ context.CancelFunc) { body.Close(); body.Close() },
		"EOF":          func(_ *testing.T, body io.ReadCloser, _ context.CancelFunc) { _, _ = io.ReadAll(body) },
		"cancel":       func(_ *testing.T, _ io.ReadCloser, cancel context.CancelFunc) { cancel(); synctest.Wait() },
		"unread past BodyIdle": func(t *testing.T, body io.ReadCloser, _ context.CancelFunc) {
			time.Sleep(time.Minute + 1)
			t.Cleanup(func() { body.Close() })
		},
	} {
		runInBubble(t, name, func(t *testing.T) {
			for _, rt := range []http.RoundTripper{
				newStack(t, newChaosTransport(), policies.Config{Bulkhead: singlePermitBulkhead}),
				roundtripper.Chain(newChaosTransport(), roundtripper.Bulkhead(singlePermitBulkhead)),
				roundtripper.Chain(newChaosTransport(), roundtripper.Bulkhead(singlePermitBulkhead), thirdPartyLayer, roundtripper.AttemptTimeout(policies.Timeouts{})),
			} {
				ctx, cancel := context.WithCancel(t.Context())
				first := openResponse(ctx, t, rt, apiURL)
				err := sendGET(t.Context(), rt, apiURL).err
				require.ErrorIs(t, err, policies.ErrBulkheadFull)
				require.ErrorIs(t, err, bulkhead.ErrFull)
				assertNotSent(t, err)
				sendGET(t.Context(), rt, backupURL).requireOK(t, "ok")

				end(t, first.Body, cancel)
				second := openResponse(t.Context(), t, rt, apiURL)
				first.Body.Close()
				cancel()
				require.ErrorIs(t, sendGET(t.Context(), rt, apiURL).err, policies.ErrBulkheadFull, "closing the first body must not release the second call's permit")
				second.Body.Close()
			}
		})
	}
}

func TestPermitOnLoopback(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) {
			switch r.URL.Path {
			case "/204":
				w.WriteHeader(http.StatusNoContent)
			case "/body":
				wiretest.WriteAndFlush(w, "body")
			}
		})
		rt := newStack(t, s.Base, policies.Config{Bulkhead: singlePermitBulkhead})
		for _, req := range []*http.Request{
			newRequest(t.Context(), "GET", s.URL+"/204", nil), newRequest(t.Context(), "GET", s.URL, nil), newRequest(t.Context(), "HEAD", s.URL+"/body", nil),
		} {
			_, err := rt.RoundTrip(req)
			require.NoError(t, err, "a response with no body needs no Close")
		}
		first := openResponse(t.Context(), t, rt, s.URL+"/body")
		require.ErrorContains(t, sendGET(t.Context(), rt, s.URL).err, "Bulkhead.MaxConcurrent = 1, Bulkhead.MaxQueue = Off")
		first.Body.Close()
		sendGET(t.Context(), rt, s.URL).requireOK(t, "")
	})
}

func TestBulkheadQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := policies.Config{Bulkhead: policies.Bulkhead{MaxConcurrent: 1, MaxQueue: 1}, Breaker: policies.Breaker{Failures: 1}}
		rt := newStack(t, newChaosTransport(), cfg)
		holder := openResponse(t.Context(), t, rt, apiURL)

		waiter := getInBackground(t.Context(), rt)
		assert.Equal(t, [2]int{1, 1}, [2]int{rt.Stats()[0].InFlight, rt.Stats()[0].Queued})
		require.ErrorContains(t, sendGET(t.Context(), rt, apiURL).err, "MaxQueue = 1")
		r := <-waiter
		require.ErrorContains(t, r.err, "MaxWait = 5s")
		assert.Equal(t, 5*time.Second, r.duration)

		require.ErrorIs(t, sendGET(newCancelingContext(t, time.Second), rt, apiURL).err, context.Canceled)
		r = sendGET(newTimeoutContext(t, time.Second), rt, apiURL)
		requireTimeout(t, r.err, context.DeadlineExceeded)
		assertNotSent(t, r.err)
		r = sendGET(roundtripper.WithTimeouts(t.Context(), policies.Timeouts{Total: time.Second}), rt, apiURL)
		requireTimeout(t, r.err, policies.ErrTotalTimeout)
		assert.Equal(t, time.Second, r.duration)

		waiter = getInBackground(t.Context(), rt)
		holder.Body.Close()
		r = <-waiter
		r.requireOK(t, "ok")
		assert.Zero(t, r.duration, "queue failures do not open the breaker")
	})
}

func TestBackoffHoldsNoPermit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Status(503, chaos.Body("busy")).First(1)), policies.Config{Bulkhead: singlePermitBulkhead})
		retrying := getInBackground(t.Context(), rt)
		sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
		(<-retrying).requireOK(t, "ok")
	})
}

func TestPanicReleasesThePermit(t *testing.T) {
	rt := newStack(t, transportFunc(func(*http.Request) (*http.Response, error) { panic("boom") }), policies.Config{Bulkhead: singlePermitBulkhead})
	assert.PanicsWithValue(t, "boom", func() { sendGET(t.Context(), rt, apiURL) })
	assert.PanicsWithValue(t, "boom", func() { sendRequest(rt, newRequest(t.Context(), "POST", apiURL, newNonReplayableBody("x"))) })
	assert.Zero(t, rt.Stats()[0].InFlight)
}

func TestAdaptiveLimitFindsTheCapacity(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var inFlight, peak atomic.Int32
		var workerCount atomic.Int32
		server := transportFunc(func(*http.Request) (*http.Response, error) {
			n := inFlight.Add(1)
			defer inFlight.Add(-1)
			peak.Store(max(peak.Load(), n))
			time.Sleep(200 * time.Millisecond * time.Duration(max(n, workerCount.Load())) / time.Duration(workerCount.Load()))
			return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
		})
		rt := roundtripper.Bulkhead(policies.Bulkhead{Adaptive: true, MaxConcurrent: 40, MaxWait: time.Hour})(server)
		measurePeak := func(duration time.Duration) int32 {
			peak.Store(0)
			var wg sync.WaitGroup
			for end, i := time.Now().Add(duration), 0; i < 60; i++ {
				wg.Go(func() {
					for time.Now().Before(end) {
						assert.NoError(t, sendGET(t.Context(), rt, apiURL).err)
					}
				})
			}
			wg.Wait()
			return peak.Load()
		}
		workerCount.Store(100)
		assert.EqualValues(t, 40, measurePeak(40*time.Second), "it grows to MaxConcurrent")
		workerCount.Store(5)
		minPeak := int32(40)
		for range 10 {
			minPeak = min(minPeak, measurePeak(10*time.Second))
		}
		assert.Less(t, minPeak, int32(40), "it shrinks when the origin queues")
	})
}

func TestQueuedCallIsRejectedWhenLatencyExceedsItsDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Latency(4*time.Second)), policies.Config{Bulkhead: policies.Bulkhead{MaxConcurrent: 1}})
		for range 20 {
			sendGET(t.Context(), rt, apiURL)
		}
		holder := getInBackground(t.Context(), rt)
		r := sendGET(newTimeoutContext(t, 6*time.Second), rt, apiURL)
		require.ErrorIs(t, r.err, policies.ErrBulkheadFull)
		assert.Less(t, r.duration, 2*time.Second)
		sendGET(newTimeoutContext(t, 10*time.Second), rt, apiURL).requireOK(t, "ok")
		<-holder
	})
}

func TestGraceHoldsNoPermit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := newBreakerConfig(policies.Breaker{Failures: 1, OpenFor: time.Second})
		cfg.Bulkhead.MaxConcurrent = 1
		rt := newStack(t, newChaosTransport(chaos.All(chaos.Status(500, chaos.Body("x")), chaos.Latency(time.Second)).First(1)), cfg)
		failing, queued := getInBackground(t.Context(), rt), getInBackground(t.Context(), rt)
		<-failing
		synctest.Wait()
		assert.Equal(t, [2]int{0, 1}, [2]int{rt.Stats()[0].InFlight, rt.Stats()[0].Queued})
		(<-queued).requireOK(t, "ok")
	})
}

func TestSlowTinyReadsKeepThePermit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Status(200, chaos.Body(strings.Repeat("x", 100))).First(1)), policies.Config{Bulkhead: singlePermitBulkhead})
		resp := openResponse(t.Context(), t, rt, apiURL)
		defer resp.Body.Close()
		for range 90 {
			_, err := resp.Body.Read(make([]byte, 1))
			require.NoError(t, err)
			time.Sleep(50 * time.Second)
		}
		require.ErrorIs(t, sendGET(t.Context(), rt, apiURL).err, policies.ErrBulkheadFull)
		time.Sleep(2 * time.Minute)
		sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
	})
}

func TestLoweredLimitCountsCallsInFlight(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		newLimitConfig := func(limit int) policies.Config {
			return policies.Config{Bulkhead: policies.Bulkhead{MaxConcurrent: limit}}
		}
		server := newChaosTransport(chaos.Latency(time.Second))
		rt := newStack(t, server, newLimitConfig(100))
		var group sync.WaitGroup
		defer group.Wait()
		for _, limit := range []int{100, 80, 60} {
			require.NoError(t, rt.Update(newLimitConfig(limit)))
			group.Go(func() { getConcurrently(t.Context(), rt, apiURL, 100) })
			synctest.Wait()
			assert.Equal(t, 100, countRequests(server))
		}
		synctest.Sleep(1500 * time.Millisecond)
		assert.Equal(t, 60, rt.Stats()[0].InFlight)
	})
}
