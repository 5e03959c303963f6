package roundtripper_test

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

const serviceURL = "https://service.test/v1"

// cluster is three endpoints, a.test to c.test, each with the key "secret-" and its letter.
type cluster struct {
	mu       sync.Mutex
	received []string // the letter of each request
}

func newEndpoint(letter string) roundtripper.Endpoint {
	return roundtripper.Endpoint{URL: "https://" + letter + ".test/base", Header: http.Header{"x-secret": {"secret-" + letter}}}
}

// newCluster passes handle the endpoint's letter and the request's number, from 1.
func newCluster(
	t *testing.T, cfg policies.Config, handle func(letter string, n int, w http.ResponseWriter, r *http.Request), opts ...roundtripper.Option,
) (*cluster, *roundtripper.Transport) {
	c := new(cluster)
	base := chaos.New(chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		letter := strings.TrimSuffix(r.Host, ".test")
		if expected := []string{"secret-" + letter}; len(letter) == 1 {
			assert.Equal(t, expected, r.Header.Values("X-Secret"))
		} else {
			assert.Empty(t, r.Header.Values("X-Secret"))
		}
		_, _ = io.Copy(io.Discard, r.Body)
		c.mu.Lock()
		c.received = append(c.received, letter)
		n := len(c.received)
		c.mu.Unlock()
		handle(letter, n, w, r)
	})))
	return c, newStack(t, base, cfg, append(opts, roundtripper.WithLoadBalancer(serviceURL, newEndpoint("a"), newEndpoint("b"), newEndpoint("c")))...)
}

// takeReceived returns the letters since the last call.
func (c *cluster) takeReceived() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer func() { c.received = nil }()
	return strings.Join(c.received, "")
}

type endpointStatus struct {
	origin    string
	endpoint  int
	isEjected bool
}

func getEndpointStatus(row roundtripper.OriginStats) endpointStatus {
	return endpointStatus{row.Origin, row.Endpoint, row.Ejected}
}

func countDistinct(letters string) int {
	return len(slices.Compact(slices.Sorted(strings.SplitSeq(letters, ""))))
}

func getAtIntervals(t *testing.T, rt http.RoundTripper, count int, interval time.Duration) {
	var wg sync.WaitGroup
	for range count {
		wg.Go(func() {
			assert.Equal(t, http.StatusOK, sendGET(newTimeoutContext(t, 10*time.Second), rt, serviceURL).status)
		})
		time.Sleep(interval)
	}
	wg.Wait()
}

func TestEqualEndpointsGetEqualShares(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		c, rt := newCluster(t, policies.Default(), func(_ string, _ int, w http.ResponseWriter, r *http.Request) {
			time.Sleep(20 * time.Millisecond)
			fmt.Fprint(w, r.URL.RequestURI())
		})
		for range 900 {
			r := sendGET(t.Context(), rt, serviceURL+"/a%2Fb?q=1")
			r.requireOK(t, "/base/a%2Fb?q=1")
			require.Equal(t, serviceURL+"/a%2Fb?q=1", r.resp.Request.URL.String())
			require.Empty(t, r.resp.Request.Header)
		}
		received := c.takeReceived()
		for _, letter := range []string{"a", "b", "c"} {
			assert.InDelta(t, 300, strings.Count(received, letter), 80)
		}
		sendGET(t.Context(), rt, "https://service.test/v10")
		assert.Equal(t, "service", c.takeReceived())
	})
}

func TestBrokenEndpointIsEjectedAndRestoredByAProbe(t *testing.T) {
	for name, fail := range map[string]http.HandlerFunc{
		"503":         func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) },
		"revoked key": func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusUnauthorized) },
		"reset":       func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
		"hang":        func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() },
	} {
		runInBubble(t, name, func(t *testing.T) {
			var events eventRecorder
			var logged bytes.Buffer
			logTo := roundtripper.LogTo(slog.New(slog.NewTextHandler(&logged, &slog.HandlerOptions{Level: slog.LevelDebug})))
			start := time.Now()
			c, rt := newCluster(t, policies.Default(), func(letter string, n int, w http.ResponseWriter, r *http.Request) {
				if letter == "b" && n > 1 && time.Since(start) < 100*time.Second {
					fail(w, r)
				} else {
					time.Sleep(20 * time.Millisecond)
				}
			}, roundtripper.WithObserver(events.observe), roundtripper.WithObserver(logTo))
			getAtIntervals(t, rt, 900, 100*time.Millisecond)
			assert.Less(t, strings.Count(c.takeReceived(), "b"), 45)
			rows := rt.Stats()
			assert.Equal(t, endpointStatus{"https://b.test", 2, true}, getEndpointStatus(rows[1]))
			assert.Equal(t, serviceURL, rows[1].Service)

			getAtIntervals(t, rt, 600, 100*time.Millisecond)
			assert.Greater(t, strings.Count(c.takeReceived(), "b"), 80)
			changes := filterEvents[policies.EndpointChanged](&events)
			require.Len(t, changes, 2)
			assert.Equal(t, []bool{true, false, true}, []bool{changes[0].Ejected, changes[1].Ejected, changes[0].Endpoint == 2})
			assert.Contains(t, logged.String(), "endpoint ejected")
			assert.NotContains(t, fmt.Sprint(logged.String(), rows, events.events), "secret")
		})
	}
}

func TestTotalOutageEjectsNoEndpointAndRetriesVisitEach(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		c, rt := newCluster(t, policies.Default(), func(_ string, _ int, w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) })
		for range 5 {
			assert.Equal(t, http.StatusBadGateway, sendGET(t.Context(), rt, serviceURL).status)
			received := c.takeReceived()
			assert.Equal(t, []int{3, 3}, []int{countDistinct(received[:3]), countDistinct(received[3:])})
		}
		assert.False(t, slices.ContainsFunc(rt.Stats(), func(row roundtripper.OriginStats) bool { return row.Ejected }))
	})
}

func TestRequestThatMayHaveBeenProcessedStaysWithItsEndpoint(t *testing.T) {
	for name, test := range map[string]struct {
		status                      int
		header                      []string
		isIdempotent                bool
		keyHeaders                  map[string]string
		attemptCount, endpointCount int
	}{
		"unkeyed":             {status: 503, attemptCount: 1, endpointCount: 1},
		"keyed":               {status: 503, header: []string{"Idempotency-Key", "1"}, attemptCount: 3, endpointCount: 1},
		"generated key":       {status: 503, keyHeaders: map[string]string{serviceURL: "X-Job-Key"}, attemptCount: 3, endpointCount: 1},
		"declared idempotent": {status: 503, isIdempotent: true, attemptCount: 3, endpointCount: 3},
		"throttled":           {status: 429, attemptCount: 3, endpointCount: 3},
		"unauthenticated":     {status: 401, attemptCount: 3, endpointCount: 3},
		"forbidden":           {status: 403, attemptCount: 1, endpointCount: 1},
	} {
		runInBubble(t, name, func(t *testing.T) {
			c, rt := newCluster(t, policies.Config{Retry: policies.Retry{IdempotencyHeaders: test.keyHeaders}}, func(_ string, n int, w http.ResponseWriter, _ *http.Request) {
				if n <= 2 {
					w.WriteHeader(test.status)
				}
			})
			ctx := t.Context()
			if test.isIdempotent {
				ctx = roundtripper.WithIdempotent(ctx)
			}
			r, received := sendRequest(rt, newPOST(ctx, serviceURL, test.header...)), c.takeReceived()
			assert.Equal(t, []int{test.attemptCount, test.endpointCount}, []int{len(received), countDistinct(received)})
			assert.Equal(t, test.endpointCount > 1, r.duration == 0 && r.status == http.StatusOK, "another endpoint needs no backoff")
		})
	}
}

func TestLaterCallWithTheSameKeyGoesToTheSameEndpoint(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		c, rt := newCluster(t, policies.Default(), func(_ string, _ int, w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) })
		for range 10 {
			sendRequest(rt, newPOST(roundtripper.WithoutRetry(t.Context()), serviceURL, "Idempotency-Key", "1"))
			time.Sleep(time.Hour)
		}
		assert.Equal(t, 1, countDistinct(c.takeReceived()))
	})
}

func TestKeyStaysWithItsEndpointWhileOtherKeysAreEvicted(t *testing.T) {
	for name, fail := range map[string]func(http.ResponseWriter){
		"after a long wait": func(w http.ResponseWriter) { w.WriteHeader(http.StatusBadGateway) },
		"after a truncation": func(w http.ResponseWriter) {
			w.Header().Set("Content-Length", "2")
			_, _ = io.WriteString(w, "1")
		},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var letters string
			_, rt := newCluster(t, policies.Default(), func(letter string, _ int, w http.ResponseWriter, r *http.Request) {
				if r.Header.Get("Idempotency-Key") == "slow" {
					letters += letter
					time.Sleep(20 * time.Minute)
					fail(w)
				}
			})
			for range 10 {
				sendAtRate(3, 15*time.Minute, func(index int) callResult {
					key := []string{"slow", "other", "other"}[index] // each look-up evicts the idle keys
					return sendRequest(rt, newPOST(roundtripper.WithoutRetry(newTimeoutContext(t, time.Hour)), serviceURL, "Idempotency-Key", key))
				})
				time.Sleep(time.Hour)
			}
			assert.Equal(t, 1, countDistinct(letters))
		})
	}
}

func TestKeyLeavesAnEndpointThatRefusesConnections(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Refuse().First(1)), policies.Default(), roundtripper.WithLoadBalancer(serviceURL, newEndpoint("a"), newEndpoint("b")))
		sendRequest(rt, newPOST(t.Context(), serviceURL, "Idempotency-Key", "1")).requireOK(t, "ok")
		for _, row := range rt.Stats() {
			assert.LessOrEqual(t, row.Attempts, int64(1), row.Origin)
		}
	})
}

func TestRetryLayerAboveABalancerResends(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		_, rt := newCluster(t, policies.Config{Retry: policies.Retry{Disabled: true}}, func(_ string, n int, w http.ResponseWriter, _ *http.Request) {
			if n == 1 {
				w.WriteHeader(http.StatusBadGateway)
			}
		})
		sendGET(t.Context(), roundtripper.Retry(policies.Retry{})(rt), serviceURL).requireOK(t, "")
	})
}

func TestLastAttemptOnAnEndpointHasNoShortTimeout(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		_, rt := newCluster(t, policies.Default(), func(string, int, http.ResponseWriter, *http.Request) { time.Sleep(45 * time.Second) })
		sendGET(roundtripper.WithoutRetry(t.Context()), rt, serviceURL).requireOK(t, "")
	})
}

func TestConcurrentCallsWithOneKeyGoToTheSameEndpoint(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		c, rt := newCluster(t, policies.Default(), func(_ string, n int, w http.ResponseWriter, r *http.Request) {
			if time.Sleep(time.Second); n == 1 && r.Header.Get("Idempotency-Key") == "2" {
				w.WriteHeader(http.StatusTooManyRequests)
			}
		})
		var wg sync.WaitGroup
		for range 10 {
			wg.Go(func() { sendRequest(rt, newPOST(t.Context(), serviceURL, "Idempotency-Key", "1")) })
		}
		wg.Wait()
		assert.Equal(t, 1, countDistinct(c.takeReceived()))

		sendRequest(rt, newPOST(t.Context(), serviceURL, "Idempotency-Key", "2")).requireOK(t, "")
		assert.Equal(t, 2, countDistinct(c.takeReceived()), "an endpoint that rejected a key does not own it")
	})
}

func TestRedirectByAnotherOriginGetsNoEndpointHeader(t *testing.T) {
	for origin, expected := range map[string]string{"https://other.test": "", "https://service.test": "secret-a", serviceURL: "secret-a"} {
		runInBubble(t, origin, func(t *testing.T) {
			rt := newStack(t, chaos.New(chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/base/admin" {
					fmt.Fprint(w, r.Header.Get("X-Secret"))
				} else {
					http.Redirect(w, r, serviceURL+"/admin", http.StatusTemporaryRedirect)
				}
			}))), policies.Default(), roundtripper.WithLoadBalancer(serviceURL, newEndpoint("a")))
			sendRequest(rt, newPOST(t.Context(), origin+"/moved")).requireOK(t, expected)
		})
	}
}

func TestProbesAreASmallShareOfRareCalls(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		c, rt := newCluster(t, policies.Default(), func(letter string, _ int, w http.ResponseWriter, _ *http.Request) {
			if letter == "b" {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		})
		for range 300 {
			sendRequest(rt, newPOST(t.Context(), serviceURL))
			time.Sleep(time.Minute)
		}
		assert.Less(t, strings.Count(c.takeReceived(), "b"), 15)
	})
}

func TestCallsSucceedWhenEveryEndpointBecomesSlow(t *testing.T) {
	for latency, maxLostCount := range map[time.Duration]int{6 * time.Second: 0, 8 * time.Second: 1} {
		runInBubble(t, latency.String(), func(t *testing.T) {
			_, rt := newCluster(t, policies.Default(), func(_ string, n int, _ http.ResponseWriter, _ *http.Request) {
				if n > 10 {
					time.Sleep(latency)
				}
			})
			defer time.Sleep(latency) // for the abandoned handlers
			lostCount := 0
			for range 20 {
				if sendGET(newTimeoutContext(t, 10*time.Second), rt, serviceURL).status != http.StatusOK {
					lostCount++
				}
			}
			assert.LessOrEqual(t, lostCount, maxLostCount)
		})
	}
}

func TestFailoverAfterA429NeedsNoRetryBudget(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		cfg := policies.Config{Retry: policies.Retry{Budget: policies.Budget{Tokens: 1}}}
		_, rt := newCluster(t, cfg, func(_ string, n int, w http.ResponseWriter, _ *http.Request) {
			if n <= 2 {
				w.WriteHeader(http.StatusTooManyRequests)
			}
		})
		sendGET(t.Context(), rt, serviceURL).requireOK(t, "")
	})
}

func TestThrottledEndpointGetsNoCallUntilRetryAfter(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		c, rt := newCluster(t, policies.Default(), func(_ string, n int, w http.ResponseWriter, _ *http.Request) {
			if n == 1 {
				w.Header().Set("Retry-After", "4")
				w.WriteHeader(http.StatusTooManyRequests)
			}
		})
		getAtIntervals(t, rt, 40, 100*time.Millisecond)
		received := c.takeReceived()
		assert.NotContains(t, received[1:], received[:1])
		getAtIntervals(t, rt, 100, 100*time.Millisecond)
		assert.Contains(t, c.takeReceived(), received[:1])
	})
}

func TestRetryAfterOfEachEndpointOutlastsAFallback(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		c, rt := newCluster(t, policies.Config{HoldOff: policies.HoldOff{MaxPause: time.Second}}, func(letter string, _ int, w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Retry-After", cmp.Or(map[string]string{"b": "2"}[letter], "3600"))
			w.WriteHeader(http.StatusTooManyRequests)
		}, roundtripper.WithFallback(serviceURL, roundtripper.Route{URL: backupURL, Mirror: true}))
		sendGET(t.Context(), rt, serviceURL)
		assert.Equal(t, "backupbbb", c.takeReceived()[3:])
	})
}

func TestRetryAfterIsALowerBoundForItsOwnEndpoint(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		c, rt := newCluster(t, policies.Default(), func(_ string, n int, w http.ResponseWriter, _ *http.Request) {
			if n <= 3 {
				w.Header().Set("Retry-After", []string{"3600", "8", "40"}[n-1])
				w.WriteHeader(http.StatusTooManyRequests)
			}
		})
		r := sendGET(t.Context(), rt, serviceURL)
		r.requireOK(t, "")
		assert.InDelta(t, 9.5, r.duration.Seconds(), 1.5)
		received := c.takeReceived()
		assert.Equal(t, received[1:2], received[3:])
	})
}

func TestEachEndpointHasItsOwnLimits(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		var endpoints []roundtripper.Endpoint
		for _, key := range []string{"1", "2", "3"} {
			endpoints = append(endpoints, roundtripper.Endpoint{URL: apiURL, Header: http.Header{"Unknown-Key": {key}}})
		}
		rt := newStack(t, newChaosTransport(), policies.Config{RateLimit: policies.RateLimit{PerSecond: 0.1}}, roundtripper.WithLoadBalancer(apiURL, endpoints...))
		for _, expected := range []time.Duration{0, 0, 0, 10 * time.Second} {
			r := sendRequest(rt, newRequest(t.Context(), http.MethodPost, apiURL, newNonReplayableBody("payload")))
			r.requireOK(t, "ok")
			assert.Equal(t, expected, r.duration)
		}
	})
}

func TestRedirectsAndReconciliationStayWithTheEndpoint(t *testing.T) {
	for _, location := range []string{"result", "/outside", "https://cdn.test/result", ""} {
		runInBubble(t, location, func(t *testing.T) {
			var rt *roundtripper.Transport
			cfg := policies.Config{Retry: policies.Retry{Reconcile: func(ctx context.Context, _ *http.Request) (*http.Response, error) {
				return rt.RoundTrip(newRequest(ctx, http.MethodGet, serviceURL+"/result", nil))
			}}}
			c, rt := newCluster(t, cfg, func(_ string, _ int, w http.ResponseWriter, r *http.Request) {
				switch {
				case r.Method == http.MethodGet:
					fmt.Fprint(w, r.Header.Get("Authorization"))
				case location == "":
					w.WriteHeader(http.StatusBadGateway)
				default:
					w.Header().Set("Location", location)
					w.WriteHeader(http.StatusSeeOther)
				}
			})
			for range 10 {
				r, received := sendRequest(rt, newPOST(t.Context(), serviceURL+"/jobs", "Authorization", "token")), c.takeReceived()
				r.requireOK(t, map[string]string{"result": "token"}[location])
				assert.Equal(t, cmp.Or(map[string]string{"https://cdn.test/result": "cdn"}[location], received[:1]), received[1:])
			}
		})
	}
}

func TestCallFallsBackAfterEveryEndpoint(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		c, rt := newCluster(t, policies.Default(), func(letter string, _ int, w http.ResponseWriter, _ *http.Request) {
			if letter != "backup" {
				w.Header().Set("Retry-After", "30")
				w.WriteHeader(http.StatusTooManyRequests)
			}
		}, roundtripper.WithFallback(serviceURL, roundtripper.Route{URL: backupURL, Mirror: true}))
		r, received := sendRequest(rt, newPOST(t.Context(), serviceURL)), c.takeReceived()
		r.requireOK(t, "")
		assert.Equal(t, 3, countDistinct(received[:3]))
		assert.Equal(t, "backup", received[3:])
		assert.Zero(t, r.duration)
	})
}

func TestEndpointsCanBeReplacedUnderLoad(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		c, rt := newCluster(t, policies.Default(), func(letter string, _ int, w http.ResponseWriter, _ *http.Request) {
			if time.Sleep(50 * time.Millisecond); letter == "b" {
				w.WriteHeader(http.StatusBadGateway)
			}
		})
		time.AfterFunc(9*time.Second, func() {
			assert.NoError(t, rt.UpdateEndpoints(serviceURL, newEndpoint("b"), newEndpoint("d")))
			assert.Error(t, rt.UpdateEndpoints(serviceURL))
			assert.True(t, rt.Stats()[0].Ejected, "b keeps its state")
		})
		getAtIntervals(t, rt, 1000, 10*time.Millisecond)
		c.takeReceived()
		getAtIntervals(t, rt, 10, time.Millisecond)
		assert.NotContains(t, c.takeReceived(), "a")
		rows := rt.Stats()
		require.Len(t, rows, 3)
		assert.Equal(t, endpointStatus{"https://b.test", 1, true}, getEndpointStatus(rows[0]))
		assert.Equal(t, endpointStatus{"https://d.test", 2, false}, getEndpointStatus(rows[1]))
		assert.ErrorContains(t, rt.UpdateEndpoints(apiURL, newEndpoint("a")), "WithLoadBalancer was not given for "+apiURL)
	})
}

func TestRetryAfterHoldsForAnEndpointThatIsAddedAgain(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		var c *cluster
		var rt *roundtripper.Transport
		c, rt = newCluster(t, policies.Default(), func(letter string, n int, w http.ResponseWriter, _ *http.Request) {
			if n == 1 {
				assert.NoError(t, rt.UpdateEndpoints(serviceURL, newEndpoint("d")))
				assert.NoError(t, rt.UpdateEndpoints(serviceURL, newEndpoint(letter)))
				w.Header().Set("Retry-After", "20")
				w.WriteHeader(http.StatusTooManyRequests)
			}
		})
		assert.GreaterOrEqual(t, sendGET(t.Context(), rt, serviceURL).duration, 20*time.Second)
		assert.Len(t, c.takeReceived(), 2)
	})
}

func TestKeyThatARouteMayHaveProcessedReachesNoEndpoint(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		c, rt := newCluster(t, policies.Config{Retry: policies.Retry{Disabled: true}}, func(letter string, _ int, w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(cmp.Or(map[string]int{"service": http.StatusBadGateway}[letter], http.StatusTooManyRequests))
		}, roundtripper.WithFallback(serviceURL, roundtripper.Route{URL: "https://service.test/v2"}), roundtripper.WithCallLayers(roundtripper.Retry(policies.Retry{})))
		sendRequest(rt, newPOST(t.Context(), serviceURL, "Idempotency-Key", "1"))
		assert.Equal(t, "service", c.takeReceived()[1:])
	})
}

func TestInvalidEndpointsAreErrorsWithoutSecrets(t *testing.T) {
	for expected, endpoints := range map[string][]roundtripper.Endpoint{
		"has no endpoints":                      nil,
		"endpoint 1 of " + serviceURL + ": URL": {{URL: "a.test"}},
		"no userinfo, query or fragment":        {{URL: apiURL + "?key=secret"}},
		"Header X-Key is empty":                 {{URL: apiURL, Header: http.Header{"X-Key": {"secret\n"}}}},
		"Header Authorization is empty":         {{URL: apiURL, Header: http.Header{"Authorization": {"Bearer "}}}},
		"no wildcard or placeholder":            {{URL: apiURL + "/{region}"}},
		"not a valid header name":               {{URL: apiURL, Header: http.Header{"Bearer secret": {"x"}}}},
		"equal those of an earlier one":         {newEndpoint("a"), newEndpoint("a")},
	} {
		_, err := roundtripper.New(nil, policies.Default(), roundtripper.WithLoadBalancer(serviceURL, endpoints...))
		require.ErrorContains(t, err, expected)
		assert.NotContains(t, err.Error(), "secret")
	}
}

func TestStatsListsEndpointsBeforeTheirFirstCall(t *testing.T) {
	_, rt := newCluster(t, policies.Default(), nil)
	assert.Len(t, rt.Stats(), 3)
}

func TestRejectionInsideAnAttemptLayerDoesNotMoveASentPOST(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		c, rt := newCluster(t, policies.Default(), func(_ string, _ int, w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(http.StatusBadGateway)
		}, roundtripper.WithAttemptLayers(func(next http.RoundTripper) http.RoundTripper {
			return transportFunc(func(req *http.Request) (*http.Response, error) {
				sendRequest(next, req)
				return next.RoundTrip(req)
			})
		}, roundtripper.RateLimit(policies.RateLimit{PerSecond: 0.001})))
		assertOutcomeUnknown(t, sendRequest(rt, newPOST(t.Context(), serviceURL)).err)
		assert.Len(t, c.takeReceived(), 1)
	})
}

func TestRetryAfterHoldsWhenTheListChangesDuringTheWait(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		_, rt := newCluster(t, policies.Default(), func(letter string, n int, w http.ResponseWriter, _ *http.Request) {
			if n <= 3 {
				w.Header().Set("Retry-After", map[string]string{"a": "30", "b": "2", "c": "2"}[letter])
				w.WriteHeader(http.StatusTooManyRequests)
			}
		})
		time.AfterFunc(time.Second, func() { assert.NoError(t, rt.UpdateEndpoints(serviceURL, newEndpoint("a"))) })
		r := sendGET(t.Context(), rt, serviceURL)
		r.requireOK(t, "")
		assert.Equal(t, 30*time.Second, r.duration)
	})
}
