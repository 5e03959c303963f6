package roundtripper_test

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestFallbackAddressesTheRoute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, tc := range []struct {
			route          route
			from, expected string
		}{
			{route{URL: backupURL + "/b/"}, "/v1/a%2Fb/c?secret", backupURL + "/b/a%2Fb/c"},
			{route{URL: backupURL + "/b/"}, "/v1", backupURL + "/b/"},
			{route{URL: backupURL + "?v=2"}, "/v1/x?secret", backupURL + "/x?v=2"},
			{route{URL: backupURL + "?v=2", Mirror: true}, "/v1/x?q=1", backupURL + "/x?v=2&q=1"},
			{route{URL: apiURL + "/v2"}, "/v1/x?q=1", apiURL + "/v2/x?q=1"},
			{route{URL: backupURL}, "/v10", apiURL + "/v10"},
			{route{URL: backupURL}, "/v1/../admin", apiURL + "/v1/../admin"},
		} {
			rt := roundtripper.Fallback(apiURL+"/v1", tc.route)(newChaosTransport(chaos.Status(503).First(1)))
			assert.Equal(t, tc.expected, sendGET(t.Context(), rt, apiURL+tc.from).resp.Request.URL.String())
		}
		rt := roundtripper.Fallback(apiURL, route{URL: backupURL})(newChaosTransport(chaos.Status(503).First(1)))
		assert.Equal(t, 503, sendGET(roundtripper.WithoutFallback(t.Context()), rt, apiURL).status)
	})
}

func TestPrimaryCredentialsAreNotSentToARoute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var sent requestRecorder
		server := newChaosTransport(chaos.Sequence(
			chaos.Refuse(),
			chaos.Status(307, chaos.Header("Location", "/moved"), chaos.Header("Set-Cookie", "a=b")),
			chaos.Status(303, chaos.Header("Location", "https://storage.test/result")),
			chaos.Status(200, chaos.Body("ok"), chaos.Header("Set-Cookie", "a=b"), chaos.Header("Location", "next")),
		))
		rt := newStack(t, sent.wrap(server), noRetryConfig, roundtripper.WithFallback(apiURL, route{
			URL: backupURL,
			Rewrite: func(out, _ *http.Request) error {
				out.Header.Set("X-Backup-Key", "backup-key")
				out.Method, out.Body, out.ContentLength = "POST", io.NopCloser(strings.NewReader("rewritten")), 9
				out.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(strings.NewReader("rewritten")), nil }
				return nil
			},
			Adapt: func(resp *http.Response) (*http.Response, error) {
				resp.Header.Set("Adapted", "yes")
				return resp, nil
			},
		}))
		req := newPOST(t.Context(), "https://user:secret@api.test/x?secret", "X-Api-Key", "secret", "Cookie", "secret",
			"Content-Type", "a/b", "Accept-Language", "fr", "Traceparent", "t", "Idempotency-Key", "k")
		req.Host = "secret.test"
		r := sendRequest(rt, req)
		r.requireOK(t, "ok")

		require.Len(t, sent.requests, 4)
		for _, req := range sent.requests[1:] {
			var headerText strings.Builder
			require.NoError(t, req.Header.Write(&headerText))
			assert.NotContains(t, headerText.String()+req.URL.String()+req.Host, "secret")
			assert.Empty(t, req.Header.Get("Authorization"))
			assert.Subset(t, req.Header, http.Header{"Accept-Language": {"fr"}, "Traceparent": {"t"}, "Idempotency-Key": {"k"}})
		}
		assert.Equal(t, []string{"", "backup-key", "backup-key", ""}, sent.getHeaderValues("X-Backup-Key"))
		assert.EqualValues(t, 9, sent.requests[2].ContentLength, "the 307 carries the route's body")
		assert.Equal(t, "GET", sent.requests[3].Method)
		assert.Empty(t, r.resp.Header.Get("Set-Cookie"))
		assert.Equal(t, "https://storage.test/next", r.resp.Header.Get("Location"))
		assert.Equal(t, "yes", r.resp.Header.Get("Adapted"))
		assert.Equal(t, 1, r.getReport().Route)
	})
}

func TestRedirectOfARouteKeepsItsHeadersWithoutRewriting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, r := range []route{{URL: backupURL, Mirror: true}, {URL: backupURL, Rewrite: func(out, original *http.Request) error {
			out.Header.Set("Authorization", original.Header.Get("Authorization"))
			_, err := out.Body.Read(nil) // a GET would have none
			return err
		}}} {
			var sent requestRecorder
			server := newChaosTransport(chaos.Sequence(chaos.Refuse(), chaos.Status(303, chaos.Header("Location", "/result"))))
			sendRequest(roundtripper.Fallback(apiURL, r)(sent.wrap(server)), newPOST(t.Context(), apiURL, "Authorization", "token")).requireOK(t, "ok")
			assert.Equal(t, []string{"token", "token", "token"}, sent.getHeaderValues("Authorization"))
		}
	})
}

func TestRequestBodyOnFallback(t *testing.T) {
	echo := chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }))
	rewriteBody := func(out, _ *http.Request) error {
		out.Body, out.ContentLength = io.NopCloser(strings.NewReader("cheaper")), 7
		return nil
	}
	for _, tc := range []struct {
		name     string
		fault    chaos.Rule
		route    route
		expected string
	}{
		{"an unread stream is sent to the route", chaos.Refuse(), route{URL: backupURL}, "stream"},
		{"a consumed stream is not", chaos.Reset(), route{URL: backupURL}, ""},
		{"unless it is replaced", chaos.Reset(), route{URL: backupURL, Rewrite: rewriteBody}, "cheaper"},
		{"Rewrite can wrap it", chaos.Refuse(), route{URL: backupURL, Rewrite: func(out, _ *http.Request) error {
			out.Body = io.NopCloser(io.MultiReader(out.Body, strings.NewReader("!")))
			return nil
		}}, "stream!"},
		{"Respond cannot store half of it", chaos.Reset(), route{Respond: echo.RoundTrip}, ""},
	} {
		runInBubble(t, tc.name, func(t *testing.T) {
			body := newNonReplayableBody("stream")
			rt := newStack(t, chaos.New(echo, tc.fault.Host("api.test")), policies.Config{}, roundtripper.WithFallback(apiURL, tc.route))
			assert.Equal(t, tc.expected, sendRequest(rt, newRequest(t.Context(), "PUT", apiURL, body)).body)
			synctest.Wait()
			assert.EqualValues(t, 1, body.closeCount.Load())
		})
	}
	runInBubble(t, "a retry never sends the payload that Rewrite replaced", func(t *testing.T) {
		server := chaos.New(echo, chaos.Refuse().Host("api.test"), chaos.Reset().Host("backup.test").First(1))
		r := sendRequest(newStack(t, server, policies.Config{}, roundtripper.WithFallback(apiURL, route{URL: backupURL, Rewrite: rewriteBody})), newRequest(t.Context(), "PUT", apiURL, strings.NewReader("payload")))
		assert.Equal(t, policies.BodyNotReplayable, r.getReport().Declined)
	})
	for name, longer := range map[string]io.Reader{
		"in memory": strings.NewReader("payload, longer"), "a stream": newNonReplayableBody("payload, longer"),
	} {
		runInBubble(t, "the old ContentLength does not truncate a new body that is "+name, func(t *testing.T) {
			rt := newStack(t, chaos.New(echo, chaos.Refuse().Host("api.test")), noRetryConfig, roundtripper.WithFallback(apiURL, route{URL: backupURL,
				Rewrite: func(out, _ *http.Request) error {
					out.Body = io.NopCloser(longer)
					return nil
				}}))
			sendRequest(rt, newPOST(t.Context(), apiURL)).requireOK(t, "payload, longer")
		})
	}
	runInBubble(t, "a failed Rewrite is reported, even when the primary's response is returned", func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Status(503)), noRetryConfig, roundtripper.WithFallback(apiURL, route{URL: backupURL,
			Rewrite: func(_, _ *http.Request) error { return io.ErrClosedPipe }}))
		assert.Equal(t, policies.RewriteFailed, sendGET(t.Context(), rt, apiURL).getReport().Declined)
	})
	runInBubble(t, "an Adapt that returns nothing is an error", func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Refuse().First(1)), noRetryConfig, roundtripper.WithFallback(apiURL, route{URL: backupURL,
			Adapt: func(*http.Response) (*http.Response, error) { return nil, nil }}))
		require.ErrorContains(t, sendGET(t.Context(), rt, apiURL).err, "Route.Adapt: it returned no response")
	})
	runInBubble(t, "Adapt cannot leak the route's body", func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Refuse().First(1)), noRetryConfig, roundtripper.WithFallback(apiURL, route{URL: backupURL,
			Adapt: func(resp *http.Response) (*http.Response, error) { return respondLocally(resp.Request) }}))
		r := sendGET(t.Context(), rt, apiURL)
		r.requireOK(t, "local")
		assert.Equal(t, "backup.test", r.resp.Request.URL.Host)
		assert.Zero(t, rt.Stats()[1].InFlight)
	})
}

func TestRouteUnderThePrimaryKeepsItsBodyThroughARedirect(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := chaos.New(chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) })),
			chaos.Sequence(chaos.Status(429), chaos.Status(307, chaos.Header("Location", "/lite/moved"))))
		rt := newStack(t, server, noRetryConfig, roundtripper.WithFallback(apiURL, route{URL: apiURL + "/lite", Rewrite: func(out, _ *http.Request) error {
			out.Body = io.NopCloser(strings.NewReader("cheaper"))
			return nil
		}}))
		r := sendRequest(rt, newPOST(t.Context(), apiURL))
		r.requireOK(t, "cheaper")
		assert.Equal(t, 1, r.getReport().Route)
	})
}
