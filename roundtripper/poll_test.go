package roundtripper_test

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

const pollJobURL = "https://api.test/v1/jobs/1?token=SECRET"

func TestPollReachesTheResult(t *testing.T) {
	const submit, poll = "POST /v1/jobs", "GET /v1/jobs/1"
	failFirstPoll := func(r chaos.Rule) []chaos.Rule { return []chaos.Rule{r.Method("GET").First(1)} }
	large := strings.Repeat("x", 1<<20)
	withState := roundtripper.PollOptions{State: parseJobState}
	for name, tc := range map[string]struct {
		responses        []http.HandlerFunc
		rules            []chaos.Rule
		opts             roundtripper.PollOptions
		expected         string
		expectedRequests []string
	}{
		"done immediately":   {responses: []http.HandlerFunc{pollDone}, expected: "result", expectedRequests: []string{submit}},
		"202 until 200":      {responses: []http.HandlerFunc{pollAccepted, pollPending, pollDone}, expected: "result", expectedRequests: []string{submit, poll, poll}},
		"a large result":     {responses: []http.HandlerFunc{pollAccepted, newResponder(200, large)}, expected: large, expectedRequests: []string{submit, poll}},
		"a refused dial":     {responses: []http.HandlerFunc{pollAccepted, pollDone}, rules: failFirstPoll(chaos.Refuse()), expected: "result", expectedRequests: []string{submit, poll}},
		"a poll that hangs":  {responses: []http.HandlerFunc{pollAccepted, pollDone}, rules: failFirstPoll(chaos.Hang()), expected: "result", expectedRequests: []string{submit, poll}},
		"a truncated result": {responses: []http.HandlerFunc{pollAccepted, pollDone}, rules: failFirstPoll(chaos.Download.Cut(2)), expected: "result", expectedRequests: []string{submit, poll, poll}},
		"a 202 that stalls": {
			responses: []http.HandlerFunc{pollAccepted, pollPending, pollDone}, rules: failFirstPoll(chaos.Download.Stall(2, chaos.Forever)),
			expected: "result", expectedRequests: []string{submit, poll, poll},
		},
		"a result that outlasts EachPoll": {
			responses: []http.HandlerFunc{pollAccepted, pollDone}, rules: failFirstPoll(chaos.Download.Stall(2, 2*time.Hour)),
			expected: "result", expectedRequests: []string{submit, poll},
		},
		"503 and 429": {
			responses: []http.HandlerFunc{pollAccepted, newResponder(503, "down"), newResponder(429, ""), pollDone},
			expected:  "result", expectedRequests: []string{submit, poll, poll, poll},
		},
		"a job that moves": {
			responses: []http.HandlerFunc{pollAccepted, newResponder(202, "", "Location", "2"), pollPending, pollDone},
			expected:  "result", expectedRequests: []string{submit, poll, "GET /v1/jobs/2", "GET /v1/jobs/2"},
		},
		"a 303 to the result": {
			responses: []http.HandlerFunc{pollAccepted, newResponder(303, "", "Location", "/out"), pollDone},
			expected:  "result", expectedRequests: []string{submit, poll, "GET /out"},
		},
		"a 303 to a job that fails its first poll": {
			responses: []http.HandlerFunc{newResponder(303, "", "Location", "jobs/1"), newResponder(502, ""), pollDone},
			expected:  "result", expectedRequests: []string{submit, poll, poll},
		},
		"a 404 that Classify tolerates": {
			responses: []http.HandlerFunc{pollAccepted, newResponder(404, ""), pollDone},
			opts:      roundtripper.PollOptions{Classify: func(*http.Response, error) policies.Class { return policies.Transient }},
			expected:  "result", expectedRequests: []string{submit, poll, poll},
		},
		"State finds the job and its end": {
			responses: []http.HandlerFunc{newResponder(200, `{"URL":"jobs/1"}`), newResponder(200, `{}`), newResponder(200, `{"Done":true}`)},
			opts:      withState, expected: `{"Done":true}`, expectedRequests: []string{submit, poll, poll},
		},
		"State is not given a body that stalls": {
			responses: []http.HandlerFunc{newResponder(201, `{}`, "Location", "jobs/1"), newResponder(200, `{"Done":true}`)},
			rules:     []chaos.Rule{chaos.Download.Stall(1, chaos.Forever).First(2)},
			opts:      withState, expected: `{"Done":true}`, expectedRequests: []string{submit, poll, poll},
		},
		"State names the result": {
			responses: []http.HandlerFunc{newResponder(200, `{"URL":"jobs/1"}`), newResponder(200, `{"Done":true,"URL":"/out"}`), newResponder(500, ""), pollDone},
			opts:      withState, expected: "result", expectedRequests: []string{submit, poll, "GET /out", "GET /out"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server := newPollServer(tc.responses...)
				resp, err := roundtripper.Poll(server.newClient(t, tc.rules...), newSubmitWithSecrets(t), tc.opts)
				assert.Equal(t, tc.expected, readPollResult(t, resp, err))
				assert.Equal(t, tc.expectedRequests, server.listRequests())
			})
		})
	}
}

func TestPollStopsWithTheJobsURL(t *testing.T) {
	errFailed := errors.New("the job failed")
	for name, tc := range map[string]struct {
		poll        http.HandlerFunc
		rule        chaos.Rule
		opts        roundtripper.PollOptions
		deadline    time.Duration
		expectedErr error
		text        string
		maxDuration time.Duration
	}{
		"at the default timeout":          {poll: pollPending, expectedErr: policies.ErrTotalTimeout, text: "PollOptions.Timeout = 1h", maxDuration: time.Hour},
		"at MaxPolls":                     {poll: pollPending, opts: roundtripper.PollOptions{MaxPolls: 3}, expectedErr: policies.ErrPollsUsed, text: "polls made: 3", maxDuration: 11 * time.Second},
		"at the deadline":                 {poll: pollPending, deadline: time.Minute, expectedErr: context.DeadlineExceeded, maxDuration: time.Minute},
		"during a hung poll":              {rule: chaos.Hang(), opts: roundtripper.PollOptions{Timeout: 9 * time.Second}, expectedErr: policies.ErrTotalTimeout, maxDuration: 9 * time.Second},
		"before an excessive Retry-After": {poll: newResponder(202, "", "Retry-After", "99999999999999999999"), expectedErr: policies.ErrTotalTimeout, maxDuration: 2 * time.Second},
		"when no poll connects":           {rule: chaos.Refuse(), opts: roundtripper.PollOptions{Timeout: time.Minute}, expectedErr: policies.ErrTotalTimeout, text: "refused", maxDuration: time.Minute},
		"on a 401":                        {poll: newResponder(401, "SECRET"), text: "status 401", maxDuration: 2 * time.Second},
		"on a bad certificate":            {rule: chaos.BadCertificate(), text: "certificate", maxDuration: 2 * time.Second},
		"on an invalid Location":          {poll: newResponder(202, "", "Location", "ftp://x/?SECRET"), text: "not a valid", maxDuration: 2 * time.Second},
		"on an invalid redirect":          {poll: newResponder(303, "", "Location", "/%zz?SECRET"), text: "not a valid", maxDuration: 2 * time.Second},
		"on a redirect loop":              {poll: newResponder(307, "", "Location", "1?token=SECRET"), text: "10 redirects", maxDuration: 2 * time.Second},
		"on State's error": {poll: pollDone, expectedErr: errFailed, maxDuration: 2 * time.Second, opts: roundtripper.PollOptions{
			State: func(_ *http.Response, body []byte) (state roundtripper.JobState, err error) {
				if len(body) > 0 {
					err = errFailed
				}
				return state, err
			},
		}},
		"on an unbounded state body": {
			poll: func(w http.ResponseWriter, _ *http.Request) {
				for chunk, err := make([]byte, 1<<20), error(nil); err == nil; {
					_, err = w.Write(chunk)
				}
			},
			opts: roundtripper.PollOptions{State: func(*http.Response, []byte) (roundtripper.JobState, error) { return roundtripper.JobState{}, nil }},
			text: "32 MiB", maxDuration: 2 * time.Second,
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server, submit, start := newPollServer(pollAccepted, tc.poll), newSubmitWithSecrets(t), time.Now()
				if tc.deadline > 0 {
					ctx, cancel := context.WithTimeout(t.Context(), tc.deadline)
					defer cancel()
					submit = submit.WithContext(ctx)
				}
				config := policies.Config{Breaker: policies.Breaker{Disabled: true}} // jitter would decide whether it opens
				client, err := roundtripper.Wrap(server.newClient(t, tc.rule.Method("GET")), config)
				require.NoError(t, err)

				_, err = roundtripper.Poll(client, submit, tc.opts)
				pollErr := requirePollError(t, err)
				assert.Equal(t, pollJobURL, pollErr.Job.URL)
				assert.LessOrEqual(t, time.Since(start), tc.maxDuration)
				assert.Contains(t, err.Error(), tc.text)
				if tc.expectedErr != nil {
					require.ErrorIs(t, err, tc.expectedErr)
				}
				assert.Equal(t, errors.Is(tc.expectedErr, context.DeadlineExceeded), pollErr.Timeout())
				assert.NotContains(t, server.listRequests()[1:], "POST /v1/jobs")
			})
		})
	}
}

func TestPollEndsImmediatelyWhenCanceled(t *testing.T) {
	for name, rule := range map[string]chaos.Rule{"in a wait": {}, "in a poll": chaos.Hang().Method("GET")} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ctx, cancel := context.WithCancel(t.Context())
				time.AfterFunc(30*time.Second, cancel)
				start := time.Now()
				_, err := roundtripper.Poll(newPollServer(pollAccepted).newClient(t, rule), newSubmitWithSecrets(t).WithContext(ctx), roundtripper.PollOptions{})
				require.ErrorIs(t, requirePollError(t, err), context.Canceled)
				assert.Equal(t, 30*time.Second, time.Since(start))
			})
		})
	}
}

func TestPollDoesNotRepeatAFailedSubmit(t *testing.T) {
	for name, tc := range map[string]struct {
		respond          http.HandlerFunc
		rule             chaos.Rule
		text             string
		isOutcomeUnknown bool
	}{
		"a lost response":    {pollAccepted, chaos.LoseReply(), "EOF", true},
		"a 500":              {newResponder(500, ""), chaos.Pass(), "status 500", true},
		"a 400":              {newResponder(400, ""), chaos.Pass(), "status 400", false},
		"a 202 with no URL":  {pollPending, chaos.Pass(), "neither Location nor", true},
		"a truncated result": {pollDone, chaos.Download.Cut(2), "unexpected EOF", true},
	} {
		t.Run(name, func(t *testing.T) {
			server := newPollServer(tc.respond)
			_, err := roundtripper.Poll(server.newClient(t, tc.rule), newSubmitWithSecrets(t), roundtripper.PollOptions{})
			require.ErrorContains(t, err, tc.text)
			assert.NotContains(t, err.Error(), "SECRET")
			assert.Equal(t, tc.isOutcomeUnknown, roundtripper.OutcomeUnknown(nil, err))
			assert.Equal(t, []string{"POST /v1/jobs"}, server.listRequests())
		})
	}
}

func TestPollPacesAndReports(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		working := newResponder(200, `{"Percent":40}`)
		server := newPollServer(
			newResponder(202, `{}`, "Location", "jobs/1", "Retry-After", "20"), working, working, working, working,
			newResponder(503, "", "Retry-After", "100"), newResponder(200, `{"Wait":60000000000}`), newResponder(200, `{"Done":true}`),
		)
		var reports []roundtripper.PollProgress
		resp, err := roundtripper.Poll(server.newClient(t), newSubmitWithSecrets(t), roundtripper.PollOptions{
			MaxInterval: 8 * time.Second, State: parseJobState,
			Progress: func(p roundtripper.PollProgress) { reports = append(reports, p) },
		})
		readPollResult(t, resp, err)

		seconds := [][2]float64{{20, 25}, {1, 3}, {2, 6}, {4, 8}, {4, 8}, {100, 125}, {60, 75}}
		require.Len(t, reports, len(seconds))
		for i, expected := range seconds {
			interval := server.times[i+1].Sub(server.times[i])
			assert.GreaterOrEqual(t, interval.Seconds(), expected[0], "poll %d", i+1)
			assert.LessOrEqual(t, interval.Seconds(), expected[1], "poll %d", i+1)
			assert.Equal(t, interval, reports[i].Wait)
			assert.Equal(t, i, reports[i].Polls)
			assert.Equal(t, i == 5, reports[i].Err != nil)
			assert.Equal(t, "https://api.test/v1/jobs/1", reports[i].Job.URL)
		}
		assert.NotEqual(t, reports[3].Wait, reports[4].Wait, "jitter")
		assert.InDelta(t, 40, reports[1].State.Percent, 0)
	})
}

func TestPollNamesInvalidOptionsAndSendsNothing(t *testing.T) {
	server := newPollServer(pollDone)
	_, err := roundtripper.Poll(server.newClient(t), newSubmitWithSecrets(t), roundtripper.PollOptions{Timeout: policies.Off, MaxPolls: -2, EachPoll: 30})
	require.ErrorIs(t, err, policies.ErrNotSent)
	require.ErrorContains(t, err, "PollOptions.Timeout")
	require.ErrorContains(t, err, "PollOptions.MaxPolls")
	require.ErrorContains(t, err, "PollOptions.EachPoll is 30ns; it needs a unit")

	_, err = roundtripper.ContinuePoll(server.newClient(t), newSubmitWithSecrets(t), roundtripper.Job{}, roundtripper.PollOptions{})
	require.ErrorContains(t, requirePollError(t, err), "Job.URL")
	assert.Empty(t, server.listRequests())
}

func copyJobThroughJSON(t *testing.T, job roundtripper.Job) (stored roundtripper.Job) {
	text, err := json.Marshal(job)
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &stored))
	return stored
}

func TestContinuePollFinishesAStoredJob(t *testing.T) {
	for name, tc := range map[string]struct {
		accepted http.HandlerFunc
		state    func(*http.Response, []byte) (roundtripper.JobState, error)
	}{
		"from its state":  {accepted: pollAccepted},
		"from its result": {newResponder(200, `{"Done":true,"URL":"jobs/1"}`), parseJobState},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				server := newPollServer(tc.accepted, newResponder(503, "", "Retry-After", "7"), pollDone)
				opts := roundtripper.PollOptions{MaxPolls: 1, State: tc.state}
				_, err := roundtripper.Poll(server.newClient(t), newSubmitWithSecrets(t), opts)
				pollErr := requirePollError(t, err)
				assert.Equal(t, 7*time.Second, pollErr.RetryAfter)

				resp, err := roundtripper.ContinuePoll(server.newClient(t), newSubmitWithSecrets(t), copyJobThroughJSON(t, pollErr.Job), opts)
				assert.Equal(t, "result", readPollResult(t, resp, err))
				assert.Equal(t, []string{"POST /v1/jobs", "GET /v1/jobs/1", "GET /v1/jobs/1"}, server.listRequests())
				last := server.requests[2].Header
				assert.Equal(t, "SECRET", last.Get("X-Api-Key"))
				assert.Equal(t, server.requests[0].Header["Authorization"], last["Authorization"])
				assert.Empty(t, last.Get("Content-Type"))
			})
		})
	}
}
