package roundtripper_test

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// pollServer sends its responses in order, repeating the last, and records the requests.
type pollServer struct {
	responses []http.HandlerFunc

	mu       sync.Mutex
	requests []*http.Request
	times    []time.Time
}

func newPollServer(responses ...http.HandlerFunc) *pollServer {
	return &pollServer{responses: responses}
}

func (s *pollServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	respond := s.responses[min(len(s.requests), len(s.responses)-1)]
	s.requests, s.times = append(s.requests, r.Clone(context.Background())), append(s.times, time.Now())
	s.mu.Unlock()
	respond(w, r)
}

func (s *pollServer) listRequests() (lines []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.requests {
		lines = append(lines, r.Method+" "+r.URL.Path)
	}
	return lines
}

// newClient has no layers, and fails the test if a response is left open.
func (s *pollServer) newClient(t *testing.T, rules ...chaos.Rule) *http.Client {
	base, openCount := chaos.New(chaos.Handler(s), rules...), new(atomic.Int32)
	t.Cleanup(func() { assert.Zero(t, openCount.Load(), "responses left open") })
	return &http.Client{Transport: transportFunc(func(req *http.Request) (*http.Response, error) {
		resp, err := base.RoundTrip(req)
		if err == nil {
			openCount.Add(1)
			resp.Body = closeTrackingBody{resp.Body, sync.OnceFunc(func() { openCount.Add(-1) })}
		}
		return resp, err
	})}
}

type closeTrackingBody struct {
	io.ReadCloser
	onClose func()
}

func (b closeTrackingBody) Close() error { b.onClose(); return b.ReadCloser.Close() }

// newResponder takes headers as alternating names and values.
func newResponder(status int, body string, headers ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for i := 0; i < len(headers); i += 2 {
			w.Header().Set(headers[i], headers[i+1])
		}
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

var (
	pollAccepted = newResponder(202, "", "Location", "jobs/1?token=SECRET")
	pollPending  = newResponder(202, "not yet")
	pollDone     = newResponder(200, "result")
)

func newSubmit(ctx context.Context, t *testing.T, url string) *http.Request {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, strings.NewReader("work"))
	require.NoError(t, err)
	req.Header.Set("X-Api-Key", "SECRET")
	req.Header.Set("Content-Type", "text/plain")
	return req
}

func newSubmitWithSecrets(t *testing.T) *http.Request {
	return newSubmit(t.Context(), t, "https://SECRET:SECRET@api.test/v1/jobs?key=SECRET")
}

func readPollResult(t *testing.T, resp *http.Response, err error) string {
	t.Helper()
	require.NoError(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return string(body)
}

// requirePollError checks what holds for every error after a job was accepted.
func requirePollError(t *testing.T, err error) *roundtripper.PollError {
	t.Helper()
	var pollErr *roundtripper.PollError
	require.ErrorAs(t, err, &pollErr)
	require.NotErrorIs(t, err, policies.ErrNotSent)
	assert.True(t, roundtripper.OutcomeUnknown(nil, err))
	assert.NotContains(t, err.Error(), "SECRET")
	return pollErr
}

func parseJobState(_ *http.Response, body []byte) (state roundtripper.JobState, err error) {
	err = json.Unmarshal(body, &state)
	return state, err
}
