package roundtripper_test

import (
	"context"
	"errors"
	"io"
	"net"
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

// retryBuilders builds a Retry layer in each supported composition.
var retryBuilders = map[string]func(*testing.T, http.RoundTripper, policies.Retry) http.RoundTripper{
	"stack": func(t *testing.T, base http.RoundTripper, p policies.Retry) http.RoundTripper {
		return newStack(t, base, policies.Config{Retry: p})
	},
	"standalone": func(_ *testing.T, base http.RoundTripper, p policies.Retry) http.RoundTripper {
		return roundtripper.Chain(base, roundtripper.Retry(p))
	},
	"among third-party layers": func(_ *testing.T, base http.RoundTripper, p policies.Retry) http.RoundTripper {
		return roundtripper.Chain(base, thirdPartyLayer, roundtripper.Retry(p), thirdPartyLayer, roundtripper.AttemptTimeout(policies.Timeouts{}), thirdPartyLayer)
	},
}

func TestRetryEligibilityByFaultAndRequestKind(t *testing.T) {
	faults := []struct {
		name                         string
		rule                         chaos.Rule
		isRepeatable, isUnrepeatable bool // whether such a request is retried
	}{
		{"refused", chaos.Refuse(), true, true},
		{"dns failure", chaos.DNSFailure(), true, true},
		{"handshake reset", chaos.ResetHandshake(), true, true},
		{"429", chaos.Status(429), true, true},
		{"503 with Retry-After", chaos.Status(503, chaos.RetryAfter(time.Second)), true, false},
		{"503 with a malformed Retry-After", chaos.Status(503, chaos.Header("Retry-After", "soon")), true, false},
		{"500 with Retry-After", chaos.Status(500, chaos.RetryAfter(time.Second)), true, false},
		{"408", chaos.Status(408), true, false},
		{"502", chaos.Status(502), true, false},
		{"503", chaos.Status(503), true, false},
		{"504", chaos.Status(504), true, false},
		{"lost response", chaos.LoseReply(), true, false},
		{"reset", chaos.Reset(), true, false},
		{"untraced error", chaos.Fail(errors.New("boom")), true, false},
		{"404", chaos.Status(404), false, false},
		{"409", chaos.Status(409), false, false},
		{"501", chaos.Status(501), false, false},
		{"no such host", chaos.NoSuchHost(), false, false},
		{"bad certificate", chaos.BadCertificate(), false, false},
	}
	kinds := []struct {
		name         string
		newRequest   func(context.Context) *http.Request
		isRepeatable bool
	}{
		{"GET", func(ctx context.Context) *http.Request { return newRequest(ctx, "GET", apiURL, nil) }, true},
		{"PUT", func(ctx context.Context) *http.Request { return newRequest(ctx, "PUT", apiURL, strings.NewReader("x")) }, true},
		{"QUERY", func(ctx context.Context) *http.Request {
			return newRequest(ctx, "QUERY", apiURL, strings.NewReader("x"))
		}, true},
		{"keyed", func(ctx context.Context) *http.Request { return newPOST(ctx, apiURL, "Idempotency-Key", "k") }, true},
		{"X-keyed", func(ctx context.Context) *http.Request { return newPOST(ctx, apiURL, "X-Idempotency-Key", "k") }, true},
		{"configured", func(ctx context.Context) *http.Request { return newPOST(ctx, apiURL+"/v1/jobs") }, true},
		{"declared", func(ctx context.Context) *http.Request { return newPOST(roundtripper.WithIdempotent(ctx), apiURL) }, true},
		{"POST", func(ctx context.Context) *http.Request { return newPOST(ctx, apiURL) }, false},
		{"bodiless PATCH", func(ctx context.Context) *http.Request { return newRequest(ctx, "PATCH", apiURL, nil) }, false},
		{"empty key", func(ctx context.Context) *http.Request { return newPOST(ctx, apiURL, "Idempotency-Key", " ") }, false},
		{"sibling of the prefix", func(ctx context.Context) *http.Request { return newPOST(ctx, apiURL+"/v10", "Dedupe", "k") }, false},
		{"dot segments leave the prefix", func(ctx context.Context) *http.Request { return newPOST(ctx, apiURL+"/v1/../v2") }, false},
	}
	for name, build := range retryBuilders {
		runInBubble(t, name, func(t *testing.T) {
			for _, fault := range faults {
				for _, kind := range kinds {
					server := newChaosTransport(fault.rule.First(1))
					sendRequest(build(t, server, policies.Retry{IdempotencyHeaders: map[string]string{apiURL + "/v1": "dedupe"}}), kind.newRequest(t.Context()))
					expected := kind.isRepeatable && fault.isRepeatable || fault.isUnrepeatable
					assert.Equal(t, expected, countRequests(server) == 2, "%s after %s", kind.name, fault.name)
				}
			}
		})
	}
}

func TestPOSTThatWasReadIsNotResent(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		for name, fail := range map[string]func(*http.Request){
			"hang": wiretest.BlockUntilCanceled,
			"drop": func(r *http.Request) { wiretest.DrainBody(r); wiretest.AbortResponse() },
		} {
			s := p.StartServer(t, func(_ int, _ http.ResponseWriter, r *http.Request) {
				if r.Method == http.MethodPost {
					fail(r)
				}
			})
			rt := newStack(t, s.Base, newFastConfig())
			sendGET(t.Context(), rt, s.URL).requireOK(t, "") // net/http replays only on a reused connection
			ctx := roundtripper.WithTimeouts(t.Context(), policies.Timeouts{Attempt: 300 * time.Millisecond})
			r := sendRequest(rt, newPOST(ctx, s.URL, "Idempotency-Key", ""))
			assertOutcomeUnknown(t, r.err)
			assert.Equal(t, roundtripper.Report{Attempts: 1, Declined: policies.NotRepeatable}, r.getReport(), name)
			assert.Eventually(t, func() bool { return s.RequestCount() == 2 }, 10*time.Second, time.Millisecond, name)
		}
	})
}

func TestPOSTIsRetriedWithTheSameBytes(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(n int, w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			assert.Equal(t, "payload", string(body))
			if key := r.Header.Get("Idempotency-Key"); n == 3 {
				assert.Equal(t, "k", key)
				w.WriteHeader(http.StatusBadGateway)
			} else {
				wiretest.WriteAndFlush(w, key)
			}
		})
		var dials atomic.Int32
		s.Base.DisableKeepAlives = true
		s.Base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
			if n := dials.Add(1); n == 1 || n == 3 {
				return nil, &net.OpError{Op: "dial", Net: network, Err: errors.New("connection refused")}
			}
			return new(net.Dialer).DialContext(ctx, network, addr)
		}
		rt := newStack(t, s.Base, newFastConfig())

		sendRequest(rt, newPOST(t.Context(), s.URL)).requireOK(t, "")
		unread := newNonReplayableBody("payload")
		sendRequest(rt, newRequest(t.Context(), http.MethodPost, s.URL, unread)).requireOK(t, "")
		assert.Eventually(t, func() bool { return unread.closeCount.Load() == 1 }, 10*time.Second, time.Millisecond)
		sendRequest(rt, newPOST(t.Context(), s.URL, "Idempotency-Key", "k")).requireOK(t, "k")
		assert.Equal(t, 4, s.RequestCount())
	})
}

func TestUnknownOutcomePersists(t *testing.T) {
	for name, build := range retryBuilders {
		runInBubble(t, name, func(t *testing.T) {
			sendCall := func(first, rest chaos.Rule) callResult {
				server := newChaosTransport(chaos.Sequence(first, rest, rest, rest, rest, rest))
				return sendRequest(build(t, server, policies.Retry{}), newPOST(t.Context(), apiURL, "Idempotency-Key", "k"))
			}
			r := sendCall(chaos.LoseReply(), chaos.Refuse())
			assertOutcomeUnknown(t, r.err)
			require.ErrorIs(t, r.err, io.EOF, "the last attempt that may have been sent")
			assert.Equal(t, 6, r.getReport().Attempts)

			assertNotSent(t, sendCall(chaos.Refuse(), chaos.Refuse()).err)
			assert.True(t, sendCall(chaos.LoseReply(), chaos.Status(429)).isOutcomeUnknown())
			assert.True(t, sendCall(chaos.Status(502), chaos.Status(400)).isOutcomeUnknown())
			assert.False(t, sendCall(chaos.Refuse(), chaos.Status(429)).isOutcomeUnknown())
			assert.False(t, sendCall(chaos.Status(429), chaos.Status(400)).isOutcomeUnknown())
			assert.False(t, sendCall(chaos.LoseReply(), chaos.Pass()).isOutcomeUnknown())
			assert.True(t, sendCall(chaos.Status(429), chaos.Status(500)).isOutcomeUnknown())
		})
	}
	assert.True(t, roundtripper.OutcomeUnknown(nil, errors.New("third-party error")))
	assert.True(t, roundtripper.OutcomeUnknown(&http.Response{StatusCode: http.StatusBadGateway}, nil))
}

func TestConflictAfterALostResponseIsRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newChaosTransport(chaos.Sequence(chaos.LoseReply(), chaos.Status(409), chaos.Status(409)))
		sendRequest(newStack(t, server, policies.Config{}), newPOST(t.Context(), apiURL, "Idempotency-Key", "k")).requireOK(t, "ok")

		server = newChaosTransport(chaos.Sequence(chaos.Status(429), chaos.Status(409)))
		assert.Equal(t, 409, sendRequest(newStack(t, server, policies.Config{}), newPOST(t.Context(), apiURL, "Idempotency-Key", "k")).status)
	})
}

func TestGeneratedKeyAndIDAreStableWithinACall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newChaosTransport(chaos.Sequence(
			chaos.Status(502), chaos.Status(307, chaos.Header("Location", "/v2")),
			chaos.Status(502), chaos.Status(308, chaos.Header("Location", backupURL)),
		))
		var sent requestRecorder
		cfg := policies.Config{Retry: policies.Retry{IdempotencyHeaders: map[string]string{apiURL + "/v1": "Dedupe"}}}
		rt := newStack(t, sent.wrap(server), cfg, roundtripper.WithCallLayers(roundtripper.RequestID("")))

		req := newPOST(t.Context(), apiURL+"/v1")
		sendRequest(rt, req).requireOK(t, "ok")
		sendRequest(rt, newPOST(t.Context(), apiURL+"/v1")).requireOK(t, "ok")
		sendRequest(rt, newPOST(t.Context(), apiURL+"/v1", "Dedupe", "explicit", "X-Request-Id", "explicit")).requireOK(t, "ok")
		sendGET(t.Context(), rt, apiURL+"/v1").requireOK(t, "ok")

		assert.Empty(t, req.Header, "the caller's request")
		keys, ids := sent.getHeaderValues("Dedupe"), sent.getHeaderValues("X-Request-Id")
		key, id := keys[0], ids[0]
		assert.Regexp(t, `^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`, key)
		assert.Equal(t, []string{key, key, key, key, "", keys[5], "explicit", ""}, keys)
		assert.Equal(t, []string{id, id, id, id, id, ids[5], "explicit", ids[7]}, ids)
		assert.NotContains(t, []string{"", key}, keys[5])
		assert.NotContains(t, []string{"", id}, ids[5])
	})
}

func TestRedirectHopIsNeverNotSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, status := range []int{303, 307} {
			server := newChaosTransport(chaos.Status(status, chaos.Header("Location", backupURL)).Host("api.test"), chaos.Refuse().Host("backup.test"))
			r := sendRequest(newStack(t, server, policies.Config{}), newPOST(t.Context(), apiURL))
			assertOutcomeUnknown(t, r.err)
			assert.Equal(t, 1+6, countRequests(server), "the hop itself is safe to retry")
		}
	})
}

func TestPermanentErrorsGetOneAttempt(t *testing.T) {
	tlsServer := wiretest.TLS.StartServer(t, func(int, http.ResponseWriter, *http.Request) {})
	cleartext := wiretest.HTTP1.StartServer(t, func(int, http.ResponseWriter, *http.Request) {})
	badMethod := newRequest(t.Context(), "GET", cleartext.URL, nil)
	badMethod.Method = "GET IT"
	for text, req := range map[string]*http.Request{
		"certificate signed by unknown authority": newRequest(t.Context(), "PUT", tlsServer.URL, strings.NewReader("x")),
		http.ErrSchemeMismatch.Error():            newPOST(t.Context(), strings.Replace(cleartext.URL, "http", "https", 1)),
		"invalid header field value":              newRequest(t.Context(), "GET", cleartext.URL, nil, "A", "x\ny", "B", "x\ny"),
		"unsupported protocol scheme":             newRequest(t.Context(), "GET", "ftp://127.0.0.1", nil),
		"invalid method":                          badMethod,
		"invalid port":                            newRequest(t.Context(), "GET", "http://127.0.0.1:99999", nil),
	} {
		r := sendRequest(newStack(t, &http.Transport{}, newFastConfig()), req)
		require.ErrorContains(t, r.err, text)
		assertNotSent(t, r.err)
		assert.Equal(t, roundtripper.Report{Attempts: 1, Declined: policies.PermanentFailure}, r.getReport(), text)
	}
}

func TestCancelCauseFromAnotherCallDoesNotImplyNotSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sibling := sendGET(t.Context(), newStack(t, newChaosTransport(chaos.Refuse()), policies.Config{}), apiURL).err
		untraced := transportFunc(func(req *http.Request) (*http.Response, error) {
			<-req.Context().Done()
			return nil, context.Cause(req.Context())
		})
		for _, base := range []http.RoundTripper{untraced, newChaosTransport(chaos.Download.Stall(1, chaos.Forever))} {
			ctx, cancel := context.WithCancelCause(t.Context())
			time.AfterFunc(time.Second, func() { cancel(sibling) })
			r := sendRequest(newStack(t, base, policies.Config{}), newPOST(ctx, apiURL))
			require.ErrorIs(t, errors.Join(r.err, r.readErr), context.Canceled)
			assert.NotErrorIs(t, errors.Join(r.err, r.readErr), policies.ErrNotSent)
		}
	})
}

func TestUnwritableRequestGetsOneAttempt(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(int, http.ResponseWriter, *http.Request) {})
		for _, invalidate := range []func(*http.Request){
			func(req *http.Request) { req.ContentLength = 5 },
			func(req *http.Request) { req.URL.RawQuery = "a\x00b" },
			func(req *http.Request) { req.Header.Set("Upgrade", "x") },
			func(req *http.Request) { req.Trailer = http.Header{"a b": nil} },
		} {
			req := newRequest(t.Context(), "GET", s.URL, nil)
			invalidate(req)
			assert.Equal(t, 1, sendRequest(newStack(t, s.Base, newFastConfig()), req).getReport().Attempts)
		}
	})
}

func TestCallersKeyIsFoundInAnyCase(t *testing.T) {
	var keys [][]string
	server := wiretest.HTTP1.StartServer(t, func(requestNumber int, w http.ResponseWriter, r *http.Request) {
		if keys = append(keys, r.Header["Idempotency-Key"]); requestNumber == 1 {
			w.WriteHeader(http.StatusBadGateway)
		}
	})
	cfg := newFastConfig()
	cfg.Retry.IdempotencyHeaders = map[string]string{server.URL: "Idempotency-Key"}
	req := newPOST(t.Context(), server.URL)
	req.Header = http.Header{"idempotency-key": {"order-1"}}

	sendRequest(newStack(t, server.Base, cfg), req).requireOK(t, "")
	assert.Equal(t, [][]string{{"order-1"}, {"order-1"}}, keys)
	assert.Equal(t, http.Header{"idempotency-key": {"order-1"}}, req.Header)
}

func TestErrorHoldsTheGeneratedKey(t *testing.T) {
	for name, options := range map[string][]roundtripper.Option{
		"standard stack": nil,
		"call layer":     {roundtripper.WithCallLayers(thirdPartyLayer)},
		"attempt layer":  {roundtripper.WithAttemptLayers(thirdPartyLayer)},
		"fallback":       {roundtripper.WithFallback(apiURL, roundtripper.Route{URL: backupURL})},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var recorder requestRecorder
			cfg := policies.Config{Retry: policies.Retry{IdempotencyHeaders: map[string]string{apiURL: "X-Order"}}}
			r := sendRequest(newStack(t, recorder.wrap(newChaosTransport(chaos.LoseReply())), cfg, options...), newPOST(t.Context(), apiURL))

			assertOutcomeUnknown(t, r.err)
			key := recorder.getHeaderValues("X-Order")[0]
			assert.Equal(t, key, policies.AsError(r.err).IdempotencyKey)
			assert.NotContains(t, r.err.Error(), key)
		})
	}
}
