package httpsyntax

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// responseTime is the Date of each header in quotaCases.
var responseTime = time.Date(2027, 1, 15, 8, 0, 0, 0, time.UTC)

func newResponseHeader(fields ...string) http.Header {
	header := http.Header{"Date": {responseTime.Format(http.TimeFormat)}, "Content-Type": {"application/json"}, "Request-Id": {"req_1"}}
	for i := 0; i < len(fields); i += 2 {
		header.Add(fields[i], fields[i+1])
	}
	return header
}

func newAnthropicHeader() http.Header {
	header := newResponseHeader()
	for _, unit := range []string{"requests", "tokens", "input-tokens", "output-tokens"} {
		header.Set("anthropic-ratelimit-"+unit+"-limit", "50")
		header.Set("anthropic-ratelimit-"+unit+"-remaining", "49")
		header.Set("anthropic-ratelimit-"+unit+"-reset", "2027-01-15T08:00:02Z")
	}
	return header
}

var quotaCases = []struct {
	name     string
	header   http.Header
	expected []Quota
}{
	{
		"GitHub", newResponseHeader("x-ratelimit-limit", "5000", "x-ratelimit-remaining", "4999", "x-ratelimit-reset", "1800003600"),
		[]Quota{{"X-Ratelimit-Reset", FixedWindow, 5000, 4999, time.Hour, false}},
	},
	{
		"OpenAI", newResponseHeader(
			"x-ratelimit-limit-requests", "60", "x-ratelimit-remaining-requests", "59", "x-ratelimit-reset-requests", "17ms",
			"x-ratelimit-limit-tokens", "150000", "x-ratelimit-remaining-tokens", "149984", "x-ratelimit-reset-tokens", "6m0s"),
		[]Quota{
			{"X-Ratelimit-Reset-Requests", RequestBucket, 60, 59, 17 * time.Millisecond, true},
			{"X-Ratelimit-Reset-Tokens", TokenBucket, 150000, 149984, 6 * time.Minute, true},
		},
	},
	{
		"Anthropic", newAnthropicHeader(),
		[]Quota{
			{"Anthropic-Ratelimit-Requests-Reset", RequestBucket, 50, 49, 2 * time.Second, false},
			{"Anthropic-Ratelimit-Tokens-Reset", TokenBucket, 50, 49, 2 * time.Second, false},
			{"Anthropic-Ratelimit-Input-Tokens-Reset", TokenBucket, 50, 49, 2 * time.Second, false},
			{"Anthropic-Ratelimit-Output-Tokens-Reset", TokenBucket, 50, 49, 2 * time.Second, false},
		},
	},
	{
		"HTTP date", newResponseHeader("x-ratelimit-reset", "Fri, 15 Jan 2027 08:05:00 GMT"),
		[]Quota{{"X-Ratelimit-Reset", FixedWindow, 0, -1, 5 * time.Minute, false}},
	},
	{
		"draft 6", newResponseHeader("RateLimit-Limit", "100, 100;w=60", "RateLimit-Remaining", "50", "RateLimit-Reset", "5"),
		[]Quota{{"Ratelimit-Reset", FixedWindow, 100, 50, 5 * time.Second, true}},
	},
	{"draft 7", newResponseHeader("RateLimit", "limit=100, remaining=50, reset=5"), []Quota{{"", FixedWindow, 100, 50, 5 * time.Second, true}}},
	{
		"draft 8", newResponseHeader("RateLimit", `"minute";r=50;t=30, "day";r=900;t=3600;pk=:YQ==:`),
		[]Quota{{`"minute"`, FixedWindow, 0, 50, 30 * time.Second, true}, {`"day"`, FixedWindow, 0, 900, time.Hour, true}},
	},
	{"draft 12", newResponseHeader("RateLimit", "default;a=50;w=30"), []Quota{{"default", FixedWindow, 0, 50, 30 * time.Second, true}}},
}

func TestListQuotasReadsEachDialectWithoutAllocating(t *testing.T) {
	for _, tc := range quotaCases {
		skewedNow := responseTime.Add(time.Hour)
		assert.True(t, MayHaveQuota(tc.header), tc.name)
		assert.Equal(t, tc.expected, ListQuotas(tc.header, skewedNow), tc.name)
		assert.Zero(t, testing.AllocsPerRun(10, func() { ListQuotas(tc.header, skewedNow) }), tc.name)
	}
}

func FuzzListQuotas(f *testing.F) {
	f.Add("9", "1", "20")
	f.Add("1e400", "99999999999999999999", "-6m0s")
	f.Add("5", "6", "2100-01-01T00:00:00Z")
	f.Add("", `a;r=0;t=5,b;r=;t`, "Fri, 15 Jan")
	f.Fuzz(func(t *testing.T, limit, remaining, reset string) {
		header := newResponseHeader("RateLimit-Limit", limit, "RateLimit-Remaining", remaining, "RateLimit-Reset", reset, "RateLimit", remaining)
		for _, q := range ListQuotas(header, responseTime) {
			assert.True(t, 0 <= q.Reset && q.Reset <= maxQuotaReset && 0 <= q.Limit && max(q.Limit, q.Remaining) <= maxQuotaSize, q)
		}
	})
}

func BenchmarkListQuotas(b *testing.B) {
	for _, tc := range quotaCases {
		b.Run(tc.name, func(b *testing.B) {
			b.ReportAllocs()
			// b.Loop would prevent the inlining that keeps the result on the stack.
			for range b.N {
				for range ListQuotas(tc.header, responseTime) {
				}
			}
		})
	}
}
