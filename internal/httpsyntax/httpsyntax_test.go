package httpsyntax

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var contentRanges = map[string]bool{
	"bytes 0-99/1000": true, "bytes 5-5/6": true, "BYTES 0-1/*": true,
	"": false, "bytes */1000": false, "bytes 5-4/10": false, "bytes 0-10/10": false, "bytes -1-5/10": false,
	"bytes +1-5/10": false, "items 0-1/2": false, "bytes 0-1": false, "bytes 0-1/2/3": false, "byteſ 0-1/2": false,
	"bytes 0-9223372036854775807/*": false,
}

func TestParseContentRange(t *testing.T) {
	for value, isValid := range contentRanges {
		_, ok := ParseContentRange(value)
		assert.Equal(t, isValid, ok, value)
	}
}

func FuzzContentRange(f *testing.F) {
	for value := range contentRanges {
		f.Add(value)
	}
	leadingZeros := regexp.MustCompile(`\b0+(\d)`)
	f.Fuzz(func(t *testing.T, value string) {
		r, ok := ParseContentRange(value)
		if !ok {
			return
		}
		require.True(t, 0 <= r.First && r.First <= r.Last && r.Last+1 > 0 && (r.Total == -1 || r.Last < r.Total), r)
		written := strings.Replace(fmt.Sprintf("bytes %d-%d/%d", r.First, r.Last, r.Total), "/-1", "/*", 1)
		require.Equal(t, leadingZeros.ReplaceAllString(strings.ToLower(value), "$1"), written)
	})
}

func TestIsToken(t *testing.T) {
	assert.True(t, IsToken("X-Request_Id.1"))
	for _, name := range []string{"", "a b", "a:", "a\r\n", "é"} {
		assert.False(t, IsToken(name), name)
	}
}
