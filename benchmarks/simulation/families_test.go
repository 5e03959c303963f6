package simulation

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"strings"
	"time"
)

// family draws scenarios of one kind at random.
type family struct {
	name string
	draw func(random *rand.Rand) scenario
	// check compares a run with the bare client's on the same arrivals, and returns why it misses the goal, if it does.
	check func(actual, baseline *runResult) string
}

var families = []family{
	{"healthy and busy", drawHealthyAndBusy, checkNoRegression},
	{"slow headers", drawSlowHeaders, checkNoRegression},
	{"partial failure", drawPartialFailure, checkNoRegression},
	{"latency shift", drawLatencyShift, checkLatencyShift},
	{"random 503", drawRandomFailures(http.StatusServiceUnavailable), checkBaselineSuccess},
	{"random 429", drawRandomFailures(http.StatusTooManyRequests), checkBaselineSuccess},
	{"restart", drawRestart, checkRestart},
	{"total outage, 503", drawTotalOutage(false), checkLoad(0.08)},
	{"total outage, hang", drawTotalOutage(true), checkLoad(0.2)},
	{"announced window", drawAnnouncedWindow, checkPacing},
	{"announced bucket", drawAnnouncedBucket(false), checkPacing},
	{"announced token quota", drawAnnouncedBucket(true), checkPacing},
	{"broken replica", drawBrokenReplica, checkBrokenReplica},
}

// drawLogUniform makes each order of magnitude equally likely.
func drawLogUniform(random *rand.Rand, low, high float64) float64 {
	return low * math.Pow(high/low, random.Float64())
}

func drawUniform(random *rand.Rand, low, high float64) float64 {
	return low + (high-low)*random.Float64()
}

var routeNames = strings.Fields("users orders items invoices files teams events jobs keys models plans tags")

// drawMixedTraffic spreads calls over routes and credentials, each with a unique ID.
func drawMixedTraffic(random *rand.Rand, rate float64) (w workload, description string) {
	routeCount, credentialCount := 1+random.IntN(len(routeNames)), int(drawLogUniform(random, 1, 31))
	return workload{rate, func(random *rand.Rand) target {
		return target{path: fmt.Sprint("/", routeNames[random.IntN(routeCount)], "/", random.Uint64()), credential: fmt.Sprint("key-", random.IntN(credentialCount))}
	}}, fmt.Sprintf("%.1f/s over %d routes and %d credentials", rate, routeCount, credentialCount)
}

// drawTraffic is mixed traffic, or half the time one URL.
func drawTraffic(random *rand.Rand, rate float64) (w workload, description string) {
	if random.IntN(2) == 0 {
		return drawMixedTraffic(random, rate)
	}
	return workload{rate, func(*rand.Rand) target { return target{} }}, fmt.Sprintf("%.1f/s to one URL", rate)
}

func drawHealthyAndBusy(random *rand.Rand) scenario {
	latency, inFlight, isStream := secondsToDuration(drawLogUniform(random, 0.5, 20)), drawLogUniform(random, 100, 3000), random.IntN(2) == 0
	w, traffic := drawTraffic(random, inFlight/latency.Seconds())
	return scenario{
		name: fmt.Sprintf("%v responses, streams %t, %s", latency, isStream, traffic), workloads: []workload{w},
		duration: 4 * latency, deadline: time.Duration(drawUniform(random, 3, 6) * float64(latency)),
		server: newStatelessServer(func(_ time.Duration, c *call) response {
			if isStream {
				return response{status: http.StatusOK, delay: c.addJitter(responseTime), streamDuration: c.addJitter(latency)}
			}
			return c.respond(latency)
		}),
	}
}

func drawSlowHeaders(random *rand.Rand) scenario {
	latency, method := secondsToDuration(drawLogUniform(random, 15, 150)), []string{http.MethodGet, http.MethodPost}[random.IntN(2)]
	rate := drawLogUniform(random, 0.1, 5)
	slowWorkload := workload{rate, func(*rand.Rand) target { return target{method: method, path: "/generate"} }}
	// Fast calls to another route give the origin a misleading latency history.
	fastWorkload := workload{rate / 4, func(*rand.Rand) target { return target{path: "/status"} }}
	return scenario{
		name: fmt.Sprintf("%s, %v, %.1f/s", method, latency, rate), workloads: []workload{slowWorkload, fastWorkload}, duration: 5 * time.Minute, deadline: 10 * time.Minute,
		server: newStatelessServer(func(_ time.Duration, c *call) response {
			if c.path == "/status" {
				return c.respond(responseTime)
			}
			return c.respond(latency)
		}),
	}
}

func drawPartialFailure(random *rand.Rand) scenario {
	failingRate, healthyRate, hangs := drawLogUniform(random, 10, 200), drawLogUniform(random, 1, 30), random.IntN(2) == 0
	kind, idCount := []string{"path", "route", "set of IDs", "credential"}[random.IntN(4)], int(drawLogUniform(random, 2, 200))
	drawHealthyTarget := func(random *rand.Rand) target {
		return target{path: fmt.Sprint("/users/", 1000+random.Uint32()), credential: "a"}
	}
	drawFailingTarget := func(random *rand.Rand) target {
		t := drawHealthyTarget(random)
		switch t.isAffected = true; kind {
		case "path":
			t.path = "/export"
		case "route":
			t.path = fmt.Sprint("/orders/", random.Uint32())
		case "set of IDs":
			t.path = fmt.Sprint("/users/", random.IntN(idCount))
		default:
			t.credential = "b"
		}
		return t
	}
	fault := timeRange{time.Duration(random.IntN(2)) * warmUp, time.Hour}
	return scenario{
		name:      fmt.Sprintf("one %s (%d) from %v, hangs %t, %.0f/s beside %.1f/s", kind, idCount, fault.from, hangs, failingRate, healthyRate),
		workloads: []workload{{failingRate, drawFailingTarget}, {healthyRate, drawHealthyTarget}}, duration: fault.from + 40*time.Second,
		server: newConditionallyFailingServer(hangs, func(now time.Duration, c *call) bool { return c.isAffected && fault.contains(now) }),
	}
}

func newConditionallyFailingServer(hangs bool, shouldFail func(time.Duration, *call) bool) func() server {
	return newStatelessServer(func(now time.Duration, c *call) response {
		switch {
		case !shouldFail(now, c):
			return c.respond(responseTime)
		case hangs:
			return response{status: http.StatusOK, delay: time.Hour}
		}
		return c.reject(http.StatusServiceUnavailable)
	})
}

func drawLatencyShift(random *rand.Rand) scenario {
	latency := secondsToDuration(drawLogUniform(random, 1, 20))
	w, traffic := drawTraffic(random, drawLogUniform(random, 2, 200))
	return scenario{
		name: fmt.Sprintf("to %v, %s", latency, traffic), workloads: []workload{w}, server: newSlowServer(latency, 1, timeRange{warmUp, time.Hour}),
		duration: warmUp + max(20*time.Second, 3*latency), deadline: time.Duration(drawUniform(random, 4, 8) * float64(latency)),
	}
}

func drawRandomFailures(status int) func(*rand.Rand) scenario {
	return func(random *rand.Rand) scenario {
		failingFraction := drawUniform(random, 0.05, 0.7)
		w, traffic := drawTraffic(random, drawLogUniform(random, 2, 200))
		return scenario{name: fmt.Sprintf("%.0f%%, %s", 100*failingFraction, traffic), workloads: []workload{w}, server: newFailingServer(status, failingFraction, wholeRun), duration: time.Minute}
	}
}

func drawRestart(random *rand.Rand) scenario {
	fault := newFaultRange(secondsToDuration(drawUniform(random, 0.5, 5)))
	w, traffic := drawTraffic(random, drawLogUniform(random, 0.5, 200))
	return scenario{
		name: fmt.Sprintf("down for %v, %s", fault.to-fault.from, traffic), workloads: []workload{w},
		server: newFailingServer(http.StatusServiceUnavailable, 1, fault), duration: fault.to + 10*time.Second,
	}
}

func drawTotalOutage(hangs bool) func(*rand.Rand) scenario {
	return func(random *rand.Rand) scenario {
		fault := newFaultRange(secondsToDuration(drawUniform(random, 40, 80)))
		w, traffic := drawMixedTraffic(random, drawUniform(random, 80, 120))
		return scenario{
			name: fmt.Sprintf("%v, %s", fault.to-fault.from, traffic), workloads: []workload{w}, fault: fault, duration: fault.to,
			server: newConditionallyFailingServer(hangs, func(now time.Duration, _ *call) bool { return fault.contains(now) }),
		}
	}
}
