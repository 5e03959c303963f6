package state

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/policies"
)

const fastPeak = 20 * time.Millisecond

var pendingScopes = Scopes{Credential: 1, Route: 1, Path: 1}

// newPendingDetector has count calls to pendingScopes that await headers.
func newPendingDetector(t *testing.T, count int) *StallDetector {
	t.Helper()
	detector := new(StallDetector)
	for range count {
		require.True(t, detector.TryEnter() || detector.Enter(pendingScopes, fastPeak, clock.Never, 0).Admitted)
	}
	return detector
}

func isClosedChannel(channel <-chan struct{}) bool {
	select {
	case <-channel:
		return true
	default:
		return false
	}
}

func TestStallThresholds(t *testing.T) {
	for name, tc := range map[string]struct {
		count         int
		peak, elapsed time.Duration
		isStalled     bool
	}{
		"256 calls for 1s":       {StallCount, fastPeak, time.Second, true},
		"255 calls":              {StallCount - 1, fastPeak, time.Hour, false},
		"under 1s":               {StallCount, fastPeak, 999 * time.Millisecond, false},
		"4 times the peak":       {StallCount, 2 * time.Second, 8 * time.Second, true},
		"under 4 times the peak": {StallCount, 2 * time.Second, 7 * time.Second, false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				detector := newPendingDetector(t, tc.count)
				time.Sleep(tc.elapsed)
				assert.Equal(t, tc.isStalled, !detector.Enter(pendingScopes, tc.peak, clock.Never, 1).Admitted)
			})
		})
	}
}

func TestStallWaitersAreBoundedAndWokenByAResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		detector := newPendingDetector(t, 2*StallCount)
		first, second := detector.Enter(pendingScopes, fastPeak, clock.Never, 0), detector.Enter(pendingScopes, fastPeak, clock.Never, 0)
		time.Sleep(time.Second)
		require.NotNil(t, detector.Enter(pendingScopes, fastPeak, clock.Never, 1).Wake)
		assert.Nil(t, detector.Enter(pendingScopes, fastPeak, clock.Never, 1).Wake, "maxWaiters is 1")
		detector.StopWaiting()
		waiter := detector.Enter(pendingScopes, fastPeak, clock.Never, 1)
		require.NotNil(t, waiter.Wake)

		detector.Leave(pendingScopes, &first.Ticket, false, true)
		assert.False(t, isClosedChannel(waiter.Wake), "a timeout does not end the stall")
		detector.Leave(pendingScopes, &second.Ticket, true, false)
		assert.True(t, isClosedChannel(waiter.Wake))
		assert.True(t, detector.Enter(pendingScopes, fastPeak, clock.Never, 1).Admitted)
	})
}

func TestResponseFromAnotherRouteNarrowsTheStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		detector, otherRoute := newPendingDetector(t, StallCount), Scopes{Credential: 1, Route: 2, Path: 2}
		time.Sleep(time.Second)
		assert.Equal(t, policies.ScopeOrigin, detector.Enter(pendingScopes, fastPeak, clock.Never, 0).Scope)

		probe := detector.Enter(otherRoute, fastPeak, clock.Never, 0)
		require.True(t, probe.Admitted)
		detector.Leave(otherRoute, &probe.Ticket, true, false)
		assert.Equal(t, policies.ScopeRoute, detector.Enter(pendingScopes, fastPeak, clock.Never, 0).Scope)
		assert.True(t, detector.Enter(otherRoute, fastPeak, clock.Never, 0).Admitted)
	})
}
