package propertytest_test

import (
	"errors"
	"net/http"
	"slices"
	"time"

	"github.com/holdfast/holdfast/roundtripper"
)

// sendRequest sends the call, and calls ContinuePoll once after a PollError.
func (c *call) sendRequest(client *http.Client, req *http.Request) (*http.Response, error) {
	if !c.usesPolling {
		return client.Do(req)
	}
	random, opts := c.random, roundtripper.PollOptions{Timeout: 10 * time.Minute}
	if !c.scenario.isFaultFree {
		opts = roundtripper.PollOptions{
			Interval: drawChoice(random, 0, 10*ms), Timeout: drawChoice(random, 5*time.Second, time.Minute),
			EachPoll: drawChoice(random, 0, time.Second), MaxPolls: drawChoice(random, 0, 0, 2),
		}
	}
	resp, err := roundtripper.Poll(client, req, opts)
	if pollErr := (*roundtripper.PollError)(nil); errors.As(err, &pollErr) && pollErr.Job.URL != "" {
		c.log("Poll: %v", err)
		return roundtripper.ContinuePoll(client, req, pollErr.Job, opts)
	}
	return resp, err
}

// serveJobStatus responds to a poll, which must reach only the server that has the job.
func (s *scenario) serveJobStatus(w http.ResponseWriter, req *http.Request, c *call) {
	var isKnown bool
	s.withLock(func() {
		isKnown = slices.ContainsFunc(c.sideEffects, func(effect *sideEffect) bool {
			return effect.server == getServerName(req) && effect.route == getRouteName(req)
		})
	})
	if !isKnown {
		s.reportViolation(c, "%s was polled for a job that it does not have", getRouteName(req))
	}
	switch random := c.server; random.drawInt(1, 6) {
	case 1:
		s.incrementCounter("redirects")
		w.Header().Set("Location", "result")
		writeResponse(w, random, http.StatusSeeOther, content{0, 10})
	case 2, 3:
		s.incrementCounter("jobs done")
		writeResponse(w, random, http.StatusOK, random.drawContent())
	default:
		writeResponse(w, random, http.StatusAccepted, random.drawContent())
	}
}
