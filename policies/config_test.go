package policies_test

import (
	"math"
	"reflect"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/policies"
)

func TestPresets(t *testing.T) {
	const ms, s, m, off, automatic = time.Millisecond, time.Second, time.Minute, policies.Off, 0
	type durations = []time.Duration
	for name, tc := range map[string]struct {
		cfg            policies.Config
		expected       durations
		expectedCounts []int
	}{
		"Default": {policies.Default(), durations{10 * s, automatic, automatic, off, 100 * ms, 10 * s, m, 100 * ms, s, 6 * s, 5 * s, 5 * s, automatic, automatic}, []int{6, 20, 1, automatic, 5000}},
		"RPC":     {policies.RPC(), durations{500 * ms, 3 * s, 3 * s, 10 * s, 100 * ms, 2 * s, 2 * s, s, 30 * s, off, 300 * ms, 2 * s, 2 * s, 5 * s}, []int{3, 10, 5, 50, 50}},
		"Upload":  {policies.Upload(), durations{10 * s, 90 * s, 30 * s, off, s, 15 * s, 5 * m, s, 30 * s, 6 * s, 10 * m, m, 10 * m, automatic}, []int{6, 10, 1, 8, 1000}},
	} {
		c := tc.cfg
		require.NoError(t, c.Validate())
		assert.Equal(t, tc.expected, durations{
			c.Timeouts.Connect, c.Timeouts.Attempt, c.Timeouts.BodyIdle, c.Timeouts.Total,
			c.Retry.BaseDelay, c.Retry.MaxDelay, c.Retry.MaxRetryAfter,
			c.Breaker.OpenFor, c.Breaker.MaxOpenFor, c.Breaker.Grace, c.Bulkhead.MaxWait, c.HoldOff.MaxPause, c.HoldOff.MaxWait, c.RateLimit.MaxWait,
		}, name)
		assert.Equal(t, tc.expectedCounts, []int{c.Retry.MaxAttempts, c.Breaker.Failures, c.Breaker.Successes, c.Bulkhead.MaxConcurrent, c.Bulkhead.MaxQueue}, name)
		assert.Equal(t, policies.Budget{Tokens: 250, PerSuccess: 0.5, PerSecond: 1}, c.Retry.Budget, name)
	}
	assert.Equal(t, m, policies.Config{Breaker: policies.Breaker{OpenFor: m}}.WithDefaults().Breaker.MaxOpenFor)
}

// setNumbers sets every number in a Config, and returns the fields' names.
func setNumbers(v reflect.Value, path string, value int64) (names []string) {
	for i := range v.NumField() {
		field, name := v.Field(i), path+v.Type().Field(i).Name
		switch {
		case field.Kind() == reflect.Struct:
			names = append(names, setNumbers(field, name+".", value)...)
		case field.CanInt(), field.CanFloat():
			field.Set(reflect.ValueOf(value).Convert(field.Type()))
			names = append(names, name)
		}
	}
	return names
}

func listInvalidFields(t *testing.T, cfg policies.Config) (names []string) {
	var joined interface{ Unwrap() []error }
	require.ErrorAs(t, cfg.Validate(), &joined)
	for _, err := range joined.Unwrap() {
		var field *policies.FieldError
		require.ErrorAs(t, err, &field)
		names = append(names, field.Field)
	}
	return names
}

func TestValidateNamesEveryInvalidField(t *testing.T) {
	var cfg policies.Config
	all := setNumbers(reflect.ValueOf(&cfg).Elem(), "", -2)
	assert.ElementsMatch(t, all, listInvalidFields(t, cfg))

	setNumbers(reflect.ValueOf(&cfg).Elem(), "", policies.Off)
	assert.ElementsMatch(t, all, append(listInvalidFields(t, cfg),
		"Timeouts.Connect", "Timeouts.Attempt", "Timeouts.BodyIdle", "Timeouts.Total", "Timeouts.MinRate", "Timeouts.AttemptFloor", "Timeouts.FirstByte",
		"Breaker.Grace", "HoldOff.MaxWait", "RateLimit.MaxWait", "Bulkhead.MaxQueue", "Bulkhead.MaxWait"))
}

func TestValidateErrorMessages(t *testing.T) {
	newKeyConfig := func(prefix, name string) policies.Config {
		return policies.Config{Retry: policies.Retry{IdempotencyHeaders: map[string]string{prefix: name}}}
	}
	type prefixes = map[string]policies.Config
	for expected, cfg := range map[string]policies.Config{
		"Breaker.FailureRate is 50; it must be between 0 and 1": {Breaker: policies.Breaker{FailureRate: 50}},
		"Breaker.SlowCallRate is NaN":                           {Breaker: policies.Breaker{SlowCallRate: math.NaN()}},
		"RateLimit.PerSecond is +Inf":                           {RateLimit: policies.RateLimit{PerSecond: math.Inf(1)}},
		"Breaker.Window is 10ns":                                {Breaker: policies.Breaker{Window: 10}},
		"with RateLimit.Smooth":                                 {RateLimit: policies.RateLimit{Smooth: true, Burst: 2}},
		`"api.test", which must be an absolute URL`:             newKeyConfig("api.test", "Key"),
		"no userinfo, query or fragment":                        newKeyConfig("https://a:secret@api.test?secret", "Key"),
		`"Key:", which is not a header name`:                    newKeyConfig("https://api.test", "Key:"),
		`Prefixes["https://a.test"].Resume.MaxResumes`:          {Prefixes: prefixes{"https://a.test": {Resume: policies.Resume{MaxResumes: -2}}}},
		"Timeouts.Attempt is 30ns; it needs a unit":             {Timeouts: policies.Timeouts{Attempt: 30}},
		"Retry.MaxRetryAfter is 60ns; it needs a unit":          {Retry: policies.Retry{MaxRetryAfter: 60}},
		"no wildcard":      newKeyConfig("https://api.test/v1/*", "Key"),
		"twice":            {Prefixes: prefixes{"https://a.test": {}, "https://A.test:443/": {}}},
		"cannot be nested": {Prefixes: prefixes{"https://a.test": {Prefixes: prefixes{"https://b.test": {}}}}},
	} {
		err := cfg.Validate()
		require.ErrorContains(t, err, expected)
		assert.NotContains(t, err.Error(), "secret")
	}
}
