package simulation

import (
	"net/http"
	"slices"
	"time"

	"golang.org/x/time/rate"
)

const (
	responseTime = 20 * time.Millisecond
	errorTime    = 5 * time.Millisecond
)

// server returns an attempt's response. Its calls do not overlap.
type server func(now time.Duration, c *call) response

type response struct {
	header         http.Header
	status         int
	delay          time.Duration
	streamDuration time.Duration // after the headers
}

// addJitter samples a duration uniformly from 0.5 to 1.5 times mean.
func (c *call) addJitter(mean time.Duration) time.Duration {
	return time.Duration(float64(mean) * (0.5 + c.random.Float64()))
}

func (c *call) respond(mean time.Duration) response {
	return response{status: http.StatusOK, delay: c.addJitter(mean)}
}
func (c *call) reject(status int) response {
	return response{status: status, delay: c.addJitter(errorTime)}
}

// newFailingServer responds with status to a fraction of the attempts in interval.
func newFailingServer(status int, fraction float64, interval timeRange) func() server {
	return newStatelessServer(func(now time.Duration, c *call) response {
		if interval.contains(now) && c.random.Float64() < fraction {
			return c.reject(status)
		}
		return c.respond(responseTime)
	})
}

// newSlowServer responds after exactly latency to a fraction of the attempts in interval.
func newSlowServer(latency time.Duration, fraction float64, interval timeRange) func() server {
	return newStatelessServer(func(now time.Duration, c *call) response {
		if interval.contains(now) && c.random.Float64() < fraction {
			return response{status: http.StatusOK, delay: latency}
		}
		return c.respond(responseTime)
	})
}

// newHangingHostServer never responds for otherHost.
func newHangingHostServer() server {
	return func(_ time.Duration, c *call) response {
		if c.host == otherHost {
			return response{status: http.StatusOK, delay: time.Hour}
		}
		return c.respond(responseTime)
	}
}

func newStatelessServer(s server) func() server { return func() server { return s } }

// newQueueingServer serves attempts in order, even those whose callers have disconnected. Work
// that starts in slowInterval takes 20 times as long.
func newQueueingServer(workers int, meanServiceTime time.Duration, slowInterval timeRange) func() server {
	return func() server {
		freeAt := make([]time.Duration, workers)
		return func(now time.Duration, c *call) response {
			worker := slices.Index(freeAt, slices.Min(freeAt))
			start, serviceTime := max(now, freeAt[worker]), c.addJitter(meanServiceTime)
			if slowInterval.contains(start) {
				serviceTime *= 20
			}
			freeAt[worker] = start + serviceTime
			return response{status: http.StatusOK, delay: freeAt[worker] - now}
		}
	}
}

// quota makes a server's rate limiter.
type quota func() (allow func(now time.Duration) bool)

func newTokenBucket(perSecond, burst int) quota {
	return func() func(time.Duration) bool {
		bucket := rate.NewLimiter(rate.Limit(perSecond), burst)
		return func(time.Duration) bool { return bucket.Allow() }
	}
}

// newChangingQuota is one quota until a time, and another from then on.
func newChangingQuota(first quota, at time.Duration, second quota) quota {
	return func() func(time.Duration) bool {
		before, after := first(), second()
		return func(now time.Duration) bool {
			if now < at {
				return before(now)
			}
			return after(now)
		}
	}
}

// newFixedWindow allows perSecond attempts in each calendar second.
func newFixedWindow(perSecond int) quota {
	return func() func(time.Duration) bool {
		used := map[time.Duration]int{}
		return func(now time.Duration) bool {
			used[now/time.Second]++
			return used[now/time.Second] <= perSecond
		}
	}
}

// newRateLimitedServer responds 429 with Retry-After: 1 to attempts over the quota.
func newRateLimitedServer(q quota, latency time.Duration) func() server {
	return func() server {
		allow := q()
		return func(now time.Duration, c *call) response {
			if allow(now) {
				return c.respond(latency)
			}
			return c.reject(http.StatusTooManyRequests)
		}
	}
}
