package roundtripper_test

import (
	"net/http"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestPollReportsASubmitStoredByALocalRoute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var storedCount int
		outbox := roundtripper.Route{Respond: func(*http.Request) (*http.Response, error) {
			storedCount++
			return &http.Response{StatusCode: http.StatusAccepted}, nil
		}}
		rt := newStack(t, newChaosTransport(chaos.Refuse()), policies.Default(), roundtripper.WithFallback(apiURL, outbox))
		_, err := roundtripper.Poll(&http.Client{Transport: rt}, newPOST(t.Context(), apiURL+"/jobs"), roundtripper.PollOptions{})

		require.ErrorContains(t, err, "fallback route 1 stored the request")
		assert.NotContains(t, err.Error(), "accepted")
		assert.NotErrorIs(t, err, policies.ErrNotSent, "a second submit would duplicate the stored one")
		assert.Equal(t, 1, storedCount)
	})
}

func TestPollOnARouteOmitsSubmitHeadersAndBypassesCaches(t *testing.T) {
	for name, isMirror := range map[string]bool{"mirror": true, "another provider": false} {
		runInBubble(t, name, func(t *testing.T) {
			var pollHeader http.Header
			base := chaos.New(chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				switch {
				case r.Host == "api.test":
					w.WriteHeader(http.StatusTooManyRequests)
				case r.Method == http.MethodPost:
					w.Header().Set("Location", "/job")
					w.WriteHeader(http.StatusAccepted)
				default:
					pollHeader = r.Header
				}
			})))
			rt := newStack(t, base, policies.Default(), roundtripper.WithFallback(apiURL, roundtripper.Route{URL: backupURL, Mirror: isMirror}))
			submit := newPOST(t.Context(), apiURL)
			submit.Header = http.Header{"if-match": {`"v1"`}}
			resp, err := roundtripper.Poll(&http.Client{Transport: rt}, submit, roundtripper.PollOptions{})
			readPollResult(t, resp, err)
			assert.Equal(t, "no-cache", pollHeader.Get("Cache-Control"))
			assert.NotContains(t, pollHeader, "If-Match")
			assert.NotContains(t, pollHeader, "if-match")
		})
	}
}
