package roundtripper_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestPreemptedRequestIsNotSentWhenRespondFails(t *testing.T) {
	server := newChaosTransport()
	rt := newStack(t, server, newFastConfig(), roundtripper.WithFallback(apiURL, roundtripper.Route{
		Preempts: func(req *http.Request) bool { return req.Method == http.MethodPut },
		Respond:  func(*http.Request) (*http.Response, error) { return nil, assert.AnError },
	}))
	err := sendRequest(rt, newRequest(t.Context(), http.MethodPut, apiURL, strings.NewReader("new"))).err
	assert.ErrorIs(t, err, assert.AnError)
	assert.ErrorIs(t, err, policies.ErrNotSent)
	assert.Zero(t, countRequests(server))
	sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
}
