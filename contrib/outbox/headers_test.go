package outbox_test

import (
	"context"
	"maps"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/outbox"
)

func TestRequestHeadersAreDeliveredExceptCredentials(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, serve func(http.HandlerFunc) http.RoundTripper) {
		var received eventRecorder[http.Header]
		r := newTestOutbox(t, outbox.Config{
			Headers: []string{"x-dry-run", "Api-Key"}, SecretHeaders: []string{"X-Token"},
			Transport: serve(func(_ http.ResponseWriter, req *http.Request) { received.add(req.Header) }),
		})
		expected := []string{"Stripe-Account", "acct_1", "X-Dry-Run", "true", "Anthropic-Version", "1", "X-Stainless-Lang", "go", "Api-Key", "listed"}
		credentials := []string{"Authorization", "a", "X-Api-Key", "b", "CF-Access-Client-Secret", "c", "X-Token", "d"}
		r.enqueue(newRequest(t, http.MethodPost, "https://primary.test/charges", nil, append(credentials, expected...)...))
		r.reopen()
		r.runFor(time.Second)

		require.Len(t, received.snapshot(), 1)
		actual := received.snapshot()[0]
		assert.Subset(t, actual, newHeader(expected))
		for name := range newHeader(credentials) {
			assert.NotContains(t, actual, name)
		}
	})
}

func TestHandleReceivesResponseHeaders(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, serve func(http.HandlerFunc) http.RoundTripper) {
		expected := newHeader([]string{
			"Operation-Location", "https://primary.test/operations/7?api-version=1&sig=a%2Fb", "Location", "/jobs/é#result",
			"Retry-After", "5", "X-Job-Owner", "ops@primary.test", "Link", "</a?x=1>; rel=next", "Link", "</b>; rel=last",
		})
		var handled eventRecorder[http.Header]
		r := newTestOutbox(t, outbox.Config{
			SecretQuery: []string{"key"},
			Transport: serve(func(w http.ResponseWriter, _ *http.Request) {
				maps.Copy(w.Header(), expected)
				w.WriteHeader(http.StatusAccepted)
			}),
			Handle: func(_ context.Context, _ outbox.Entry, resp *http.Response) error {
				handled.add(resp.Header)
				return nil
			},
		})
		r.enqueue(newRequest(t, http.MethodPost, "https://primary.test/jobs", nil))
		r.runFor(time.Second)

		require.Len(t, handled.snapshot(), 1)
		assert.Subset(t, handled.snapshot()[0], expected)
	})
}
