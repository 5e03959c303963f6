package cache_test

import (
	"context"
	"crypto/tls"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"golang.org/x/oauth2"

	"github.com/holdfast/holdfast/contrib/cache"
	"github.com/holdfast/holdfast/roundtripper"
)

type tokenSourceFunc func() (*oauth2.Token, error)

func (f tokenSourceFunc) Token() (*oauth2.Token, error) { return f() }

func newOAuth2Layer(source oauth2.TokenSource) roundtripper.Layer {
	return func(next http.RoundTripper) http.RoundTripper { return &oauth2.Transport{Source: source, Base: next} }
}

// newBearerLayer returns an oauth2.Transport whose access token is the result of getUser.
func newBearerLayer(getUser func() string) roundtripper.Layer {
	return newOAuth2Layer(tokenSourceFunc(func() (*oauth2.Token, error) { return &oauth2.Token{AccessToken: getUser()}, nil }))
}

func newEditLayer(edit func(*http.Request)) roundtripper.Layer {
	return func(next http.RoundTripper) http.RoundTripper {
		return transportFunc(func(req *http.Request) (*http.Response, error) {
			req = req.Clone(req.Context())
			edit(req)
			return next.RoundTrip(req)
		})
	}
}

// hideSentRequest replaces Response.Request, so that only httptrace shows what was sent.
func hideSentRequest(next http.RoundTripper) http.RoundTripper {
	return transportFunc(func(req *http.Request) (*http.Response, error) {
		resp, err := next.RoundTrip(req)
		if err == nil {
			resp.Request = req
		}
		return resp, err
	})
}

func echoRequest(w http.ResponseWriter, req *http.Request, _ int) {
	w.Header().Set(cacheControl, "public, max-age=60")
	fmt.Fprint(w, req.URL, req.Header)
}

func TestCredentialAddedUnderCacheRequiresIdentity(t *testing.T) {
	var user string
	getUser := func() string { return user }
	for name, innerLayers := range map[string][]roundtripper.Layer{
		"oauth2":                   {newBearerLayer(getUser)},
		"hidden Response.Request":  {hideSentRequest, newBearerLayer(getUser)},
		"unknown header":           {newEditLayer(func(req *http.Request) { req.Header["x_session"] = []string{user} })},
		"replaced header":          {newEditLayer(func(req *http.Request) { req.Header.Set("Cookie", "id="+user) })},
		"appended cookie":          {hideSentRequest, newEditLayer(func(req *http.Request) { req.Header["Cookie"][0] += "; id=" + user })},
		"query parameter":          {newEditLayer(func(req *http.Request) { req.URL.RawQuery = "key=" + user })},
		"path segment":             {newEditLayer(func(req *http.Request) { req.URL.Path = "/bot-" + user + req.URL.Path })},
		"unrelated context lookup": {apiKeyLayer, newBearerLayer(getUser)},
	} {
		for identity, cfg := range map[string]cache.Config{
			"no Identity":    {},
			"empty Identity": {Identity: func(*http.Request) string { return "" }},
			"Identity":       {Identity: func(*http.Request) string { return user }},
		} {
			forEachProtocol(t, name+"/"+identity, func(t *testing.T, p protocol) {
				f := p.newFixture(t, echoRequest, append([]roundtripper.Layer{withCache(cfg)}, innerLayers...)...)
				for _, user = range []string{"user-ann", "user-bob", "user-ann"} {
					actual := f.get(withHeader("Cookie", "theme=dark"), withValue("user", "user"))
					assert.Contains(t, actual.text, user)
					if identity != "Identity" {
						assert.Contains(t, actual.Header.Get("Cache-Status"), "needs-identity")
					}
				}
				if identity == "Identity" {
					assert.Equal(t, 2, f.requestCount())
				}
			})
		}
	}
}

func TestKeyedCredentialNeedsNoIdentity(t *testing.T) {
	for name, tc := range map[string]struct {
		option requestOption
		layer  roundtripper.Layer
	}{
		"request header": {withHeader("authorization", " Bearer ann "), hideSentRequest},
		"cookies":        {withHeader("Cookie", "a=1; b=2;c=3"), hideSentRequest},
		"reordered query": {withURL("?b=1&a=x+y"), newEditLayer(func(req *http.Request) {
			req.URL.RawQuery = req.URL.Query().Encode()
		})},
		"context token": {withValue("user", session{"ann"}), newHeaderLayer("Authorization", func(ctx context.Context) string {
			return "Bearer " + getToken(ctx)
		})},
		"User-Agent":    {withURL(""), newEditLayer(withHeader("User-Agent", "sdk/1"))},
		"IgnoreHeaders": {withURL(""), newEditLayer(withHeader("X-Sdk-Version", "1"))},
	} {
		forEachProtocol(t, name, func(t *testing.T, p protocol) {
			f := p.newFixture(t, echoRequest, withCache(cache.Config{IgnoreHeaders: []string{"X-Sdk-Version"}}), tc.layer)
			f.get(tc.option)
			assert.Equal(t, cache.Hit, cache.StatusOf(f.get(tc.option).Response))
		})
	}
}

func TestCredentialAddedUnderCacheIsNotCoalesced(t *testing.T) {
	for name, origin := range map[string]handler{
		"200":   echoRequest,
		"503":   respondStatus(503),
		"error": abortResponse,
	} {
		runSynctest(t, name, func(t *testing.T) {
			var tokenCount atomic.Int32
			f := newFixture(cache.Config{}, respondAfter(time.Second, origin),
				newBearerLayer(func() string { return fmt.Sprint("user", tokenCount.Add(1)) }))
			runConcurrently(5, func(int) result { return f.get() })
			assert.Equal(t, 5, f.requestCount())
		})
	}
	forEachProtocol(t, "loopback", func(t *testing.T, p protocol) {
		var tokenCount atomic.Int32
		f := p.newFixture(t, respondAfter(50*time.Millisecond, echoRequest), withCache(cache.Config{}),
			newBearerLayer(func() string { return fmt.Sprint("user", tokenCount.Add(1)) }))
		bodies := map[string]bool{}
		for _, actual := range runConcurrently(5, func(int) result { return f.get() }) {
			bodies[actual.text] = true
		}
		assert.Len(t, bodies, 5)
	})
}

func TestAnonymousEntryIsNotRevalidatedWithAddedCredential(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var user string
		f := newFixture(cache.Config{}, func(w http.ResponseWriter, req *http.Request, n int) {
			serveFile("user="+req.Header.Get("X-Api-Key"), time.Time{}, "Etag", `"same"`)(w, req, n)
		}, newHeaderLayer("X-Api-Key", func(context.Context) string { return user }))
		assert.Equal(t, "user=", f.get().text)
		user = "ann"
		assert.Equal(t, "user=ann", f.get().text)
	})
}

func TestClientCertificateRequiresIdentity(t *testing.T) {
	forEachProtocol(t, "new and resumed sessions", func(t *testing.T, p protocol) {
		var resumed atomic.Bool
		f := p.newFixture(t, func(w http.ResponseWriter, req *http.Request, n int) {
			resumed.Store(req.TLS.DidResume)
			respondVersion()(w, req, n)
		}, withCache(ttlConfig))
		base := f.server.Client().Transport.(*http.Transport)
		base.DisableKeepAlives = true
		base.TLSClientConfig.Certificates = f.server.TLS.Certificates
		base.TLSClientConfig.ClientSessionCache = tls.NewLRUClientSessionCache(1)
		for _, expected := range []string{"miss v1", "miss v2", "miss v3"} {
			assert.Equal(t, expected, f.get().formatSummary())
		}
		assert.True(t, resumed.Load())
	})
}

func TestRedirectFollowedUnderCacheIsNotStored(t *testing.T) {
	followRedirects := func(next http.RoundTripper) http.RoundTripper {
		return transportFunc((&http.Client{Transport: next}).Do)
	}
	f := newFixture(ttlConfig, func(w http.ResponseWriter, req *http.Request, n int) {
		if req.Host == "origin.test" {
			http.Redirect(w, req, fmt.Sprintf("http://replica%d.test/item", n), http.StatusFound)
			return
		}
		fmt.Fprint(w, req.Host)
	}, followRedirects)
	assert.Equal(t, "miss replica1.test, miss replica3.test", f.get().formatSummary()+", "+f.get().formatSummary())
}
