package configfile_test

import (
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/configfile"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestProviderPresetSuppliesItsFunctions(t *testing.T) {
	for name, preset := range map[string]func() policies.Config{
		"OpenAI": policies.OpenAI, "anthropic": policies.Anthropic, "github": policies.GitHub, "stripe": policies.Stripe,
	} {
		cfg := mustParse(t, "preset: "+name+"\nprefixes: {'https://a.test': {retry: {max_attempts: 2}}}")
		expected := reflect.ValueOf(preset().Retry.Classify).Pointer()
		assert.Equal(t, expected, reflect.ValueOf(cfg.Retry.Classify).Pointer(), name)
		assert.Equal(t, expected, reflect.ValueOf(cfg.Prefixes["https://a.test"].Retry.Classify).Pointer(), name)
	}
}

func TestWatchRequiresTheProviderPresetThatTheProgramSet(t *testing.T) {
	watchFile := func(content string) error {
		path := filepath.Join(t.TempDir(), "holdfast.yaml")
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		transport, err := roundtripper.New(nil, policies.GitHub())
		require.NoError(t, err)
		watcher, err := configfile.Watch(path, transport.Update)
		if err != nil {
			return err
		}
		return watcher.Close()
	}
	require.NoError(t, watchFile("preset: github\n"))
	require.ErrorContains(t, watchFile("preset: rpc\n"), "Retry.Classify")
}

func TestPresetIdempotencyHeadersMergeWithTheFile(t *testing.T) {
	const (
		stripeURL, key = "https://api.stripe.com", "Idempotency-Key"
		headersYAML    = "retry: {idempotency_headers: {'https://a.test': K}}"
		prefix         = "\nprefixes:\n  https://p.test: "
	)
	mergedHeaders := map[string]string{stripeURL: key, "https://a.test": "K"}
	for text, expected := range map[string]map[string]string{
		"preset: stripe\n" + headersYAML:                                                             mergedHeaders,
		headersYAML + prefix + "{preset: stripe}":                                                    mergedHeaders,
		"preset: rpc" + prefix + "{preset: stripe, " + headersYAML + "}":                             mergedHeaders,
		"preset: stripe" + prefix + "{preset: rpc, " + headersYAML + "}":                             mergedHeaders,
		"preset: stripe\nretry: {idempotency_headers: off}":                                          {},
		"preset: stripe\nretry: {idempotency_headers: {'https://API.stripe.com/': off}}":             {},
		"retry: {idempotency_headers: {'https://api.stripe.com/': K}}" + prefix + "{preset: stripe}": {stripeURL + "/": "K"},
	} {
		cfg := mustParse(t, text)
		if override, ok := cfg.Prefixes["https://p.test"]; ok {
			cfg = override
		}
		assert.Equal(t, expected, cfg.Retry.IdempotencyHeaders, text)
	}
}

func TestRateAcceptsAPeriod(t *testing.T) {
	for text, expected := range map[string]float64{"5000/h": 5000.0 / 3600, "90 / min": 1.5, "50/10s": 5, "86400/day": 1, "1/500ms": 2, "2.5": 2.5} {
		cfg := mustParse(t, "rate_limit: {per_second: "+text+"}\nretry: {budget: {per_second: "+text+"}}")
		assert.InDelta(t, expected, cfg.RateLimit.PerSecond, 1e-9, text)
		assert.InDelta(t, expected, cfg.Retry.Budget.PerSecond, 1e-9, text)
	}
	for _, text := range []string{"0/h", "-5/h", "5/0s", "-5/-1s", "5/", "/h", "5/month", "5/10", "5.000/h", "1e308/1ns"} {
		_, err := configfile.Parse([]byte("rate_limit: {per_second: " + text + "}"))
		assert.ErrorContains(t, err, "rate_limit.per_second", text)
	}
}
