package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/httpsyntax"
)

// Config configures an Outbox. A zero field means its default. Only [Outbox.Run]
// needs Transport and Handle. The functions are called concurrently.
type Config struct {
	// Transport delivers entries, and adds the credentials that were not stored.
	// Its fallback routes are not used, and redirects are not followed.
	//
	// An error before it requests a connection or reads the body proves that nothing
	// was sent. Without a body, only an error of x/oauth2 or a failed connection to
	// the token endpoint does, so wrap other such errors with policies.ErrNotSent.
	Transport http.RoundTripper
	// Handle receives each 2xx or 303 response from disk, and the entry is removed
	// once it returns nil. After an error, a panic or a crash it receives the same
	// response again, with no new request. It need not close the body.
	Handle func(ctx context.Context, entry Entry, resp *http.Response) error
	// Reconcile looks up an entry that may have been processed and is not safe to
	// resend. It returns the 2xx response for Handle if the server processed it,
	// policies.ErrAbsent if it did not and never will, or any other error to be
	// called again later. Without Reconcile, such an entry is [Parked].
	Reconcile func(ctx context.Context, entry Entry) (*http.Response, error)
	// OnFailure receives each failure, with the entry in its new state. The ID is
	// empty when [Outbox.Route] could not store a request. A failed status is a
	// *roundtripper.StatusError. The default logs to slog's default logger.
	OnFailure func(entry Entry, err error)

	// Headers names request headers that are stored in addition to the standard
	// ones. SecretHeaders names credentials, in addition to the well-known ones, that
	// are omitted for Transport to add. A request with any other header is rejected.
	// A response is stored with all its headers except credentials.
	//
	// The standard headers are the Accept and Content headers, the preconditions,
	// Cache-Control, Connection, ETag, Expect, Last-Modified, Prefer, Range,
	// User-Agent, W3C trace headers, request IDs, and the account, version and SDK
	// headers of OpenAI, Anthropic, Stripe, GitHub and Google. Authorization,
	// Proxy-Authorization and cookies are never stored. Api-Key, X-Api-Key,
	// X-Goog-Api-Key, X-Amz-Security-Token, Ocp-Apim-Subscription-Key and the
	// CF-Access-Client pair are stored only if Headers lists them.
	Headers, SecretHeaders []string
	// KeyHeaders hold an idempotency key, as Idempotency-Key, X-Idempotency-Key
	// and a routed call's header from Retry.IdempotencyHeaders do.
	KeyHeaders []string
	// Query names the query parameters that are stored, and SecretQuery those that
	// are omitted for Transport to add. A request with any other is rejected.
	// Userinfo and SecretQuery are also removed from the URLs in response headers.
	Query, SecretQuery []string

	// MaxEntries limits the entries in any state. Default 100,000.
	MaxEntries int
	// MaxBytes limits their bodies. Responses count too, but are never rejected, so
	// that a full outbox can drain; sending pauses if they alone reach it. Default 10 GiB.
	MaxBytes int64
	// MaxResponseBytes limits one response body. A larger one, or over 64 KiB of
	// headers, makes the entry [Dead]. Default 1 GiB.
	MaxResponseBytes int64

	// OrderKey groups the entries that are delivered one at a time, in the order stored.
	// An empty key exempts an entry. It must depend only on the method, the URL and the
	// stored headers. The default is the URL without its query.
	OrderKey func(req *http.Request) string
	// Concurrency limits the active entries. A quarter of it is reserved for origins
	// that have none. The default is 4 for each origin, and 64 in total.
	Concurrency int
	// MaxAttempts limits the attempts to deliver an entry, and separately those to
	// handle its response. Default 1,000, which spans over two days.
	MaxAttempts int
	// BaseDelay is the first backoff delay of an entry or an origin. It doubles, with ±50% jitter. Default 1s.
	BaseDelay time.Duration
	// MaxDelay limits the backoff delay. Default 5m.
	MaxDelay time.Duration
	// KeyLifetime is how long servers are assumed to retain an idempotency key. Default 1h.
	KeyLifetime time.Duration
	// Timeout limits each delivery, Reconcile and Handle. Default 1h.
	Timeout time.Duration
	// Grace is how long an unrepeatable delivery may continue after Run's context ends, since
	// canceling it leaves its outcome unknown. Default 5s.
	Grace time.Duration
}

// withDefaults validates c, and returns a copy with defaults and canonical header names.
func (c Config) withDefaults() (Config, error) {
	errs := []error{
		setDefault("MaxEntries", &c.MaxEntries, 100_000),
		setDefault("MaxBytes", &c.MaxBytes, 10<<30),
		setDefault("MaxResponseBytes", &c.MaxResponseBytes, 1<<30),
		setDefault("Concurrency", &c.Concurrency, 0),
		setDefault("MaxAttempts", &c.MaxAttempts, 1000),
		setDefaultDuration("BaseDelay", &c.BaseDelay, time.Second),
		setDefaultDuration("MaxDelay", &c.MaxDelay, max(5*time.Minute, c.BaseDelay)),
		setDefaultDuration("KeyLifetime", &c.KeyLifetime, time.Hour),
		setDefaultDuration("Timeout", &c.Timeout, time.Hour),
		setDefaultDuration("Grace", &c.Grace, 5*time.Second),
		canonicalizeHeaders("SecretHeaders", &c.SecretHeaders),
		canonicalizeHeaders("Headers", &c.Headers),
		canonicalizeHeaders("KeyHeaders", &c.KeyHeaders),
	}
	if c.OrderKey == nil {
		c.OrderKey = getDefaultOrderKey
	}
	if c.OnFailure == nil {
		c.OnFailure = logFailure
	}
	for field, names := range map[string][]string{"Headers": c.Headers, "KeyHeaders": c.KeyHeaders} {
		if i := slices.IndexFunc(names, c.isSecretHeader); i >= 0 {
			errs = append(errs, fmt.Errorf("outbox: Config.%s lists %s, a credential; let Config.Transport add it", field, names[i]))
		}
	}
	c.Query, c.SecretQuery = slices.Clone(c.Query), slices.Clone(c.SecretQuery)
	for _, name := range c.Query {
		if slices.Contains(c.SecretQuery, name) {
			errs = append(errs, fmt.Errorf("outbox: Config.Query and Config.SecretQuery both list %q", name))
		}
	}
	return c, errors.Join(errs...)
}

func setDefault[T ~int | ~int64](field string, value *T, defaultValue T) error {
	if *value < 0 {
		return fmt.Errorf("outbox: Config.%s is %v; it must not be negative", field, *value)
	}
	*value = cmp.Or(*value, defaultValue)
	return nil
}

func setDefaultDuration(field string, value *time.Duration, defaultValue time.Duration) error {
	if message := clock.MissingUnit(*value); *value > 0 && message != "" {
		return fmt.Errorf("outbox: Config.%s %s", field, message)
	}
	return setDefault(field, value, defaultValue)
}

func canonicalizeHeaders(field string, names *[]string) error {
	*names = slices.Clone(*names)
	for i, name := range *names {
		if !httpsyntax.IsToken(name) || strings.Contains(name, "*") {
			return fmt.Errorf("outbox: Config.%s[%d] is not the name of one header", field, i)
		}
		(*names)[i] = http.CanonicalHeaderKey(name)
	}
	return nil
}
