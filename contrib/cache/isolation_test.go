package cache_test

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/contrib/cache"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

type contextKey string

type session struct{ token string }

// String redacts the token, so sessions cannot be compared by their text.
func (session) String() string { return "redacted" }

func withValue(name contextKey, value any) requestOption {
	return func(req *http.Request) { *req = *req.WithContext(context.WithValue(req.Context(), name, value)) }
}

func getToken(ctx context.Context) string {
	switch user := ctx.Value(contextKey("user")).(type) {
	case string:
		return user
	case session:
		return user.token
	case *session:
		return user.token
	case map[string]string:
		return user["token"]
	}
	return ""
}

func newHeaderLayer(name string, value func(context.Context) string) roundtripper.Layer {
	return func(next http.RoundTripper) http.RoundTripper {
		return transportFunc(func(req *http.Request) (*http.Response, error) {
			req = req.Clone(req.Context())
			req.Header.Set(name, value(req.Context()))
			return next.RoundTrip(req)
		})
	}
}

var apiKeyLayer = newHeaderLayer("X-Api-Key", getToken)

// reflectRequestLayer copies every part of the request that could identify a user to X-Seen.
func reflectRequestLayer(next http.RoundTripper) http.RoundTripper {
	return transportFunc(func(req *http.Request) (*http.Response, error) {
		reflected := req.Clone(req.Context())
		reflected.Header.Set("X-Seen", fmt.Sprint(req.Header, req.Host, req.URL))
		return next.RoundTrip(reflected)
	})
}

func TestResponsesAreIsolatedByUser(t *testing.T) {
	newHeaderOption := func(name string) func(string) requestOption {
		return func(user string) requestOption { return withHeader(name, user) }
	}
	credentialSources := map[string]struct {
		newUserOption func(user string) requestOption
		opaque        bool
	}{
		"Authorization":          {newUserOption: newHeaderOption("Authorization")},
		"Cookie":                 {newUserOption: newHeaderOption("Cookie")},
		"an unknown header":      {newUserOption: newHeaderOption("X-Whatever")},
		"a non-canonical header": {newUserOption: newHeaderOption("x_token")},
		"Baggage":                {newUserOption: newHeaderOption("Baggage")},
		"a second value": {newUserOption: func(user string) requestOption {
			return func(req *http.Request) { req.Header["X-Key"] = []string{"same", user} }
		}},
		"Host": {newUserOption: func(user string) requestOption { return func(req *http.Request) { req.Host = user } }},
		"a password": {newUserOption: func(user string) requestOption {
			return func(req *http.Request) { req.URL.User = url.UserPassword("u", user) }
		}},
		"the query":         {newUserOption: func(user string) requestOption { return withURL("?key=" + user) }},
		"a context string":  {newUserOption: func(user string) requestOption { return withValue("user", user) }},
		"a context struct":  {newUserOption: func(user string) requestOption { return withValue("user", session{user}) }},
		"a context pointer": {func(user string) requestOption { return withValue("user", &session{user}) }, true},
		"a context map": {func(user string) requestOption {
			return withValue("user", map[string]string{"token": user})
		}, true},
	}
	responses := map[string]struct {
		code                  int
		cacheControl, padding string
		shared                bool
	}{
		"public":    {200, "public, max-age=60", "", true},
		"private":   {200, "private", "", false},
		"no-store":  {200, "no-store", "", false},
		"too large": {200, "max-age=60", strings.Repeat(" ", 9000), false},
		"failing":   {503, "", "", false},
	}
	for sourceName, tc := range credentialSources {
		for response, a := range responses {
			runSynctest(t, sourceName+"/"+response, func(t *testing.T) {
				cfg := cache.Config{MaxEntryBytes: 8 << 10, IgnoreHeaders: []string{"X-Seen"}}
				f := newFixture(cfg, respondAfter(time.Second, func(w http.ResponseWriter, req *http.Request, _ int) {
					w.Header().Set(cacheControl, a.cacheControl)
					w.WriteHeader(a.code)
					fmt.Fprint(w, req.Header.Get("X-Seen"), a.padding)
				}), apiKeyLayer, reflectRequestLayer)
				getUserName := func(i int) string { return fmt.Sprint("user", i%3) }
				for range 2 {
					for i, actual := range runConcurrently(9, func(i int) result { return f.get(tc.newUserOption(getUserName(i))) }) {
						assert.Contains(t, actual.text, getUserName(i))
					}
				}
				if a.shared && !tc.opaque {
					assert.Equal(t, 3, f.requestCount(), "one request for each user")
				}
				assert.NotContains(t, f.get().text, "user")
			})
		}
	}
}

func echoKey(w http.ResponseWriter, req *http.Request, _ int) {
	fmt.Fprint(w, req.Header.Get("X-Api-Key"))
}

func TestAnonymousResponseIsNotServedToUser(t *testing.T) {
	f := newFixture(ttlConfig, echoKey, apiKeyLayer)
	for _, cacheStatus := range []string{"miss ", "hit "} {
		assert.Equal(t, cacheStatus, f.get().formatSummary())
		assert.Equal(t, cacheStatus+"ann", f.get(withValue("user", "ann")).formatSummary())
	}
}

func TestMutableSessionIsNotStored(t *testing.T) {
	f, s := newFixture(ttlConfig, echoKey, apiKeyLayer), &session{"ann"}
	assert.Contains(t, f.get(withValue("user", s)).Header.Get("Cache-Status"), "needs-identity")
	s.token = "bob"
	assert.Equal(t, "miss bob", f.get(withValue("user", s)).formatSummary())
}

func TestIdentityReplacesContextLookups(t *testing.T) {
	f := newFixture(cache.Config{TTL: time.Minute, Identity: func(req *http.Request) string { return getToken(req.Context()) }}, echoKey, apiKeyLayer)
	for _, cacheStatus := range []string{"miss ", "hit "} {
		for _, user := range []string{"ann", "bob"} {
			assert.Equal(t, cacheStatus+user, f.get(withValue("user", &session{user})).formatSummary())
		}
	}
}

func TestContextValueThatSelectsTransportIsKeyed(t *testing.T) {
	// The request is identical for all users, as with a backend per tenant.
	rt := cache.New(ttlConfig)(transportFunc(func(req *http.Request) (*http.Response, error) {
		user := getToken(req.Context())
		return chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, user) })).RoundTrip(req)
	}))
	assert.Equal(t, "miss ann", fetch(rt, withValue("user", "ann")).formatSummary())
	assert.Equal(t, "miss bob", fetch(rt, withValue("user", "bob")).formatSummary())
}

func TestTransportsShareInvalidationsButNotResponses(t *testing.T) {
	layer := cache.New(cache.Config{TTL: time.Minute, Identity: func(*http.Request) string { return "same" }})
	newUserTransport := func(user string) http.RoundTripper {
		base := chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) { echoKey(w, req, 0) }))
		return roundtripper.Chain(base, layer, newHeaderLayer("X-Api-Key", func(context.Context) string { return user }))
	}
	ann, bob := newUserTransport("ann"), newUserTransport("bob")
	assert.Equal(t, "miss ann", fetch(ann).formatSummary())
	assert.Equal(t, "miss bob", fetch(bob).formatSummary())
	assert.Equal(t, "hit ann", fetch(ann).formatSummary())
	fetch(bob, withMethod("PUT"))
	assert.Equal(t, "miss ann", fetch(ann).formatSummary())
}

func TestStaleEntriesAreIsolatedByUser(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(ttlConfig, respondInSequence(echoKey, echoKey, abortResponse), apiKeyLayer)
		f.get(withValue("user", "ann"))
		f.get(withValue("user", "bob"))
		time.Sleep(10 * time.Minute)
		assert.Equal(t, "error", f.get(withValue("user", "eve")).formatSummary())
		assert.Equal(t, "stale ann", f.get(withValue("user", "ann")).formatSummary())
		assert.Equal(t, "stale bob", f.get(withValue("user", "bob")).formatSummary())
	})
}

func TestRequestIDsAreNotKeyed(t *testing.T) {
	idFromContext := newHeaderLayer("X-Request-Id", func(ctx context.Context) string { return fmt.Sprint(ctx.Value(contextKey("id"))) })
	stackLayer := func(next http.RoundTripper) http.RoundTripper {
		rt, _ := roundtripper.New(next, policies.Default())
		return rt
	}
	tracingLayer := func(next http.RoundTripper) http.RoundTripper {
		return otelhttp.NewTransport(next, otelhttp.WithPropagators(propagation.TraceContext{}))
	}
	tracer := sdktrace.NewTracerProvider().Tracer("test")
	f := newFixture(cache.Config{TTL: time.Minute, IgnoreHeaders: []string{"x-mine"}}, respondVersion(), stackLayer, tracingLayer, idFromContext, apiKeyLayer)
	for i := range 3 {
		id := fmt.Sprint("id-", i)
		ctx, span := tracer.Start(roundtripper.WithIdempotent(t.Context()), id)
		f.get(withContext(ctx), withValue("id", id), withValue("unread", &id), withValue("user", "ann"),
			withHeader("Traceparent", id), withHeader("x-b3-traceid", id), withHeader("X-Mine", id))
		span.End()
	}
	assert.Equal(t, 1, f.requestCount())
}

func TestCredentialSentAsRequestIDIsNotShared(t *testing.T) {
	f := newFixture(ttlConfig, echoKey, apiKeyLayer, newHeaderLayer("X-Request-Id", getToken))
	f.get(withValue("user", "ann"))
	assert.Equal(t, "miss bob", f.get(withValue("user", "bob")).formatSummary())
}

func TestContextValuesAreComparedByContent(t *testing.T) {
	type claims struct {
		admin  bool
		id     uint
		score  float64
		scopes []string
	}
	f := newFixture(ttlConfig, respondVersion(), apiKeyLayer)
	for _, cacheStatus := range []string{"miss v", "hit v"} {
		for i, user := range []any{
			1, 2, int64(1), "1", claims{}, claims{admin: true}, claims{id: 1}, claims{score: 1},
			claims{scopes: []string{"a", "b"}}, claims{scopes: []string{"ab", ""}}, [2]byte{1, 2},
		} {
			assert.Equal(t, fmt.Sprint(cacheStatus, i+1), f.get(withValue("user", user)).formatSummary())
		}
	}
	for _, user := range []any{struct{ s *session }{new(session)}, make([]int, 1<<17)} {
		assert.Contains(t, f.get(withValue("user", user)).Header.Get("Cache-Status"), "needs-identity")
	}
}

// reusedContext is a context that a server reuses for its next request.
type reusedContext struct {
	context.Context
	user atomic.Value
}

func (c *reusedContext) Value(name any) any {
	if name == contextKey("user") {
		return c.user.Load()
	}
	return nil
}

func TestRefreshWithReusedContextKeepsUsersIsolated(t *testing.T) {
	delayLayer := newHeaderLayer("X-Delay", func(context.Context) string { time.Sleep(time.Second); return "" })
	respondNotModified := func(w http.ResponseWriter, req *http.Request, n int) {
		if req.Header.Get("If-None-Match") != "" {
			w.WriteHeader(http.StatusNotModified)
		}
		w.Header().Set("Etag", `"1"`)
		echoKey(w, req, n)
	}
	namedUserConfig := cache.Config{TTL: time.Minute, Identity: func(req *http.Request) string { return getToken(req.Context()) }}
	for name, tc := range map[string]struct {
		cfg    cache.Config
		origin handler
	}{"with Identity": {namedUserConfig, echoKey}, "without": {ttlConfig, echoKey}, "status 304": {ttlConfig, respondNotModified}} {
		runSynctest(t, name, func(t *testing.T) {
			f, ctx := newFixture(tc.cfg, tc.origin, delayLayer, apiKeyLayer), &reusedContext{Context: context.Background()}
			ctx.user.Store("ann")
			f.get(withContext(ctx))
			time.Sleep(ageJustExpired)
			f.get(withContext(ctx))
			ctx.user.Store("bob")
			time.Sleep(5 * time.Second)
			for _, user := range []string{"ann", "bob"} {
				assert.Equal(t, user, f.get(withValue("user", user)).text)
			}
			time.Sleep(5 * time.Second)
		})
	}
}
