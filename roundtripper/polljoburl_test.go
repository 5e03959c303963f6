package roundtripper_test

import (
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestPollFindsTheJobURL(t *testing.T) {
	type responses = []http.HandlerFunc
	notFound := newResponder(404, "")
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		for name, tc := range map[string]struct {
			method           string
			responses        responses
			opts             roundtripper.PollOptions
			expectedRequests string
			expectedErr      string
		}{
			"a GET without Location": {
				method: "GET", responses: responses{pollPending, pollPending, pollDone}, expectedRequests: "/jobs?q /jobs?q /jobs?q",
			},
			"a GET whose State has no URL": {
				method: "GET", responses: responses{newResponder(200, `{}`), newResponder(200, `{"Done":true}`)},
				opts: roundtripper.PollOptions{State: parseJobState}, expectedRequests: "/jobs?q /jobs?q",
			},
			"Content-Location": {
				method: "POST", responses: responses{newResponder(202, "", "Content-Location", "/1"), newResponder(202, "", "Content-Location", "/1.json"), pollDone},
				expectedRequests: "/jobs?q /1 /1",
			},
			"Content-Location for a GET": {
				method: "GET", responses: responses{newResponder(202, "", "Content-Location", "/1"), pollDone}, expectedRequests: "/jobs?q /1",
			},
			"Location before Content-Location": {
				method: "POST", responses: responses{newResponder(202, "", "Content-Location", "/1", "Location", "/2"), pollDone}, expectedRequests: "/jobs?q /2",
			},
			"404 from a lagging replica": {
				method: "POST", responses: responses{newResponder(202, "", "Location", "/1"), notFound, pollPending, notFound, pollDone},
				expectedRequests: "/jobs?q /1 /1 /1 /1",
			},
			"404 for a new result": {
				method: "POST", responses: responses{newResponder(200, `{"Done":true,"URL":"/out"}`), notFound, pollDone},
				opts: roundtripper.PollOptions{State: parseJobState}, expectedRequests: "/jobs?q /out /out",
			},
			"404 that persists": {
				method: "POST", responses: responses{newResponder(202, "", "Location", "/1"), newResponder(202, "", "Location", "/1"), notFound},
				expectedRequests: "/jobs?q /1 /1 /1 /1", expectedErr: "status 404",
			},
			"404 under an explicit Classify": {
				method: "POST", responses: responses{newResponder(202, "", "Location", "/1"), notFound},
				opts: roundtripper.PollOptions{Classify: policies.Classify}, expectedRequests: "/jobs?q /1", expectedErr: "status 404",
			},
		} {
			t.Run(name, func(t *testing.T) {
				script := newPollServer(tc.responses...)
				s := p.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) { script.ServeHTTP(w, r) })
				tc.opts.Interval, tc.opts.MaxInterval = fastPollOptions.Interval, fastPollOptions.MaxInterval
				resp, err := roundtripper.Poll(wrapWithoutRetry(t, s.Base), newRequest(t.Context(), tc.method, s.URL+"/jobs?q", nil), tc.opts)
				if tc.expectedErr == "" {
					readPollResult(t, resp, err)
				} else {
					require.ErrorContains(t, err, tc.expectedErr)
				}
				var actual []string
				for _, r := range script.requests {
					actual = append(actual, r.RequestURI)
				}
				assert.Equal(t, tc.expectedRequests, strings.Join(actual, " "))
			})
		}
	})
}
