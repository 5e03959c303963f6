package httpsyntax

import (
	"errors"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// Header names in this file are canonical, so that a look-up allocates nothing.
var (
	shouldRetryHeaders  = [...]string{"X-Should-Retry", "Stripe-Should-Retry"}
	millisecondsHeaders = [...]string{"Retry-After-Ms", "X-Ms-Retry-After-Ms", "X-Amz-Retry-After"}
)

// ParseShouldRetry returns what a failed response says about retrying. "false" outranks "true".
func ParseShouldRetry(resp *http.Response) (shouldRetry, ok bool) {
	if resp.StatusCode < http.StatusBadRequest {
		return false, false
	}
	for _, name := range shouldRetryHeaders {
		value := getValue(resp.Header, name)
		if strings.EqualFold(value, "false") {
			return false, true
		}
		ok = ok || strings.EqualFold(value, "true")
	}
	return ok, ok
}

// ForbidsRetry reports a failed response that says not to retry.
func ForbidsRetry(resp *http.Response) bool {
	shouldRetry, ok := ParseShouldRetry(resp)
	return ok && !shouldRetry
}

// ParseWait returns the wait that resp asks for, directly or by the reset time of a quota that rejected it.
func ParseWait(resp *http.Response) (time.Duration, bool) {
	if resp.StatusCode < http.StatusBadRequest && resp.Header["Retry-After"] == nil && resp.StatusCode != http.StatusAccepted {
		return 0, false
	}
	now := time.Now()
	if wait, ok := ParseRetryAfter(resp.Header, now); ok {
		return wait, true
	}
	if resp.StatusCode == http.StatusTooManyRequests || resp.StatusCode == http.StatusForbidden {
		return findExhaustedQuota(resp, now)
	}
	return 0, false
}

// ParseRetryAfter reads Retry-After, or a vendor's more precise form of it.
func ParseRetryAfter(header http.Header, now time.Time) (time.Duration, bool) {
	for _, name := range millisecondsHeaders {
		if wait, ok := ParseDuration(getValue(header, name), time.Millisecond); ok {
			return wait, true
		}
	}
	server := serverClock{header, now}
	wait, _, ok := server.parseTimeUntil(getValue(header, "Retry-After"))
	return wait, ok
}

// A number of seconds in this range, 1985 to 2286, is a Unix time. So is one of milliseconds.
const minUnixTime, maxUnixTime = 5e8, 1e10

// serverClock is the time of a response: its Date if it has one, so that a wrong clock on either side does not matter.
type serverClock struct {
	header http.Header // nil once Date has been parsed
	now    time.Time
}

func (c *serverClock) getTimeUntil(at time.Time) time.Duration {
	if date := getValue(c.header, "Date"); date != "" {
		if sentAt, err := http.ParseTime(date); err == nil {
			c.now = sentAt
		}
	}
	c.header = nil
	return max(at.Sub(c.now), 0)
}

// parseTimeUntil reads seconds, which are relative, a Unix time or a date. It selects the format first, because a parse error allocates.
func (c *serverClock) parseTimeUntil(value string) (wait time.Duration, isRelative, ok bool) {
	var at time.Time
	var err error
	switch number, isNumber := parseNumber(value); {
	case isNumber && number >= minUnixTime && number < maxUnixTime:
		at = time.UnixMilli(int64(math.Ceil(number * 1000)))
	case isNumber && number >= 1000*minUnixTime && number < 1000*maxUnixTime:
		at = time.UnixMilli(int64(number))
	case isNumber:
		return toDuration(number, time.Second), true, true
	case !strings.Contains(value, ":"):
		return 0, false, false
	case strings.Contains(value, " "):
		at, err = http.ParseTime(value)
	default:
		at, err = time.Parse(time.RFC3339, value)
	}
	if err != nil {
		return 0, false, false
	}
	return c.getTimeUntil(at), false, true
}

// ParseDuration reads a decimal number of units. Fractions are outside the standard, but servers send them.
func ParseDuration(value string, unit time.Duration) (time.Duration, bool) {
	units, ok := parseNumber(strings.TrimSpace(value))
	return toDuration(units, unit), ok
}

func toDuration(units float64, unit time.Duration) time.Duration {
	if wait := math.Ceil(units * float64(unit)); wait < math.MaxInt64 {
		return time.Duration(wait)
	}
	return math.MaxInt64
}

func parseNumber(value string) (float64, bool) {
	if value == "" || strings.ContainsFunc(value, func(r rune) bool { return r != '.' && (r < '0' || r > '9') }) {
		return 0, false
	}
	number, err := strconv.ParseFloat(value, 64)
	return number, err == nil || errors.Is(err, strconv.ErrRange)
}

func getValue(header http.Header, canonicalName string) string {
	if values := header[canonicalName]; len(values) > 0 {
		return strings.TrimSpace(values[0])
	}
	return ""
}
