package policies

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/internal/urlprefix"
)

// FieldError is one invalid field of a Config.
type FieldError struct {
	// Prefix is the key in Config.Prefixes that contains the field, if any.
	Prefix string
	// Field is a name such as "Retry.MaxAttempts".
	Field   string
	Problem string
}

func (e *FieldError) Error() string {
	if e.Prefix != "" {
		return fmt.Sprintf("holdfast: Prefixes[%q].%s %s", e.Prefix, e.Field, e.Problem)
	}
	return "holdfast: " + e.Field + " " + e.Problem
}

// Validate reports every invalid field of c, each as a [*FieldError], joined by [errors.Join].
func (c Config) Validate() error {
	var v validator
	v.checkSections(c)
	for _, prefix := range v.checkPrefixes("Prefixes", slices.Sorted(maps.Keys(c.Prefixes))) {
		v.prefix = prefix
		v.checkSections(c.Prefixes[prefix])
		v.require(len(c.Prefixes[prefix].Prefixes) == 0, "Prefixes", "cannot be nested")
	}
	return errors.Join(v.errs...)
}

type validator struct {
	prefix string
	errs   []error
}

func (v *validator) checkSections(c Config) {
	t := c.Timeouts
	v.checkTimeout("Timeouts.Connect", t.Connect)
	v.checkTimeout("Timeouts.Attempt", t.Attempt)
	v.checkTimeout("Timeouts.BodyIdle", t.BodyIdle)
	v.checkTimeout("Timeouts.Total", t.Total)
	checkPositiveOrOff(v, "Timeouts.MinRate", t.MinRate)
	v.checkTimeout("Timeouts.AttemptFloor", t.AttemptFloor)
	v.checkTimeout("Timeouts.FirstByte", t.FirstByte)

	r := c.Retry
	checkPositive(v, "Retry.MaxAttempts", r.MaxAttempts)
	checkPositive(v, "Retry.BaseDelay", r.BaseDelay)
	checkPositive(v, "Retry.MaxDelay", r.MaxDelay)
	v.checkWait("Retry.MaxRetryAfter", r.MaxRetryAfter)
	checkPositive(v, "Retry.Budget.Tokens", r.Budget.Tokens)
	checkPositive(v, "Retry.Budget.PerSuccess", r.Budget.PerSuccess)
	checkPositive(v, "Retry.Budget.PerSecond", r.Budget.PerSecond)
	for _, prefix := range v.checkPrefixes("Retry.IdempotencyHeaders", slices.Sorted(maps.Keys(r.IdempotencyHeaders))) {
		name := r.IdempotencyHeaders[prefix]
		v.require(httpsyntax.IsToken(name), "Retry.IdempotencyHeaders", fmt.Sprintf("has %q, which is not a header name", name))
	}

	b := c.Breaker
	checkPositive(v, "Breaker.Failures", b.Failures)
	v.checkRatio("Breaker.FailureRate", b.FailureRate)
	v.checkWait("Breaker.SlowCall", b.SlowCall)
	v.checkRatio("Breaker.SlowCallRate", b.SlowCallRate)
	v.require(b.Window == 0 || b.Window >= time.Millisecond, "Breaker.Window", fmt.Sprintf("is %v; it must be at least 1ms", b.Window))
	checkPositive(v, "Breaker.MinCalls", b.MinCalls)
	checkPositive(v, "Breaker.OpenFor", b.OpenFor)
	checkPositive(v, "Breaker.MaxOpenFor", b.MaxOpenFor)
	checkPositive(v, "Breaker.Successes", b.Successes)
	v.checkTimeout("Breaker.Grace", b.Grace)

	v.checkWait("HoldOff.MaxPause", c.HoldOff.MaxPause)
	v.checkTimeout("HoldOff.MaxWait", c.HoldOff.MaxWait)

	l := c.RateLimit
	checkPositive(v, "RateLimit.PerSecond", l.PerSecond)
	checkPositive(v, "RateLimit.Burst", l.Burst)
	v.checkTimeout("RateLimit.MaxWait", l.MaxWait)
	v.require(!l.Smooth || l.Burst <= 1, "RateLimit.Burst", "cannot be above 1 with RateLimit.Smooth")
	v.require(l.Limiter == nil || l.PerSecond == 0, "RateLimit.PerSecond", "cannot be set with RateLimit.Limiter")

	checkPositive(v, "Bulkhead.MaxConcurrent", c.Bulkhead.MaxConcurrent)
	checkPositiveOrOff(v, "Bulkhead.MaxQueue", c.Bulkhead.MaxQueue)
	v.checkTimeout("Bulkhead.MaxWait", c.Bulkhead.MaxWait)

	checkPositive(v, "Resume.MaxResumes", c.Resume.MaxResumes)
}

// checkPrefixes checks the keys of a map of URL prefixes and returns the valid ones.
func (v *validator) checkPrefixes(field string, keys []string) (valid []string) {
	seen := map[urlprefix.Prefix]bool{}
	for _, key := range keys {
		prefix, err := urlprefix.Parse(key)
		if err != nil {
			v.require(false, field, fmt.Sprintf("has the key %q, which %v", redactURL(key), err))
			continue
		}
		v.require(!seen[prefix], field, fmt.Sprintf("has %q twice, spelled differently", prefix))
		seen[prefix] = true
		valid = append(valid, key)
	}
	return valid
}

// redactURL removes any possible query or userinfo from a malformed URL.
func redactURL(text string) string {
	if end := strings.IndexAny(text, "?#"); end >= 0 {
		_, afterScheme, _ := strings.Cut(text[:end], "//")
		if strings.Contains(text[end:], "@") && !strings.Contains(afterScheme, "/") {
			return "…" // the delimiter may be part of a password
		}
		text = text[:end]
	}
	return text[strings.LastIndexByte(text, '@')+1:]
}

func (v *validator) require(ok bool, field, problem string) {
	if !ok {
		v.errs = append(v.errs, &FieldError{v.prefix, field, problem})
	}
}

func (v *validator) checkRatio(field string, value float64) {
	if value < 0 || value > 1 || math.IsNaN(value) {
		v.require(false, field, fmt.Sprintf("is %v; it must be between 0 and 1", value))
	}
}

func checkPositive[T int | float64 | time.Duration](v *validator, field string, value T) {
	switch {
	case value == Off:
		v.require(false, field, "cannot be Off, which is for timeouts, every MaxWait, Breaker.Grace and Bulkhead.MaxQueue; Disabled turns a section off")
	case value < 0 || math.IsNaN(float64(value)) || math.IsInf(float64(value), 1):
		v.require(false, field, fmt.Sprintf("is %v; it must be positive, or zero for the default", value))
	}
}

func checkPositiveOrOff[T int | time.Duration](v *validator, field string, value T) {
	if value < Off {
		v.require(false, field, fmt.Sprintf("is %v; it must be positive, Off, or zero for the default", value))
	}
}

func (v *validator) checkTimeout(field string, value time.Duration) {
	checkPositiveOrOff(v, field, value)
	v.checkUnit(field, value)
}

func (v *validator) checkWait(field string, value time.Duration) {
	checkPositive(v, field, value)
	v.checkUnit(field, value)
}

func (v *validator) checkUnit(field string, value time.Duration) {
	if problem := clock.MissingUnit(value); problem != "" {
		v.require(false, field, problem)
	}
}
