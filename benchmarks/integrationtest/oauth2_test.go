package integrationtest_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/oauth2"
	"golang.org/x/oauth2/clientcredentials"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// newTokenSource uses client to query an issuer that first responds with 429. Its tokens are
// numbered, and so short-lived that each use needs a new one.
func newTokenSource(t *testing.T, name string, client *http.Client) oauth2.TokenSource {
	var issued atomic.Int32
	issuer := startServer(t, newScriptedHandler(respondWith429, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"access_token": "%s-%d", "token_type": "Bearer", "expires_in": 1}`, name, issued.Add(1))
	}))
	cfg := clientcredentials.Config{ClientID: name, ClientSecret: "test-secret", TokenURL: issuer.URL, AuthStyle: oauth2.AuthStyleInHeader}
	return cfg.TokenSource(context.WithValue(t.Context(), oauth2.HTTPClient, client))
}

func postOrder(t *testing.T, client *http.Client, url string) *http.Response {
	resp, body, err := sendAndReadBody(client, newRequest(t, http.MethodPost, url, strings.NewReader("order")))
	require.NoError(t, err)
	assert.Equal(t, "order", string(body))
	return resp
}

func TestOAuth2AboveTheStackGivesACallOneToken(t *testing.T) {
	t.Parallel()
	api, client := newScriptedHandler(respondWith429, new(billingHandler).ServeHTTP), newStackClient(t, nil, policies.Config{})
	postOrder(t, &http.Client{Transport: &oauth2.Transport{Source: newTokenSource(t, "api", client), Base: client.Transport}}, startServer(t, api).URL)
	assert.Equal(t, []string{"Bearer api-1", "Bearer api-1"}, api.getHeaderValues("Authorization"))
}

func TestOAuth2BelowTheStackGivesEachAttemptAToken(t *testing.T) {
	t.Parallel()
	api := newScriptedHandler(respondWith429, new(billingHandler).ServeHTTP)
	base := &oauth2.Transport{Source: newTokenSource(t, "api", newStackClient(t, nil, policies.Config{})), Base: newBase(t)}
	postOrder(t, newStackClient(t, base, policies.Config{}), startServer(t, api).URL)
	assert.Equal(t, []string{"Bearer api-1", "Bearer api-2"}, api.getHeaderValues("Authorization"))
}

func TestOAuth2AsARoutesTransportKeepsEachProviderToItsOwnToken(t *testing.T) {
	t.Parallel()
	issuing := newStackClient(t, nil, policies.Config{})
	storage := newScriptedHandler(new(billingHandler).ServeHTTP)
	primary, backup := newScriptedHandler(respondWith429), newScriptedHandler(http.RedirectHandler(startServer(t, storage).URL, http.StatusTemporaryRedirect).ServeHTTP)
	primaryURL := startServer(t, primary).URL
	fallback := roundtripper.WithFallback(primaryURL, roundtripper.Route{
		URL: startServer(t, backup).URL, Transport: &oauth2.Transport{Source: newTokenSource(t, "backup", issuing), Base: newBase(t)},
	})
	inner := newStackClient(t, nil, policies.Config{Retry: policies.Retry{MaxAttempts: 1}}, fallback)

	resp := postOrder(t, &http.Client{Transport: &oauth2.Transport{Source: newTokenSource(t, "primary", issuing), Base: inner.Transport}}, primaryURL)

	assert.Equal(t, 1, roundtripper.ReportOf(resp, nil).Route)
	assert.Equal(t, []string{"Bearer primary-1"}, primary.getHeaderValues("Authorization"))
	assert.Equal(t, []string{"Bearer backup-1"}, backup.getHeaderValues("Authorization"))
	assert.Equal(t, []string{""}, storage.getHeaderValues("Authorization"), "where the backup redirects to")
}

func TestOAuth2AsTheBaseDoesNotReachAnotherProvider(t *testing.T) {
	t.Parallel()
	storage := newScriptedHandler(new(billingHandler).ServeHTTP)
	primary, backup := newScriptedHandler(respondWith429), newScriptedHandler(http.RedirectHandler(startServer(t, storage).URL, http.StatusTemporaryRedirect).ServeHTTP)
	primaryURL, route := startServer(t, primary).URL, roundtripper.Route{URL: startServer(t, backup).URL}
	base := &oauth2.Transport{Source: oauth2.StaticTokenSource(&oauth2.Token{AccessToken: "primary"}), Base: newBase(t)}
	_, err := roundtripper.New(base, policies.Config{}, roundtripper.WithFallback(primaryURL, route))
	require.ErrorContains(t, err, "Route.Transport")

	route.Transport = newBase(t)
	postOrder(t, newStackClient(t, base, policies.Config{Retry: policies.Retry{MaxAttempts: 1}}, roundtripper.WithFallback(primaryURL, route)), primaryURL)
	assert.Equal(t, []string{"Bearer primary"}, primary.getHeaderValues("Authorization"))
	assert.Equal(t, []string{"", ""}, append(backup.getHeaderValues("Authorization"), storage.getHeaderValues("Authorization")...))
}
