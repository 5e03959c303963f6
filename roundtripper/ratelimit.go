package roundtripper

import (
	"context"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/state"
	"github.com/holdfast/holdfast/policies"
)

// RateLimit returns a layer that limits how fast attempts start. One whose reservation
// would be due after MaxWait or its deadline is rejected immediately with
// [policies.ErrRateLimited]. Stack several for limits per origin, per key and overall.
func RateLimit(p policies.RateLimit) Layer {
	p = mustValidate(policies.Config{RateLimit: p}).RateLimit
	return newLayer(func(next sender) sender {
		return &admissionLayer{rateLimit: newRateLimit(p, 0, new(rateLimiterTable)), next: next}
	})
}

type rateLimiterTable = state.Table[stateKey, rateLimiters]

// rateLimiters apply one rate twice. Calls that queue with their tokens could otherwise be sent
// together. beforeSend delays none while they keep the spacing that admission gave them.
type rateLimiters struct{ admission, beforeSend state.RateLimiter }

type rateLimitAdmitter struct {
	policy         policies.RateLimit
	rate, sendRate state.Policy[state.Rate]
	errLimited     *policies.LimitError
	limiters       *rateLimiterTable
}

func newRateLimit(p policies.RateLimit, version uint64, limiters *rateLimiterTable) *rateLimitAdmitter {
	if p.Disabled || p.Limiter == nil && p.PerSecond == 0 {
		return nil
	}
	errLimited := newLimit(policies.ErrRateLimited, "RateLimit.MaxWait", formatMaxWait(p.MaxWait))
	if p.Limiter == nil {
		errLimited = newLimit(policies.ErrRateLimited, "RateLimit.PerSecond", p.PerSecond, "RateLimit.MaxWait = "+formatMaxWait(p.MaxWait))
	}
	if p.MaxWait == 0 {
		errLimited.With = append(errLimited.With, "the wait exceeds the call's deadline or 10m")
	}
	rate := state.Policy[state.Rate]{Settings: state.Rate{PerSecond: p.PerSecond, Burst: max(p.Burst, 1), Smooth: p.Smooth}, Version: version}
	sendRate := rate
	if p.Smooth { // which may admit at the end of one interval and at the start of the next
		sendRate.Settings.Smooth, sendRate.Settings.Burst = false, 2
	}
	return &rateLimitAdmitter{p, rate, sendRate, withScope(errLimited, policies.ScopeOrigin, p.Key), limiters}
}

func (r *rateLimitAdmitter) acquire(c *call, req *http.Request) (hasWaited bool, err error) {
	if c.checkDone(req) != nil {
		return false, r.errLimited
	}
	key, maxWait := getStateKey(req, r.policy.Key), c.getQueueTimeout(req, r.policy.MaxWait)
	if r.policy.Key == nil {
		key.backend = c.backend
	}
	if r.policy.Limiter != nil {
		name := key.String()
		if key.backend != nil {
			name += "#" + key.backend.ID
		}
		return true, r.waitForCustomLimiter(c, req, name, maxWait)
	}
	entry := r.limiters.Find(key)
	if entry == nil {
		entry = r.limiters.Add(key.clone(), func(*rateLimiters) {})
	}
	if r.rate.Version > 0 { // in the standard stack
		c.rateLimiters = entry
	}
	return r.waitForToken(c, req, entry, &entry.Value.admission, &r.rate, maxWait)
}

// acquireBeforeSend follows every other wait. It uses the key of acquire, since attempt layers may change the request.
func (r *rateLimitAdmitter) acquireBeforeSend(c *call, req *http.Request) (hasWaited bool, err error) {
	const minMaxWait = time.Second // the scheduler's jitter must reject no call
	entry, setting := c.rateLimiters, r.policy.MaxWait
	if entry == nil || r.policy.Limiter != nil {
		return false, nil
	}
	if setting > 0 {
		setting = max(setting, minMaxWait)
	}
	return r.waitForToken(c, req, entry, &entry.Value.beforeSend, &r.sendRate, c.getQueueTimeout(req, setting))
}

// waitForToken reserves from limiter, which is part of entry.
func (r *rateLimitAdmitter) waitForToken(
	c *call, req *http.Request, entry *state.Entry[rateLimiters], limiter *state.RateLimiter, rate *state.Policy[state.Rate], maxWait time.Duration,
) (hasWaited bool, err error) {
	reservation, ok := limiter.Reserve(rate, maxWait)
	if !ok {
		return false, r.errLimited
	}
	entry.RetainUntil(clock.Now().Add(reservation.Wait).Add(reservation.RefillTime)) // eviction would refill the bucket
	if reservation.Wait > 0 && c.waitInQueue(req, reservation.Wait, nil) != nil {
		reservation.Cancel()
		return true, r.errLimited
	}
	return reservation.Wait > 0, nil
}

func (r *rateLimitAdmitter) waitForCustomLimiter(c *call, req *http.Request, key string, maxWait time.Duration) error {
	ctx, cancel := context.WithTimeout(req.Context(), maxWait)
	defer cancel()
	trackWaiter(c.endpoint, req, 1)
	defer trackWaiter(c.endpoint, req, -1)
	switch err := r.policy.Limiter.Wait(ctx, key); {
	case err == nil:
		return nil
	case ctx.Err() == nil:
		return errorChain{r.errLimited, err}
	}
	return r.errLimited
}
