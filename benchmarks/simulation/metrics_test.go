package simulation

import (
	"fmt"
	"math"
	"net/http"
	"slices"
	"time"
)

// metric is one measurement of a run.
type metric struct {
	name           string
	compute        func(*runResult) float64
	format         func(float64) string
	isHigherBetter bool
	goal           *float64 // the worst value that holdfast may have
}

func (m metric) withGoal(goal float64) metric {
	m.goal = &goal
	return m
}

func (m metric) meetsGoal(value float64) bool {
	return m.goal == nil || value == *m.goal || (value > *m.goal) == m.isHigherBetter
}

func (m metric) formatGoal() string {
	switch {
	case m.goal == nil:
		return ""
	case *m.goal == 0 || *m.goal == 100: // the optimum
		return m.format(*m.goal)
	case m.isHigherBetter:
		return "≥ " + m.format(*m.goal)
	}
	return "≤ " + m.format(*m.goal)
}

var (
	successMetric = metric{name: "success", format: formatPercent, isHigherBetter: true, compute: func(result *runResult) float64 {
		return 100 * computeRatio(countMatches(result.calls, isSuccessful), len(result.calls))
	}}
	lostCallsMetric = metric{name: "calls lost", format: formatInteger, compute: func(result *runResult) float64 {
		return float64(len(result.calls) - countMatches(result.calls, isSuccessful))
	}}
	// loadMetric covers only arrivals during the fault.
	loadMetric = metric{name: "attempts a call", format: formatDecimal, compute: func(result *runResult) float64 {
		return computeRatio(
			countMatches(result.attempts, func(a attempt) bool { return result.fault.contains(a.at) }),
			countMatches(result.calls, func(c *call) bool { return result.fault.contains(c.start) }))
	}}
	rejectionsMetric = metric{name: "429s a success", format: formatDecimal, compute: func(result *runResult) float64 {
		return computeRatio(countMatches(result.attempts, func(a attempt) bool { return a.status == http.StatusTooManyRequests }), countMatches(result.calls, isSuccessful))
	}}
	recoveryMetric = metric{name: "time to recover", format: formatDuration, compute: computeRecoveryTime}

	p90           = newLatencyMetric("p90", 0.9, func(*call) bool { return true })
	p99           = newLatencyMetric("p99", 0.99, func(*call) bool { return true })
	medianSuccess = newLatencyMetric("median success", 0.5, isSuccessful)
	healthyP99    = newLatencyMetric("healthy host's p99", 0.99, func(c *call) bool { return c.host == mainHost })
)

// recoveryConfirmationTime is how long calls must succeed before a run ends.
const recoveryConfirmationTime = 5 * time.Second

// computeRecoveryTime runs from the end of the fault to the start of the last call
// that failed or took over 2s. It is infinite if the run ends too soon after that.
func computeRecoveryTime(result *runResult) float64 {
	for _, c := range slices.Backward(result.calls) {
		switch {
		case c.succeeded && c.duration <= 2*time.Second:
		case result.duration-c.start < recoveryConfirmationTime:
			return math.Inf(1)
		default:
			return max(c.start-result.fault.to, 0).Seconds()
		}
	}
	return 0
}

func newLatencyMetric(name string, q float64, filter func(*call) bool) metric {
	return metric{name: name, format: formatDuration, compute: func(result *runResult) float64 {
		var times []float64
		for _, c := range result.calls {
			if filter(c) {
				times = append(times, c.duration.Seconds())
			}
		}
		return computeQuantile(times, q)
	}}
}

func computeQuantile(values []float64, q float64) float64 {
	if len(values) == 0 {
		return math.Inf(1)
	}
	return slices.Sorted(slices.Values(values))[int(math.Round(q*float64(len(values)-1)))]
}

func isSuccessful(c *call) bool { return c.succeeded }

func countMatches[T any](items []T, matches func(T) bool) (n int) {
	for _, item := range items {
		if matches(item) {
			n++
		}
	}
	return n
}

func computeRatio(a, b int) float64 { return float64(a) / float64(b) }

func formatInteger(v float64) string { return fmt.Sprintf("%.0f", v) }

func formatDecimal(v float64) string {
	if 0 < v && v < 0.1 {
		return fmt.Sprintf("%.3f", v)
	}
	return fmt.Sprintf("%.2f", v)
}

// formatPercent keeps 100% for runs that lost nothing.
func formatPercent(v float64) string {
	if v == 100 {
		return "100%"
	}
	return fmt.Sprintf("%.1f%%", min(v, 99.9))
}

func formatDuration(seconds float64) string {
	switch {
	case math.IsInf(seconds, 1):
		return "never"
	case seconds == 0:
		return "0s"
	case seconds < 0.1:
		return fmt.Sprintf("%.0fms", seconds*1000)
	case seconds < 0.995:
		return fmt.Sprintf("%.2fs", seconds)
	}
	return fmt.Sprintf("%.1fs", seconds)
}
