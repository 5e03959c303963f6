package roundtripper_test

import (
	"crypto/tls"
	"net/http"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// addToken adds a credential to every request, as oauth2's transport does.
func addToken(token string) roundtripper.Layer {
	return func(next http.RoundTripper) http.RoundTripper {
		return transportFunc(func(req *http.Request) (*http.Response, error) {
			req = req.Clone(req.Context())
			req.Header.Set("Authorization", token)
			req.URL.RawQuery = "token=" + token
			return next.RoundTrip(req)
		})
	}
}

func TestBaseThatMayAddCredentialsNeedsARouteTransport(t *testing.T) {
	type embedding struct{ *chaos.Transport }
	for name, base := range map[string]http.RoundTripper{
		"a wrapper":                addToken("secret")(http.DefaultTransport),
		"chaos wrapping a wrapper": chaos.New(addToken("secret")(http.DefaultTransport)),
		"an embedding type":        embedding{newChaosTransport()},
		"a client certificate":     &http.Transport{TLSClientConfig: &tls.Config{Certificates: make([]tls.Certificate, 1)}},
	} {
		_, err := roundtripper.New(base, policies.Config{}, roundtripper.WithFallback(apiURL, route{URL: backupURL}))
		assert.ErrorContains(t, err, "set Route.Transport", name)
		assert.Panics(t, func() {
			roundtripper.Chain(base, roundtripper.Fallback(apiURL, route{URL: backupURL}), roundtripper.Retry(policies.Retry{}))
		}, name)

		_, err = roundtripper.New(base, policies.Config{}, roundtripper.WithFallback(apiURL,
			route{URL: backupURL, Mirror: true}, route{URL: apiURL + "/v2"}, route{URL: backupURL, Transport: roundtripper.NewBase()}, route{Respond: respondLocally}))
		assert.NoError(t, err, name)
	}
}

func TestRouteTransportReplacesOnlyTheBase(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var sent requestRecorder
		routeTransport := sent.wrap(newChaosTransport(chaos.Sequence(chaos.Status(503), chaos.Status(307, chaos.Header("Location", "https://cdn.test/file")))))
		primary := newChaosTransport(chaos.Refuse())
		rt := newStack(t, addToken("secret")(primary), policies.Config{Retry: policies.Retry{MaxAttempts: 2}},
			roundtripper.WithFallback(apiURL, route{URL: backupURL, Transport: routeTransport}))

		sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
		assert.Equal(t, []string{"", "", ""}, sent.getHeaderValues("Authorization"), "a retry, and then the redirect")
		assert.Equal(t, "cdn.test", sent.requests[2].URL.Host)
		assert.Equal(t, 2, countRequests(primary))

		require.NoError(t, rt.ForceBreaker(backupURL, policies.BreakerOpen))
		assert.ErrorIs(t, sendGET(t.Context(), rt, apiURL).err, policies.ErrBreakerOpen)
	})
}

func TestCredentialsOfLayersDoNotReachAnotherProvider(t *testing.T) {
	mutateInPlace := func(next http.RoundTripper) http.RoundTripper {
		return transportFunc(func(req *http.Request) (*http.Response, error) {
			req.Header.Set("X-Signature", "secret")
			req.Header.Set("Traceparent", "trace")
			return next.RoundTrip(req)
		})
	}
	r := route{URL: backupURL + "?version=2", Rewrite: func(out, _ *http.Request) error { out.Header.Set("Authorization", "own"); return nil }}
	for name, build := range map[string]func(*testing.T, http.RoundTripper) http.RoundTripper{
		"attempt layers": func(t *testing.T, base http.RoundTripper) http.RoundTripper {
			return newStack(t, base, noRetryConfig, roundtripper.WithFallback(apiURL, r), roundtripper.WithAttemptLayers(mutateInPlace, addToken("secret")))
		},
		"a chain": func(_ *testing.T, base http.RoundTripper) http.RoundTripper {
			return roundtripper.Chain(base, addToken("secret"), roundtripper.Fallback(apiURL, r), mutateInPlace, addToken("secret"), roundtripper.AttemptTimeout(policies.Timeouts{}))
		},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var sent requestRecorder
			server := newChaosTransport(chaos.Sequence(chaos.Refuse(), chaos.Status(307, chaos.Header("Location", "/moved?version=2"))))
			sendGET(t.Context(), build(t, sent.wrap(server)), apiURL).requireOK(t, "ok")
			assert.Equal(t, []string{"secret", "own", "own"}, sent.getHeaderValues("Authorization"))
			assert.Equal(t, []string{"secret", "", ""}, sent.getHeaderValues("X-Signature"))
			assert.Equal(t, []string{"trace", "trace", "trace"}, sent.getHeaderValues("Traceparent"))
			assert.Equal(t, "version=2 version=2", sent.requests[1].URL.RawQuery+" "+sent.requests[2].URL.RawQuery)
		})
	}
	runInBubble(t, "a layer that drops the context", func(t *testing.T) {
		dropContext := func(next http.RoundTripper) http.RoundTripper {
			return transportFunc(func(req *http.Request) (*http.Response, error) { return next.RoundTrip(req.WithContext(t.Context())) })
		}
		server := newChaosTransport(chaos.Refuse().First(1))
		rt := newStack(t, server, noRetryConfig, roundtripper.WithFallback(apiURL, r), roundtripper.WithAttemptLayers(addToken("secret"), dropContext))
		require.ErrorContains(t, sendGET(t.Context(), rt, apiURL).err, "dropped the request's context")
		assert.Equal(t, 1, countRequests(server))
	})
}

func TestBackupCannotRedirectToAnAuthenticatedRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var sent requestRecorder
		base := sent.wrap(newChaosTransport(chaos.Sequence(
			chaos.Refuse(), chaos.Status(307, chaos.Header("Location", apiURL+"/admin")), chaos.Status(307, chaos.Header("Location", "/admin/delete")),
		)))
		rt := newStack(t, addToken("secret")(base), noRetryConfig, roundtripper.WithFallback(apiURL, route{URL: backupURL, Transport: base}))
		sendRequest(rt, newPOST(t.Context(), apiURL, "X-Api-Key", "secret")).requireOK(t, "ok")
		assert.Equal(t, apiURL+"/admin/delete", sent.requests[3].URL.String())
		assert.Equal(t, []string{"secret", "", "", ""}, sent.getHeaderValues("Authorization"))
		assert.Equal(t, []string{"secret", "", "", ""}, sent.getHeaderValues("X-Api-Key"))
	})
}

func TestInvalidURLErrorNamesTheCauseAndNoSecret(t *testing.T) {
	for _, prefix := range []string{"https://a.test/v1?user=a@b&key=SECRET", "https://user:SECRET?@a.test", "https://user:SECRET@a.test/v1"} {
		err := policies.Config{Prefixes: map[string]policies.Config{prefix: {}}}.Validate()
		require.Error(t, err)
		assert.NotContains(t, err.Error(), "SECRET")
	}
	assert.ErrorContains(t, policies.Config{Prefixes: map[string]policies.Config{"http://": {}}}.Validate(), "has no host")
	err := sendGET(t.Context(), newStack(t, &http.Transport{}, policies.Config{}), "http://").err
	assert.ErrorContains(t, err, "no Host")
	assert.NotContains(t, err.Error(), "must start with")
}
