package simulation

import (
	"net/http"
	"runtime/debug"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"go.uber.org/goleak"

	"github.com/holdfast/holdfast/policies"
)

func TestMain(m *testing.M) {
	debug.SetGCPercent(400) // the tests allocate heavily but retain little
	goleak.VerifyTestMain(m)
}

// findMissedGoals runs s once and describes the goals that lib missed.
func findMissedGoals(t *testing.T, lib library, s scenario, seed uint64) (missed []string) {
	t.Helper()
	// End the run once recovery within the goal can be confirmed.
	for _, m := range s.metrics {
		if m.name == recoveryMetric.name {
			s.duration = min(s.duration, s.fault.to+secondsToDuration(*m.goal)+recoveryConfirmationTime)
		}
	}
	result := s.run(t, lib, seed)
	for _, m := range s.metrics {
		if value := m.compute(result); !m.meetsGoal(value) {
			missed = append(missed, m.name+" is "+m.format(value)+", not "+m.formatGoal())
		}
	}
	return missed
}

// checkGoals fails on a miss unless both of two further runs meet every goal. A
// seed fixes the calls and the server but not holdfast's jitter, so a run occasionally misses a goal.
func checkGoals(t *testing.T, lib library, s scenario) {
	t.Helper()
	if missed := findMissedGoals(t, lib, s, *firstSeed); missed != nil {
		t.Log("running twice more, because ", missed)
		assert.Empty(t, slices.Concat(findMissedGoals(t, lib, s, *firstSeed+1), findMissedGoals(t, lib, s, *firstSeed+2)))
	}
}

// newFailingProbesScenario is a burst whose fast failures open the breaker, and whose next eight attempts fail.
func newFailingProbesScenario() scenario {
	s := newRandomFailureBurst(500).withName("a burst, and then failing probes")
	newServer := s.server
	s.server = func() server {
		serve, attempts := newServer(), 0
		return func(now time.Duration, c *call) response {
			if attempts++; s.burst < attempts && attempts <= s.burst+8 {
				return c.reject(http.StatusServiceUnavailable)
			}
			return serve(now, c)
		}
	}
	return s
}

func TestDefaultsMeetTheGoals(t *testing.T) {
	const duration = 10 * time.Second
	// The p99 of the first goal needs more calls than the other metrics do.
	for _, s := range append(listGoalScenarios(duration)[1:], listGoalScenarios(6 * duration)[0],
		newQuotaScenario("server allows small bursts", newTokenBucket(100, 10), 100, responseTime, duration).withMetrics(successMetric.withGoal(65)),
		newQuotaScenario("server that limits responds slowly", newTokenBucket(100, 100), 100, time.Second/2, duration).withMetrics(successMetric.withGoal(65)),
		newRandom429Scenario(0.3, 2*duration).withMetrics(successMetric.withGoal(80)),
		newShrinkingQuotaScenario(3*duration).withMetrics(rejectionsMetric.withGoal(0.25), successMetric.withGoal(36)),
		newFailingProbesScenario(),
	) {
		t.Run(s.name, func(t *testing.T) {
			t.Parallel()
			checkGoals(t, holdfast, s)
		})
	}
}

func TestOptInSettingsMeetGoalsThatTheDefaultsMiss(t *testing.T) {
	for _, s := range []setting{
		{"Adaptive", adaptive, newOverloadScenario(100, 10*time.Second, 2*time.Second).withMetrics(recoveryMetric.withGoal(1.2))},
		{"SlowCall", slowCall, newOverloadScenario(100, 10*time.Second, time.Minute).withMetrics(recoveryMetric.withGoal(9))},
		{"AttemptFloor", attemptFloor, newPartialHangScenario(0.005, 10*time.Second).withMetrics(lostCallsMetric.withGoal(0))},
		{"FailureRate", policies.Config{Breaker: policies.Breaker{FailureRate: 0.5, Successes: 10}}, newRandomFailureScenario(0.65, 20, 20*time.Second).withMetrics(loadMetric.withGoal(0.5))},
	} {
		t.Run(s.change, func(t *testing.T) {
			t.Parallel()
			checkGoals(t, s.newLibrary(), s.scenario)
			assert.NotEmpty(t, findMissedGoals(t, holdfast, s.scenario, *firstSeed))
		})
	}
}

func TestAttemptFloorAdaptsToAPermanentLatencyIncrease(t *testing.T) {
	s := newLatencyShiftScenario(time.Second, 30, 15*time.Second).withMetrics(recoveryMetric.withGoal(8))
	checkGoals(t, newHoldfastLibrary("AttemptFloor", attemptFloor), s)
}

// The bare client's metrics follow from arithmetic, so they check the simulation itself.
func TestBareClientMetricsMatchTheServerModel(t *testing.T) {
	result := newRandomFailureScenario(0.3, 100, 10*time.Second).run(t, bare, 1)
	assert.InDelta(t, 1000, len(result.calls), 100)
	assert.InDelta(t, 70, successMetric.compute(result), 5)
	assert.InDelta(t, 1, loadMetric.compute(result), 0.001)
	assert.InDelta(t, 0.03, p99.compute(result), 0.001)
	assert.InDelta(t, 20, successMetric.compute(newRateLimitBurst(500).run(t, bare, 1)), 0.001)
}

func TestPeersRetry(t *testing.T) {
	s := newRandomFailureScenario(0.3, 10, 20*time.Second)
	for _, lib := range []library{retryable, tuned} {
		assert.Greater(t, successMetric.compute(s.run(t, lib, 1)), 95.0, lib.name)
	}
}
