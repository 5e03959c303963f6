package state

import (
	"sync"
	"time"

	"github.com/failsafe-go/failsafe-go/ratelimiter"
	"golang.org/x/time/rate"
)

// Rate is how fast a RateLimiter admits.
type Rate struct {
	PerSecond float64
	Burst     int
	Smooth    bool
}

func (r Rate) getDuration(tokens int) time.Duration {
	const century = 100 * 365 * 24 * time.Hour
	return time.Duration(min(float64(tokens)/r.PerSecond*float64(time.Second), float64(century)))
}

// RateLimiter is a token bucket or a smooth pacer. Its zero value is ready.
type RateLimiter struct {
	mu     sync.Mutex
	rate   Rate
	policy latestPolicy[Rate]
	bucket *rate.Limiter
	pacer  ratelimiter.RateLimiter[struct{}]
}

// Reservation permits one attempt after Wait.
type Reservation struct {
	Wait time.Duration
	// RefillTime is how long an unused limiter needs to become full.
	RefillTime time.Duration

	token *rate.Reservation
}

// Cancel returns the token. The pacer cannot take one back.
func (r Reservation) Cancel() {
	if r.token != nil {
		r.token.Cancel()
	}
}

// Reserve makes a reservation if it is due within maxWait, under the newest policy.
func (q *RateLimiter) Reserve(policy *Policy[Rate], maxWait time.Duration) (Reservation, bool) {
	// Under one lock a rejected token is always the last one taken, so it is returned whole.
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.policy.update(policy) {
		q.setRate(policy.Settings)
	}
	reservation := Reservation{RefillTime: q.rate.getDuration(q.rate.Burst)}
	if q.rate.Smooth {
		reservation.Wait = q.pacer.TryReservePermit(max(maxWait, 0))
		return reservation, reservation.Wait >= 0
	}
	now := time.Now()
	if q.bucket.AllowN(now, 1) {
		return reservation, true
	}
	reservation.token = q.bucket.ReserveN(now, 1)
	if reservation.Wait = reservation.token.DelayFrom(now); reservation.Wait > maxWait {
		reservation.token.CancelAt(now)
		return Reservation{}, false
	}
	return reservation, true
}

func (q *RateLimiter) setRate(r Rate) {
	switch {
	case r == q.rate:
	case r.Smooth:
		q.pacer = ratelimiter.NewSmoothWithMaxRate[struct{}](max(r.getDuration(1), 1))
	case q.bucket == nil:
		q.bucket = rate.NewLimiter(rate.Limit(r.PerSecond), r.Burst)
	case r.PerSecond < float64(q.bucket.Limit()) && q.bucket.Tokens() < 0:
		q.bucket = newSlowerBucket(q.bucket, r)
	default:
		q.bucket.SetLimit(rate.Limit(r.PerSecond))
		q.bucket.SetBurst(r.Burst)
	}
	q.rate = r
}

// newSlowerBucket is reserved for as long as old is. Repaying old's debt at the lower
// rate would reject every call long after the last waiter had gone.
func newSlowerBucket(old *rate.Limiter, r Rate) *rate.Limiter {
	now, bucket := time.Now(), rate.NewLimiter(rate.Limit(r.PerSecond), r.Burst)
	bucket.ReserveN(now, r.Burst)
	for range int(-old.TokensAt(now) / float64(old.Limit()) * r.PerSecond) {
		bucket.ReserveN(now, 1)
	}
	return bucket
}
