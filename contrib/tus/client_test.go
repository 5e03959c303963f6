package tus_test

import (
	"bytes"
	"fmt"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/oauth2"

	"github.com/holdfast/holdfast/contrib/tus"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestCredentialsStayWithTheEndpointOrigin(t *testing.T) {
	const otherURL = "http://tus.test:8080/files/" + secret + "1"
	for route, serverFaults := range map[string]faults{
		"Location": {"POST": {replaceHeader("Location", otherURL)}},
		"redirect": {"PATCH": {respondWith(307, "", "Location", otherURL)}},
	} {
		for _, tc := range []struct {
			name                                   string
			hasOAuth2, hasOtherOrigins, isRejected bool
		}{
			{name: "bare"},
			{name: "oauth2", hasOAuth2: true, isRejected: true},
			{name: "oauth2 with OtherOrigins", hasOAuth2: true, hasOtherOrigins: true},
		} {
			runInBubble(t, route+"/"+tc.name, func(t *testing.T) {
				server := &fakeServer{faults: serverFaults}
				base := server.start(t).Transport
				jar, err := cookiejar.New(nil)
				require.NoError(t, err)
				jar.SetCookies(&url.URL{Scheme: "http", Host: "tus.test"}, []*http.Cookie{{Name: "session", Value: "1"}})
				client, opts := &http.Client{Transport: base, Jar: jar}, tus.Options{Header: http.Header{"x-api-key": {"key"}}}
				if tc.hasOAuth2 {
					client.Transport = &oauth2.Transport{Base: base, Source: oauth2.StaticTokenSource(&oauth2.Token{AccessToken: "token"})}
				}
				if tc.hasOtherOrigins {
					opts.OtherOrigins = base
				}

				_, err = tus.Upload(t.Context(), client, "http://user:password@tus.test/files/", bytes.NewReader(content), int64(len(content)), opts)

				if tc.isRejected {
					assert.ErrorContains(t, err, "Options.OtherOrigins")
					assert.Empty(t, server.getRequests("HEAD"), "the rejection is not retried")
				} else {
					require.NoError(t, err)
					server.assertComplete(t)
				}
				for _, req := range append(server.getRequests("POST"), server.getRequests("PATCH")...) {
					for _, name := range []string{"Authorization", "X-Api-Key", "Cookie"} {
						assert.Equal(t, req.Host == "tus.test", req.Header.Get(name) != "", "%s in %s to %s", name, req.Method, req.Host)
					}
					assert.Empty(t, req.Referer())
				}
			})
		}
	}
}

func TestDowngradeToHTTPNeedsOtherOrigins(t *testing.T) {
	runInBubble(t, "Location", func(t *testing.T) {
		server := &fakeServer{faults: faults{"POST": {replaceHeader("Location", endpoint+secret+"1")}}}
		client := server.start(t)
		uploadURL, err := tus.Upload(t.Context(), client, "https://tus.test/files/", bytes.NewReader(content), 10, tus.Options{})
		assert.ErrorContains(t, err, "the endpoint uses https")
		_, err = tus.Upload(t.Context(), client, "https://tus.test/files/", bytes.NewReader(content), 10, tus.Options{UploadURL: uploadURL, OtherOrigins: client.Transport})
		assert.NoError(t, err)
	})
}

func TestClientCheckRedirectApplies(t *testing.T) {
	runWithEachClient(t, "307", faults{"POST": {respondWith(307, "", "Location", "/files/")}}, func(t *testing.T, server *fakeServer, client *http.Client) {
		client.CheckRedirect = func(*http.Request, []*http.Request) error { return assert.AnError }
		_, err := uploadBytes(t, client, content, tus.Options{})
		assert.ErrorIs(t, err, assert.AnError)
		assert.Len(t, server.getRequests("POST"), 1)
	})
}

func TestFallbackRoutesAreNotUsed(t *testing.T) {
	runInBubble(t, "429", func(t *testing.T) {
		server := &fakeServer{faults: faults{"POST": {respondWith(429, "")}}}
		client := wrapClient(t, server.start(t), policies.Upload(), roundtripper.WithFallback("http://tus.test", roundtripper.Route{URL: "http://backup.test"}))
		_, err := uploadBytes(t, client, content, tus.Options{})
		require.NoError(t, err)
		assert.Equal(t, "tus.test", server.getRequests("POST")[1].Host)
	})
}

func TestTransportErrorOmitsTheUploadURL(t *testing.T) {
	client := &http.Client{Transport: transportFunc(func(req *http.Request) (*http.Response, error) {
		return nil, fmt.Errorf("%s failed: %w", req.URL, assert.AnError)
	})}
	_, err := uploadBytes(t, client, content, tus.Options{UploadURL: endpoint + secret, MaxAttempts: 1})
	assert.ErrorIs(t, err, assert.AnError)
}

func TestErrorsNameTheirCause(t *testing.T) {
	for expected, serverFaults := range map[string]faults{
		"trailing slash":      {"POST": {respondWith(http.StatusMovedPermanently, "", "Location", "/files/")}},
		"status 503":          {"PATCH": repeatFault(99, respondWith(http.StatusServiceUnavailable, ""))},
		"too little progress": {"PATCH": repeatFault(99, disconnectAfter(0))},
	} {
		runWithEachClient(t, expected, serverFaults, func(t *testing.T, _ *fakeServer, client *http.Client) {
			_, err := uploadBytes(t, client, content, tus.Options{MaxAttempts: 2})
			require.ErrorContains(t, err, expected)
			assert.NotContains(t, err.Error(), "retries are off")
		})
	}
}
