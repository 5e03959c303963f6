package policies

import (
	"math"
	"math/rand/v2"
	"time"
)

// Backoff returns the wait after n consecutive failures: base
// doubled for each earlier failure, with ±50% jitter, and never above limit.
func Backoff(n int, base, limit time.Duration) time.Duration {
	nominalWait := min(math.Ldexp(float64(base), min(max(n, 1)-1, 63)), float64(limit))
	// Sampling from the clamped range preserves jitter at limit too.
	low, high := nominalWait/2, min(nominalWait*1.5, float64(limit))
	if wait := low + rand.Float64()*(high-low); wait < float64(limit) {
		return time.Duration(wait)
	}
	return limit
}

// AtLeast returns minWait, the wait that the server requested, plus jitter
// of up to the larger of minWait/4 and backoff, so that callers that received the
// same minWait do not retry simultaneously.
func AtLeast(minWait, backoff time.Duration) time.Duration {
	maxJitter := min(max(minWait/4, backoff), math.MaxInt64-minWait)
	if minWait <= 0 || maxJitter <= 0 {
		return max(minWait, backoff)
	}
	return max(minWait+rand.N(maxJitter), backoff)
}
