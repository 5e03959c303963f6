package cache

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/policies"
)

// Config sets a cache's limits. A zero field means its default.
type Config struct {
	// MaxBytes limits what is stored: bodies, headers, keys and metadata. Default 64 MiB.
	MaxBytes int64
	// MaxEntryBytes limits one response with its headers; a larger one streams and
	// is not stored. Default 1 MiB, or an eighth of MaxBytes if that is less.
	MaxEntryBytes int64

	// TTL is the lifetime of a response without max-age or Expires. By default there is
	// none, and such a response is served only during an outage. Every lifetime is
	// shortened by up to 10%, at random.
	TTL time.Duration
	// NotFoundTTL replaces TTL for a 404 or 410, and limits the lifetime that the origin
	// gives one. By default TTL applies, and the limit is 5s. It may be policies.Off.
	NotFoundTTL time.Duration
	// StaleWhileRevalidate is how long after its lifetime an entry is served while it is
	// refreshed in the background. The origin's stale-while-revalidate can shorten it.
	// By default only that directive applies; with policies.Off it is ignored.
	StaleWhileRevalidate time.Duration
	// StaleIfError is how long after its lifetime an entry is served during an outage: a network
	// error, a timeout, a 5xx, 408 or 429, or a rejection by a policy. An authentication failure is
	// not an outage. Default 1h; may be policies.Off.
	StaleIfError time.Duration

	// Patience is how long a call waits for the origin when StaleIfError allows a stale
	// response, and at most half of the time until its deadline. By default a call waits
	// 5s if an attempt has failed, and otherwise for 90% of that time, or 1m without a deadline.
	Patience time.Duration
	// RefreshTimeout limits a background refresh, and how long a call waits for
	// another call's request before it sends its own. Default 30s.
	RefreshTimeout time.Duration

	// IgnoreHeaders names headers that neither identify a user nor select the response,
	// in addition to the trace and request ID headers. They are excluded from the key, and
	// a layer under the cache may add them. A known credential header is invalid here.
	IgnoreHeaders []string
	// Identity names the user for whom the layers under the cache will send a request.
	// It is part of the key, and may be called more than once for a request. When it is
	// nil or returns "", a response is neither stored nor shared if those layers added
	// something that may be a credential, or read a context value that cannot be compared.
	Identity func(*http.Request) string
}

// maxEntryBytesLimit keeps a weight within otter's uint32 and a 32-bit int.
const maxEntryBytesLimit = 1 << 30

// credentialHeaders authenticate a user or select an account, so IgnoreHeaders must not name them.
var credentialHeaders = []string{
	"Authorization", "Proxy-Authorization", "Cookie", "X-Api-Key", "Api-Key", "Ocp-Apim-Subscription-Key",
	"Openai-Organization", "Openai-Project", "Stripe-Account", "Stripe-Context", "X-Amz-Security-Token",
	"X-Goog-Api-Key", "X-Goog-User-Project", "Cf-Access-Client-Id", "Cf-Access-Client-Secret",
}

func (c Config) withDefaults() Config {
	c.MaxBytes = cmp.Or(c.MaxBytes, 64<<20)
	c.MaxEntryBytes = cmp.Or(c.MaxEntryBytes, min(1<<20, c.MaxBytes/8))
	c.TTL = max(c.TTL, 0)
	c.StaleIfError = max(cmp.Or(c.StaleIfError, time.Hour), 0)
	c.RefreshTimeout = cmp.Or(c.RefreshTimeout, 30*time.Second)
	return c
}

// Validate reports what [New] would panic on, naming each field.
func (c Config) Validate() error {
	var errs []error
	requireField := func(ok bool, field string, value any, rule string) {
		if !ok {
			errs = append(errs, fmt.Errorf("holdfast: cache: %s is %v; it must be %s", field, value, rule))
		}
	}
	checkDuration := func(field string, d time.Duration) {
		requireField(d >= policies.Off, field, d, "positive or policies.Off")
		requireField(clock.MissingUnit(d) == "", field, d, "given a unit, such as time.Second")
	}
	const minCacheBytes = 16 << 10
	requireField(c.MaxBytes == 0 || c.MaxBytes >= minCacheBytes, "MaxBytes", c.MaxBytes, "at least 16 KiB")
	limit := min(max(c.withDefaults().MaxBytes, minCacheBytes)/2, maxEntryBytesLimit)
	requireField(c.MaxEntryBytes >= 0 && c.MaxEntryBytes <= limit, "MaxEntryBytes", c.MaxEntryBytes,
		"positive, and at most half of MaxBytes and 1 GiB")
	checkDuration("TTL", c.TTL)
	checkDuration("NotFoundTTL", c.NotFoundTTL)
	checkDuration("StaleWhileRevalidate", c.StaleWhileRevalidate)
	checkDuration("StaleIfError", c.StaleIfError)
	requireField(c.Patience >= 0, "Patience", c.Patience, "positive")
	requireField(c.RefreshTimeout >= 0, "RefreshTimeout", c.RefreshTimeout, "positive")
	for i, name := range c.IgnoreHeaders {
		field := fmt.Sprintf("IgnoreHeaders[%d]", i)
		requireField(httpsyntax.IsToken(name), field, fmt.Sprintf("%q", name), "a header name")
		requireField(!slices.Contains(credentialHeaders, http.CanonicalHeaderKey(name)), field, name, "a header that carries no credential")
	}
	return errors.Join(errs...)
}
