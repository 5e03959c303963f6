package roundtripper_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestLostHTTP2ConnectionCountsAsOneFailure(t *testing.T) {
	const callCount = 150
	allArrived := make(chan struct{})
	var pendingCount atomic.Int32
	server := wiretest.HTTP2.StartServer(t, func(number int, w http.ResponseWriter, r *http.Request) {
		if number == 1 || number > 1+callCount {
			wiretest.WriteAndFlush(w, "ok")
			return
		}
		if pendingCount.Add(1) == callCount {
			close(allArrived)
		}
		wiretest.BlockUntilCanceled(r)
	})
	server.Base.MaxConnsPerHost = 1 // saves each retry a TLS handshake
	var events eventRecorder
	rt := newStack(t, server.Base, policies.Default(), roundtripper.WithObserver(events.observe))
	ctx := newTimeoutContext(t, time.Minute)
	sendGET(ctx, rt, server.URL).requireOK(t, "ok")

	results := make(chan []callResult, 1)
	go func() { results <- getConcurrently(ctx, rt, server.URL, callCount) }()
	select {
	case <-allArrived:
	case <-ctx.Done():
	}
	require.Equal(t, 1, server.ConnectionCount())
	server.CloseClientConnections()

	assertAllSucceeded(t, <-results)
	assert.Empty(t, filterEvents[policies.BreakerChanged](&events))
}

func TestWaitForMaxConnsPerHostDoesNotOpenTheBreaker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var requestCount atomic.Int32
		server := httptest.NewTestServer(t, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			requestCount.Add(1)
			wiretest.DrainBody(r)
			time.Sleep(6 * time.Second)
		}))
		base := server.Client().Transport.(*http.Transport)
		base.MaxConnsPerHost = 10
		var events eventRecorder
		rt := newStack(t, base, policies.Default(), roundtripper.WithObserver(events.observe))

		assertAllSucceeded(t, sendAtRate(60, 0, func(int) callResult { return sendRequest(rt, newPOST(t.Context(), "http://api.test")) }))
		assert.Empty(t, filterEvents[policies.BreakerChanged](&events))
		assert.EqualValues(t, 60, requestCount.Load())
	})
}

func TestHealthyStreamsEndingAtTheirDeadlineDoNotOpenTheBreaker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			for {
				wiretest.WriteAndFlush(w, "event\n")
				select {
				case <-time.After(300 * time.Millisecond):
				case <-r.Context().Done():
					return
				}
			}
		}))
		var events eventRecorder
		rt := newStack(t, server, policies.RPC(), roundtripper.WithObserver(events.observe))
		for _, r := range sendAtRate(10, 0, func(int) callResult { return getWithTimeout(rt, apiURL, 2*time.Second) }) {
			require.ErrorIs(t, r.readErr, context.DeadlineExceeded)
		}
		assert.Empty(t, filterEvents[policies.BreakerChanged](&events))
	})
}

func TestSilentBodiesOfDeclaredLengthOpenTheBreaker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Length", "100")
			wiretest.WriteAndFlush(w, "a")
			<-r.Context().Done()
		}))
		rt := newStack(t, server, policies.RPC())
		sendAtRate(10, 0, func(int) callResult { return getWithTimeout(rt, apiURL, 2*time.Second) })
		assert.Equal(t, policies.BreakerOpen, rt.Stats()[0].Breaker)
	})
}
