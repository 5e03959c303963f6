package outbox_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/outbox"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestBacklogIsDeliveredAfterAuthenticationOutage(t *testing.T) {
	for name, tc := range map[string]struct{ status, maxDeadCount int }{"401": {401, 0}, "407": {407, 0}, "403": {403, 9}} {
		t.Run(name, func(t *testing.T) {
			forEachProtocol(t, func(t *testing.T, serve func(http.HandlerFunc) http.RoundTripper) {
				recoveryTime := time.Now().Add(10 * time.Second)
				r := newTestOutbox(t, outbox.Config{Transport: serve(func(w http.ResponseWriter, _ *http.Request) {
					if time.Now().Before(recoveryTime) {
						w.WriteHeader(tc.status)
					}
				})})
				r.enqueueMany(50, http.MethodPost, "https://primary.test/jobs")
				r.runFor(time.Minute)
				deadCount := r.countEntries(outbox.Dead)
				assert.LessOrEqual(t, deadCount, tc.maxDeadCount)
				assert.Len(t, r.handled.snapshot(), 50-deadCount)
			})
		})
	}
}

// failToken behaves as oauth2.Transport does when its token source returns err.
func failToken(err error) transportFunc {
	return func(req *http.Request) (*http.Response, error) {
		req.Body.Close()
		return nil, err
	}
}

func TestBacklogIsDeliveredAfterTokenEndpointOutage(t *testing.T) {
	_, dialErr := (&http.Client{Transport: refuseConnection}).Post("http://token.test", "", nil)
	statusErr := errors.New("oauth2: cannot fetch token: 503 Service Unavailable")
	for name, tc := range map[string]struct {
		body string
		err  error
	}{
		"connection refused":          {"audio", dialErr},
		"connection lost":             {"audio", &url.Error{Op: "Post", URL: "http://token.test", Err: io.EOF}},
		"status 503":                  {"audio", statusErr},
		"custom token source":         {"audio", errors.New("the vault is sealed")},
		"no body, connection refused": {"", dialErr},
		"no body, status 503":         {"", statusErr},
	} {
		for stackName, hasStack := range map[string]bool{"plain transport": false, "standard stack": true} {
			runSynctest(t, name+"/"+stackName, func(t *testing.T) {
				var transport http.RoundTripper = failUntil(10*time.Second, failToken(tc.err))
				if hasStack {
					transport = must(roundtripper.New(transport, policies.Default()))
				}
				r := newTestOutbox(t, outbox.Config{Transport: transportFunc(func(req *http.Request) (*http.Response, error) {
					defer req.Body.Close()
					return transport.RoundTrip(req)
				})})
				for range 10 {
					r.enqueue(newPost(t, tc.body))
				}
				r.runFor(time.Minute)
				assert.Len(t, r.handled.snapshot(), 10)
				assert.NotEmpty(t, r.failures.snapshot())
			})
		}
	}
}

func TestTransportThatDropsTraceContextCausesNoResend(t *testing.T) {
	for name, tc := range map[string]struct {
		body   string
		header []string
	}{"body": {body: "audio"}, "no body": {}, "Expect": {"audio", []string{"Expect", "100-continue"}}} {
		t.Run(name, func(t *testing.T) {
			var received eventRecorder[string]
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
				received.add(req.Method) // processed on the headers alone
				if conn, _, err := http.NewResponseController(w).Hijack(); assert.NoError(t, err) {
					assert.NoError(t, conn.Close())
				}
			}))
			defer server.Close()
			base := &http.Transport{ExpectContinueTimeout: time.Minute}
			r := newTestOutbox(t, outbox.Config{BaseDelay: time.Millisecond, MaxAttempts: 2, Transport: transportFunc(func(req *http.Request) (*http.Response, error) {
				resp, err := base.RoundTrip(req.WithContext(context.Background()))
				if err != nil {
					return nil, errors.New("opaque error")
				}
				return resp, nil
			})})
			id := r.enqueue(newRequest(t, http.MethodPost, server.URL, strings.NewReader(tc.body), tc.header...))
			r.drain()
			assert.Equal(t, outbox.Parked, r.getEntry(id).State)
			assert.Len(t, received.snapshot(), 1)
		})
	}
}

func TestBodyOfUnsentRequestCannotBeReadLater(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var requests eventRecorder[*http.Request]
		r := newTestOutbox(t, outbox.Config{Transport: transportFunc(func(req *http.Request) (*http.Response, error) {
			requests.add(req)
			return failToken(errors.New("no token"))(req)
		})})
		id := r.enqueue(newPost(t, "audio"))
		r.runFor(0)
		require.False(t, r.getEntry(id).OutcomeUnknown)

		body := must(requests.snapshot()[0].GetBody())
		defer body.Close()
		_, err := io.ReadAll(body)
		assert.Error(t, err)
	})
}
