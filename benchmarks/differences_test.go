package benchmarks

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/chaos"
)

// TestDifferencesFromPeers verifies the documented behaviour of other libraries.
func TestDifferencesFromPeers(t *testing.T) {
	newServer := func(rules ...chaos.Rule) *chaos.Transport { return chaos.New(stub, rules...) }
	type behaviour struct{ resendsPOST, buffersStream, hangsOnBody, losesLastResponse bool }
	for lib, expected := range map[*library]behaviour{
		&defaultStack:  {},
		&retryable:     {true, true, true, true},
		&failsafeStack: {true, true, true, true},
	} {
		synctest.Test(t, func(t *testing.T) {
			var actual behaviour
			buf := make([]byte, 4096)

			lossyServer := newServer(chaos.LoseReply().First(1))
			_, _ = sendAndDrain(lib.newSender(t, lossyServer), newRequest(t.Context(), http.MethodPost, apiURL, strings.NewReader("charge")), buf)
			actual.resendsPOST = lossyServer.Stats().Deliveries > 1

			stream := strings.NewReader("recording")
			_, err := sendAndDrain(lib.newSender(t, transportFunc(func(req *http.Request) (*http.Response, error) {
				actual.buffersStream = stream.Len() == 0
				return stub(req)
			})), newRequest(t.Context(), http.MethodPost, apiURL, io.MultiReader(stream)), buf)
			assert.NoError(t, err)

			dayContext, cancel := context.WithTimeout(t.Context(), 24*time.Hour)
			defer cancel()
			_, err = sendAndDrain(lib.newSender(t, newServer(chaos.Download.Stall(1, chaos.Forever))), newRequest(dayContext, http.MethodGet, apiURL, nil), buf)
			actual.hangsOnBody = errors.Is(err, context.DeadlineExceeded)

			resp, err := lib.newSender(t, newServer(chaos.Status(http.StatusServiceUnavailable)))(newRequest(t.Context(), http.MethodGet, apiURL, nil))
			actual.losesLastResponse = resp == nil && err != nil

			assert.Equal(t, expected, actual, lib.name)
		})
	}
}
