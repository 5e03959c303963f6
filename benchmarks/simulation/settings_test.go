package simulation

import (
	"fmt"
	"testing"
	"time"

	"github.com/holdfast/holdfast/policies"
)

// setting is a change to the defaults, and a scenario that shows its effect.
type setting struct {
	change string
	config policies.Config
	scenario
}

var (
	adaptive     = policies.Config{Bulkhead: policies.Bulkhead{Adaptive: true}}
	attemptFloor = policies.Config{Timeouts: policies.Timeouts{AttemptFloor: 100 * time.Millisecond}}
	failureRate  = policies.Config{Breaker: policies.Breaker{FailureRate: 0.5}}
	slowCall     = policies.Config{Breaker: policies.Breaker{SlowCall: time.Second}}
)

// newLatencyShiftScenario raises the latency from 20ms permanently.
func newLatencyShiftScenario(newLatency time.Duration, rate float64, duration time.Duration) scenario {
	return scenario{
		name:   fmt.Sprintf("responses go from 20ms to %v permanently, %v/s", newLatency, rate),
		server: newSlowServer(newLatency, 1, timeRange{warmUp, time.Hour}),
		rate:   rate, duration: warmUp + duration, fault: timeRange{warmUp, warmUp},
		metrics: []metric{lostCallsMetric, recoveryMetric},
	}
}

func newPartialHangScenario(fraction float64, duration time.Duration) scenario {
	return scenario{
		name:   fmt.Sprintf("%v%% of attempts hang, 100/s", 100*fraction),
		server: newSlowServer(time.Hour, fraction, timeRange{warmUp, time.Hour}),
		rate:   100, duration: warmUp + duration,
		metrics: []metric{lostCallsMetric},
	}
}

func listSettings() []setting {
	longDeadline := newLongDeadlineScenario()
	return []setting{
		{"Bulkhead.Adaptive", adaptive, newOverloadScenario(100, 10*time.Second, 2*time.Second)},
		{"Bulkhead.Adaptive", adaptive, longDeadline},
		{"Bulkhead.Adaptive", adaptive, newHealthyScenario(2*time.Second, 200, time.Minute)},
		{"Bulkhead.Adaptive", adaptive, newLatencyShiftScenario(time.Second, 100, time.Minute)},
		{"Breaker.SlowCall = 1s", slowCall, longDeadline},
		{"Timeouts.AttemptFloor = 100ms", attemptFloor, newPartialHangScenario(0.005, time.Minute)},
		{"Timeouts.AttemptFloor = 100ms", attemptFloor, newPartialHangScenario(0.05, time.Minute)},
		{"Timeouts.AttemptFloor = 100ms", attemptFloor, newLatencyShiftScenario(time.Second, 100, time.Minute)},
		{"Breaker.FailureRate = 0.5", failureRate, newMostlyFailingScenario()},
		{"Breaker.FailureRate = 0.5", failureRate, newRandomFailureScenario(0.3, 100, time.Minute).withMetrics(successMetric)},
		{"Retry.Budget.PerSuccess = 2", policies.Config{Retry: policies.Retry{Budget: policies.Budget{PerSuccess: 2}}}, newMostlyFailingScenario()},
		{"Breaker.MaxOpenFor = 5s", policies.Config{Breaker: policies.Breaker{MaxOpenFor: 5 * time.Second}}, newManyClientsScenario()},
		{"HoldOff.Disabled", policies.Config{HoldOff: policies.HoldOff{Disabled: true}}, newRandom429Scenario(0.3, time.Minute)},
		{"HoldOff.Disabled", policies.Config{HoldOff: policies.HoldOff{Disabled: true}}, newRandom429Scenario(0.6, time.Minute)},
	}
}

func (s setting) newLibrary() library { return newHoldfastLibrary(s.change, s.config) }

func printSettingsComparison(t *testing.T) {
	printHeader("Settings", "setting", "scenario", "figure", "default", "with it")
	for _, s := range listSettings() {
		if !s.isSelected() {
			continue
		}
		before, after := s.collectSamples(t, holdfast, *seedCount), s.collectSamples(t, s.newLibrary(), *seedCount)
		for i, m := range s.metrics {
			printRow(formatFirstRowCell(i, "`"+s.change+"`"), formatFirstRowCell(i, s.name), m.name, m.format(computeMedian(before[i])), m.format(computeMedian(after[i])))
		}
	}
}
