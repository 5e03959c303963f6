package state

import (
	"time"

	"github.com/failsafe-go/failsafe-go/circuitbreaker"

	"github.com/holdfast/holdfast/policies"
)

// thresholdRules are the parts of a breaker's policy that decide when it opens.
type thresholdRules struct {
	failures, minCalls    int
	failureRate, slowRate float64
	window                time.Duration
}

func getRules(p *policies.Breaker) thresholdRules {
	rules := thresholdRules{failures: p.Failures, minCalls: p.MinCalls, failureRate: p.FailureRate, window: p.Window}
	if p.SlowCall > 0 {
		rules.slowRate = p.SlowCallRate
	}
	return rules
}

// rateThresholds count the results of a closed origin, each in a failsafe-go breaker whose opening is the signal. Either may be nil.
type rateThresholds struct {
	failed, slow circuitbreaker.CircuitBreaker[struct{}]
}

func newRateThresholds(rules thresholdRules) *rateThresholds {
	newCounter := func(threshold float64) circuitbreaker.CircuitBreaker[struct{}] {
		if threshold == 0 {
			return nil
		}
		return circuitbreaker.NewBuilder[struct{}]().WithFailureRateThreshold(threshold, uint(rules.minCalls), rules.window).Build()
	}
	return &rateThresholds{newCounter(rules.failureRate), newCounter(rules.slowRate)}
}

func (t *rateThresholds) isExceededBy(r Result) bool {
	return recordSample(t.failed, r.Failed) || recordSample(t.slow, r.Slow)
}

func recordSample(counter circuitbreaker.CircuitBreaker[struct{}], isFailure bool) (isExceeded bool) {
	switch {
	case counter == nil:
		return false
	case isFailure:
		counter.RecordFailure()
	default:
		counter.RecordSuccess()
	}
	return counter.IsOpen()
}
