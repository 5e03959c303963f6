package urlprefix

import (
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFindMatchesLongestPrefixOfWholeSegments(t *testing.T) {
	var m Map[string]
	for _, text := range []string{"https://a.test/v1/", "https://A.test:443", "https://a.test/v1/x y", "http://[::1]:80/v1"} {
		prefix, err := Parse(text)
		require.NoError(t, err)
		m.Add(prefix, prefix.String())
	}
	for text, expected := range map[string]string{
		"https://a.test":              "https://a.test",
		"https://a.test/v10":          "https://a.test",
		"https://a.test/v1%2Fx":       "https://a.test",
		"HTTPS://u@A.TEST:443/v1?q":   "https://a.test/v1",
		"https://a.test/v1/x%20y/z":   "https://a.test/v1/x%20y",
		"http://[::1]/v1/x":           "http://[::1]/v1",
		"https://a.test/v1/%2e%2e/v2": "",
		"http://a.test/v1":            "",
		"https://a.test:8443/v1":      "",
		"https://a.test.evil.test/v1": "",
	} {
		u, err := url.Parse(text)
		require.NoError(t, err)
		actual, _ := m.Find(u)
		assert.Equal(t, expected, actual, text)
	}
}
