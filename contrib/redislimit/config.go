package redislimit

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"
)

// Config describes a quota. All processes that share it must agree on Name,
// PerSecond, Burst and Secret.
type Config struct {
	// Name identifies this quota in Redis. It is stored in plain text, and must not
	// contain a brace. Required.
	Name string
	// PerSecond is the rate of all processes together, for each key, up to 100,000. Required.
	PerSecond float64
	// Burst is how many attempts may start at once after an idle period. Default 1.
	Burst int
	// LocalPerSecond is this process's rate while Redis is slow or down: usually
	// PerSecond divided by the number of processes. It gets the same share of
	// Burst, and at least 1. Required.
	LocalPerSecond float64

	// Timeout is the longest that Redis may take to respond, regardless of the client's
	// own timeouts and retries. Default 250ms.
	Timeout time.Duration
	// Recheck is the minimum interval between probes during an outage. Default 500ms.
	Recheck time.Duration
	// Secret keys the HMAC-SHA-256 that replaces a key in Redis. Without it, anyone
	// who can read Redis can brute-force a weak key, such as a password.
	Secret []byte
	// OnChange receives the cause when the process switches to its local share, and nil
	// when it is back on the shared quota. Its calls never overlap, and no request
	// waits for them. Nil logs both through slog's default logger.
	OnChange func(cause error)
}

// Within these bounds the interval between attempts fits a Duration and is well
// above the resolution of the script's clock.
const (
	minPerSecond = 1e-6
	maxPerSecond = 100_000
	maxBurst     = 1_000_000
)

func (c Config) validate() error {
	var errs []error
	requireField := func(ok bool, problem string) {
		if !ok {
			errs = append(errs, errors.New("redislimit: "+problem))
		}
	}
	requireField(c.Name != "", "Name is empty")
	requireField(!strings.ContainsAny(c.Name, "{}"), fmt.Sprintf("Name is %q; it must not contain a brace, which Redis Cluster reads as a hash tag", c.Name))
	requireField(c.PerSecond >= minPerSecond && c.PerSecond <= maxPerSecond,
		fmt.Sprintf("PerSecond is %v; it must be between %f and %d", c.PerSecond, minPerSecond, maxPerSecond))
	requireField(c.LocalPerSecond >= minPerSecond && c.LocalPerSecond <= c.PerSecond,
		fmt.Sprintf("LocalPerSecond is %v; it must be this process's share of PerSecond, between %f and all of it", c.LocalPerSecond, minPerSecond))
	requireField(c.Burst >= 0 && c.Burst <= maxBurst, fmt.Sprintf("Burst is %d; it must be between 1 and %d, or zero for the default", c.Burst, maxBurst))
	requireField(!(c.PerSecond > 0) || float64(c.Burst)/c.PerSecond <= year.Seconds(), "Burst must be at most a year's worth of PerSecond")
	requireField(c.Timeout >= 0, fmt.Sprintf("Timeout is %v; it must be positive, or zero for the default", c.Timeout))
	requireField(c.Recheck >= 0, fmt.Sprintf("Recheck is %v; it must be positive, or zero for the default", c.Recheck))
	return errors.Join(errs...)
}

const year = 365 * 24 * time.Hour

func (c Config) withDefaults() Config {
	c.Burst = cmp.Or(c.Burst, 1)
	c.Timeout = cmp.Or(c.Timeout, 250*time.Millisecond)
	c.Recheck = cmp.Or(c.Recheck, 500*time.Millisecond)
	if c.OnChange == nil {
		c.OnChange = c.logChange
	}
	return c
}

func (c Config) logChange(cause error) {
	if cause == nil {
		slog.Info("holdfast: back on the shared quota", "quota", c.Name)
		return
	}
	slog.Warn("holdfast: switching to the local share of the quota", "quota", c.Name, "per_second", c.LocalPerSecond, "error", cause)
}

func rateToInterval(perSecond float64) time.Duration {
	return time.Duration(float64(time.Second) / perSecond)
}
