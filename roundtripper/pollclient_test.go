package roundtripper_test

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"net/http/cookiejar"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

var (
	fastPollOptions   = roundtripper.PollOptions{Interval: time.Millisecond, MaxInterval: time.Millisecond, MaxPolls: 5}
	pollNoRetryConfig = policies.Config{Retry: policies.Retry{Disabled: true}}
)

// startPollServer serves on loopback, where servers differ only by port, so http.Client itself would strip nothing.
func startPollServer(t *testing.T, s *pollServer) string {
	server := httptest.NewServer(s)
	t.Cleanup(server.Close)
	return server.URL
}

// newBearerTransport adds a token to every request, as oauth2's transport does.
func newBearerTransport(token string, next http.RoundTripper) http.RoundTripper {
	return transportFunc(func(req *http.Request) (*http.Response, error) {
		req = req.Clone(req.Context())
		req.Header.Set("Authorization", token)
		return next.RoundTrip(req)
	})
}

func wrapWithoutRetry(t *testing.T, base http.RoundTripper, opts ...roundtripper.Option) *http.Client {
	client, err := roundtripper.Wrap(&http.Client{Transport: base}, pollNoRetryConfig, opts...)
	require.NoError(t, err)
	return client
}

func TestPollSendsNoCredentialsToAnotherOrigin(t *testing.T) {
	redirections := map[string]func(other string) []http.HandlerFunc{
		"job": func(other string) []http.HandlerFunc {
			return []http.HandlerFunc{newResponder(202, "", "Location", other)}
		},
		"redirected poll": func(other string) []http.HandlerFunc {
			return []http.HandlerFunc{pollAccepted, newResponder(303, "", "Location", other)}
		},
		"redirected submit": func(other string) []http.HandlerFunc {
			return []http.HandlerFunc{newResponder(307, "", "Location", other)}
		},
	}
	base := http.DefaultTransport
	bearer := newBearerTransport("SECRET", base)
	signing := roundtripper.WithCallLayers(func(next http.RoundTripper) http.RoundTripper { return newBearerTransport("SECRET", next) })
	certificateTransport := &http.Transport{TLSClientConfig: &tls.Config{Certificates: make([]tls.Certificate, 1)}}
	for name, tc := range map[string]struct {
		client       *http.Client
		otherOrigins http.RoundTripper
		isRejected   bool
	}{
		"nil client":                    {},
		"wrapped":                       {client: wrapWithoutRetry(t, nil)},
		"a layer that signs":            {client: wrapWithoutRetry(t, nil, signing)},
		"a base that signs":             {client: wrapWithoutRetry(t, bearer), isRejected: true},
		"a transport that signs":        {client: &http.Client{Transport: bearer}, isRejected: true},
		"a client certificate":          {client: wrapWithoutRetry(t, certificateTransport), isRejected: true},
		"a transport for other origins": {client: wrapWithoutRetry(t, bearer), otherOrigins: base},
	} {
		for kind, responses := range redirections {
			t.Run(name+"/"+kind, func(t *testing.T) {
				other := newPollServer(pollDone)
				primaryURL := startPollServer(t, newPollServer(responses(startPollServer(t, other))...))
				submit, opts := newSubmit(t.Context(), t, primaryURL+"/v1/jobs?key=SECRET"), fastPollOptions
				submit.Header.Set("Authorization", "SECRET")
				submit.Header.Set("Cookie", "session=SECRET")
				opts.OtherOrigins = tc.otherOrigins

				resp, err := roundtripper.Poll(tc.client, submit, opts)
				if tc.isRejected {
					require.ErrorContains(t, err, "PollOptions.OtherOrigins")
					assert.Empty(t, other.listRequests())
					return
				}
				assert.Equal(t, "result", readPollResult(t, resp, err))
				require.Len(t, other.listRequests(), 1)
				assert.NotContains(t, fmt.Sprint(other.requests[0].Header, other.requests[0].URL), "SECRET")
			})
		}
	}
}

func TestPollKeepsCredentialsOverHTTP2(t *testing.T) {
	script := newPollServer(pollAccepted, pollPending, pollDone)
	server := httptest.NewUnstartedServer(script)
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()

	client := wrapWithoutRetry(t, newBearerTransport("token", server.Client().Transport))
	resp, err := roundtripper.Poll(client, newSubmit(t.Context(), t, server.URL+"/v1/jobs"), fastPollOptions)
	assert.Equal(t, "result", readPollResult(t, resp, err))
	require.Len(t, script.listRequests(), 3)
	for _, r := range script.requests {
		assert.Equal(t, "HTTP/2.0 token SECRET", r.Proto+" "+r.Header.Get("Authorization")+" "+r.Header.Get("X-Api-Key"))
		assert.Equal(t, script.requests[0].RemoteAddr, r.RemoteAddr, "one connection")
	}
}

func TestPollNeverFallsBack(t *testing.T) {
	primary, backup := newPollServer(pollAccepted, newResponder(503, ""), pollDone), newPollServer(newResponder(200, "another job"))
	primaryURL := startPollServer(t, primary)
	client := wrapWithoutRetry(t, nil, roundtripper.WithFallback(primaryURL, roundtripper.Route{URL: startPollServer(t, backup)}))

	resp, err := roundtripper.Poll(client, newSubmit(t.Context(), t, primaryURL+"/v1/jobs"), fastPollOptions)
	assert.Equal(t, "result", readPollResult(t, resp, err))
	assert.Empty(t, backup.listRequests())
}

func TestPollUsesTheRouteThatHasTheJob(t *testing.T) {
	base := http.DefaultTransport
	rewrite := func(out, _ *http.Request) error { out.Header.Set("Authorization", "backup"); return nil }
	for name, tc := range map[string]struct {
		client        func(t *testing.T, primaryURL, backup string) *http.Client
		isRouteHidden bool // from a job that was stored
	}{
		"Rewrite": {client: func(t *testing.T, primaryURL, backup string) *http.Client {
			return wrapWithoutRetry(t, nil, roundtripper.WithFallback(primaryURL, roundtripper.Route{URL: backup, Rewrite: rewrite}))
		}},
		"a transport each": {client: func(t *testing.T, primaryURL, backup string) *http.Client {
			route := roundtripper.Route{URL: backup, Transport: newBearerTransport("backup", base)}
			return wrapWithoutRetry(t, newBearerTransport("SECRET", base), roundtripper.WithFallback(primaryURL, route))
		}},
		"under a transport that signs": {isRouteHidden: true, client: func(_ *testing.T, primaryURL, backup string) *http.Client {
			chain := roundtripper.Chain(nil, roundtripper.Fallback(primaryURL, roundtripper.Route{URL: backup, Rewrite: rewrite}))
			return &http.Client{Transport: newBearerTransport("SECRET", chain)}
		}},
	} {
		t.Run(name, func(t *testing.T) {
			primary := newPollServer(newResponder(429, "", "Retry-After", "1"))
			backup := newPollServer(pollAccepted, newResponder(502, ""), newResponder(307, "", "Location", "2"), pollDone)
			primaryURL, opts := startPollServer(t, primary), fastPollOptions
			client := tc.client(t, primaryURL, startPollServer(t, backup))
			submit := func() *http.Request { return newSubmit(t.Context(), t, primaryURL+"/v1/jobs") }

			opts.MaxPolls = 1
			_, err := roundtripper.Poll(client, submit(), opts)
			job := requirePollError(t, err).Job
			assert.Equal(t, 1, job.Route)

			resp, err := roundtripper.ContinuePoll(client, submit(), job, opts)
			assert.Equal(t, "result", readPollResult(t, resp, err))
			assert.Equal(t, 1, roundtripper.ReportOf(resp, nil).Route)

			resp, err = roundtripper.ContinuePoll(client, submit(), copyJobThroughJSON(t, job), opts)
			if tc.isRouteHidden {
				require.ErrorContains(t, err, "route 1 has the job")
			} else {
				assert.Equal(t, "result", readPollResult(t, resp, err))
			}

			_, err = roundtripper.ContinuePoll(&http.Client{Transport: newBearerTransport("SECRET", base)}, submit(), job, opts)
			require.ErrorContains(t, err, "route 1 has the job")

			assert.Len(t, primary.listRequests(), 1)
			for _, r := range backup.requests {
				assert.Equal(t, "backup", r.Header.Get("Authorization"))
				assert.NotContains(t, fmt.Sprint(r.Header["X-Api-Key"], r.Header["Referer"]), "SECRET")
			}
		})
	}
}

func TestPollThroughTheStack(t *testing.T) {
	accepted := chaos.Status(202, chaos.Header("Location", "/job"), chaos.Header("Set-Cookie", "session=new"), chaos.Body("queued"))
	poll := func(t *testing.T, client *http.Client) string {
		resp, err := roundtripper.Poll(client, newPOST(t.Context(), apiURL), roundtripper.PollOptions{})
		return readPollResult(t, resp, err)
	}

	runInBubble(t, "no poll comes before Retry-After", func(t *testing.T) {
		throttled := chaos.Status(429, chaos.RetryAfter(45*time.Second))
		server := newChaosTransport(chaos.Sequence(accepted, throttled, throttled, throttled, throttled))
		var last time.Time
		poll(t, &http.Client{Transport: newStack(t, transportFunc(func(req *http.Request) (*http.Response, error) {
			if req.Method == http.MethodGet {
				assert.GreaterOrEqual(t, time.Since(last), 45*time.Second)
				last = time.Now()
			}
			return server.RoundTrip(req)
		}), policies.Config{})})
	})
	runInBubble(t, "a cookie that the submit replaced is not sent", func(t *testing.T) {
		var sent requestRecorder
		client := wrapWithoutRetry(t, sent.wrap(newChaosTransport(accepted.First(1))))
		client.Jar, _ = cookiejar.New(nil)
		client.Jar.SetCookies(newPOST(t.Context(), apiURL).URL, []*http.Cookie{{Name: "session", Value: "old"}})
		poll(t, client)
		assert.Equal(t, []string{"session=old", "session=new"}, sent.getHeaderValues("Cookie"))
	})
	runInBubble(t, "ReadWhole does not lose the job with a truncated 202", func(t *testing.T) {
		server := chaos.New(newChaosTransport(accepted.First(1)), chaos.Download.Cut(2).First(1))
		assert.Equal(t, "ok", poll(t, wrapWithoutRetry(t, server, roundtripper.WithAttemptLayers(roundtripper.ReadWhole(100)))))
	})
}
