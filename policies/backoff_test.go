package policies_test

import (
	"math"
	"net/http"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/policies"
)

const maxDuration = time.Duration(math.MaxInt64)

func sampleRange(draw func() time.Duration) (low, high time.Duration) {
	low = maxDuration
	for range 2000 {
		wait := draw()
		low, high = min(low, wait), max(high, wait)
	}
	return low, high
}

func TestBackoffCoversExactlyItsRange(t *testing.T) {
	const s = time.Second
	for name, tc := range map[string]struct {
		draw      func() time.Duration
		low, high time.Duration
	}{
		"first":               {func() time.Duration { return policies.Backoff(1, 2*s, time.Hour) }, s, 3 * s},
		"third":               {func() time.Duration { return policies.Backoff(3, 2*s, time.Hour) }, 4 * s, 12 * s},
		"at maxDelay":         {func() time.Duration { return policies.Backoff(math.MaxInt, s, 10*s) }, 5 * s, 10 * s},
		"the largest":         {func() time.Duration { return policies.Backoff(200, maxDuration, maxDuration) }, maxDuration / 2, maxDuration},
		"a minimum":           {func() time.Duration { return policies.AtLeast(8*s, s) }, 8 * s, 10 * s},
		"a low minimum":       {func() time.Duration { return policies.AtLeast(s, 4*s) }, 4 * s, 5 * s},
		"no minimum":          {func() time.Duration { return policies.AtLeast(0, s) }, s, s},
		"the largest minimum": {func() time.Duration { return policies.AtLeast(maxDuration, maxDuration) }, maxDuration, maxDuration},
	} {
		low, high := sampleRange(tc.draw)
		assert.GreaterOrEqual(t, low, tc.low, name)
		assert.LessOrEqual(t, high, tc.high, name)
		assert.GreaterOrEqual(t, high-low, (tc.high-tc.low)/10*9, name)
	}
}

var now = time.Date(2030, 1, 2, 3, 4, 5, 0, time.UTC)

var retryAfterValues = map[string]time.Duration{ // -1 marks an invalid value
	"120":                               2 * time.Minute,
	" 007 ":                             7 * time.Second,
	"0":                                 0,
	"1.5":                               1500 * time.Millisecond,
	"99999999999999999999999999":        maxDuration,
	"Wed, 02 Jan 2030 03:04:15 GMT":     10 * time.Second,
	"Wednesday, 02-Jan-30 03:04:15 GMT": 10 * time.Second,
	"Wed Jan  2 03:04:15 2030":          10 * time.Second,
	"Wed, 02 Jan 2030 03:04:00 GMT":     0,
	"Fri, 31 Dec 9999 23:59:59 GMT":     maxDuration,
	"":                                  -1,
	"-1":                                -1,
	"+1":                                -1,
	"1e3":                               -1,
	"1.2.3":                             -1,
	".":                                 -1,
	"NaN":                               -1,
	"5s":                                -1,
}

func TestRetryAfter(t *testing.T) {
	for value, expected := range retryAfterValues {
		wait, ok := policies.RetryAfter(http.Header{"Retry-After": {value}}, now)
		assert.Equal(t, expected >= 0, ok, value)
		assert.Equal(t, max(expected, 0), wait, value)
	}
	skewed := http.Header{"Retry-After": {"Mon, 01 Jan 2001 00:00:30 GMT"}, "Date": {"Mon, 01 Jan 2001 00:00:00 GMT"}}
	wait, _ := policies.RetryAfter(skewed, now)
	assert.Equal(t, 30*time.Second, wait, "by the server's clock")
}

func FuzzRetryAfter(f *testing.F) {
	for value := range retryAfterValues {
		f.Add(value, "Wed, 02 Jan 2030 03:04:05 GMT")
	}
	f.Fuzz(func(t *testing.T, value, date string) {
		wait, ok := policies.RetryAfter(http.Header{"Retry-After": {value}, "Date": {date}}, now)
		require.True(t, wait >= 0 && (ok || wait == 0), "wait %v, ok %v", wait, ok)
		require.GreaterOrEqual(t, policies.AtLeast(wait, time.Second), wait)
		if seconds, err := strconv.ParseUint(value, 10, 32); err == nil {
			require.Equal(t, time.Duration(seconds)*time.Second, wait)
		}
	})
}
