package roundtripper_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

type route = roundtripper.Route

var noRetryConfig = policies.Config{Retry: policies.Retry{Disabled: true}}

func respondLocally(*http.Request) (*http.Response, error) {
	return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader("local"))}, nil
}

func rewriteNothing(_, _ *http.Request) error { return nil }

func TestRouteEligibilityByFaultAndRequestKind(t *testing.T) {
	const keyed, plain, declared, put = "keyed", "plain", "declared", "put"
	all, repeatable := []string{keyed, plain, declared, put}, []string{declared, put}
	for _, tc := range []struct {
		name          string
		fault         chaos.Rule
		route         route
		expectedKinds []string
	}{
		{"never connected", chaos.Refuse(), route{URL: backupURL}, all},
		{"bad certificate", chaos.BadCertificate(), route{URL: backupURL}, all},
		{"429", chaos.Status(429), route{URL: backupURL}, all},
		{"404", chaos.Status(404), route{URL: backupURL}, nil},
		{"500", chaos.Status(500), route{URL: backupURL}, repeatable},
		{"lost response", chaos.LoseReply(), route{URL: backupURL}, repeatable},
		{"Route.After expires", chaos.All(chaos.LoseReply(), chaos.Latency(20*time.Second)), route{URL: backupURL, After: time.Second}, repeatable},
		{"Route.After expires during the dial", chaos.DialTimeout(chaos.Forever), route{URL: backupURL, After: time.Second}, all},
		{"mirror", chaos.LoseReply(), route{URL: backupURL, Mirror: true}, repeatable},
		{"same origin", chaos.LoseReply(), route{URL: apiURL + "/v2"}, append(repeatable, keyed)},
		{"same origin, rewritten", chaos.LoseReply(), route{URL: apiURL + "/v2", Rewrite: rewriteNothing}, repeatable},
		{"duplicates accepted", chaos.LoseReply(), route{URL: backupURL, AcceptDuplicates: true}, all},
		{"local", chaos.LoseReply(), route{Respond: respondLocally}, all},
	} {
		runInBubble(t, tc.name, func(t *testing.T) {
			server := newChaosTransport(tc.fault.Path("/v1"))
			for _, rt := range []http.RoundTripper{
				newStack(t, server, policies.Config{}, roundtripper.WithFallback(apiURL+"/v1", tc.route)),
				roundtripper.Chain(server, roundtripper.Fallback(apiURL+"/v1", tc.route)),
				roundtripper.Chain(server, roundtripper.Fallback(apiURL+"/v1", tc.route), thirdPartyLayer, roundtripper.Retry(policies.Retry{})),
			} {
				var reached []string
				for kind, req := range map[string]*http.Request{
					keyed:    newPOST(t.Context(), apiURL+"/v1", "Idempotency-Key", "k"),
					plain:    newPOST(t.Context(), apiURL+"/v1"),
					declared: newPOST(roundtripper.WithIdempotent(t.Context()), apiURL+"/v1"),
					put:      newUpload(t.Context(), "PUT", apiURL+"/v1", 10),
				} {
					if r := sendRequest(rt, req); r.status == http.StatusOK {
						assert.Equal(t, 1, r.getReport().Route)
						if tc.route.After > 0 {
							assert.Equal(t, tc.route.After, r.duration)
						}
						reached = append(reached, kind)
					}
				}
				assert.ElementsMatch(t, tc.expectedKinds, reached)
			}
		})
	}
}

func TestGeneratedKeyDoesNotMakeAnotherProviderRepeatable(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		var keys atomic.Int32
		s := p.StartServer(t, func(_ int, _ http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Idempotency-Key") != "" {
				keys.Add(1)
			}
			if r.Method == http.MethodPost {
				wiretest.DrainBody(r)
				wiretest.AbortResponse()
			}
		})
		cfg := newFastConfig()
		cfg.Retry.IdempotencyHeaders = map[string]string{apiURL: "Idempotency-Key"}
		rt := newStack(t, chaos.New(s.Base, chaos.Refuse().Host("api.test")), cfg, roundtripper.WithFallback(apiURL, route{URL: s.URL}))
		for _, req := range []*http.Request{newPOST(t.Context(), apiURL), newRequest(t.Context(), "POST", apiURL, nil)} {
			sendGET(t.Context(), rt, s.URL).requireOK(t, "") // net/http replays only on a reused connection
			assertOutcomeUnknown(t, sendRequest(rt, req).err)
		}
		assert.Equal(t, 4, s.RequestCount())
		assert.EqualValues(t, 2, keys.Load(), "the key is still sent")
	})
}

func TestKeyDoesNotCoverProcessingAtAnotherOrigin(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var info roundtripper.CallInfo
		server := newChaosTransport(chaos.Sequence(chaos.Status(429, chaos.RetryAfter(time.Hour)), chaos.LoseReply()))
		cfg := noRetryConfig
		cfg.Retry.IdempotencyHeaders = map[string]string{apiURL: "Dedupe"}
		r := sendRequest(newStack(t, server, cfg, roundtripper.WithFallback(apiURL, route{URL: backupURL}, route{URL: apiURL + "/v2"},
			route{Respond: func(req *http.Request) (*http.Response, error) {
				info = roundtripper.CallInfoFrom(req.Context())
				assert.NotEmpty(t, req.Header.Get("Dedupe"))
				return respondLocally(req)
			}})), newPOST(t.Context(), apiURL))
		r.requireOK(t, "local")
		assert.Equal(t, roundtripper.Report{Attempts: 2, Route: 3}, r.getReport())
		assert.Equal(t, roundtripper.CallInfo{Attempt: 1, ResendCount: 2, Route: 3, KeyHeader: "Dedupe", OutcomeUnknown: true, KeySpent: true, RetryAfter: time.Hour}, info)
		assert.True(t, r.isOutcomeUnknown())
	})
}

func TestKeyedPOSTIsProcessedOnceUnderAnOuterRetry(t *testing.T) {
	for name, faults := range map[string][]chaos.Rule{
		"the mirror's response was truncated": {chaos.Refuse(), chaos.Download.Cut(1)},
		"the primary processed it":            {chaos.LoseReply(), chaos.Refuse(), chaos.Refuse(), chaos.Refuse(), chaos.Refuse(), chaos.Refuse()},
		"the mirror processed it":             {chaos.Refuse(), chaos.LoseReply()},
		"the mirror returned 500":             {chaos.Refuse(), chaos.Status(500)},
	} {
		runInBubble(t, name, func(t *testing.T) {
			server := newChaosTransport(chaos.Sequence(faults...))
			rt := roundtripper.Chain(server, roundtripper.Retry(policies.Retry{}), thirdPartyLayer, roundtripper.ReadWhole(10),
				roundtripper.Fallback(apiURL, route{URL: backupURL, Mirror: true}))
			assert.True(t, sendRequest(rt, newPOST(t.Context(), apiURL, "Idempotency-Key", "k")).isOutcomeUnknown())
			assert.Equal(t, len(faults), countRequests(server))
		})
	}
}

func TestResultOfAPOSTIsNotFetchedFromABackup(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newChaosTransport(chaos.Sequence(chaos.Status(303, chaos.Header("Location", "/jobs/1")), chaos.Status(503)))
		assert.Equal(t, 503, sendRequest(newStack(t, server, noRetryConfig, roundtripper.WithFallback(apiURL, route{URL: backupURL})), newPOST(t.Context(), apiURL)).status)
	})
}

func TestRoutesAreNeverActiveConcurrently(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, isHTTP2 bool) {
		primaryCanceled := make(chan struct{}, 1)
		s := newMemoryServer(t, isHTTP2, func(_ int32, w http.ResponseWriter, r *http.Request) {
			switch r.URL.Path {
			case "/backup/hang", "/backup/endless":
				// This deadlocks if the primary's request is canceled only after the backup responds.
				<-primaryCanceled
				return
			case "/primary/endless":
				w.WriteHeader(http.StatusServiceUnavailable)
				wiretest.WriteAndFlush(w, strings.Repeat("x", 100_000))
			}
			wiretest.BlockUntilCanceled(r)
			primaryCanceled <- struct{}{}
		})
		var active atomic.Pointer[context.Context]
		base := transportFunc(func(req *http.Request) (*http.Response, error) {
			ctx := req.Context()
			if previous := active.Swap(&ctx); previous != nil {
				assert.Error(t, (*previous).Err(), "the previous route's context is still active")
			}
			return s.base.RoundTrip(req)
		})
		rt := newStack(t, base, noRetryConfig, roundtripper.WithFallback(apiURL+"/primary", route{URL: apiURL + "/backup", After: time.Second}))
		sendGET(t.Context(), rt, apiURL+"/primary/hang").requireOK(t, "")
		sendGET(t.Context(), rt, apiURL+"/primary/endless").requireOK(t, "")
	})
}

func TestFallbackTiming(t *testing.T) {
	for _, tc := range []struct {
		name     string
		cfg      policies.Config
		rule     chaos.Rule
		after    time.Duration
		duration time.Duration
		route    int
	}{
		{"After cancels a hung attempt", policies.Config{}, chaos.Hang(), time.Second, time.Second, 1},
		{"After skips a longer Retry-After", policies.Config{}, chaos.Status(503, chaos.RetryAfter(5*time.Second)), time.Second, 0, 1},
		{"After does not apply to the body", policies.Config{}, chaos.Download.Stall(1, 5*time.Second), time.Second, 5 * time.Second, 0},
	} {
		runInBubble(t, tc.name, func(t *testing.T) {
			r := sendGET(t.Context(), newStack(t, newChaosTransport(tc.rule.Host("api.test")), tc.cfg, roundtripper.WithFallback(apiURL, route{URL: backupURL, After: tc.after})), apiURL)
			r.requireOK(t, "ok")
			assert.Equal(t, tc.duration, r.duration)
			assert.Equal(t, tc.route, r.getReport().Route)
		})
	}
	runInBubble(t, "an open breaker skips Grace while a route remains", func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Status(500).Host("api.test")), newBreakerConfig(policies.Breaker{Failures: 1, Key: func(req *http.Request) string { return req.URL.Host }}), roundtripper.WithFallback(apiURL, route{URL: backupURL}))
		sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
		r := sendRequest(rt, newPOST(t.Context(), apiURL))
		r.requireOK(t, "ok")
		assert.Zero(t, r.duration)
	})
	runInBubble(t, "Total covers all routes", func(t *testing.T) {
		r := sendGET(t.Context(), newStack(t, newChaosTransport(chaos.Hang()), newTimeoutConfig(policies.Timeouts{Total: 40 * time.Second}), roundtripper.WithFallback(apiURL, route{URL: backupURL})), apiURL)
		requireTimeout(t, r.err, policies.ErrTotalTimeout)
		assert.Equal(t, 40*time.Second, r.duration)
	})
	runInBubble(t, "a route's own transport cannot hang", func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Refuse()), noRetryConfig, roundtripper.WithFallback(apiURL, route{URL: backupURL, Transport: newChaosTransport(chaos.Hang())}))
		requireTimeout(t, sendGET(t.Context(), rt, apiURL).err, policies.ErrAttemptTimeout)
	})
	runInBubble(t, "a canceled call takes no route", func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Hang()), noRetryConfig, roundtripper.WithFallback(apiURL, route{Respond: respondLocally}))
		require.ErrorIs(t, sendGET(newCancelingContext(t, time.Second), rt, apiURL).err, context.Canceled)
	})
}

func TestResultWhenAllRoutesFail(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		errRoute := errors.New("broken")
		sendCall := func(first, second chaos.Rule, r route) callResult {
			return sendGET(t.Context(), newStack(t, newChaosTransport(chaos.Sequence(first, second)), noRetryConfig, roundtripper.WithFallback(apiURL, r)), apiURL)
		}
		busy := chaos.Status(503, chaos.Body("busy"))

		r := sendCall(busy, chaos.Refuse(), route{URL: backupURL})
		assert.Equal(t, "busy", r.body)
		assert.Zero(t, r.getReport().Route)
		assert.Equal(t, "later", sendCall(busy, chaos.Status(502, chaos.Body("later")), route{URL: backupURL}).body)
		assert.Equal(t, "busy", sendCall(busy, chaos.Pass(), route{URL: backupURL, Rewrite: func(_, _ *http.Request) error { return errRoute }}).body)
		assert.Equal(t, "busy", sendCall(busy, chaos.Pass(), route{Respond: func(*http.Request) (*http.Response, error) { return nil, errRoute }}).body)

		r = sendCall(chaos.Hang(), chaos.Refuse(), route{URL: backupURL + "?secret"})
		requireTimeout(t, r.err, policies.ErrAttemptTimeout)
		assertOutcomeUnknown(t, r.err)
		assert.Regexp(t, `primary: timed out .*; route 1: https://backup.test: dial .*refused`, r.err)
		assertNotSent(t, sendCall(chaos.Refuse(), chaos.DNSFailure(), route{URL: backupURL}).err)

		r = sendCall(chaos.Refuse(), chaos.Pass(), route{URL: backupURL, Adapt: func(*http.Response) (*http.Response, error) { return nil, errRoute }})
		require.ErrorIs(t, r.err, errRoute)
		assertOutcomeUnknown(t, r.err)
	})
}

func TestUntracedRouteOverridesNotSentOfAnOuterLayer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		silent := transportFunc(func(req *http.Request) (*http.Response, error) {
			<-req.Context().Done()
			return nil, req.Context().Err()
		})
		rt := roundtripper.Chain(newChaosTransport(chaos.Refuse()),
			roundtripper.AttemptTimeout(policies.Timeouts{}), roundtripper.Fallback(apiURL, route{URL: backupURL, Transport: silent}))
		assertOutcomeUnknown(t, sendRequest(rt, newPOST(t.Context(), apiURL)).err)
	})
}
