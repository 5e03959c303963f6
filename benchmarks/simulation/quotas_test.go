package simulation

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// drawOverQuota offers 1.2 to 2 times allowedRate, and ends soon enough for the backlog to meet its deadline.
func drawOverQuota(random *rand.Rand, name string, allowedRate float64, newServer func(latency time.Duration) server) scenario {
	factor, latency := drawUniform(random, 1.2, 2), secondsToDuration(drawLogUniform(random, 0.02, 1))
	return scenario{
		name: fmt.Sprintf("%s, offered %.1f times, %v responses", name, factor, latency), rate: factor * allowedRate,
		duration: secondsToDuration(min(180, 4000/allowedRate)), deadline: 5 * time.Minute, server: func() server { return newServer(latency) },
	}
}

func respondWithQuota(c *call, isAllowed bool, latency time.Duration, fields ...string) response {
	r := c.reject(http.StatusTooManyRequests)
	if isAllowed {
		r = c.respond(latency)
	}
	r.header = http.Header{"Date": {time.Now().Add(r.delay).UTC().Format(http.TimeFormat)}}
	for i := 0; i < len(fields); i += 2 {
		r.header.Set(fields[i], fields[i+1])
	}
	return r
}

func drawAnnouncedWindow(random *rand.Rand) scenario {
	limit, window, headerFormat := int(drawLogUniform(random, 20, 400)), time.Duration(2+random.IntN(29))*time.Second, random.IntN(6)
	return drawOverQuota(random, fmt.Sprintf("%d in %v, header format %d", limit, window, headerFormat), float64(limit)/window.Seconds(), func(latency time.Duration) server {
		usedCounts := map[time.Duration]int{}
		return func(now time.Duration, c *call) response {
			usedCounts[now/window]++
			used, timeRemaining := usedCounts[now/window], window-now%window
			remaining, reset := fmt.Sprint(max(limit-used, 0)), fmt.Sprint(math.Ceil(timeRemaining.Seconds()))
			return respondWithQuota(c, used <= limit, latency, [][]string{
				{"X-RateLimit-Limit", fmt.Sprint(limit), "X-RateLimit-Remaining", remaining, "X-RateLimit-Reset", fmt.Sprint(time.Now().Add(timeRemaining).Unix())},
				{"RateLimit-Limit", fmt.Sprint(limit), "RateLimit-Remaining", remaining, "RateLimit-Reset", reset},
				{"RateLimit", fmt.Sprintf("limit=%d, remaining=%s, reset=%s", limit, remaining, reset)},
				{"RateLimit", fmt.Sprintf(`"default";r=%s;t=%s`, remaining, reset)},
				{"X-RateLimit-Limit-Requests", fmt.Sprint(limit), "X-RateLimit-Remaining-Requests", remaining, "X-RateLimit-Reset-Requests", timeRemaining.Round(time.Millisecond).String()},
				{
					"Anthropic-RateLimit-Requests-Limit", fmt.Sprint(limit), "Anthropic-RateLimit-Requests-Remaining", remaining,
					"Anthropic-RateLimit-Requests-Reset", time.Now().Add(timeRemaining).Format(time.RFC3339),
				},
			}[headerFormat]...)
		}
	})
}

// drawAnnouncedBucket refills in a minute, with OpenAI's or Anthropic's headers. A call costs 1 request, or 200 to 1,800 tokens.
func drawAnnouncedBucket(countsTokens bool) func(*rand.Rand) scenario {
	return func(random *rand.Rand) scenario {
		callsPerMinute, isAnthropic := math.Round(drawLogUniform(random, 50, 1000)), random.IntN(2) == 0
		unit, limit := "requests", callsPerMinute
		if countsTokens {
			unit, limit = "tokens", 1000*callsPerMinute
		}
		return drawOverQuota(random, fmt.Sprintf("%v %s a minute, Anthropic %t", limit, unit, isAnthropic), callsPerMinute/60, func(latency time.Duration) server {
			tokens, updatedAt, rate := limit/4, time.Duration(0), limit/60
			return func(now time.Duration, c *call) response {
				cost := 1.0
				if tokens, updatedAt = min(tokens+rate*(now-updatedAt).Seconds(), limit), now; countsTokens {
					cost = drawUniform(c.random, 200, 1800)
				}
				isAllowed, retryAfter := tokens >= cost, fmt.Sprint(math.Ceil((cost-tokens)/rate))
				if isAllowed {
					tokens, retryAfter = tokens-cost, ""
				}
				limitText, reset := fmt.Sprint(int(limit)), secondsToDuration((limit-tokens)/rate).Round(time.Millisecond)
				if !isAnthropic {
					return respondWithQuota(c, isAllowed, latency, "Retry-After", retryAfter, "X-RateLimit-Limit-"+unit, limitText,
						"X-RateLimit-Remaining-"+unit, fmt.Sprint(int(tokens)), "X-RateLimit-Reset-"+unit, reset.String())
				}
				remaining, prefix := int(tokens), "Anthropic-RateLimit-"+unit
				if countsTokens {
					remaining = 1000 * int(math.Round(tokens/1000))
				}
				return respondWithQuota(c, isAllowed, latency, "Retry-After", retryAfter, prefix+"-Limit", limitText,
					prefix+"-Remaining", fmt.Sprint(remaining), prefix+"-Reset", time.Now().Add(reset).Format(time.RFC3339))
			}
		})
	}
}

func checkPacing(actual, _ *runResult) string {
	if value := rejectionsMetric.compute(actual); value > 0.05 {
		return fmt.Sprintf("%.3f rejections a success, over 0.05. ", value) + checkSuccess(actual, 99.5)
	}
	return checkSuccess(actual, 99.5)
}

func TestPacingWithAShortDeadlineServesAsManyCallsAsABareClient(t *testing.T) {
	s := scenario{rate: 20, duration: time.Minute, server: func() server {
		usedCounts := map[time.Duration]int{}
		return func(now time.Duration, c *call) response {
			usedCounts[now/time.Second]++
			used := usedCounts[now/time.Second]
			return respondWithQuota(c, used <= 10, 2*time.Second, "RateLimit", fmt.Sprintf("limit=10, remaining=%d, reset=1", max(10-used, 0)))
		}
	}}
	assert.Empty(t, checkSuccess(s.run(t, holdfast, *firstSeed), getHealthySuccess(s.run(t, bare, *firstSeed))-1))
}
