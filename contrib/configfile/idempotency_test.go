package configfile_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOffRemovesInheritedIdempotencyHeader(t *testing.T) {
	const top = "retry: {idempotency_headers: {'https://a.test': K, 'https://b.test': K}}\nprefixes:\n  https://a.test/old: "
	for _, override := range []string{
		"{retry: {idempotency_headers: {'https://a.test': off}}}",
		"{retry: {idempotency_headers: {'https://A.test/': off}}}",
		"{retry: {idempotency_headers: {'https://a.test': none}}}",
		"{retry: {idempotency_headers: {'https://a.test': Disabled}}}",
		"{preset: rpc, retry: {idempotency_headers: {'https://a.test': off}}}",
	} {
		actual := mustParse(t, top+override).Prefixes["https://a.test/old"].Retry.IdempotencyHeaders
		assert.Equal(t, map[string]string{"https://b.test": "K"}, actual, override)
	}
}

// 400 prefixes inherit 400 headers each: 160,000 settings, under the limit of 200,000.
func TestInheritedHeadersCountOnceTowardsTheSettingLimit(t *testing.T) {
	headers, prefixes := "retry:\n  idempotency_headers:\n", "prefixes:\n"
	for i := range 400 {
		headers += fmt.Sprintf("    https://h%d.test: K\n", i)
		prefixes += fmt.Sprintf("  https://p%d.test: {retry: {idempotency_headers: {'https://own.test': K}}}\n", i)
	}
	assert.Len(t, mustParse(t, headers+prefixes).Prefixes["https://p0.test"].Retry.IdempotencyHeaders, 401)
}
