package roundtripper_test

import (
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestSuccessPathAllocations(t *testing.T) {
	resp, body, buf := new(http.Response), new(nonReplayableBody), make([]byte, 64)
	stub := transportFunc(func(req *http.Request) (*http.Response, error) {
		*resp = http.Response{StatusCode: http.StatusOK, Request: req, Body: body}
		return resp, nil
	})
	body.Reader = zeroReader
	req := newRequest(t.Context(), "GET", apiURL, nil)
	perCall := func(rt http.RoundTripper, reads int) float64 {
		return testing.AllocsPerRun(100, func() {
			resp, _ := rt.RoundTrip(req)
			for range reads {
				_, _ = resp.Body.Read(buf)
			}
			resp.Body.Close()
		})
	}
	standard := newStack(t, stub, policies.Default())
	assert.Zero(t, perCall(roundtripper.Retry(policies.Retry{})(stub), 1))
	assert.LessOrEqual(t, perCall(standard, 1), 3.0)
	assert.LessOrEqual(t, perCall(newStack(t, stub, policies.RPC()), 1), 3.0)
	assert.InDelta(t, perCall(standard, 100), perCall(standard, 2000), 0, "a Read allocates nothing")
}
