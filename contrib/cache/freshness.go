package cache

import (
	"cmp"
	"math/rand/v2"
	"net/http"
	"strings"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

// defaultNotFoundLimit is the longest lifetime of a 404 or 410 when NotFoundTTL is zero.
const defaultNotFoundLimit = 5 * time.Second

// setLifetime sets the freshness and stale windows of e (RFC 9111, section 4.2), and reports whether
// any later call could use it.
func (c *cache) setLifetime(e *entry, control *directives) bool {
	now, date := clock.Now(), time.Now()
	var apparentAge time.Duration
	if sent, err := http.ParseTime(e.header.Get("Date")); err == nil {
		apparentAge, date = date.Sub(sent).Truncate(time.Second), sent
	}
	age := min(max(apparentAge, parseAge(e.header)+now.Sub(e.requestedAt)), 1<<31*time.Second)

	lifetime := control.maxAge
	if expires := e.header["Expires"]; lifetime == unspecified && expires != nil {
		lifetime = min(max(parseExpires(expires).Sub(date), 0), unspecified-1)
	}
	ttl, limit, allowsStale := c.TTL, time.Duration(unspecified), !control.noCache && !control.mustRevalidate
	switch e.code {
	case http.StatusOK, http.StatusNonAuthoritativeInfo, http.StatusNoContent,
		http.StatusMultipleChoices, http.StatusMovedPermanently, http.StatusPermanentRedirect:
	case http.StatusNotFound, http.StatusGone:
		ttl, limit, allowsStale = cmp.Or(c.NotFoundTTL, c.TTL), cmp.Or(c.NotFoundTTL, defaultNotFoundLimit), false
	case http.StatusFound, http.StatusSeeOther, http.StatusTemporaryRedirect:
		ttl, allowsStale = 0, false // these often redirect to a signed URL with the same lifetime
	default:
		return false
	}
	if control.noCache {
		limit = 0
	}
	remaining := lifetime - age
	if lifetime == unspecified {
		lifetime, remaining = ttl, ttl
	}
	// s-maxage addresses shared caches, so it can shorten a lifetime here but not grant one.
	lifetime, remaining = min(lifetime, limit, control.sharedMaxAge), min(remaining, limit, control.sharedMaxAge-age)
	if remaining > 0 {
		remaining -= rand.N(remaining/10 + 1)
	}
	e.generatedAt, e.expiresAt = now.Add(-age), now.Add(remaining)
	if allowsStale {
		e.staleIfError = min(control.staleIfError, c.StaleIfError)
		e.staleWhileRevalidate = c.getRevalidationWindow(control, lifetime)
	}
	e.reusable = lifetime > 0 || e.staleWhileRevalidate > 0
	return e.reusable || e.staleIfError > 0 || e.buildConditionalHeader() != nil
}

// getRevalidationWindow combines the origin's stale-while-revalidate with StaleWhileRevalidate.
func (c *cache) getRevalidationWindow(control *directives, lifetime time.Duration) time.Duration {
	switch {
	case control.staleWhileRevalidate != unspecified:
		return max(min(control.staleWhileRevalidate, cmp.Or(c.StaleWhileRevalidate, unspecified)), 0)
	case lifetime > 0:
		return max(c.StaleWhileRevalidate, 0)
	}
	return 0
}

// parseAge returns the number that Age starts with, so that a value such as "7200.0" does not make an
// old response fresh. Any other value is ignored (section 5.1).
func parseAge(header http.Header) time.Duration {
	age := header.Get("Age")
	return parseSeconds(strings.TrimSuffix(age, strings.TrimLeft(age, "0123456789")))
}

// parseExpires returns the zero time, which is in the past, unless lines is one valid HTTP date
// (section 5.3). http.ParseTime would also accept extra spaces, a one-digit hour and other time zones.
func parseExpires(lines []string) time.Time {
	if len(lines) != 1 {
		return time.Time{}
	}
	for _, layout := range [...]string{http.TimeFormat, "Monday, 02-Jan-06 15:04:05 GMT", time.ANSIC} {
		if date, err := time.Parse(layout, lines[0]); err == nil && strings.EqualFold(date.Format(layout), lines[0]) {
			return date
		}
	}
	return time.Time{}
}
