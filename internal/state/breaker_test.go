package state

import (
	"math"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/policies"
)

func newBreakerPolicy(p policies.Breaker, version uint64) *Policy[policies.Breaker] {
	return &Policy[policies.Breaker]{policies.Config{Breaker: p}.WithDefaults().Breaker, version}
}

func newBreaker(p policies.Breaker) *Breaker {
	breaker := new(Breaker)
	breaker.UpdatePolicy(newBreakerPolicy(p, 1))
	return breaker
}

const scopeCapacity = 1000

var timeoutResult = Result{Failed: true, Latency: math.MaxInt64}

// getTicket returns the ticket of a call that is admitted now.
func getTicket(breaker *Breaker) Ticket {
	ticket, isClosed := breaker.TryAdmit()
	ticket.IsProbe = !isClosed
	return ticket
}

// recordAtOrigin records the result of a call that is in no narrower scope, as with an explicit Key.
func recordAtOrigin(breaker *Breaker, ticket Ticket, r Result) Change {
	return breaker.Record(Scopes{}, ticket, r, scopeCapacity)
}

func admitAtOrigin(breaker *Breaker, waitUntil clock.Instant) Decision {
	return breaker.Admit(Request{IsNew: true, Now: clock.Now(), WaitUntil: waitUntil, Capacity: scopeCapacity})
}

// sleepWithoutIdling sleeps as if calls that take no probe had kept arriving.
func sleepWithoutIdling(breaker *Breaker, duration time.Duration) {
	time.Sleep(duration)
	breaker.origin.open.requestedAt = clock.Now()
}

func newOriginChange(from, value policies.BreakerState) Change {
	return Change{From: from, To: value, Scope: policies.ScopeOrigin}
}

// recordResults records a script: '.' is a success, 'F' a failure and 'S' a slow success. '~' waits 11s.
func recordResults(breaker *Breaker, script string) {
	for _, step := range script {
		if step == '~' {
			time.Sleep(11 * time.Second)
			continue
		}
		recordAtOrigin(breaker, getTicket(breaker), Result{Failed: step == 'F', Slow: step == 'S'})
	}
}

func newOpenBreaker(p policies.Breaker) *Breaker {
	p.Failures = 1
	breaker := newBreaker(p)
	recordResults(breaker, "F")
	return breaker
}

// waitForProbe waits until a probe is due, and admits it.
func waitForProbe(t *testing.T, breaker *Breaker) (probe Decision, waitDuration time.Duration) {
	t.Helper()
	rejection := admitAtOrigin(breaker, 0)
	require.False(t, rejection.Admitted)
	waitDuration = rejection.ProbeAt.Sub(clock.Now())
	time.Sleep(waitDuration)
	probe = admitAtOrigin(breaker, 0)
	require.True(t, probe.Admitted && probe.Ticket.IsProbe)
	return probe, waitDuration
}

func TestBreakerOpeningThresholds(t *testing.T) {
	repeatFailure := func(n int) string { return strings.Repeat("F", n) }
	failureRate := policies.Breaker{FailureRate: 0.5, MinCalls: 6}
	slowCalls := policies.Breaker{SlowCall: time.Second, MinCalls: 6}
	for name, tc := range map[string]struct {
		policy policies.Breaker
		script string
		isOpen bool
	}{
		"20 failures in a row":                      {script: "..." + repeatFailure(20), isOpen: true},
		"not 19":                                    {script: repeatFailure(19)},
		"not failures interrupted by a success":     {script: repeatFailure(19) + "." + repeatFailure(19)},
		"20 failures after an interrupted sequence": {script: repeatFailure(19) + "..." + repeatFailure(20), isOpen: true},
		"consecutive failures at any interval":      {script: repeatFailure(10) + "~" + repeatFailure(10), isOpen: true},
		"not a rate, by default":                    {script: strings.Repeat("FFF.", 50)},
		"the failure rate":                          {failureRate, "...FFF", true},
		"not a lower rate":                          {failureRate, "....FFF", false},
		"not too few calls":                         {failureRate, "FFFFF", false},
		"not failures before the window":            {failureRate, "FFFFF~F....F", false},
		"undiluted by older successes":              {failureRate, "..........~F.F.F.", true},
		"the slow-call rate":                        {slowCalls, "...SSS", true},
		"not fewer slow calls":                      {slowCalls, "....SSS", false},
		"not fast failures as slow calls":           {slowCalls, "FFFFFF", false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				breaker := newBreaker(tc.policy)
				recordResults(breaker, tc.script)
				assert.Equal(t, tc.isOpen, breaker.IsOpen(Scopes{}))
			})
		})
	}
}

func TestProbeIntervalDoublesUpToItsLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		breaker, distinct := newOpenBreaker(policies.Breaker{Grace: policies.Off}), map[time.Duration]bool{}
		recordAtOrigin(breaker, getTicket(breaker), timeoutResult)
		for _, ms := range []float64{100, 200, 400, 800, 1000, 1000, 1000} {
			// The probes have no result, which must not block the next one.
			_, waitDuration := waitForProbe(t, breaker)
			assert.InEpsilon(t, ms/1000, waitDuration.Seconds(), 0.2001)
			distinct[waitDuration] = true
		}
		assert.Len(t, distinct, 7, "jitter makes the intervals distinct")
	})
}

func TestStaleSuccessesKeepTheProbeIntervalWithinTheGrace(t *testing.T) {
	for name, tc := range map[string]struct {
		staleResult Result
		count       int
		elapsed     time.Duration
		intervals   []float64
	}{
		"one probe for each":  {Result{}, 2, 0, []float64{100, 100, 100, 200, 400}},
		"not for failures":    {Result{Failed: true}, 50, 0, []float64{100, 200, 400}},
		"not after the grace": {Result{}, 50, 6 * time.Second, []float64{200, 400}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				breaker := newOpenBreaker(policies.Breaker{})
				for range tc.count {
					assert.Zero(t, recordAtOrigin(breaker, Ticket{}, tc.staleResult))
				}
				sleepWithoutIdling(breaker, tc.elapsed)
				admitAtOrigin(breaker, 0) // takes the probe if one is due
				for _, ms := range tc.intervals {
					_, waitDuration := waitForProbe(t, breaker)
					assert.InEpsilon(t, ms/1000, waitDuration.Seconds(), 0.2001)
				}
			})
		})
	}
}

func TestProbesMustSucceedConsecutively(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		breaker := newOpenBreaker(policies.Breaker{Successes: 2})
		probe, _ := waitForProbe(t, breaker)
		assert.Equal(t, newOriginChange(policies.BreakerOpen, policies.BreakerHalfOpen), probe.Change)
		assert.Zero(t, recordAtOrigin(breaker, probe.Ticket, Result{}))
		require.True(t, admitAtOrigin(breaker, 0).Admitted, "a probe is admitted immediately after a successful one")
		assert.Equal(t, newOriginChange(policies.BreakerHalfOpen, policies.BreakerOpen), recordAtOrigin(breaker, probe.Ticket, Result{Slow: true}))

		waitForProbe(t, breaker)
		assert.Zero(t, recordAtOrigin(breaker, probe.Ticket, Result{}))
		assert.Equal(t, newOriginChange(policies.BreakerHalfOpen, policies.BreakerClosed), recordAtOrigin(breaker, probe.Ticket, Result{}))
		assert.False(t, breaker.IsOpen(Scopes{}))
	})
}

func TestBreakerIgnoresStaleResults(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		breaker := newBreaker(policies.Breaker{Failures: 2})
		before := getTicket(breaker)
		recordResults(breaker, "FF")
		assert.Zero(t, recordAtOrigin(breaker, before, Result{}), "a stale success does not count as a probe")

		probe, _ := waitForProbe(t, breaker)
		recordResults(breaker, ".F")
		assert.Zero(t, recordAtOrigin(breaker, before, Result{Failed: true}))
		assert.Zero(t, recordAtOrigin(breaker, probe.Ticket, Result{Failed: true}))
		assert.False(t, breaker.IsOpen(Scopes{}))
	})
}

func TestWaitEligibilityDuringTheGrace(t *testing.T) {
	for name, tc := range map[string]struct {
		policy            policies.Breaker
		elapsed, timeLeft time.Duration
		mayWait           bool
	}{
		"a call with time":                  {timeLeft: time.Second, mayWait: true},
		"not one that ends too soon":        {timeLeft: 50 * time.Millisecond},
		"none without a grace":              {policy: policies.Breaker{Grace: policies.Off}, timeLeft: time.Hour},
		"none if no probe is in it":         {policy: policies.Breaker{OpenFor: time.Minute}, timeLeft: time.Hour},
		"any call while a probe is pending": {elapsed: 5900 * time.Millisecond, timeLeft: time.Millisecond, mayWait: true},
		"none after the grace":              {elapsed: 6 * time.Second, timeLeft: time.Hour},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				breaker := newOpenBreaker(tc.policy)
				sleepWithoutIdling(breaker, tc.elapsed)
				admitAtOrigin(breaker, 0) // takes the probe if one is due
				decision := admitAtOrigin(breaker, clock.Now().Add(tc.timeLeft))
				assert.False(t, decision.Admitted)
				assert.Equal(t, tc.mayWait, decision.Progress != nil)
			})
		})
	}
}

func TestGraceWaitersAreBoundedAndWokenByASuccessfulProbe(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		breaker := newOpenBreaker(policies.Breaker{})
		for range maxGraceWaiters {
			require.NotNil(t, admitAtOrigin(breaker, clock.Never).Progress)
		}
		assert.Nil(t, admitAtOrigin(breaker, clock.Never).Progress)
		breaker.Leave()
		waiter := admitAtOrigin(breaker, clock.Never)
		require.NotNil(t, waiter.Progress)
		assert.Equal(t, waiter.ProbeAt, waiter.Until)

		waitForProbe(t, breaker)
		recordResults(breaker, ".")
		<-waiter.Progress
		assert.True(t, admitAtOrigin(breaker, 0).Admitted)
	})
}

func TestBreakerAppliesOnlyNewerPolicies(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		breaker := newBreaker(policies.Breaker{Failures: 2})
		recordResults(breaker, "F")
		breaker.UpdatePolicy(newBreakerPolicy(policies.Breaker{Failures: 3}, 3))
		breaker.UpdatePolicy(newBreakerPolicy(policies.Breaker{Failures: 1}, 2))
		recordResults(breaker, "FF")
		require.False(t, breaker.IsOpen(Scopes{}), "a changed threshold resets the count")

		breaker.UpdatePolicy(newBreakerPolicy(policies.Breaker{Failures: 3, OpenFor: time.Hour}, 4))
		recordResults(breaker, "F")
		require.True(t, breaker.IsOpen(Scopes{}), "the same threshold keeps its count")

		breaker.UpdatePolicy(newBreakerPolicy(policies.Breaker{}, 5))
		_, waitDuration := waitForProbe(t, breaker)
		assert.LessOrEqual(t, waitDuration, time.Second, "a shorter MaxOpenFor applies immediately")
	})
}

func TestClosedBreakerRecordsASuccessWithNoLockOrAllocation(t *testing.T) {
	breaker := newBreaker(policies.Breaker{})
	recordResults(breaker, "F.")
	p := breaker.policy.Load()
	breaker.mu.Lock()
	defer breaker.mu.Unlock()
	assert.Zero(t, testing.AllocsPerRun(10, func() {
		breaker.UpdatePolicy(p)
		recordAtOrigin(breaker, getTicket(breaker), Result{})
	}))
}

func TestPendingProbeClosesTheBreakerOnlyAfterFastFailures(t *testing.T) {
	for name, tc := range map[string]struct {
		failure  Result
		isClosed bool
	}{
		"fast failures": {Result{Failed: true, Latency: time.Millisecond}, true},
		"timeouts":      {timeoutResult, false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				breaker := newBreaker(policies.Breaker{Failures: 1})
				recordAtOrigin(breaker, getTicket(breaker), tc.failure)
				waitForProbe(t, breaker)
				time.Sleep(4 * time.Second)
				admitAtOrigin(breaker, 0)
				assert.Equal(t, tc.isClosed, !breaker.IsOpen(Scopes{}))
			})
		})
	}
}

func TestStreamsOfOneLostConnectionCountOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		breaker, conn, sentAt := newBreaker(policies.Breaker{Failures: 2}), uint64(1), clock.Now()
		for range 150 {
			recordAtOrigin(breaker, getTicket(breaker), Result{Failed: true, Conn: conn, SentAt: sentAt})
		}
		require.False(t, breaker.IsOpen(Scopes{}))

		time.Sleep(time.Second)
		recordAtOrigin(breaker, getTicket(breaker), Result{Failed: true, Conn: conn, SentAt: clock.Now()})
		assert.True(t, breaker.IsOpen(Scopes{}), "a stream sent after the failure has a cause of its own")
	})
}

func TestFailuresOpenTheNarrowestCommonScope(t *testing.T) {
	for expected, getScopes := range map[policies.Scope]func(index uint64) Scopes{
		policies.ScopePath:       func(uint64) Scopes { return Scopes{1, 1, 1} },
		policies.ScopeRoute:      func(index uint64) Scopes { return Scopes{1, 1, index} },
		policies.ScopeCredential: func(index uint64) Scopes { return Scopes{1, index, index} },
		policies.ScopeOrigin:     func(index uint64) Scopes { return Scopes{index, index, index} },
	} {
		t.Run(string(expected), func(t *testing.T) {
			breaker := newBreaker(policies.Breaker{})
			for index := range uint64(100) {
				breaker.Record(getScopes(index+1), getTicket(breaker), Result{Failed: true}, scopeCapacity)
			}
			state, scope, _ := breaker.State()
			assert.Equal(t, policies.BreakerOpen, state)
			assert.Equal(t, expected, scope)
			assert.Equal(t, expected == policies.ScopeOrigin, breaker.IsOpen(Scopes{1000, 1000, 1000}), "another credential")
		})
	}
}

func TestSuccessResetsOnlyTheScopesAboveIt(t *testing.T) {
	breaker := newBreaker(policies.Breaker{})
	for index := range uint64(100) {
		breaker.Record(Scopes{1, 1, 1}, getTicket(breaker), Result{Failed: true}, scopeCapacity)
		breaker.Record(Scopes{1, 1, 100 + index}, getTicket(breaker), Result{Failed: true}, scopeCapacity)
		breaker.Record(Scopes{1, 1, 2}, getTicket(breaker), Result{}, scopeCapacity)
		require.False(t, breaker.IsOpen(Scopes{1, 1, 2}), "after %d rounds", index+1)
	}
	assert.True(t, breaker.IsOpen(Scopes{1, 1, 1}))
}

func TestBreakerBoundsItsScopeCount(t *testing.T) {
	const capacity = 16
	breaker := newBreaker(policies.Breaker{})
	for path := range uint64(1000) {
		for range 20 {
			breaker.Record(Scopes{1, 1, path + 2}, getTicket(breaker), Result{Failed: true}, capacity)
		}
		breaker.Record(Scopes{1, 1, 1}, getTicket(breaker), Result{}, capacity)
	}
	_, _, openCount := breaker.State()
	assert.Positive(t, openCount)
	assert.LessOrEqual(t, openCount, 2*capacity)
}
