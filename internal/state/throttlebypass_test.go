package state

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/internal/clock"
)

// runUntilBypass repeats script, from a pause, and returns the resulting bypassDuration.
func runUntilBypass(t *testing.T, throttle *Throttle, script string) time.Duration {
	t.Helper()
	runAttempts(t, throttle, "11111")
	for start := time.Now(); !throttle.detector.isBypassing(clock.Now()); runAttempts(t, throttle, script) {
		require.Less(t, time.Since(start), time.Minute, "no bypass")
	}
	return throttle.detector.bypassDuration
}

func TestThrottlingAtAnyRateBypassesPacing(t *testing.T) {
	for _, script := range []string{"1....", "1..", "1.", "11.1.", "111."} {
		t.Run(script, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				throttle := new(Throttle)
				runUntilBypass(t, throttle, script)
				assert.Empty(t, runAttempts(t, throttle, strings.Repeat(script, 5000/len(script))+"11111"))
				_, isAdmitted := throttle.TryAdmit()
				assert.True(t, isAdmitted)
			})
		})
	}
}

func TestThrottleBypassesPacingAfterIntervalWithOnly429s(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		throttle := new(Throttle)
		runAttempts(t, throttle, strings.Repeat("1", 200))
		require.Zero(t, throttle.detector.bypassDuration)
		assert.Equal(t, initialBypass, runUntilBypass(t, throttle, "1."))
	})
}

func TestBypassEndsWhenNearlyAllAreThrottled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		throttle := new(Throttle)
		runUntilBypass(t, throttle, "1..")
		assert.Empty(t, runAttempts(t, throttle, strings.Repeat(".", 50)+strings.Repeat("1", 44)))
		assert.Len(t, runAttempts(t, throttle, ".....1"), 1)
		assert.Len(t, runAttempts(t, throttle, "11111"), 1, "five are enough again")
	})
}

func TestBypassDurationGrowsAndResets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		throttle := new(Throttle)
		measureNextBypass := func(after time.Duration) float64 {
			bypassDuration := runUntilBypass(t, throttle, "1..")
			runAttempts(t, throttle, strings.Repeat(".", 5000))
			time.Sleep(bypassDuration + after)
			return bypassDuration.Seconds()
		}
		assert.Equal(t, []float64{30, 60, 120, 240, 300, 300, 30},
			[]float64{measureNextBypass(0), measureNextBypass(0), measureNextBypass(0), measureNextBypass(0), measureNextBypass(0), measureNextBypass(time.Hour), measureNextBypass(0)})
	})
}
