package state

import (
	"context"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/internal/clock"
)

func requireAdmission(t *testing.T, throttle *Throttle) Admission {
	t.Helper()
	admission, err := throttle.Enter(t.Context(), clock.Never)
	require.NoError(t, err)
	return admission
}

// runAttempts runs a script, in which '.' is a success and a digit is a 429 with that
// Retry-After in seconds. It returns the pauses that started.
func runAttempts(t *testing.T, throttle *Throttle, script string) (pauses []time.Duration) {
	t.Helper()
	for _, step := range script {
		if admission := requireAdmission(t, throttle); step != '.' {
			if started, _ := throttle.RecordRejection(admission, time.Duration(step-'0')*time.Second); started != nil {
				pauses = append(pauses, *started)
			}
		}
	}
	return pauses
}

func newPausedThrottle(t *testing.T) *Throttle {
	t.Helper()
	throttle := new(Throttle)
	require.Len(t, runAttempts(t, throttle, "11111"), 1)
	return throttle
}

func TestPauseThresholds(t *testing.T) {
	repeatSuccess := func(n int) string { return strings.Repeat(".", n) }
	for name, tc := range map[string]struct {
		script string
		pauses []time.Duration
	}{
		"not four":                            {script: "1111"},
		"five of 20":                          {"1111" + repeatSuccess(15) + "1", []time.Duration{time.Second}},
		"not five of 21":                      {script: "1111" + repeatSuccess(16) + "1"},
		"the shortest wait":                   {"95279", []time.Duration{2 * time.Second}},
		"not the wait of an old isolated 429": {"1" + repeatSuccess(20) + "33333", []time.Duration{3 * time.Second}},
		"a wait of zero":                      {"00000", []time.Duration{0}},
		"five in a row while paced":           {"11111" + ".22222", []time.Duration{time.Second, 2 * time.Second}},
		"not fewer in a row when paced":       {"11111" + "2222.2222", []time.Duration{time.Second}},
		"five of 20 after pacing ends":        {"11111" + repeatSuccess(5000) + "22.22.2", []time.Duration{time.Second, 2 * time.Second}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) { assert.Equal(t, tc.pauses, runAttempts(t, new(Throttle), tc.script)) })
		})
	}
}

func TestIsolated429sOfOneBatchStartNoPause(t *testing.T) {
	var (
		throttle           Throttle
		isolatedRejections []Admission
	)
	for i := range 2000 {
		if admission := requireAdmission(t, &throttle); i%10 == 0 {
			isolatedRejections = append(isolatedRejections, admission)
		}
	}
	for _, admission := range isolatedRejections {
		_, isPacing := throttle.RecordRejection(admission, time.Second)
		require.False(t, isPacing)
	}
	assert.Len(t, throttle.rejections, maxRejections)
}

func TestAttemptsFromBeforeAPauseDoNotProlongIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			throttle Throttle
			counter  AttemptCounter
		)
		start, early := time.Now(), []Admission{counter.Next(), counter.Next()}
		counter.TransferTo(&throttle)
		for range 10 {
			early = append(early, requireAdmission(t, &throttle))
		}
		runAttempts(t, &throttle, "11111")
		for _, admission := range early {
			started, isPacing := throttle.RecordRejection(admission, time.Minute)
			assert.Nil(t, started)
			assert.True(t, isPacing)
		}
		assert.True(t, requireAdmission(t, &throttle).Waited)
		assert.Equal(t, time.Second, time.Since(start))
	})
}

func TestWaitersAreAdmittedLIFOAtIntervals(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		throttle, waitDuration := newPausedThrottle(t), make([]time.Duration, 20)
		var waiters sync.WaitGroup
		for i := range waitDuration {
			waiters.Go(func() {
				start := time.Now()
				_, _ = throttle.Enter(t.Context(), clock.Never)
				waitDuration[i] = time.Since(start)
			})
			synctest.Wait()
		}
		waiters.Wait()
		assert.IsDecreasing(t, waitDuration)
		assert.Equal(t, time.Second, waitDuration[19])
		assert.InDelta(t, 1.09, waitDuration[0].Seconds(), 0.02)
	})
}

func TestAdmissionWaitErrors(t *testing.T) {
	for name, tc := range map[string]struct {
		maxWait, deadline time.Duration
		newerCount        int // waiters that arrive later, and so are admitted first
		err               error
		expectedDuration  time.Duration
	}{
		"immediately if the pause exceeds maxWait": {maxWait: 999 * time.Millisecond, deadline: time.Hour, err: ErrWaitTooLong},
		"when newer waiters are admitted first":    {maxWait: 1050 * time.Millisecond, deadline: time.Hour, newerCount: 50, err: ErrWaitTooLong, expectedDuration: 1050 * time.Millisecond},
		"with its context":                         {maxWait: time.Hour, deadline: time.Millisecond, err: context.DeadlineExceeded, expectedDuration: time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				throttle, start := newPausedThrottle(t), time.Now()
				var others sync.WaitGroup
				for range tc.newerCount {
					others.Go(func() {
						time.Sleep(time.Millisecond)
						_, _ = throttle.Enter(t.Context(), clock.Never)
					})
				}
				ctx, cancel := context.WithTimeout(t.Context(), tc.deadline)
				defer cancel()
				_, err := throttle.Enter(ctx, clock.Now().Add(tc.maxWait))
				require.ErrorIs(t, err, tc.err)
				assert.Equal(t, tc.expectedDuration, time.Since(start))
				others.Wait()
				throttle.mu.Lock()
				defer throttle.mu.Unlock()
				assert.Zero(t, throttle.queue.len())
				assert.Nil(t, throttle.queue.timer)
			})
		})
	}
}

func TestPauseWaitersAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		throttle := newPausedThrottle(t)
		for range MaxWaiters {
			go func() { _, _ = throttle.Enter(t.Context(), clock.Never) }()
		}
		synctest.Wait()
		_, err := throttle.Enter(t.Context(), clock.Never)
		assert.ErrorIs(t, err, ErrQueueFull)
	})
}

func TestPacingConvergesToTheAllowedRate(t *testing.T) {
	for _, perSecond := range []int{5, 50, 500} {
		synctest.Test(t, func(t *testing.T) {
			// The server allows a burst of three.
			throttle, interval, nextAllowedAt := newPausedThrottle(t), time.Second/time.Duration(perSecond), time.Now()
			sendAttempts := func(n int) (acceptedCount float64) {
				for range n {
					admission := requireAdmission(t, throttle)
					if time.Until(nextAllowedAt) > 0 {
						throttle.RecordRejection(admission, time.Second)
						continue
					}
					nextAllowedAt = time.Now().Add(max(time.Until(nextAllowedAt), -2*interval) + interval)
					acceptedCount++
				}
				return acceptedCount
			}
			sendAttempts(300)
			start, acceptedCount := time.Now(), sendAttempts(500)
			assert.InEpsilon(t, perSecond, acceptedCount/time.Since(start).Seconds(), 0.05)
			assert.Greater(t, acceptedCount/500, 0.7, "at %d a second", perSecond)
			assert.Zero(t, throttle.detector.bypassDuration, "at %d a second", perSecond)
		})
	}
}

func TestPacingAtMaxIntervalEndsSoonAfter429sStop(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		throttle := newPausedThrottle(t)
		runAttempts(t, throttle, strings.Repeat("1", 500))
		require.Equal(t, maxInterval, throttle.pacer.interval.Round(time.Second/2))
		start := time.Now()
		for throttle.isPacing.Load() {
			requireAdmission(t, throttle)
			require.Less(t, time.Since(start), 10*time.Second)
		}
	})
}

func TestTryAdmitTakesNoLockOrAllocationUntilAPause(t *testing.T) {
	var throttle Throttle
	runAttempts(t, &throttle, "1111")
	throttle.mu.Lock()
	assert.Zero(t, testing.AllocsPerRun(2, func() { throttle.TryAdmit() }))
	throttle.mu.Unlock()
	_, isAdmitted := throttle.TryAdmit()
	assert.True(t, isAdmitted)

	runAttempts(t, &throttle, "1")
	_, isAdmitted = throttle.TryAdmit()
	assert.False(t, isAdmitted)
}
