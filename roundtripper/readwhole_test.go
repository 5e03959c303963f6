package roundtripper_test

import (
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestReadWhole(t *testing.T) {
	long := chaos.Status(200, chaos.Body("longer than ten"))
	for _, tc := range []struct {
		name      string
		fault     chaos.Rule
		isRetried bool
	}{
		{"truncated", chaos.Download.Cut(1), true},
		{"stalled", chaos.Download.Stall(1, chaos.Forever), true},
		{"truncated after maxBytes", chaos.All(long, chaos.Download.Cut(12)), false},
		{"event stream", chaos.All(chaos.Status(200, chaos.Body("ok"), chaos.Header("Content-Type", "text/event-stream")), chaos.Download.Cut(1)), false},
	} {
		runInBubble(t, tc.name, func(t *testing.T) {
			readWhole := roundtripper.WithAttemptLayers(roundtripper.ReadWhole(10))
			r := sendGET(t.Context(), newStack(t, newChaosTransport(tc.fault.First(1)), policies.Config{}, readWhole), apiURL)
			if !tc.isRetried {
				require.ErrorIs(t, r.readErr, io.ErrUnexpectedEOF)
				return
			}
			r.requireOK(t, "ok")
			sendGET(t.Context(), newStack(t, newChaosTransport(tc.fault.First(1)), noRetryConfig, readWhole, roundtripper.WithFallback(apiURL, route{URL: backupURL})), apiURL).requireOK(t, "ok")
			err := sendRequest(newStack(t, newChaosTransport(tc.fault.First(1)), policies.Config{}, readWhole), newPOST(t.Context(), apiURL)).err
			assertOutcomeUnknown(t, err)
			assert.ErrorContains(t, err, "1 attempt, last status 200")
		})
	}
	runInBubble(t, "a longer body of unknown length is streamed completely", func(t *testing.T) {
		server := chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { wiretest.WriteAndFlush(w, "longer than ten") }))
		sendGET(t.Context(), roundtripper.ReadWhole(10)(server), apiURL).requireOK(t, "longer than ten")
	})
}
