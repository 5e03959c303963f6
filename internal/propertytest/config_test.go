package propertytest_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"time"

	"golang.org/x/time/rate"

	"github.com/holdfast/holdfast/policies"
)

const (
	// jobKey is a header on which only the primary's server deduplicates.
	jobKey = "X-Job-Key"
	// minBodyIdle is the minimum BodyIdle drawn: no unread body loses its permit sooner.
	minBodyIdle = 500 * ms
)

func (s *scenario) drawConfig() policies.Config {
	random := s.random
	if s.isFaultFree {
		return policies.Config{}
	}
	if random.drawOneIn(6) {
		return drawChoice(random, policies.Config{}, policies.RPC(), policies.Upload())
	}
	return policies.Config{
		Timeouts: drawTimeouts(random), Retry: s.drawRetry(), Breaker: drawBreaker(random), HoldOff: drawHoldOff(random),
		RateLimit: drawChoice(random, policies.RateLimit{}, policies.RateLimit{}, drawRateLimit(random)), Bulkhead: drawBulkhead(random), Resume: drawResume(random),
	}
}

func drawTimeouts(random *randomSource) policies.Timeouts {
	return policies.Timeouts{
		Connect:      drawChoice(random, 0, 100*ms, time.Second),
		Attempt:      drawChoice(random, 0, 100*ms, time.Second, 5*time.Second),
		BodyIdle:     drawChoice(random, 0, minBodyIdle, 2*time.Second),
		Total:        drawChoice(random, 0, 0, 0, time.Second, 10*time.Second),
		MinRate:      drawChoice(random, 0, 0, 0, 1000),
		AttemptFloor: drawChoice(random, 0, 0, 0, 10*ms),
	}
}

func (s *scenario) drawRetry() policies.Retry {
	random := s.random
	p := policies.Retry{
		Disabled:      random.drawOneIn(12),
		MaxAttempts:   drawChoice(random, 0, 1, 2, 5),
		BaseDelay:     drawChoice(random, 0, ms, time.Second),
		MaxRetryAfter: drawChoice(random, 0, 2*time.Second),
		Budget:        policies.Budget{Tokens: drawChoice(random, 0, 0, 3)},

		ResendIncompleteUploads: random.drawOneIn(3), // the server reads the whole body first
	}
	if random.drawOneIn(2) {
		p.IdempotencyHeaders = map[string]string{"http://" + primaryHost: jobKey}
	}
	if random.drawOneIn(3) {
		p.Reconcile = s.reconcile
	}
	if random.drawOneIn(6) {
		p.Hint = func(_ *http.Response, start []byte) (time.Duration, bool) { return 10 * ms, len(start)%2 == 1 }
	}
	return p
}

func drawBreaker(random *randomSource) policies.Breaker {
	return policies.Breaker{
		Disabled:    random.drawOneIn(8),
		Failures:    drawChoice(random, 0, 1, 3, 6),
		FailureRate: drawChoice(random, 0, 0, 0.5),
		SlowCall:    drawChoice(random, 0, 0, 0, 500*ms),
		MinCalls:    drawChoice(random, 0, 4),
		OpenFor:     drawChoice(random, 0, 10*ms, time.Second),
		Successes:   drawChoice(random, 0, 3),
		Grace:       drawChoice(random, 0, policies.Off, 500*ms),
	}
}

func drawHoldOff(random *randomSource) policies.HoldOff {
	return policies.HoldOff{Disabled: random.drawOneIn(8), MaxPause: drawChoice(random, 0, 500*ms), MaxWait: drawChoice(random, 0, time.Second, policies.Off)}
}

func drawRateLimit(random *randomSource) policies.RateLimit {
	p := policies.RateLimit{PerSecond: drawChoice(random, 2.0, 20, 1000), MaxWait: drawChoice(random, 0, 500*ms, policies.Off)}
	switch random.drawInt(1, 4) {
	case 1:
		p.Smooth = true
	case 2:
		p.Limiter, p.PerSecond = customLimiter{rate.NewLimiter(rate.Limit(p.PerSecond), 2)}, 0
	default:
		p.Burst = drawChoice(random, 0, 5)
	}
	return p
}

type customLimiter struct{ bucket *rate.Limiter }

func (l customLimiter) Wait(ctx context.Context, _ string) error { return l.bucket.Wait(ctx) }

func drawBulkhead(random *randomSource) policies.Bulkhead {
	return policies.Bulkhead{
		Disabled:      random.drawOneIn(12),
		MaxConcurrent: drawChoice(random, 0, 1, 2, 3, 6),
		MaxQueue:      drawChoice(random, 0, 0, policies.Off, 3),
		MaxWait:       drawChoice(random, 0, 100*ms, 20*time.Second, policies.Off),
		Adaptive:      random.drawOneIn(8),
	}
}

func drawResume(random *randomSource) policies.Resume {
	return policies.Resume{Disabled: random.drawOneIn(8), MaxResumes: drawChoice(random, 0, 1)}
}

// reconcile sends its lookup through the client of the pending call, as a user's function would.
func (s *scenario) reconcile(ctx context.Context, sent *http.Request) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, primaryURL+"/lookup", nil)
	if err != nil {
		return nil, err
	}
	req.Header.Set("Accept-Job", sent.Header.Get(requestIDHeader)) // a header that every route is given
	resp, err := s.client.Do(req)
	if err != nil {
		return nil, err
	}
	if resp.Header.Get("X-Found") == "yes" {
		s.incrementCounter("reconciled as found")
		return resp, nil
	}
	defer resp.Body.Close()
	if resp.Header.Get("X-Found") == "no" {
		s.incrementCounter("reconciled as absent")
		return nil, policies.ErrAbsent
	}
	_, err = io.Copy(io.Discard, resp.Body)
	return nil, fmt.Errorf("the lookup returned status %d: %w", resp.StatusCode, err)
}
