package simulation

import (
	"fmt"
	"net/http"
	"time"
)

// warmUp is the healthy traffic before a fault. It fills a 10s window, as in a client that has been running.
const warmUp = 10 * time.Second

var wholeRun = timeRange{0, time.Hour}

func newFaultRange(duration time.Duration) timeRange { return timeRange{warmUp, warmUp + duration} }

func (s scenario) withName(name string) scenario {
	s.name = name
	return s
}

func (s scenario) withMetrics(metrics ...metric) scenario {
	s.metrics = metrics
	return s
}

func (s scenario) withClients(clients int) scenario {
	s.clients = clients
	return s
}

// withLongRoundTrip adds a long round trip, so more attempts are sent before a rejection arrives.
func (s scenario) withLongRoundTrip() scenario {
	newServer := s.server
	s.server = func() server {
		serve := newServer()
		return func(now time.Duration, c *call) response {
			r := serve(now, c)
			return response{status: r.status, delay: r.delay + 150*time.Millisecond}
		}
	}
	return s
}

// withBurst replaces the steady traffic with one burst.
func (s scenario) withBurst(calls int) scenario {
	s.rate, s.burst = 0, calls
	return s
}

func newRandomFailureScenario(fraction, rate float64, duration time.Duration) scenario {
	return scenario{
		name:   fmt.Sprintf("%.0f%% of attempts get 503, %v/s", 100*fraction, rate),
		server: newFailingServer(http.StatusServiceUnavailable, fraction, wholeRun),
		rate:   rate, duration: duration, fault: wholeRun,
		metrics: []metric{successMetric.withGoal(98.8), p99.withGoal(1)},
	}
}

func newRandomFailureBurst(calls int) scenario {
	return newRandomFailureScenario(0.3, 0, 0).withBurst(calls).
		withName(fmt.Sprintf("30%% get 503, %d calls at once", calls)).
		withMetrics(successMetric.withGoal(98))
}

func newOutageScenario(rate float64, duration time.Duration) scenario {
	fault := newFaultRange(duration)
	return scenario{
		name:   fmt.Sprintf("%vs outage, %v/s", duration.Seconds(), rate),
		server: newFailingServer(http.StatusServiceUnavailable, 1, fault),
		rate:   rate, duration: fault.to + 20*time.Second, fault: fault,
		metrics: []metric{loadMetric.withGoal(0.03), recoveryMetric.withGoal(1.2)},
	}
}

func newShortOutageScenario(rate float64, duration time.Duration) scenario {
	s := newOutageScenario(rate, duration)
	s.duration = s.fault.to + 8*time.Second
	return s.withName(fmt.Sprintf("%vs outage, %v/s", duration.Seconds(), rate)).withMetrics(lostCallsMetric.withGoal(0))
}

// newOverloadScenario has 10 workers that are 80% busy until they slow down.
func newOverloadScenario(rate float64, duration, deadline time.Duration) scenario {
	fault := newFaultRange(duration)
	return scenario{
		name:   fmt.Sprintf("20 times slower for %v, %v/s, %vs deadline", duration, rate, deadline.Seconds()),
		server: newQueueingServer(10, secondsToDuration(8/rate), fault),
		rate:   rate, duration: fault.to + 6*duration + 10*time.Second, fault: fault, deadline: deadline,
		metrics: []metric{recoveryMetric.withGoal(3.5), successMetric},
	}
}

func newLongDeadlineScenario() scenario {
	return newOverloadScenario(100, 10*time.Second, 10*time.Second).withMetrics(recoveryMetric, lostCallsMetric)
}

// newQuotaScenario offers 1.5 times the rate that the quota allows.
func newQuotaScenario(name string, q quota, allowed float64, latency, duration time.Duration) scenario {
	return scenario{
		name: name, server: newRateLimitedServer(q, latency), rate: 1.5 * allowed, duration: duration,
		metrics: []metric{rejectionsMetric.withGoal(0.2), successMetric.withGoal(65), medianSuccess.withGoal(1 + latency.Truncate(time.Second).Seconds())},
	}
}

func newRateLimitScenario(allowed int, duration time.Duration) scenario {
	name := fmt.Sprintf("server allows %d/s, %d/s offered", allowed, allowed*3/2)
	return newQuotaScenario(name, newTokenBucket(allowed, allowed), float64(allowed), responseTime, duration)
}

func newRateLimitBurst(calls int) scenario {
	return newRateLimitScenario(100, 0).withBurst(calls).
		withName(fmt.Sprintf("server allows 100/s, %d calls at once", calls)).
		withMetrics(successMetric.withGoal(100))
}

// newIsolated429Scenario and newHungHostScenario require unchanged latency: at most 30ms if healthy.
func newIsolated429Scenario(fraction, rate float64, duration time.Duration) scenario {
	return scenario{
		name:   fmt.Sprintf("%.0f%% isolated 429s, %v/s", 100*fraction, rate),
		server: newFailingServer(http.StatusTooManyRequests, fraction, wholeRun),
		rate:   rate, duration: duration,
		metrics: []metric{p90.withGoal(0.03)},
	}
}

func newHungHostScenario(rate float64, duration time.Duration) scenario {
	return scenario{
		name:   fmt.Sprintf("one of two hosts hangs, %v/s each, 512 connections", rate),
		server: newHangingHostServer,
		rate:   rate, duration: duration, hasTwoHosts: true, connections: 512,
		metrics: []metric{healthyP99.withGoal(0.03)},
	}
}

func newHealthyScenario(latency time.Duration, rate float64, duration time.Duration) scenario {
	return scenario{
		name:   fmt.Sprintf("healthy, %v responses, %v/s", latency, rate),
		server: newSlowServer(latency, 1, wholeRun),
		rate:   rate, duration: duration,
		metrics: []metric{successMetric.withGoal(100)},
	}
}

func newHealthyBurst(calls int) scenario {
	return newHealthyScenario(responseTime, 0, 0).withBurst(calls).withName(fmt.Sprintf("healthy, %d calls at once", calls))
}

// listGoalScenarios returns the goals of the defaults. Steady traffic lasts duration.
func listGoalScenarios(duration time.Duration) []scenario {
	return []scenario{
		newRandomFailureScenario(0.3, 100, duration),
		newRandomFailureBurst(500),
		newOutageScenario(100, time.Minute),
		newShortOutageScenario(100, 2*time.Second),
		newOverloadScenario(100, 10*time.Second, 2*time.Second),
		newRateLimitScenario(100, duration),
		newRateLimitBurst(500),
		newIsolated429Scenario(0.02, 100, duration),
		newHungHostScenario(100, duration),
		newHealthyScenario(2*time.Second, 200, duration),
		newHealthyBurst(2000),
		newHealthyScenario(7*time.Second, 50, duration),
	}
}

// listTradeOffScenarios returns cases where those goals make the defaults worse.
func listTradeOffScenarios() []scenario {
	return []scenario{
		newMostlyFailingScenario(),
		newLongDeadlineScenario(),
		newManyClientsScenario(),
		newHealthyScenario(7*time.Second, 100, time.Minute),
		newRandom429Scenario(0.3, time.Minute),
		newRandom429Scenario(0.45, time.Minute),
		newRandom429Scenario(0.6, time.Minute),
	}
}

func newRandom429Scenario(fraction float64, duration time.Duration) scenario {
	return newIsolated429Scenario(fraction, 100, duration).
		withName(fmt.Sprintf("%.0f%% of attempts get 429 at any rate, 100/s", 100*fraction)).
		withMetrics(successMetric, p90)
}

// newShrinkingQuotaScenario can serve 37% of the calls.
func newShrinkingQuotaScenario(duration time.Duration) scenario {
	q := newChangingQuota(newTokenBucket(100, 100), duration/2, newTokenBucket(10, 10))
	return newQuotaScenario("server allows 100/s and then 10/s, 150/s offered", q, 100, responseTime, duration).
		withMetrics(rejectionsMetric.withGoal(0.2), successMetric)
}

func newMostlyFailingScenario() scenario {
	return newRandomFailureScenario(0.6, 100, time.Minute).withMetrics(successMetric, loadMetric, p99)
}

func newManyClientsScenario() scenario {
	return newOutageScenario(100, time.Minute).withClients(50).withName("60s outage, 50 clients at 2/s each").withMetrics(loadMetric, recoveryMetric)
}

// listVariations applies the goals at other rates and durations.
func listVariations() []scenario {
	const duration = 45 * time.Second
	return []scenario{
		newRandomFailureScenario(0.3, 10, 10*time.Minute),
		newRandomFailureScenario(0.15, 400, duration),
		newRandomFailureBurst(2000),
		newOutageScenario(400, 25*time.Second),
		newOutageScenario(10, 5*time.Minute),
		newShortOutageScenario(400, time.Second),
		newShortOutageScenario(30, 3*time.Second),
		newShortOutageScenario(5, 2*time.Second),
		newOverloadScenario(300, 5*time.Second, time.Second),
		newOverloadScenario(40, 30*time.Second, 3*time.Second),
		newRateLimitScenario(10, 5*time.Minute),
		newRateLimitScenario(400, duration),
		newQuotaScenario("server allows 100 in each second, 150/s offered", newFixedWindow(100), 100, responseTime, duration),
		newQuotaScenario("server allows 100/s in bursts of 10, 150/s offered", newTokenBucket(100, 10), 100, responseTime, duration),
		newQuotaScenario("server allows 100/s, 0.5s responses, 150/s offered", newTokenBucket(100, 100), 100, 500*time.Millisecond, duration),
		newRateLimitScenario(100, duration).withClients(10).withName("server allows 100/s, 10 clients at 15/s each"),
		newQuotaScenario("server allows 60/s in bursts of 25, 2s responses, 90/s offered", newTokenBucket(60, 25), 60, 2*time.Second, duration),
		newRateLimitScenario(250, duration).withLongRoundTrip().withName("server allows 250/s, 150ms away, 375/s offered"),
		newQuotaScenario("server allows 2/s in bursts of 20, 3/s offered", newTokenBucket(2, 20), 2, responseTime, 10*time.Minute),
		newShrinkingQuotaScenario(time.Minute),
		newRateLimitBurst(900),
		newRandom429Scenario(0.1, time.Minute),
		newRandom429Scenario(0.2, time.Minute),
		newIsolated429Scenario(0.05, 100, duration),
		newIsolated429Scenario(0.02, 400, duration),
		newHungHostScenario(300, duration),
	}
}
