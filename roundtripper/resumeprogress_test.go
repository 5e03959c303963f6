package roundtripper_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func newContentServer(content, etag string, rules ...chaos.Rule) *chaos.Transport {
	return chaos.New(chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("ETag", etag)
		http.ServeContent(w, r, "file.txt", time.Time{}, strings.NewReader(content))
	})), rules...)
}

func TestResumeOutlastsANetworkOutage(t *testing.T) {
	for name, newTransport := range map[string]func(*testing.T, http.RoundTripper) http.RoundTripper{
		"Default": func(t *testing.T, base http.RoundTripper) http.RoundTripper {
			return newStack(t, base, policies.Default())
		},
		"an empty budget": func(t *testing.T, base http.RoundTripper) http.RoundTripper {
			return newStack(t, base, policies.Config{Retry: policies.Retry{Budget: policies.Budget{Tokens: 1, PerSecond: 0.01}}})
		},
		"Retry disabled": func(t *testing.T, base http.RoundTripper) http.RoundTripper {
			return newStack(t, base, policies.Config{Retry: policies.Retry{Disabled: true}})
		},
		"standalone Resume": func(_ *testing.T, base http.RoundTripper) http.RoundTripper {
			return roundtripper.Resume(policies.Resume{})(base)
		},
	} {
		for _, downloadCount := range []int{1, 300} {
			runInBubble(t, fmt.Sprint(name, "/", downloadCount), func(t *testing.T) {
				server := chaos.New(chaos.Handler(etagFileHandler),
					chaos.Refuse().Between(time.Second, 4*time.Second),
					chaos.All(chaos.Latency(time.Second), chaos.Download.Cut(10)).First(downloadCount))
				for _, r := range getConcurrently(t.Context(), newTransport(t, server), apiURL, downloadCount) {
					r.requireOK(t, alphabet)
				}
			})
		}
	}
}

func TestResumeWithoutProgressBacksOffAndEnds(t *testing.T) {
	for _, size := range []int{3000, 30_000} {
		runInBubble(t, fmt.Sprint(size), func(t *testing.T) {
			server := newContentServer(strings.Repeat("x", size), `"v1"`, chaos.Download.Cut(1))
			r := sendGET(t.Context(), newStack(t, server, policies.Default()), apiURL)
			require.ErrorIs(t, r.readErr, io.ErrUnexpectedEOF)
			assert.Equal(t, 1+3, countRequests(server))
			assert.GreaterOrEqual(t, r.duration, 3*time.Second)
		})
	}
}

func TestResumeAfterProgressIsNotAFailure(t *testing.T) {
	content := strings.Repeat(alphabet, 10_000)
	for name, tc := range map[string]struct {
		etag      string
		rangeSize int64
		breaker   policies.Breaker
		isFailure bool
	}{
		"consecutive failures": {etag: `"v1"`, rangeSize: 20_000},
		"failure rate":         {etag: `"v1"`, rangeSize: 20_000, breaker: policies.Breaker{FailureRate: 0.05}},
		"no progress":          {etag: `"v1"`, rangeSize: 10, isFailure: true},
		"not resumable":        {etag: `W/"v1"`, rangeSize: 20_000, isFailure: true},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var events eventRecorder
			server := newContentServer(content, tc.etag, chaos.Latency(time.Second), chaos.Download.Cut(tc.rangeSize))
			rt := newStack(t, server, policies.Config{Breaker: tc.breaker}, roundtripper.WithObserver(events.observe))
			results := getConcurrently(t.Context(), rt, apiURL, 40)
			require.Equal(t, tc.isFailure, len(filterEvents[policies.BreakerChanged](&events)) > 0)
			for _, r := range results {
				if !tc.isFailure {
					r.requireOK(t, content)
					assert.Equal(t, 13*time.Second, r.duration, "13 ranges and no backoff")
				}
			}
		})
	}
}
