package roundtripper_test

import (
	"io"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestRetryDoesNotWaitForAStalledBodyThatCloseCannotInterrupt(t *testing.T) {
	for _, isStandalone := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			reader, writer := io.Pipe()
			defer func() { _ = writer.Close() }()
			defer time.AfterFunc(time.Hour, func() { _ = writer.Close() }).Stop()
			responses := []*http.Response{{StatusCode: http.StatusServiceUnavailable, Body: io.NopCloser(reader)}, {StatusCode: http.StatusOK, Body: http.NoBody}}
			base := transportFunc(func(*http.Request) (resp *http.Response, _ error) {
				resp, responses = responses[0], responses[1:]
				return resp, nil
			})
			rt := roundtripper.Retry(policies.Retry{})(base)
			if !isStandalone {
				rt = newStack(t, base, policies.Default())
			}
			r := sendGET(t.Context(), rt, apiURL)
			r.requireOK(t, "")
			assert.Less(t, r.duration, 5*time.Second)
		})
	}
}
