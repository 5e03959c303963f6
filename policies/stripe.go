package policies

import (
	"bytes"
	"encoding/json"
	"net/http"
	"strings"
	"time"

	"github.com/holdfast/holdfast/internal/bodyio"
)

// Stripe is for the Stripe API. It reads each JSON response before returning it, and
// resends a request whose response was truncated, so that Stripe replays the result.
// stripe-go sets an idempotency key at any base URL. For another client, the preset
// generates one for api.stripe.com; add a custom base URL to Retry.IdempotencyHeaders.
func Stripe() Config {
	cfg := Default()
	cfg.Retry.IdempotencyHeaders = map[string]string{"https://api.stripe.com": "Idempotency-Key"}
	cfg.Retry.Classify = classifyStripe
	cfg.Retry.Hint = getStripeWait
	return cfg
}

// getStripeWait covers rate limits, which are per second and have no wait header.
// A lock timeout concerns one object, so it must not pause other calls.
func getStripeWait(resp *http.Response, bodyStart []byte) (time.Duration, bool) {
	return time.Second, resp.StatusCode == http.StatusTooManyRequests && !bytes.Contains(bodyStart, []byte(`"lock_timeout"`))
}

func classifyStripe(resp *http.Response, err error) Class {
	switch {
	case err != nil:
	case resp.StatusCode == http.StatusConflict: // a request with the same key is in progress
		return Throttled
	case resp.StatusCode == http.StatusOK && isTruncatedJSON(resp):
		return Transient
	}
	return Classify(resp, err)
}

func isTruncatedJSON(resp *http.Response) bool {
	if !strings.HasPrefix(resp.Header.Get("Content-Type"), "application/json") || resp.Header.Get("Content-Encoding") != "" ||
		resp.ContentLength == 0 || resp.Request != nil && resp.Request.Method == http.MethodHead {
		return false
	}
	body := bodyio.Peek(resp) // outside this module, call roundtripper.PeekBody

	// A slow body gives nil, and one over 64 KiB only a prefix.
	return body != nil && len(body) < 64<<10 && !json.Valid(body)
}
