package roundtripper_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestFailingPathDoesNotFailHealthyPath(t *testing.T) {
	for name, cfg := range map[string]policies.Config{"Default": policies.Default(), "RPC": policies.RPC(), "Upload": policies.Upload()} {
		runInBubble(t, name, func(t *testing.T) {
			server := newChaosTransport(chaos.Status(500).Path("/bad"))
			rt := newStack(t, server, cfg)
			var wg sync.WaitGroup
			wg.Go(func() {
				sendAtRate(600, 50*time.Millisecond, func(int) callResult { return sendGET(t.Context(), rt, apiURL+"/bad") })
			})
			results := sendAtRate(60, 500*time.Millisecond, func(int) callResult { return sendGET(t.Context(), rt, apiURL+"/good") })
			wg.Wait()
			assertAllSucceeded(t, results)
			assert.Zero(t, getMaxDuration(results))
			assert.Less(t, countRequests(server), 600, "the breaker still sheds calls to /bad")
		})
	}
}

func TestThrottledCredentialDoesNotDelayAnother(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var events eventRecorder
		server := newChaosTransport(chaos.Status(429, chaos.RetryAfter(5*time.Second)).If(matchHeader("X-Api-Key", "exhausted")))
		rt := newStack(t, server, policies.Default(), roundtripper.WithObserver(events.observe))
		var wg sync.WaitGroup
		wg.Go(func() {
			sendAtRate(400, 50*time.Millisecond, func(int) callResult { return getWithTimeout(rt, apiURL, 10*time.Second, "X-Api-Key", "exhausted") })
		})
		results := sendAtRate(40, 500*time.Millisecond, func(int) callResult { return getWithTimeout(rt, apiURL, 10*time.Second, "X-Api-Key", "valid") })
		wg.Wait()
		assertAllSucceeded(t, results)
		assert.Zero(t, getMaxDuration(results))
		assert.NotEmpty(t, filterEvents[policies.HoldOffStarted](&events), "the exhausted key is paused")
	})
}

// newSingleAttemptConfig makes each call one result for the breaker, and each rejection immediate.
func newSingleAttemptConfig(getKey policies.KeyFunc) policies.Config {
	return policies.Config{
		Retry:   policies.Retry{Disabled: true},
		Breaker: policies.Breaker{OpenFor: time.Hour, Grace: policies.Off, Key: getKey},
	}
}

// sendUntilRejected returns the error of the first call that the breaker rejects.
func sendUntilRejected(t *testing.T, send func(index int) callResult) *policies.Error {
	t.Helper()
	for index := range 200 {
		if err := send(index).err; err != nil {
			require.ErrorIs(t, err, policies.ErrBreakerOpen)
			return policies.AsError(err)
		}
	}
	require.FailNow(t, "the breaker rejected none of 200 calls")
	return nil
}

func getRejectionScope(t *testing.T, err error) policies.Scope {
	t.Helper()
	var limit *policies.LimitError
	require.ErrorAs(t, err, &limit)
	return limit.Scope
}

func TestRejectionNamesItsScopeWithoutPathOrCredential(t *testing.T) {
	// Letters keep a segment from being taken for an ID.
	getWord := func(index int) string { return string(rune('a' + index%26)) }
	for scope, getSuffixes := range map[policies.Scope]func(index int) (path, credential string){
		policies.ScopePath:       func(int) (string, string) { return "", "" },
		policies.ScopeRoute:      func(index int) (string, string) { return fmt.Sprint("/", index), "" },
		policies.ScopeCredential: func(index int) (string, string) { return "/" + getWord(index), "" },
		policies.ScopeOrigin:     func(index int) (string, string) { return "/" + getWord(index), getWord(index) },
	} {
		runInBubble(t, string(scope), func(t *testing.T) {
			var events eventRecorder
			rt := newStack(t, newChaosTransport(chaos.Status(500)), newSingleAttemptConfig(nil), roundtripper.WithObserver(events.observe))
			err := sendUntilRejected(t, func(index int) callResult {
				path, credential := getSuffixes(index)
				return sendRequest(rt, newRequest(t.Context(), http.MethodGet, apiURL+"/SECRET"+path+"?q=SECRET", nil, "Authorization", "Bearer SECRET"+credential))
			})

			assert.Equal(t, scope, getRejectionScope(t, err))
			assert.ErrorContains(t, err, "breaker open for this "+string(scope))
			changes, rejections := filterEvents[policies.BreakerChanged](&events), filterEvents[policies.Refused](&events)
			require.NotEmpty(t, changes)
			assert.Equal(t, policies.BreakerOpen, changes[0].To)
			for _, change := range changes {
				assert.Equal(t, scope, change.Scope)
			}
			require.Len(t, rejections, 1)
			assert.Equal(t, scope, rejections[0].Limit.Scope)
			stats := rt.Stats()
			require.Len(t, stats, 1)
			assert.Equal(t, policies.BreakerOpen, stats[0].Breaker)
			assert.Equal(t, scope, stats[0].BreakerScope)
			assert.Equal(t, 1, stats[0].OpenScopes)

			statsJSON, marshalErr := json.Marshal(stats)
			require.NoError(t, marshalErr)
			assert.NotContains(t, fmt.Sprintf("%v %+v %s", err, events.events, statsJSON), "SECRET")
		})
	}
}

func TestHoldOffRejectionNamesTheCredentialScope(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := policies.Config{Retry: policies.Retry{Disabled: true}, HoldOff: policies.HoldOff{MaxWait: time.Second}}
		rt := newStack(t, newChaosTransport(chaos.Status(429, chaos.RetryAfter(5*time.Second))), cfg)
		var err error
		for range 6 {
			err = getWithTimeout(rt, apiURL+"/SECRET", time.Minute, "X-Api-Key", "SECRET").err
		}
		require.ErrorIs(t, err, policies.ErrRateLimited)
		assert.Equal(t, policies.ScopeCredential, getRejectionScope(t, err))
		assert.NotContains(t, policies.AsError(err).Error(), "SECRET")
	})
}

func TestOpenScopeAdmitsCallsOutsideIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newChaosTransport(chaos.Status(500).Path("/orders").If(matchHeader("X-Api-Key", "first")))
		rt := newStack(t, server, newSingleAttemptConfig(nil))
		send := func(path, key string) callResult {
			return getWithTimeout(rt, apiURL+path, time.Minute, "X-Api-Key", key)
		}
		err := sendUntilRejected(t, func(index int) callResult { return send(fmt.Sprint("/orders/", index), "first") })
		require.Equal(t, policies.ScopeRoute, getRejectionScope(t, err))

		assert.ErrorIs(t, send("/orders/9999", "first").err, policies.ErrBreakerOpen)
		send("/users/1", "first").requireOK(t, "ok")
		send("/orders/1", "second").requireOK(t, "ok")
	})
}

func TestExplicitBreakerKeyReplacesNestedScopes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var events eventRecorder
		server := newChaosTransport(chaos.Status(500).Path("/bad"))
		cfg := newSingleAttemptConfig(func(req *http.Request) string { return req.Header.Get("Tenant") })
		rt := newStack(t, server, cfg, roundtripper.WithObserver(events.observe))
		send := func(url, tenant string) callResult { return getWithTimeout(rt, url, time.Minute, "Tenant", tenant) }
		err := sendUntilRejected(t, func(int) callResult { return send(apiURL+"/bad", "first") })

		assert.Equal(t, 20, countRequests(server))
		assert.Equal(t, policies.ScopeKey, getRejectionScope(t, err))
		assert.ErrorIs(t, send(apiURL+"/good", "first").err, policies.ErrBreakerOpen, "the key covers every path")
		assert.ErrorIs(t, send(backupURL+"/good", "first").err, policies.ErrBreakerOpen, "the key covers every origin")
		assert.Equal(t, 500, send(apiURL+"/bad", "second").status, "the path has no breaker of its own")
		changes := filterEvents[policies.BreakerChanged](&events)
		require.Len(t, changes, 1)
		assert.Equal(t, policies.ScopeKey, changes[0].Scope)
		scopes := map[string]policies.Scope{}
		for _, row := range rt.Stats() {
			if row.BreakerScope != "" {
				scopes[row.Origin] = row.BreakerScope
			}
		}
		assert.Equal(t, map[string]policies.Scope{"first": policies.ScopeKey}, scopes)
	})
}

func TestExplicitHoldOffKeyReplacesTheCredential(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := policies.Config{Retry: policies.Retry{Disabled: true}, HoldOff: policies.HoldOff{MaxWait: time.Second, Key: policies.Overall}}
		rt := newStack(t, newChaosTransport(chaos.Status(429, chaos.RetryAfter(5*time.Second))), cfg)
		for range 5 {
			require.Equal(t, 429, getWithTimeout(rt, apiURL, time.Minute, "X-Api-Key", "first").status)
		}
		err := getWithTimeout(rt, apiURL, time.Minute, "X-Api-Key", "second").err
		require.ErrorIs(t, err, policies.ErrRateLimited)
		assert.Equal(t, policies.ScopeKey, getRejectionScope(t, err))
	})
}

func TestBrokenEndpointDoesNotAffectOtherMethodsOrCredentials(t *testing.T) {
	for _, tc := range []struct {
		healthyPath string
		tokenCount  int
	}{{"/orders", 1}, {"/profile", 47}, {"/profile", 3000}} {
		runInBubble(t, fmt.Sprint(tc), func(t *testing.T) {
			rt := newStack(t, newChaosTransport(chaos.Status(500).Method(http.MethodPost)), policies.Default())
			results := sendAtRate(3000, 20*time.Millisecond, func(index int) callResult {
				token := fmt.Sprint("Bearer ", index%tc.tokenCount)
				if index%50 == 49 {
					return sendRequest(rt, newRequest(t.Context(), http.MethodGet, apiURL+tc.healthyPath, nil, "Authorization", token))
				}
				return sendRequest(rt, newPOST(t.Context(), apiURL+"/orders", "Authorization", token))
			})
			for index := 49; index < len(results); index += 50 {
				results[index].requireOK(t, "ok")
				assert.Zero(t, results[index].duration)
			}
			assert.ErrorIs(t, errors.Join(results[2997].err, results[2998].err), policies.ErrBreakerOpen)
		})
	}
}

func TestIdleOpenBreakerDoesNotRejectABurstAfterRecovery(t *testing.T) {
	for name, tc := range map[string]struct{ grace, idleTime time.Duration }{"grace": {0, 20 * time.Second}, "no grace": {policies.Off, 2 * time.Minute}} {
		runInBubble(t, name, func(t *testing.T) {
			server := newChaosTransport(chaos.Status(503))
			rt := newStack(t, server, policies.Config{Retry: policies.Retry{Disabled: true}, Breaker: policies.Breaker{Grace: tc.grace}})
			getConcurrently(t.Context(), rt, apiURL, 50)
			require.NotZero(t, rt.Stats()[0].OpenScopes)
			server.SetRules(chaos.Latency(50 * time.Millisecond))
			time.Sleep(tc.idleTime)
			assertAllSucceeded(t, getConcurrently(t.Context(), rt, apiURL, 50))
		})
	}
}

func TestBodyFailureIsAttributedToTheCredentialOfItsRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := newSingleAttemptConfig(nil)
		cfg.Breaker.Failures = 2
		rt := newStack(t, newChaosTransport(chaos.Download.Cut(1).If(matchHeader("X-Api-Key", "first"))), cfg)
		send := func(key string) callResult { return getWithTimeout(rt, apiURL, time.Minute, "X-Api-Key", key) }
		send("second").requireOK(t, "ok")
		require.Error(t, send("first").readErr)
		require.Error(t, send("first").readErr)
		assert.ErrorIs(t, send("first").err, policies.ErrBreakerOpen)
	})
}

func TestBreakerOpensUnderABaseThatSetsTheCredentialInPlace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newChaosTransport(chaos.Status(500).Path("/orders"))
		rt := newStack(t, transportFunc(func(req *http.Request) (*http.Response, error) {
			req.Header.Set("Authorization", "Bearer token")
			return server.RoundTrip(req)
		}), newSingleAttemptConfig(nil))
		sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
		err := sendUntilRejected(t, func(int) callResult { return sendGET(t.Context(), rt, apiURL+"/orders") })
		assert.Equal(t, policies.ScopePath, getRejectionScope(t, err))
	})
}
