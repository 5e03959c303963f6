package roundtripper_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestReconcile(t *testing.T) {
	returnFound := func(context.Context, *http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader("job"))}, nil
	}
	newFailingCheck := func(err error) func(context.Context, *http.Request) (*http.Response, error) {
		return func(context.Context, *http.Request) (*http.Response, error) { return nil, err }
	}
	blockUntilCanceled := func(ctx context.Context, _ *http.Request) (*http.Response, error) {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	for _, tc := range []struct {
		name        string
		check       func(context.Context, *http.Request) (*http.Response, error)
		body        string
		submitCount int
	}{
		{"found", returnFound, "job", 1},
		{"absent", newFailingCheck(policies.ErrAbsent), "ok", 2},
		{"the check fails", newFailingCheck(errors.New("down")), "", 1},
		{"the check itself was not sent", newFailingCheck(&policies.Error{Origin: apiURL, NotSent: true, Err: io.EOF}), "", 1},
		{"no response", newFailingCheck(nil), "", 1},
		{"the check hangs", blockUntilCanceled, "", 1},
	} {
		runInBubble(t, tc.name, func(t *testing.T) {
			for _, fault := range []chaos.Rule{chaos.LoseReply(), chaos.Status(504)} {
				server := newChaosTransport(fault.First(1))
				r := sendRequest(newStack(t, server, policies.Config{Retry: policies.Retry{Reconcile: tc.check}}), newPOST(t.Context(), apiURL))
				assert.Equal(t, tc.submitCount, countRequests(server))
				assert.Equal(t, tc.submitCount, r.getReport().Attempts)
				assert.Equal(t, tc.body == "", r.isOutcomeUnknown())
				if tc.body == "" {
					assert.Equal(t, policies.ReconcileFailed, r.getReport().Declined)
				} else {
					r.requireOK(t, tc.body)
				}
			}
		})
	}

	runInBubble(t, "absent after the last attempt permits the fallback", func(t *testing.T) {
		cfg := policies.Config{Retry: policies.Retry{MaxAttempts: 1, Reconcile: newFailingCheck(policies.ErrAbsent)}}
		server := newChaosTransport(chaos.Hang().Host("api.test"))
		assertNotSent(t, sendRequest(newStack(t, server, cfg), newPOST(t.Context(), apiURL)).err)
		rt := newStack(t, server, cfg, roundtripper.WithFallback(apiURL, roundtripper.Route{URL: backupURL, After: time.Second}))
		sendRequest(rt, newPOST(t.Context(), apiURL)).requireOK(t, "ok")
	})

	runInBubble(t, "the check may POST through the same stack", func(t *testing.T) {
		var rt http.RoundTripper
		checkCount := 0
		rt = newStack(t, newChaosTransport(chaos.Status(500, chaos.Body("oops"))), policies.Config{
			Bulkhead: policies.Bulkhead{MaxConcurrent: 1, MaxQueue: policies.Off},
			Retry: policies.Retry{Reconcile: func(ctx context.Context, sent *http.Request) (*http.Response, error) {
				checkCount++
				assert.NotEmpty(t, sent.Header.Get("X-Request-Id"))
				assert.Equal(t, 500, sendRequest(rt, newPOST(ctx, apiURL+"/search")).status)
				return nil, errors.New("cannot tell")
			}},
		}, roundtripper.WithCallLayers(roundtripper.RequestID("")))
		assert.Equal(t, "oops", sendRequest(rt, newPOST(t.Context(), apiURL)).body)
		assert.Equal(t, 1, checkCount)
	})
}

func TestReconcileQueriesOnlyTheServerThatMayHaveProcessedTheRequest(t *testing.T) {
	fallback := roundtripper.WithFallback(apiURL, route{URL: backupURL})
	absent := policies.Config{Retry: policies.Retry{Reconcile: func(context.Context, *http.Request) (*http.Response, error) {
		return nil, policies.ErrAbsent
	}}}
	newFailingTransport := func() *chaos.Transport {
		return newChaosTransport(chaos.Refuse().Host("api.test"), chaos.LoseReply().Host("backup.test").First(1))
	}

	runInBubble(t, "the check does not fall back", func(t *testing.T) {
		var rt http.RoundTripper
		var sent requestRecorder
		rt = newStack(t, sent.wrap(newChaosTransport(chaos.LoseReply().Host("api.test"))), policies.Config{Retry: policies.Retry{
			Reconcile: func(ctx context.Context, _ *http.Request) (*http.Response, error) {
				return rt.RoundTrip(newRequest(ctx, "GET", apiURL+"/jobs/1", nil))
			},
		}}, fallback)
		assertOutcomeUnknown(t, sendRequest(rt, newPOST(t.Context(), apiURL)).err)
		for _, req := range sent.requests {
			assert.Equal(t, "api.test", req.URL.Host)
		}
	})
	runInBubble(t, "the primary's check does not apply to another provider", func(t *testing.T) {
		r := sendRequest(newStack(t, newFailingTransport(), absent, fallback), newPOST(t.Context(), apiURL))
		assertOutcomeUnknown(t, r.err)
		assert.Equal(t, policies.NotRepeatable, r.getReport().Declined)
	})
	runInBubble(t, "the backup's own check applies", func(t *testing.T) {
		cfg := policies.Config{Prefixes: map[string]policies.Config{backupURL: absent}}
		sendRequest(newStack(t, newFailingTransport(), cfg, fallback), newPOST(t.Context(), apiURL)).requireOK(t, "ok")
	})
	runInBubble(t, "it is called after a 5xx that is not retried", func(t *testing.T) {
		r := sendRequest(newStack(t, newChaosTransport(chaos.Status(524)), absent), newPOST(t.Context(), apiURL))
		assert.Equal(t, 524, r.status)
		assert.False(t, r.isOutcomeUnknown())
	})
}
