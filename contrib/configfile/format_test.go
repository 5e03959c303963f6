package configfile_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/text/encoding/unicode"

	"github.com/holdfast/holdfast/contrib/configfile"
	"github.com/holdfast/holdfast/policies"
)

func TestMain(m *testing.M) {
	// The watcher's tests mostly sleep, so GOMAXPROCS is too low a default. -parallel overrides this.
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	goleak.VerifyTestMain(m)
}

func mustParse(t *testing.T, text string, opts ...configfile.Option) policies.Config {
	t.Helper()
	cfg, err := configfile.Parse([]byte(text), opts...)
	require.NoError(t, err)
	return cfg
}

func withEdit(cfg policies.Config, edit func(*policies.Config)) policies.Config {
	edit(&cfg)
	return cfg
}

func TestEveryKeySetsItsField(t *testing.T) {
	actual, err := configfile.Load("testdata/every.yaml")
	require.NoError(t, err)
	const s, ms = time.Second, time.Millisecond
	assert.Equal(t, policies.Config{
		Timeouts: policies.Timeouts{Connect: 2 * s, Attempt: 500 * ms, BodyIdle: 90 * s, Total: 300 * s, MinRate: 1024, AttemptFloor: 50 * ms, FirstByte: 20 * s},
		Retry: policies.Retry{
			Disabled: true, MaxAttempts: 11, BaseDelay: 250 * ms, MaxDelay: 4 * s, MaxRetryAfter: 120 * s, ResendIncompleteUploads: true,
			IdempotencyHeaders: map[string]string{"https://pay.example.com/v1": "Idempotency-Key"},
			Budget:             policies.Budget{Tokens: 100, PerSuccess: 0.25, PerSecond: 2},
		},
		Breaker: policies.Breaker{
			Disabled: true, Failures: 7, FailureRate: 0.4, SlowCall: 3 * s, SlowCallRate: 0.75, Window: 30 * s,
			MinCalls: 40, OpenFor: 2 * s, MaxOpenFor: 20 * s, Successes: 3, Grace: policies.Off,
		},
		HoldOff:   policies.HoldOff{Disabled: true, MaxPause: 8 * s, MaxWait: 9 * s},
		RateLimit: policies.RateLimit{Disabled: true, PerSecond: 12.5, Burst: 1, Smooth: true, MaxWait: s},
		Bulkhead:  policies.Bulkhead{Disabled: true, MaxConcurrent: 64, MaxQueue: 1500, MaxWait: 750 * ms, Adaptive: true},
		Resume:    policies.Resume{Disabled: true, MaxResumes: 9},
		Prefixes:  map[string]policies.Config{"https://files.example.com/v2": withEdit(policies.Upload(), func(c *policies.Config) { c.Bulkhead.MaxConcurrent = 4 })},
	}, actual)
}

// A new field of Config fails this until testdata/every.yaml sets it and the docs list it.
func TestEveryFieldHasADocumentedKey(t *testing.T) {
	cfg, err := configfile.Load("testdata/every.yaml")
	require.NoError(t, err)
	documentation, err := os.ReadFile("../../docs/configfile.md")
	require.NoError(t, err)

	var checkFields func(path string, actual, defaults reflect.Value)
	checkFields = func(path string, actual, defaults reflect.Value) {
		for member, value := range actual.Fields() {
			if member.Name == "RequireCode" {
				continue
			}
			name, documented := path+member.Name, member.Name
			switch value.Kind() {
			case reflect.Func, reflect.Interface:
			case reflect.Struct:
				checkFields(name+".", value, defaults.FieldByIndex(member.Index))
				continue
			default:
				assert.NotEqual(t, defaults.FieldByIndex(member.Index).Interface(), value.Interface(), "no key sets %s", name)
				documented = strings.ToLower(regexp.MustCompile(`\B[A-Z]`).ReplaceAllString(member.Name, "_$0"))
			}
			assert.True(t, strings.Contains(string(documentation), "`"+documented+"`"), "docs/configfile.md lacks %s", name) //nolint:testifylint // Contains would print the docs
		}
	}
	checkFields("", reflect.ValueOf(cfg), reflect.ValueOf(policies.Default()))
}

func TestEquivalentEncodingsAndSpellingsDecodeEqually(t *testing.T) {
	const yaml = "preset: rpc\ntimeouts:\n  attempt: 1m30s\n  total: off\nbreaker:\n  failure_rate: 0.25\nbulkhead:\n  max_queue: 1000\n"
	const json = "{\n  \"preset\": \"rpc\",\n  \"timeouts\": {\"attempt\": \"90s\", \"total\": \"off\"},\n  \"breaker\": {\"failure_rate\": 0.25},\n  \"bulkhead\": {\"max_queue\": 1000}\n}\n"
	expected := withEdit(policies.RPC(), func(c *policies.Config) {
		c.Timeouts.Attempt, c.Timeouts.Total, c.Breaker.FailureRate, c.Bulkhead.MaxQueue = 90*time.Second, policies.Off, 0.25, 1000
	})
	encodeUTF16 := func(text string) string {
		encoded, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
		require.NoError(t, err)
		return encoded
	}
	replace := strings.ReplaceAll
	for name, text := range map[string]string{
		"YAML":                      yaml,
		"BOM":                       "\ufeff" + yaml,
		"CRLF":                      replace(yaml, "\n", "\r\n"),
		"UTF-16":                    encodeUTF16(yaml),
		"comments":                  "# limits\n" + replace(yaml, "\n", " # why\n"),
		"tabs on blank lines":       replace(yaml, "breaker:\n", "\t\nbreaker:\n\t# why\n"),
		"JSON with escaped slashes": replace(json, "{\n", `{"$schema": "https:\/\/example.com\\",`),
		"a Latin-1 comment":         "# caf\xe9\n" + yaml,
		"a section commented out":   yaml + "retry:\n#  max_attempts: 9\n",
		"document markers":          "---\n" + yaml + "...\n",
		"a trailing separator":      yaml + "---\n",
		"no last newline":           strings.TrimSpace(yaml),
		"Go's names":                replace(replace(yaml, "max_queue", "MaxQueue"), "rpc", "RPC"),
		"hyphens":                   replace(yaml, "_", "-"),
		"spaces in a duration":      replace(yaml, "1m30s", "1 m 30 s"),
		"off written as false":      replace(yaml, "off", "false"),
		"Off":                       replace(yaml, "off", "Off"),
		"a percentage":              replace(yaml, "0.25", "25%"),
		"a quoted number":           replace(yaml, "1000", `"1000"`),
		"a leading zero":            replace(yaml, "1000", "01000"),
		"a whole float":             replace(yaml, "1000", "1000.0"),
		"an underscore":             replace(yaml, "1000", "1_000"),
		"a merge":                   replace(yaml, "  attempt:", "  <<: {total: 1s, attempt: 2s}\n  attempt:"),
		"JSON":                      json,
		"JSON with a BOM and CRLF":  "\ufeff" + replace(json, "\n", "\r\n"),
		"JSON in UTF-16":            encodeUTF16(json),
		"JSON with tabs":            "\t" + replace(json, " ", "\t") + "\t",
		"JSON with no spaces":       replace(replace(json, " ", ""), "\n", ""),
		"JSON with comments":        "/* it's\n\"ours\" */\n" + replace(json, ",\n", ", // see https://example.com\n"),
		"JSON with a last comma":    replace(json, "}\n}", "},\n}"),
		"JSON with a schema":        replace(json, "{\n", "{\"$schema\": \"https://example.com/*/s.json\",\n"),
	} {
		t.Run(name, func(t *testing.T) { assert.Equal(t, expected, mustParse(t, text)) })
	}
}

func TestAPrefixInheritsTheTopLevelUnlessItNamesAPreset(t *testing.T) {
	cfg := mustParse(t, `
prefixes:
  https://a.example.com:
    timeouts: &slow
      attempt: 20s
    retry:
      idempotency_headers:
        https://a.example.com/pay: Request-Id
  https://b.example.com:
    timeouts: *slow
    preset: upload
  https://c.example.com:
    rate_limit: {per_second: off}
    retry: {idempotency_headers: off}
    breaker: on
    bulkhead: off
  https://d.example.com:
    retry:
      idempotency_headers:
        https://pay.example.com: off
preset: rpc
rate_limit:
  per_second: 10
breaker: off
retry:
  idempotency_headers:
    https://pay.example.com: Idempotency-Key
`)
	top := withEdit(policies.RPC(), func(c *policies.Config) {
		c.RateLimit.PerSecond, c.Breaker.Disabled = 10, true
		c.Retry.IdempotencyHeaders = map[string]string{"https://pay.example.com": "Idempotency-Key"}
	})
	top.Prefixes = map[string]policies.Config{
		"https://a.example.com": withEdit(top, func(c *policies.Config) {
			c.Timeouts.Attempt = 20 * time.Second
			c.Retry.IdempotencyHeaders = map[string]string{"https://pay.example.com": "Idempotency-Key", "https://a.example.com/pay": "Request-Id"}
		}),
		"https://b.example.com": withEdit(policies.Upload(), func(c *policies.Config) { c.Timeouts.Attempt = 20 * time.Second }),
		"https://c.example.com": withEdit(policies.RPC(), func(c *policies.Config) {
			c.Bulkhead.Disabled, c.Retry.IdempotencyHeaders = true, map[string]string{}
		}),
		"https://d.example.com": withEdit(top, func(c *policies.Config) { c.Retry.IdempotencyHeaders = map[string]string{} }),
	}
	assert.Equal(t, top, cfg)
}

func TestErrorIsReportedOnceWithItsLineAndField(t *testing.T) {
	for name, tc := range map[string]struct {
		text           string
		line           int
		field, message string
	}{
		"unknown key":              {"retry:\n  max_atempts: 3", 2, "retry", `unknown key "max_atempts"; its keys are disabled, max_attempts,`},
		"unknown section":          {"preset: rpc\nretries: {}", 2, "", `unknown key "retries"; its keys are preset, timeouts,`},
		"unknown key in JSON":      {"{\n/* a\nb */\n\"retry\": {\n\"x\": 1}}", 5, "retry", `"x"`},
		"no unit":                  {"timeouts:\r\n\r\n  attempt: 30", 3, "timeouts.attempt", "needs a unit, as in 30ms or 30s"},
		"no unit in JSON":          {"{\"timeouts\": {\n\"total\": 0.5}}", 2, "timeouts.total", "needs a unit"},
		"no unit in a prefix":      {"prefixes:\n  https://a.test:\n    retry:\n      max_delay: 3", 4, "retry.max_delay", "needs a unit"},
		"unknown unit":             {"timeouts:\n  total: 2 days", 2, "timeouts.total", "such as 500ms, 30s, 5m or 1h, or off"},
		"two numbers":              {"timeouts:\n  total: 1 5s", 2, "timeouts.total", "must be a duration"},
		"zero is no default":       {"bulkhead:\n  max_queue: 0", 2, "bulkhead.max_queue", "above zero, or off;"},
		"zero rate":                {"rate_limit:\n  per_second: 0", 2, "rate_limit.per_second", "above zero, or off;"},
		"zero rate in a prefix":    {"rate_limit: {per_second: 5}\nprefixes:\n  https://a.test:\n    rate_limit: {per_second: 0.0}", 4, "rate_limit.per_second", "above zero, or off;"},
		"zero burst":               {"rate_limit:\n  burst: 0", 2, "rate_limit.burst", "above zero"},
		"zero ratio":               {"breaker:\n  failure_rate: 0%", 2, "breaker.failure_rate", "above zero, or off;"},
		"zero opt-in duration":     {"breaker:\n  slow_call: 0s", 2, "breaker.slow_call", "above zero, or off;"},
		"concurrency off":          {"bulkhead:\n  max_concurrent: off", 2, "bulkhead.max_concurrent", "cannot be off"},
		"variable as a header":     {"retry:\n  idempotency_headers:\n    https://a.test: $KEY_HEADER", 3, "retry.idempotency_headers", `placeholder "$KEY_HEADER"`},
		"zero as a header":         {"retry:\n  idempotency_headers:\n    https://a.test: 0", 3, "retry.idempotency_headers", "name of a header"},
		"two URLs in one key":      {"prefixes:\n  https://a.test/v1, https://b.test:", 2, "prefixes", "several URLs"},
		"dot segment":              {"prefixes:\n  https://a.test/v1/../v2:", 2, "prefixes", `".." segment`},
		"zero attempts":            {"retry:\n  max_attempts: 0", 2, "retry.max_attempts", "above zero;"},
		"zero wait":                {"bulkhead:\n  max_wait: 0", 2, "bulkhead.max_wait", "above zero, or off for an unlimited wait;"},
		"zero automatic wait":      {"hold_off:\n  max_wait: 0s", 2, "hold_off.max_wait", "above zero, or automatic, or off for an unlimited wait;"},
		"zero concurrency":         {"bulkhead:\n  max_concurrent: 0", 2, "bulkhead.max_concurrent", "above zero, or automatic;"},
		"misspelled automatic":     {"bulkhead:\n  max_concurrent: auto", 2, "bulkhead.max_concurrent", "digits alone, or automatic"},
		"no automatic default":     {"timeouts:\n  connect: automatic", 2, "timeouts.connect", "must be a duration"},
		"zero timeout":             {"timeouts:\n  total: 0", 2, "timeouts.total", "above zero, or off"},
		"-1 is not off":            {"bulkhead:\n  max_queue: -1", 2, "bulkhead.max_queue", "above zero, or off"},
		"off where it is not":      {"retry:\n  budget:\n    tokens: off", 3, "retry.budget.tokens", "cannot be off"},
		"fraction":                 {"retry:\n  max_attempts: 2.5", 2, "retry.max_attempts", "whole number"},
		"thousands separator":      {"bulkhead:\n  max_queue: 1.000", 2, "bulkhead.max_queue", "digits alone"},
		"decimal comma":            {"breaker:\n  failure_rate: 0,5", 2, "breaker.failure_rate", "such as 20 or 0.5"},
		"not a boolean":            {"retry:\n  disabled: maybe", 2, "retry.disabled", "true or false"},
		"no value":                 {"retry:\n  max_attempts:\n", 2, "retry.max_attempts", "has no value"},
		"a list":                   {"retry:\n  max_attempts: [1]", 2, "retry.max_attempts", "single value"},
		"a tag":                    {"retry:\n  max_attempts: !env 3", 2, "retry.max_attempts", `tag "!env"`},
		"timeouts off":             {"timeouts: off", 1, "timeouts", "must hold keys"},
		"unknown preset":           {"preset: fast", 1, "preset", "default, rpc, upload, openai, anthropic, github or stripe"},
		"repeated key":             {"retry:\n  max_attempts: 2\n  maxAttempts: 3", 3, "retry", "repeats the key of line 2"},
		"code":                     {"rate_limit:\n  key: host", 2, "rate_limit.key", "WithCode"},
		"inherited and wrong":      {"prefixes:\n  https://a.test:\nbreaker:\n  failure_rate: 50", 4, "breaker.failure_rate", "between 0 and 1"},
		"wrong in a prefix":        {"breaker: {window: 1s}\nprefixes:\n  https://a.test:\n    breaker: {window: 1us}", 4, "breaker.window", "at least 1ms"},
		"wrong only together":      {"rate_limit:\n  burst: 5\nprefixes:\n  https://a.test:\n    rate_limit: {smooth: true}", 2, "rate_limit.burst", "with rate_limit.smooth"},
		"relative prefix":          {"prefixes:\n  https://a.test:\n  /v1:", 3, "prefixes", "absolute URL"},
		"wildcard":                 {"prefixes:\n  https://a.test/*:", 2, "prefixes", "no wildcard"},
		"one prefix twice":         {"\nprefixes:\n  https://a.test:\n  https://A.test/:", 2, "prefixes", "twice"},
		"secret in a prefix":       {"prefixes:\n  https://u:hunter2@a.test:", 2, "prefixes", "no userinfo"},
		"secret in an unknown key": {"https://u:hunter2@a.test:\n  retry: off", 1, "", "URL as a key"},
		"nested prefixes":          {"prefixes:\n  https://a.test:\n    prefixes: {}", 3, "prefixes", "cannot be nested"},
		"bad header":               {"retry:\n  idempotency_headers:\n    https://a.test: K\n    https://b.test: a b", 4, "retry.idempotency_headers", "not a header name"},
		"off for a part":           {"retry:\n  idempotency_headers:\n    https://a.test: K\n    https://a.test/old: off", 4, "retry.idempotency_headers", "a part of https://a.test"},
		"true is not a header":     {"retry:\n  idempotency_headers:\n    https://a.test: true", 3, "retry.idempotency_headers", "name of a header"},
		"tab":                      {"retry:\n\tmax_attempts: 2", 2, "", "indented with a tab"},
		"no-break space":           {"preset: rpc\nretry:\u00a0off\nresume: off", 2, "", "no-break space"},
		"code fence":               {"```yaml\npreset: rpc\n```", 1, "", "code fence"},
		"syntax":                   {"preset: rpc\nretry: a: b\n... # the end", 2, "", "not valid YAML or JSON"},
		"two documents":            {"preset: rpc\n---\npreset: upload", 2, "", "second document"},
		"a setting after the end":  {"preset: rpc\r\n... # end\r\n\r\n# why\r\nretry: off\r\n", 5, "", `follows the line "..."`},
		"an indented one":          {"retry:\n  max_attempts: 2\n...\n  max_delay: 1s", 4, "", `follows the line "..."`},
		"a list as the file":       {"- preset: rpc", 1, "", "must hold keys"},
		"empty":                    {"", 0, "", "is empty"},
		"only comments":            {"---\n# nothing\n", 0, "", "is empty"},
		"a merge of itself":        {"retry: &a\n  <<: *a", 1, "retry", "nested more than"},
	} {
		t.Run(name, func(t *testing.T) {
			cfg, err := configfile.Parse([]byte(tc.text))
			var fileErr *configfile.Error
			require.ErrorAs(t, err, &fileErr)
			assert.Equal(t, fileErr.Error(), err.Error(), "more than one error")
			assert.Equal(t, tc.line, fileErr.Line)
			assert.Equal(t, tc.field, fileErr.Field)
			assert.Contains(t, fileErr.Problem, tc.message)
			assert.NotContains(t, err.Error(), "hunter2")
			assert.Zero(t, cfg)
		})
	}
}

func TestPlaceholderInPrefixIsAnError(t *testing.T) {
	for placeholder, prefix := range map[string]string{
		"{id}":            "https://a.test/users/{id}/orders",
		"${VERSION}":      "https://a.test/${VERSION}",
		"${HOST}":         "https://${HOST}/v1",
		"$VERSION":        "https://a.test/$VERSION/x",
		"$(VERSION)":      "https://a.test/$(VERSION)",
		"{{ .Values.v }}": "https://a.test/{{ .Values.v }}",
		"<id>":            "https://a.test/users/<id>",
		":id":             "https://a.test/users/:id/orders",
		"[id]":            "https://a.test/users/[id]",
	} {
		for _, parent := range []string{"\nprefixes:\n  '%s':", "retry:\n  idempotency_headers:\n    '%s': Key"} {
			_, err := configfile.Parse(fmt.Appendf(nil, parent, prefix))
			assert.ErrorContains(t, err, "line 3: ")
			assert.ErrorContains(t, err, fmt.Sprintf("placeholder %q", placeholder))
		}
	}
	for _, literal := range []string{"https://a.test/v1/$batch", "https://a.test/models/m:predict", "http://[fe80::a]:8080/v1", "https://a.test/%7Bid%7D"} {
		assert.Contains(t, mustParse(t, "prefixes:\n  '"+literal+"':").Prefixes, literal)
	}
}

// A zero field means the default, even where that is automatic, so off must not decode to zero.
func TestOffKeywordDecodesToPoliciesOff(t *testing.T) {
	cfg := mustParse(t, "timeouts: {connect: off, attempt: off, body_idle: off, total: off, min_rate: off, attempt_floor: off}")
	for _, timeout := range []time.Duration{cfg.Timeouts.Connect, cfg.Timeouts.Attempt, cfg.Timeouts.BodyIdle, cfg.Timeouts.Total, cfg.Timeouts.AttemptFloor} {
		assert.EqualValues(t, policies.Off, timeout)
	}
	assert.Equal(t, policies.Off, cfg.Timeouts.MinRate)

	cfg = mustParse(t, "hold_off: {max_wait: off}\nrate_limit: {max_wait: off}\nbulkhead: {max_wait: off}")
	for _, maxWait := range []time.Duration{cfg.HoldOff.MaxWait, cfg.RateLimit.MaxWait, cfg.Bulkhead.MaxWait} {
		assert.EqualValues(t, policies.Off, maxWait)
	}
}

func TestAutomaticOverridesAnInheritedValue(t *testing.T) {
	assert.Equal(t, policies.Default(), mustParse(t, "{}"), "an omitted key must stay automatic")

	cfg := mustParse(t, `
preset: rpc
prefixes:
  https://a.test:
    timeouts: {attempt: automatic, body_idle: Automatic}
    hold_off: {max_wait: automatic}
    rate_limit: {max_wait: automatic}
    bulkhead: {max_concurrent: automatic}
`)
	expected := withEdit(policies.RPC(), func(c *policies.Config) {
		c.Timeouts.Attempt, c.Timeouts.BodyIdle, c.HoldOff.MaxWait, c.RateLimit.MaxWait, c.Bulkhead.MaxConcurrent = 0, 0, 0, 0, 0
	})
	assert.Equal(t, expected, cfg.Prefixes["https://a.test"])
	assert.Equal(t, expected, expected.WithDefaults(), "WithDefaults must leave an automatic field zero")
}

func TestAllErrorsAreReportedInLineOrder(t *testing.T) {
	path := filepath.Join(t.TempDir(), "limits.yaml")
	writeFile(t, path, "breaker:\n  failure_rate: 2\ntimeouts:\n  total: 5\n")
	_, err := configfile.Load(path)
	require.EqualError(t, err, fmt.Sprintf(`configfile: %s: line 2: breaker.failure_rate is 2; it must be between 0 and 1
configfile: %[1]s: line 4: timeouts.total is "5"; it needs a unit, as in 5ms or 5s`, path))
	var invalid *policies.FieldError
	require.ErrorAs(t, err, &invalid)
	assert.Equal(t, "Breaker.FailureRate", invalid.Field)
}

func TestSizeIsLimitedTo1MiB(t *testing.T) {
	path := filepath.Join(t.TempDir(), "limits.yaml")
	maxSizeFile := "preset: rpc\n" + strings.Repeat(" ", 1<<20-12)
	writeFile(t, path, maxSizeFile)
	_, err := configfile.Load(path)
	require.NoError(t, err)
	writeFile(t, path, maxSizeFile+"\n")
	_, err = configfile.Load(path)
	assert.ErrorContains(t, err, "larger than 1 MiB")
}

func TestAliasExpansionIsBounded(t *testing.T) {
	merges := "&m0 {}"
	for i := 1; i <= 12; i++ {
		merges += fmt.Sprintf(", &m%d {<<: [%s]}", i, strings.Repeat(fmt.Sprintf("*m%d, ", i-1), 10))
	}
	_, err := configfile.Parse([]byte("retry:\n  <<: [" + merges + "]"))
	assert.ErrorContains(t, err, "over 200000 settings")
}

type noopLimiter struct{}

func (noopLimiter) Wait(context.Context, string) error { return nil }

func TestCodeIsAddedToTheTopLevelAndEachPrefixBeforeValidation(t *testing.T) {
	add := configfile.WithCode(func(prefix string, cfg *policies.Config) error {
		cfg.RateLimit.Limiter = noopLimiter{}
		cfg.Breaker.Key = func(*http.Request) string { return "for " + prefix }
		return nil
	})
	cfg := mustParse(t, "prefixes:\n  https://a.test:\n    preset: rpc\n", add)
	assert.Equal(t, "for ", cfg.Breaker.Key(nil))
	assert.Equal(t, "for https://a.test", cfg.Prefixes["https://a.test"].Breaker.Key(nil))

	_, err := configfile.Parse([]byte("rate_limit:\n  per_second: 5\n"), add)
	require.EqualError(t, err, "configfile: line 2: rate_limit.per_second cannot be set with rate_limit.limiter")

	errCode := errors.New("invalid code")
	_, err = configfile.Parse([]byte("{}"), configfile.WithCode(func(string, *policies.Config) error { return errCode }))
	assert.ErrorIs(t, err, errCode)
}

func FuzzParse(f *testing.F) {
	allKeysFile, err := os.ReadFile("testdata/every.yaml")
	require.NoError(f, err)
	f.Add(allKeysFile)
	f.Add([]byte(`{"retry": &a {<<: [*a], "max_delay": "1 s"}, /* c */ "prefixes": {"https://a": *a}}`))
	f.Fuzz(func(t *testing.T, data []byte) {
		cfg, err := configfile.Parse(data)
		require.NoError(t, cfg.Validate())
		if err != nil {
			require.ErrorAs(t, err, new(*configfile.Error))
		}
	})
}

func BenchmarkParse(b *testing.B) {
	allKeysFile, err := os.ReadFile("testdata/every.yaml")
	require.NoError(b, err)
	manyPrefixesFile := []byte("prefixes:\n")
	for i := range 10_000 {
		manyPrefixesFile = fmt.Appendf(manyPrefixesFile, "  https://host%d.example.com/v1:\n    timeouts:\n      attempt: 2s\n    retry:\n      max_attempts: 2\n", i)
	}
	for _, tc := range []struct {
		name string
		data []byte
	}{{"every key", allKeysFile}, {"10000 prefixes", manyPrefixesFile}} {
		b.Run(tc.name, func(b *testing.B) {
			b.ReportAllocs()
			b.SetBytes(int64(len(tc.data)))
			for b.Loop() {
				if _, err := configfile.Parse(tc.data); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
