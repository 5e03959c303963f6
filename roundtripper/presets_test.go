package roundtripper_test

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
)

func TestExhaustedCreditDoesNotOpenTheBreaker(t *testing.T) {
	for body, cfg := range map[string]policies.Config{
		`{"error": {"code": "insufficient_quota"}}`:                              policies.OpenAI(),
		`{"error": {"details": {"error_code": "enforced_spend_limit_reached"}}}`: policies.Anthropic(),
	} {
		synctest.Test(t, func(t *testing.T) {
			status := http.StatusTooManyRequests
			rt := newStack(t, transportFunc(func(req *http.Request) (*http.Response, error) {
				return &http.Response{StatusCode: status, Header: http.Header{}, Body: io.NopCloser(strings.NewReader(body)), Request: req}, nil
			}), cfg)
			for range 100 {
				r := sendRequest(rt, newPOST(t.Context(), apiURL))
				require.NoError(t, r.err)
				require.Equal(t, body, r.body)
				require.Zero(t, r.duration)
			}
			status = http.StatusOK
			sendRequest(rt, newPOST(t.Context(), apiURL)).requireOK(t, body)
		})
	}
}

func TestStatsCountABodyThatFailedDuringClassification(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := newStack(t, chaos.New(chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/json")
			_, _ = io.WriteString(w, `{"id": "ch_1"}`)
		})), chaos.Download.Cut(3)), policies.Stripe())
		require.Error(t, sendRequest(rt, newPOST(t.Context(), apiURL, "Idempotency-Key", "1")).readErr)
		assert.EqualValues(t, 1, rt.Stats()[0].UnknownOutcomes)
	})
}

func TestRequireCodeRejectsAPresetThatReplacesTheProgramsFunction(t *testing.T) {
	update := func(given, next policies.Config) error {
		next.RequireCode = true
		return newStack(t, nil, given).Update(next)
	}
	custom := policies.GitHub()
	custom.Retry.Hint = policies.HeaderHint("X-Wait", time.Second)
	require.ErrorContains(t, update(custom, policies.GitHub()), "remove Retry.Hint,")
	require.ErrorContains(t, update(policies.Config{Prefixes: map[string]policies.Config{apiURL: custom}}, policies.GitHub()), `"].Retry.Hint,`)
	require.NoError(t, update(custom, custom))
	require.NoError(t, update(policies.GitHub(), custom))
	require.NoError(t, update(policies.OpenAI(), policies.Anthropic()))
	for _, preset := range []func() policies.Config{policies.OpenAI, policies.Anthropic, policies.GitHub, policies.Stripe} {
		custom = preset()
		custom.Retry.Classify = policies.Classify
		require.ErrorContains(t, update(custom, preset()), "remove Retry.Classify,")
		require.NoError(t, update(preset(), preset()))
	}
}
