package roundtripper_test

import (
	"context"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// bodyTracker counts the response bodies that are open.
type bodyTracker struct {
	nethttp.PassThrough
	openCount atomic.Int32
}

func (b *bodyTracker) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := b.Next.RoundTrip(req)
	if err == nil && resp.Body != http.NoBody {
		b.openCount.Add(1)
		bodyio.CloseWithResponse(resp, bodyio.CloserFunc(sync.OnceFunc(func() { b.openCount.Add(-1) })))
	}
	return resp, err
}

func TestPanicInAnObserverReleasesEverything(t *testing.T) {
	defer slog.SetDefault(slog.Default())
	slog.SetDefault(slog.New(slog.DiscardHandler))
	faults := []chaos.Rule{chaos.Status(503, chaos.Body("busy")), chaos.Hang(), chaos.Status(503, chaos.Body("busy")), chaos.Download.Stall(1, chaos.Forever)}
	cfg := policies.Config{Timeouts: policies.Timeouts{Attempt: time.Second}, Breaker: policies.Breaker{Failures: 1}, Retry: policies.Retry{MaxAttempts: 3}}

	// The observer panics at each event of the call in turn.
	for panicAt, eventCount := 1, 1; panicAt <= eventCount; panicAt++ {
		synctest.Test(t, func(t *testing.T) {
			base, count := new(bodyTracker), atomic.Int32{}
			base.Self, base.Next = base, newChaosTransport(chaos.Sequence(faults...))
			rt := newStack(t, base, cfg, roundtripper.WithFallback(apiURL, route{URL: apiURL + "/v2"}), roundtripper.WithObserver(func(context.Context, policies.Event) {
				if int(count.Add(1)) == panicAt {
					panic("observer")
				}
			}))
			var openBodies atomic.Int32
			req := newRequest(t.Context(), "PUT", apiURL, nil)
			req.GetBody = func() (io.ReadCloser, error) {
				openBodies.Add(1)
				return struct {
					io.Reader
					io.Closer
				}{strings.NewReader("x"), bodyio.CloserFunc(sync.OnceFunc(func() { openBodies.Add(-1) }))}, nil
			}
			req.Body, _ = req.GetBody()
			func() {
				defer func() { _ = recover() }()
				sendRequest(rt, req)
			}()
			synctest.Wait()
			stats := rt.Stats()[0]
			assert.Zero(t, stats.InFlight+stats.Queued, "event %d", panicAt)
			assert.Zero(t, base.openCount.Load(), "event %d", panicAt)
			assert.Zero(t, openBodies.Load(), "event %d", panicAt)
			time.Sleep(time.Hour)
			assert.Equal(t, stats.Timeouts, append(rt.Stats(), stats)[0].Timeouts)
			if int(count.Load()) >= panicAt {
				eventCount = panicAt + 1
			}
		})
		if panicAt == eventCount {
			assert.Greater(t, eventCount, 15)
		}
	}
}

func TestPanicInTheBaseCountsNoTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var events eventRecorder
		var ctx context.Context
		base := transportFunc(func(req *http.Request) (*http.Response, error) { ctx = req.Context(); panic("base") })
		rt := newStack(t, base, newTimeoutConfig(policies.Timeouts{Attempt: time.Second}), roundtripper.WithObserver(events.observe))
		body := newNonReplayableBody("x")
		assert.PanicsWithValue(t, "base", func() { sendGET(t.Context(), rt, apiURL) })
		assert.PanicsWithValue(t, "base", func() { sendRequest(rt, newRequest(t.Context(), "POST", apiURL, body)) })
		assert.Error(t, ctx.Err())
		assert.NotZero(t, body.closeCount.Load())
		time.Sleep(time.Minute)
		assert.Empty(t, filterEvents[policies.TimedOut](&events))
		assert.Zero(t, rt.Stats()[0].Timeouts)
	})
}
