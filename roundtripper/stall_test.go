package roundtripper_test

import (
	"net/http"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
)

// newStackWithHistory returns a default stack that has had a fast response for each of paths.
func newStackWithHistory(t *testing.T, paths ...string) (http.RoundTripper, *chaos.Transport) {
	server := newChaosTransport(chaos.Latency(20 * time.Millisecond))
	rt := newStack(t, server, policies.Default())
	for _, path := range paths {
		sendGET(t.Context(), rt, apiURL+path).requireOK(t, "ok")
	}
	return rt, server
}

func TestRespondingOriginIsNotLimitedTo256Calls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Latency(5*time.Second)), policies.Default())
		sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
		results := sendAtRate(1500, 4*time.Millisecond, func(int) callResult { return getWithTimeout(rt, apiURL, 15*time.Second) })
		assertAllSucceeded(t, results)
		assert.Equal(t, 5*time.Second, getMaxDuration(results))
	})
}

func TestOpenStreamsDoNotStallTheOrigin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt, server := newStackWithHistory(t, "")
		server.SetRules(chaos.Download.Stall(1, 30*time.Second))
		results := sendAtRate(1500, 4*time.Millisecond, func(int) callResult { return sendGET(t.Context(), rt, apiURL) })
		assertAllSucceeded(t, results)
		assert.Equal(t, 30*time.Second, getMaxDuration(results))
	})
}

func TestStalledScopeHoldsNewCallsUntilAResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt, server := newStackWithHistory(t, "")
		server.SetRules(chaos.Latency(10 * time.Second))
		sentCount := make(chan int, 1)
		time.AfterFunc(9*time.Second, func() { sentCount <- countRequests(server) })
		assertAllSucceeded(t, sendAtRate(600, 10*time.Millisecond, func(int) callResult { return getWithTimeout(rt, apiURL, 100*time.Second) }))
		assert.InDelta(t, 256, <-sentCount, 32)
	})
}

func TestStalledRouteDoesNotDelayAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt, server := newStackWithHistory(t, "/SECRET", "/good")
		server.SetRules(chaos.Hang().Path("/SECRET"))
		var wg sync.WaitGroup
		var results []callResult
		wg.Go(func() {
			results = sendAtRate(40, 200*time.Millisecond, func(int) callResult { return getWithTimeout(rt, apiURL+"/good", 10*time.Second) })
		})
		stalled := sendAtRate(400, 10*time.Millisecond, func(index int) callResult {
			if index == 399 { // ends before a pending call does
				return getWithTimeout(rt, apiURL+"/SECRET", time.Second)
			}
			return getWithTimeout(rt, apiURL+"/SECRET", 10*time.Second)
		})
		wg.Wait()
		assertAllSucceeded(t, results)
		assert.Zero(t, getMaxDuration(results))

		err := stalled[399].err
		require.ErrorIs(t, err, policies.ErrBulkheadFull)
		assertNotSent(t, err)
		assert.Equal(t, policies.ScopeRoute, getRejectionScope(t, err))
		assert.NotContains(t, policies.AsError(err).Error(), "SECRET")
	})
}
