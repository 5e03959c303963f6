package simulation

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// The server distinguishes the endpoints by their keys.
const endpointKeyHeader = "X-Api-Key"

var endpointKeys = []string{"first", "second", "third"}

var balanced = library{holdfast.name, func(base http.RoundTripper) (http.RoundTripper, error) {
	var endpoints []roundtripper.Endpoint
	for _, key := range endpointKeys {
		endpoints = append(endpoints, roundtripper.Endpoint{URL: "http://" + mainHost, Header: http.Header{endpointKeyHeader: {key}}})
	}
	return roundtripper.New(base, policies.Default(), roundtripper.WithLoadBalancer("http://"+mainHost, endpoints...))
}}

// balancerFamilies run only holdfast: no other library balances load.
var balancerFamilies = []family{
	{"one endpoint broken", drawBrokenEndpoint, checkBrokenEndpoint},
	{"one endpoint 50 times slower", drawSlowEndpoint, checkSlowEndpoint},
	{"three keys of 10/s offered 24/s", drawLimitedKeys(0, keyRate), checkNoLoss},
	// Buckets this small are often empty, and Retry-After then requests ten times the refill time.
	{"three keys with bursts of 2", drawLimitedKeys(2), func(actual, _ *runResult) string { return checkSuccess(actual, 95) }},
}

// faultyEndpoint is the one that is broken or slow.
const faultyEndpoint = 2

func drawBrokenEndpoint(random *rand.Rand) scenario {
	latency, status := secondsToDuration(drawLogUniform(random, 0.005, 0.5)), []int{0, 401, 500, 502, 503}[random.IntN(5)]
	fault := timeRange{time.Duration(random.IntN(2)) * warmUp, time.Hour}
	if status == 0 {
		// A hang is distinguished from a slow response by the route's latency history, and only if the deadline is far beyond that.
		latency, fault.from = min(latency, 300*time.Millisecond), warmUp
	}
	w, traffic := drawTraffic(random, drawLogUniform(random, 2, 200))
	return scenario{
		name:      fmt.Sprintf("status %d (0 hangs) from %v, %v responses, %s", status, fault.from, latency, traffic),
		workloads: []workload{w}, fault: fault, duration: fault.from + time.Minute,
		server: newStatelessServer(func(now time.Duration, c *call) response {
			switch {
			case c.endpoint != faultyEndpoint || !fault.contains(now):
				return c.respond(latency)
			case status == 0:
				return response{status: http.StatusOK, delay: time.Hour}
			}
			return c.reject(status)
		}),
	}
}

func checkNoLoss(actual, _ *runResult) string {
	if lostCount := countMatches(actual.calls, func(c *call) bool { return !c.succeeded }); lostCount > 0 {
		return fmt.Sprintf("%d of %d calls were lost. ", lostCount, len(actual.calls))
	}
	return ""
}

func checkBrokenEndpoint(actual, _ *runResult) string {
	brokenFraction := computeRatio(
		countMatches(actual.attempts, func(a attempt) bool { return actual.fault.contains(a.at) && a.endpoint == faultyEndpoint }),
		countMatches(actual.attempts, func(a attempt) bool { return actual.fault.contains(a.at) }))
	if brokenFraction >= 0.05 {
		return checkNoLoss(actual, nil) + fmt.Sprintf("the broken endpoint got %.1f%% of attempts", 100*brokenFraction)
	}
	return checkNoLoss(actual, nil)
}

func drawSlowEndpoint(random *rand.Rand) scenario {
	latency, fault := secondsToDuration(drawLogUniform(random, 0.005, 0.1)), timeRange{time.Duration(random.IntN(2)) * warmUp, time.Hour}
	w, traffic := drawTraffic(random, drawLogUniform(random, 5, 200))
	return scenario{
		name: fmt.Sprintf("from %v, %v responses, %s", fault.from, latency, traffic), workloads: []workload{w}, duration: fault.from + time.Minute,
		server: newStatelessServer(func(now time.Duration, c *call) response {
			if c.endpoint == faultyEndpoint && fault.contains(now) {
				return c.respond(50 * latency)
			}
			return c.respond(latency)
		}),
	}
}

// checkSlowEndpoint takes the healthy latency from the bare client, which uses no slow endpoint.
func checkSlowEndpoint(actual, baseline *runResult) string {
	if value, limit := newLatencyMetric("p98", 0.98, isHealthy).compute(actual), 3*healthyMedian.compute(baseline); value > limit {
		return checkNoLoss(actual, nil) + fmt.Sprintf("p98 is %.3fs, over %.3fs", value, limit)
	}
	return checkNoLoss(actual, nil)
}

const keyRate = 10

func drawLimitedKeys(bursts ...float64) func(*rand.Rand) scenario {
	return func(random *rand.Rand) scenario {
		method, signal := []string{http.MethodGet, http.MethodPost}[random.IntN(2)], []string{"no headers", "Retry-After", "quota headers"}[random.IntN(3)]
		latency, burst := secondsToDuration(drawLogUniform(random, 0.02, 1)), bursts[random.IntN(len(bursts))]
		return scenario{
			name:      fmt.Sprintf("%s, %s, burst %v (0 is a fixed window), %v responses", method, signal, burst, latency),
			workloads: []workload{{24, func(*rand.Rand) target { return target{method: method} }}}, duration: time.Minute,
			server: func() server {
				quotas := make([]keyQuota, 1+len(endpointKeys))
				return func(now time.Duration, c *call) response {
					isAllowed, remaining, reset := quotas[c.endpoint].tryAcquire(now, burst)
					switch {
					case signal == "quota headers":
						return respondWithQuota(c, isAllowed, latency, "X-RateLimit-Limit-Requests", fmt.Sprint(cmp.Or(burst, keyRate)),
							"X-RateLimit-Remaining-Requests", fmt.Sprint(remaining), "X-RateLimit-Reset-Requests", reset.Round(time.Millisecond).String())
					case signal == "Retry-After" && !isAllowed:
						return respondWithQuota(c, false, latency, "Retry-After", "1")
					}
					return respondWithQuota(c, isAllowed, latency)
				}
			},
		}
	}
}

// keyQuota allows keyRate calls a second.
type keyQuota struct {
	used      float64
	updatedAt time.Duration
}

// tryAcquire applies a token bucket of size burst, or a fixed window if burst is zero.
func (q *keyQuota) tryAcquire(now time.Duration, burst float64) (isAllowed bool, remaining int, reset time.Duration) {
	if burst > 0 {
		q.used = max(q.used-keyRate*(now-q.updatedAt).Seconds(), 0)
	} else if now/time.Second != q.updatedAt/time.Second {
		q.used = 0
	}
	capacity := cmp.Or(burst, keyRate)
	if q.updatedAt, isAllowed = now, q.used+1 <= capacity; isAllowed {
		q.used++
	}
	if reset = time.Second - now%time.Second; burst > 0 {
		reset = secondsToDuration(q.used / keyRate)
	}
	return isAllowed, int(capacity - q.used), reset
}
