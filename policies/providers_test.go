package policies_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/policies"
)

func TestProviderPresetsClassifyResponses(t *testing.T) {
	const (
		openAIOverload    = `{"error": {"code": "server_is_overloaded"}}`
		anthropicOverload = `{"error": {"type": "overloaded_error"}}`
		secondaryLimit    = `{"documentation_url": "https://docs.github.com/rest#about-secondary-rate-limits"}`
	)
	type decision struct {
		class         policies.Class
		isUnprocessed bool
		wait          time.Duration
	}
	for name, tc := range map[string]struct {
		preset       func() policies.Config
		path         string
		status       int
		header, body string
		expected     decision
	}{
		"OpenAI rate limit":         {policies.OpenAI, "/responses", 429, "", `{"error": {"code": "rate_limit_exceeded"}}`, decision{class: policies.Throttled}},
		"OpenAI credit, by type":    {policies.OpenAI, "/responses", 429, "", `{"error": {"type": "insufficient_quota", "code": null}}`, decision{class: policies.Permanent}},
		"OpenAI conflict":           {policies.OpenAI, "/files", 409, "", "", decision{class: policies.Throttled}},
		"OpenAI overload":           {policies.OpenAI, "/responses", 503, "", openAIOverload, decision{policies.Transient, true, 0}},
		"OpenAI overload of batch":  {policies.OpenAI, "/batches", 503, "", openAIOverload, decision{class: policies.Transient}},
		"OpenAI proxy error":        {policies.OpenAI, "/responses", 503, "", "overloaded", decision{class: policies.Transient}},
		"Anthropic rate limit":      {policies.Anthropic, "/messages", 429, "", `{"error": {"type": "rate_limit_error"}}`, decision{class: policies.Throttled}},
		"Anthropic conflict":        {policies.Anthropic, "/files", 409, "", "", decision{class: policies.Throttled}},
		"Anthropic overload":        {policies.Anthropic, "/messages", 529, "", anthropicOverload, decision{policies.Transient, true, 0}},
		"Anthropic batch":           {policies.Anthropic, "/messages/batches", 529, "", anthropicOverload, decision{class: policies.Transient}},
		"Anthropic proxy error":     {policies.Anthropic, "/messages", 529, "", "<html>", decision{class: policies.Transient}},
		"GitHub permission":         {policies.GitHub, "/user", 403, "", `{"message": "Must have admin rights"}`, decision{}},
		"GitHub primary limit":      {policies.GitHub, "/user", 403, "X-Ratelimit-Remaining:0", "", decision{policies.Throttled, true, 0}},
		"GitHub secondary limit":    {policies.GitHub, "/user", 403, "", secondaryLimit, decision{policies.Throttled, true, time.Minute}},
		"GitHub explicit wait":      {policies.GitHub, "/user", 403, "Retry-After:5", secondaryLimit, decision{policies.Throttled, true, 0}},
		"GitHub error at the quota": {policies.GitHub, "/user", 502, "X-Ratelimit-Remaining:0", "", decision{class: policies.Transient}},
		"Stripe rate limit":         {policies.Stripe, "/charges", 429, "", `{"error": {"code": "rate_limit"}}`, decision{policies.Throttled, false, time.Second}},
		"Stripe lock timeout":       {policies.Stripe, "/charges", 429, "", `{"error": {"code": "lock_timeout"}}`, decision{class: policies.Throttled}},
		"Stripe truncated JSON":     {policies.Stripe, "/charges", 200, "", `{"id": `, decision{class: policies.Transient}},
		"Stripe large JSON":         {policies.Stripe, "/charges", 200, "", `"` + strings.Repeat("x", 1<<17) + `"`, decision{}},
		"Stripe compressed JSON":    {policies.Stripe, "/charges", 200, "Content-Encoding:gzip", "\x1f\x8b", decision{}},
		"Stripe PDF":                {policies.Stripe, "/quotes/1/pdf", 200, "Content-Type:application/pdf", "%PDF", decision{}},
	} {
		t.Run(name, func(t *testing.T) {
			cfg := tc.preset()
			require.NoError(t, cfg.Validate())
			resp := &http.Response{
				StatusCode: tc.status, Header: http.Header{"Content-Type": {"application/json"}}, ContentLength: -1,
				Body:    io.NopCloser(strings.NewReader(tc.body)),
				Request: httptest.NewRequestWithContext(t.Context(), http.MethodPost, "https://gateway.test/provider/v1"+tc.path, nil),
			}
			if key, value, ok := strings.Cut(tc.header, ":"); ok {
				resp.Header.Set(key, value)
			}
			actual := decision{class: cfg.Retry.Classify(resp, nil), isUnprocessed: cfg.Retry.IsUnprocessed != nil && cfg.Retry.IsUnprocessed(resp)}
			if cfg.Retry.Hint != nil {
				if wait, ok := cfg.Retry.Hint(resp, []byte(tc.body)); ok {
					actual.wait = wait
				}
			}
			assert.Equal(t, tc.expected, actual)
			body, err := io.ReadAll(resp.Body)
			require.NoError(t, err)
			assert.Equal(t, tc.body, string(body))
			assert.Equal(t, policies.Transient, cfg.Retry.Classify(nil, io.ErrUnexpectedEOF))
		})
	}
}

func TestOnlyUnbilledEndpointsAreIdempotent(t *testing.T) {
	isIdempotent := func(cfg policies.Config, path string) bool {
		return cfg.Retry.IsIdempotent(httptest.NewRequestWithContext(t.Context(), http.MethodPost, "https://gateway.test/provider"+path, nil))
	}
	assert.True(t, isIdempotent(policies.OpenAI(), "/v1/responses/input_tokens"))
	assert.True(t, isIdempotent(policies.OpenAI(), "/v1/moderations"))
	assert.False(t, isIdempotent(policies.OpenAI(), "/v1/responses"))
	assert.True(t, isIdempotent(policies.Anthropic(), "/v1/messages/count_tokens?beta=true"))
	assert.False(t, isIdempotent(policies.Anthropic(), "/v1/messages"))
}
