package cache_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/oauth2"

	"github.com/holdfast/holdfast/contrib/cache"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

var identityConfig = cache.Config{Identity: func(*http.Request) string { return "ann" }}

// newRevocableLayer returns an oauth2.Transport that refreshes its token from server for every request.
// The refresh fails with invalid_grant while revoked is set.
func newRevocableLayer(t *testing.T, revoked *atomic.Bool, loopback bool) roundtripper.Layer {
	server := httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if revoked.Load() {
			w.WriteHeader(http.StatusBadRequest)
			fmt.Fprint(w, `{"error":"invalid_grant"}`)
			return
		}
		fmt.Fprint(w, `{"access_token":"ann","expires_in":1}`)
	}))
	tokenURL := "http://tokens.test"
	if loopback {
		server.Start()
		tokenURL = server.URL
	}
	cfg := oauth2.Config{Endpoint: oauth2.Endpoint{TokenURL: tokenURL, AuthStyle: oauth2.AuthStyleInParams}}
	ctx := context.WithValue(t.Context(), oauth2.HTTPClient, server.Client())
	return newOAuth2Layer(cfg.TokenSource(ctx, &oauth2.Token{RefreshToken: "grant"}))
}

func TestRevokedGrantIsAnError(t *testing.T) {
	for name, cfg := range map[string]cache.Config{"no Identity": {}, "Identity": identityConfig} {
		forEachProtocol(t, name, func(t *testing.T, p protocol) {
			var revoked atomic.Bool
			f := p.newFixture(t, respondVersion(), cache.New(cfg), newRevocableLayer(t, &revoked, true))
			assert.Equal(t, "miss v1", f.get().formatSummary())
			revoked.Store(true)
			retrieveErr, ok := errors.AsType[*oauth2.RetrieveError](f.get().err)
			require.True(t, ok)
			assert.Equal(t, "invalid_grant", retrieveErr.ErrorCode)
		})
	}
}

func TestRetriesAndBreakerDoNotHideRevokedGrant(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var revoked, isDown atomic.Bool
		stack, cfg := policies.Default(), identityConfig
		stack.Breaker.Failures, cfg.Patience = 2, time.Millisecond // shorter than the retries
		f := newFixture(cfg, func(w http.ResponseWriter, req *http.Request, n int) {
			if isDown.Load() {
				abortResponse(w, req, n)
			}
		}, newStackLayer(stack), newRevocableLayer(t, &revoked, false))
		const urlCount = 20
		for i := range urlCount {
			require.NoError(t, f.get(withURL(fmt.Sprint("/", i))).err)
		}
		revoked.Store(true)
		for i := range urlCount {
			assert.Equal(t, "error", f.get(withURL(fmt.Sprint("/", i))).formatSummary(), i)
		}

		revoked.Store(false)
		synctest.Sleep(10 * time.Minute)
		require.NoError(t, f.get().err)
		isDown.Store(true)
		assert.Equal(t, "stale ", f.get().formatSummary(), "a response to the user allows stale responses again")
		synctest.Sleep(time.Minute)
	})
}

func TestRejectionRemovesStaleEntry(t *testing.T) {
	for _, code := range []int{http.StatusUnauthorized, http.StatusForbidden} {
		forEachProtocol(t, fmt.Sprint(code), func(t *testing.T, p protocol) {
			f := p.newFixture(t, respondInSequence(respondVersion(), respondStatus(code, "Retry-After", "1"), respondStatus(503)), cache.New(cache.Config{}))
			assert.Equal(t, "miss v1, miss v2, miss v3", f.get().formatSummary()+", "+f.get().formatSummary()+", "+f.get().formatSummary())
		})
	}
	runSynctest(t, "for a call that is already waiting", func(t *testing.T) {
		f := newFixture(cache.Config{}, respondInSequence(respondVersion(), respondAfter(2*time.Second, respondStatus(503)), respondStatus(403)))
		f.get()
		waiting := startFetch(f)
		synctest.Sleep(time.Second)
		f.get()
		assert.Equal(t, "miss v2", (<-waiting).formatSummary())
	})
}

func TestOnlyOutageErrorsAllowStale(t *testing.T) {
	for err, expected := range map[error]string{
		errors.New("oauth2: token expired and refresh token is not set"): "error",
		io.ErrUnexpectedEOF:      "stale v1",
		context.DeadlineExceeded: "stale v1",
		circuitbreaker.ErrOpen:   "stale v1",
		fmt.Errorf("third-party breaker: %w", policies.ErrBreakerOpen): "stale v1",
	} {
		var failing bool
		f := newFixture(cache.Config{}, respondInSequence(respondVersion(), abortResponse), func(next http.RoundTripper) http.RoundTripper {
			return transportFunc(func(req *http.Request) (*http.Response, error) {
				if failing {
					return nil, err
				}
				return next.RoundTrip(req)
			})
		})
		f.get()
		failing = true
		assert.Equal(t, expected, f.get().formatSummary(), err)
		failing = false
		assert.Equal(t, expected, f.get().formatSummary(), "during an outage after %v", err)
	}
}

func TestStaleIsServedDuringOutageByDefault(t *testing.T) {
	for name, failure := range map[string]handler{
		"503": respondStatus(503), "aborted": abortResponse, "truncated": flushThen("a", abortResponse), "server closed": nil,
	} {
		forEachProtocol(t, name, func(t *testing.T, p protocol) {
			f := p.newFixture(t, respondInSequence(respondVersion(), failure), cache.New(identityConfig),
				newBearerLayer(func() string { return "ann" }))
			f.get()
			if failure == nil {
				f.server.Close()
			}
			assert.Equal(t, "stale v1, stale v1", f.get().formatSummary()+", "+f.get().formatSummary())
		})
	}
}

func TestRejectedClientCertificateIsAnError(t *testing.T) {
	var revoked atomic.Bool
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	// In TLS 1.2 the alert always arrives during the handshake.
	server.TLS = &tls.Config{MaxVersion: tls.VersionTLS12, ClientAuth: tls.RequireAnyClientCert, VerifyConnection: func(tls.ConnectionState) error {
		if revoked.Load() {
			return errors.New("certificate revoked")
		}
		return nil
	}}
	server.StartTLS()
	defer server.Close()
	base := server.Client().Transport.(*http.Transport)
	base.DisableKeepAlives, base.TLSClientConfig.Certificates = true, server.TLS.Certificates
	rt := cache.New(identityConfig)(base)
	require.NoError(t, fetch(rt, withURL(server.URL)).err)
	revoked.Store(true)
	require.ErrorContains(t, fetch(rt, withURL(server.URL)).err, "bad certificate")
}

func TestTokenErrorIsNotShared(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var tokenCount atomic.Int32
		f := newFixture(cache.Config{}, respondVersion(), newOAuth2Layer(tokenSourceFunc(func() (*oauth2.Token, error) {
			if tokenCount.Add(1) == 1 {
				time.Sleep(time.Second)
				return nil, errors.New("the grant of ann is revoked")
			}
			return &oauth2.Token{AccessToken: "bob"}, nil
		})))
		ann, bob := startFetch(f), startFetch(f)
		assert.Equal(t, "error, miss v1", (<-ann).formatSummary()+", "+(<-bob).formatSummary())
	})
}

func TestWaitForOriginBeforeStale(t *testing.T) {
	const second = time.Second
	slow, stack := respondAfter(25*second, respondVersion()), newStackLayer(policies.Default())
	retryLater := respondStatus(503, "Retry-After", "20")
	for name, tc := range map[string]struct {
		maxWait, timeout time.Duration
		origin           handler
		expected         string
		elapsed          time.Duration
	}{
		"slow response":           {0, 0, slow, "miss v2", 25 * second},
		"slow within a deadline":  {0, 30 * second, slow, "miss v2", 25 * second},
		"slow declared body":      {0, 0, flushThen("a", slow, "Content-Length", "3"), "miss av2", 25 * second},
		"slow stream":             {0, 0, flushThen("a", slow), "miss av2", 25 * second},
		"slow beyond a deadline":  {0, 10 * second, slow, "stale v1", 9 * second},
		"failed attempt":          {0, 0, retryLater, "stale v1", 5 * second},
		"failed attempt later on": {0, 0, respondAfter(8*second, retryLater), "stale v1", 8 * second},
		"Patience":                {2 * second, 0, slow, "stale v1", 2 * second},
		"Patience and a deadline": {20 * second, 10 * second, slow, "stale v1", 5 * second},
	} {
		runSynctest(t, name, func(t *testing.T) {
			f := newFixture(cache.Config{Patience: tc.maxWait}, respondInSequence(respondVersion(), tc.origin), stack)
			f.get()
			var options []requestOption
			if tc.timeout > 0 {
				options = append(options, withTimeout(t, tc.timeout))
			}
			actual := f.get(options...)
			assert.Equal(t, tc.expected, actual.formatSummary())
			assert.Equal(t, tc.elapsed, actual.elapsed)
			synctest.Sleep(time.Minute)
		})
	}
}

func TestCancellationKeepsStaleEntry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(identityConfig, respondInSequence(respondVersion(), blockUntilCanceled, abortResponse))
		f.get()
		ctx, cancel := context.WithCancelCause(t.Context())
		cancelled := startFetch(f, withContext(ctx))
		cancel(errors.New("shutting down"))
		require.Error(t, (<-cancelled).err)
		synctest.Wait()
		assert.Equal(t, "stale v1", f.get().formatSummary())
	})
}
