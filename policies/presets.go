package policies

import (
	"cmp"
	"time"
)

// Default is the preset for third-party APIs with unknown behavior.
func Default() Config { return Config{}.WithDefaults() }

// RPC is the preset for low-latency services, whose callers prefer to fail fast.
func RPC() Config {
	return Config{
		Timeouts:  Timeouts{Connect: 500 * time.Millisecond, Attempt: 3 * time.Second, BodyIdle: 3 * time.Second, Total: 10 * time.Second},
		Retry:     Retry{MaxAttempts: 3, MaxDelay: 2 * time.Second, MaxRetryAfter: 2 * time.Second},
		Breaker:   Breaker{Failures: 10, OpenFor: time.Second, MaxOpenFor: 30 * time.Second, Successes: 5, Grace: Off},
		HoldOff:   HoldOff{MaxPause: 2 * time.Second, MaxWait: 2 * time.Second},
		RateLimit: RateLimit{MaxWait: 5 * time.Second},
		Bulkhead:  Bulkhead{MaxConcurrent: 50, MaxQueue: 50, MaxWait: 300 * time.Millisecond},
	}.WithDefaults()
}

// Upload is the preset for large bodies with long server processing times.
func Upload() Config {
	return Config{
		Timeouts: Timeouts{Attempt: 90 * time.Second, BodyIdle: 30 * time.Second},
		Retry:    Retry{BaseDelay: time.Second, MaxDelay: 15 * time.Second, MaxRetryAfter: 5 * time.Minute},
		Breaker:  Breaker{Failures: 10, OpenFor: time.Second, MaxOpenFor: 30 * time.Second},
		HoldOff:  HoldOff{MaxPause: time.Minute, MaxWait: 10 * time.Minute},
		Bulkhead: Bulkhead{MaxConcurrent: 8, MaxQueue: 1000, MaxWait: 10 * time.Minute},
	}.WithDefaults()
}

// WithDefaults returns c with its zero numbers and durations filled in.
// Automatic fields, functions and Prefixes are unchanged.
func (c Config) WithDefaults() Config {
	c.Timeouts = c.Timeouts.Or(Timeouts{Connect: 10 * time.Second, Total: Off})

	setDefault(&c.Retry.MaxAttempts, 6)
	setDefault(&c.Retry.BaseDelay, 100*time.Millisecond)
	setDefault(&c.Retry.MaxDelay, 10*time.Second)
	setDefault(&c.Retry.MaxRetryAfter, time.Minute)
	setDefault(&c.Retry.Budget.Tokens, 250)
	setDefault(&c.Retry.Budget.PerSuccess, 0.5)
	setDefault(&c.Retry.Budget.PerSecond, 1)

	setDefault(&c.Breaker.Failures, 20)
	setDefault(&c.Breaker.SlowCallRate, 0.5)
	setDefault(&c.Breaker.Window, 10*time.Second)
	setDefault(&c.Breaker.MinCalls, 20)
	setDefault(&c.Breaker.OpenFor, 100*time.Millisecond)
	setDefault(&c.Breaker.MaxOpenFor, time.Second)
	c.Breaker.MaxOpenFor = max(c.Breaker.MaxOpenFor, c.Breaker.OpenFor)
	setDefault(&c.Breaker.Successes, 1)
	setDefault(&c.Breaker.Grace, 6*time.Second)

	setDefault(&c.HoldOff.MaxPause, 5*time.Second)

	setDefault(&c.Bulkhead.MaxQueue, 5000)
	setDefault(&c.Bulkhead.MaxWait, 5*time.Second)

	setDefault(&c.Resume.MaxResumes, 3)
	return c
}

// Or returns t with its zero fields taken from other.
func (t Timeouts) Or(other Timeouts) Timeouts {
	setDefault(&t.Connect, other.Connect)
	setDefault(&t.Attempt, other.Attempt)
	setDefault(&t.BodyIdle, other.BodyIdle)
	setDefault(&t.Total, other.Total)
	setDefault(&t.MinRate, other.MinRate)
	setDefault(&t.AttemptFloor, other.AttemptFloor)
	setDefault(&t.FirstByte, other.FirstByte)
	return t
}

func setDefault[T comparable](field *T, value T) { *field = cmp.Or(*field, value) }
