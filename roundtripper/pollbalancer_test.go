package roundtripper_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// newJobCluster accepts a job at reference, in which HOST is the endpoint's host. The job is done on its second poll.
func newJobCluster(t *testing.T, reference string, isInBody bool) (*cluster, *http.Client) {
	c, rt := newCluster(t, policies.Default(), func(_ string, _ int, w http.ResponseWriter, r *http.Request) {
		next := strings.ReplaceAll(reference, "HOST", r.Host)
		if r.Method == http.MethodGet {
			next = "?done"
		}
		switch {
		case r.URL.RawQuery == "done":
			fmt.Fprint(w, r.URL.Path)
		case isInBody:
			w.WriteHeader(http.StatusAccepted)
			fmt.Fprint(w, next)
		default:
			w.Header().Set("Location", next)
			w.WriteHeader(http.StatusAccepted)
		}
	})
	return c, &http.Client{Transport: rt}
}

func readStateFromBody(resp *http.Response, body []byte) (roundtripper.JobState, error) {
	if resp.StatusCode == http.StatusOK {
		return roundtripper.JobState{Done: true}, nil
	}
	return roundtripper.JobState{URL: string(body)}, nil
}

func TestPollsGoToTheEndpointThatHasTheJob(t *testing.T) {
	for reference, expectedPath := range map[string]string{
		"job": "/base/job", "/base/job": "/base/job", "/outside": "/outside", serviceURL + "/job": "/base/job",
		"https://HOST/base/job": "/base/job", "https://HOST/outside": "/outside",
	} {
		for _, opts := range []roundtripper.PollOptions{{}, {State: readStateFromBody}} {
			runInBubble(t, reference, func(t *testing.T) {
				c, client := newJobCluster(t, reference, opts.State != nil)
				other, otherClient := newJobCluster(t, reference, opts.State != nil)
				opts.MaxPolls = 1
				for range 5 {
					submit := newPOST(t.Context(), serviceURL+"/jobs")
					_, err := roundtripper.Poll(client, submit, opts)
					var pollErr *roundtripper.PollError
					require.ErrorAs(t, err, &pollErr)

					stored, err := json.Marshal(pollErr.Job)
					require.NoError(t, err)
					assert.NotContains(t, string(stored), "secret")
					var job roundtripper.Job
					require.NoError(t, json.Unmarshal(stored, &job))
					resp, err := roundtripper.ContinuePoll(otherClient, submit, job, opts)
					require.NoError(t, err)
					assert.Equal(t, expectedPath, string(roundtripper.PeekBody(resp)))
					require.NoError(t, resp.Body.Close())
					received := c.takeReceived() + other.takeReceived()
					assert.Equal(t, strings.Repeat(received[:1], 3), received)
				}
			})
		}
	}
}

func TestContinuePollQueriesNoOtherEndpointAfterARemoval(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		c, client := newJobCluster(t, "job", false)
		submit := newPOST(t.Context(), serviceURL+"/jobs")
		_, err := roundtripper.Poll(client, submit, roundtripper.PollOptions{MaxPolls: 1})
		var pollErr *roundtripper.PollError
		require.ErrorAs(t, err, &pollErr)
		require.NoError(t, client.Transport.(*roundtripper.Transport).UpdateEndpoints(serviceURL, newEndpoint("d")))

		_, err = roundtripper.ContinuePoll(client, submit, roundtripper.Job{URL: pollErr.Job.URL, Endpoint: pollErr.Job.Endpoint}, roundtripper.PollOptions{})
		require.ErrorContains(t, err, "endpoint "+pollErr.Job.Endpoint+" has the job")
		resp, err := roundtripper.ContinuePoll(client, submit, pollErr.Job, roundtripper.PollOptions{})
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		assert.Equal(t, 1, countDistinct(c.takeReceived()))
	})
}
