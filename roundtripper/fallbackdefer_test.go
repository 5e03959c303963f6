package roundtripper_test

import (
	"maps"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

const primaryHost, backupHost = "api.test", "backup.test"

var withMirror = roundtripper.WithFallback(apiURL, roundtripper.Route{URL: backupURL, Mirror: true})

// faultsAfterDelivery do not prove that the request was not processed.
var faultsAfterDelivery = map[string]chaos.Rule{
	"responds 503": chaos.Status(503), "responds 401": chaos.Status(401), "responds 404": chaos.Status(404), "hangs": chaos.Hang(),
}

func TestShortOutageOfPrimaryAndBackupLosesNoCall(t *testing.T) {
	for name, tc := range map[string]struct {
		method string
		fault  chaos.Rule
	}{
		"GET, 503":      {http.MethodGet, chaos.Status(503)},
		"GET, refused":  {http.MethodGet, chaos.Refuse()},
		"POST, refused": {http.MethodPost, chaos.Refuse()},
	} {
		for backupName, backupOutage := range map[string]time.Duration{"backup recovers": 2 * time.Second, "backup stays down": chaos.Forever} {
			runInBubble(t, name+", "+backupName, func(t *testing.T) {
				server := newChaosTransport(tc.fault.Host(primaryHost).Between(0, 2*time.Second), tc.fault.Host(backupHost).Between(0, backupOutage))
				rt := newStack(t, server, policies.Default(), roundtripper.WithFallback(apiURL, roundtripper.Route{URL: backupURL}))
				assertAllSucceeded(t, sendAtRate(200, 20*time.Millisecond, func(int) callResult {
					return sendRequest(rt, newRequest(newTimeoutContext(t, 10*time.Second), tc.method, apiURL, nil))
				}))
				assert.EqualValues(t, 200, server.Stats().Deliveries)
			})
		}
	}
}

func TestFailingRouteLosesNoCallThatSucceedsWithoutIt(t *testing.T) {
	const second = time.Second
	for primaryName, primary := range map[string]struct {
		method  string
		fault   chaos.Rule
		timeout time.Duration
	}{
		"GET, 503 for 3s":              {"GET", chaos.Status(503).Between(0, 3*second), 30 * second},
		"GET, 503 for 3s, no deadline": {"GET", chaos.Status(503).Between(0, 3*second), 0},
		"GET, five 503s":               {"GET", chaos.Status(503).First(5), 60 * second},
		"GET, Retry-After 5s":          {"GET", chaos.Status(429, chaos.RetryAfter(5*second)).First(1), 10 * second},
		"GET, Retry-After 7s":          {"GET", chaos.Status(429, chaos.RetryAfter(7*second)).First(1), 10 * second},
		"GET, slow response":           {"GET", chaos.Latency(9 * second), 10 * second},
		"GET, one hang":                {"GET", chaos.Hang().First(1), 0},
		"POST, slow response":          {"POST", chaos.Latency(9 * second), 10 * second},
		"POST, refused for 3s":         {"POST", chaos.Refuse().Between(0, 3*second), 30 * second},
		"POST, Retry-After 5s":         {"POST", chaos.Status(429, chaos.RetryAfter(5*second)).First(1), 10 * second},
	} {
		backupFaults := map[string]chaos.Rule{
			"refuses":     chaos.Refuse(),
			"has no host": chaos.NoSuchHost(),
			"dial hangs":  chaos.DialTimeout(chaos.Forever),
			"throttles":   chaos.Status(429, chaos.RetryAfter(4*second)),
		}
		if primary.method == http.MethodGet {
			maps.Copy(backupFaults, faultsAfterDelivery)
		}
		for backupName, backupFault := range backupFaults {
			runInBubble(t, primaryName+"/backup "+backupName, func(t *testing.T) {
				for _, opts := range [][]roundtripper.Option{nil, {withMirror}} {
					rt := newStack(t, newChaosTransport(primary.fault.Host(primaryHost), backupFault.Host(backupHost)), policies.Default(), opts...)
					r := sendRequest(rt, newRequest(newOptionalTimeoutContext(t, primary.timeout), primary.method, apiURL, nil))
					require.True(t, r.isSuccess(), "route count %d: status %d, error %v", len(opts), r.status, r.err)
				}
			})
		}
	}
}

// A POST cannot return from a route that may have processed it, so only the first one may be lost.
func TestPOSTStaysWithThePrimaryAfterTheRouteHasFailed(t *testing.T) {
	for name, fault := range faultsAfterDelivery {
		runInBubble(t, name, func(t *testing.T) {
			server := newChaosTransport()
			rt := newStack(t, server, policies.Default(), withMirror)
			post := func() callResult {
				server.SetRules(chaos.Status(429, chaos.RetryAfter(5*time.Second)).Host(primaryHost).First(1), fault.Host(backupHost))
				return sendRequest(rt, newPOST(newTimeoutContext(t, 10*time.Second), apiURL))
			}
			require.False(t, post().isSuccess())
			require.Equal(t, 2, countRequests(server), "the POST is not resent to the primary")
			post().requireOK(t, "ok")
		})
	}
}

func TestClientErrorOfARouteIsReturnedIfThePrimaryStaysDown(t *testing.T) {
	for name, fault := range map[string]chaos.Rule{"503": chaos.Status(503), "refused": chaos.Refuse(), "hang": chaos.Hang()} {
		runInBubble(t, name, func(t *testing.T) {
			server := newChaosTransport(fault.Host(primaryHost), chaos.Status(404, chaos.Body("no such item")).Host(backupHost))
			rt := newStack(t, server, policies.Config{Timeouts: policies.Timeouts{Attempt: 3 * time.Second}}, withMirror)
			r := getWithTimeout(rt, apiURL, 10*time.Second)
			require.NoError(t, r.err)
			require.NoError(t, r.readErr)
			assert.Equal(t, 404, r.status)
			assert.Equal(t, "no such item", r.body)
			assert.Equal(t, 1, r.getReport().Route)
			for _, row := range rt.Stats() {
				assert.Zero(t, row.InFlight, row.Origin)
			}
		})
	}
}

func TestRouteAfterDoesNotCancelAPOSTThatNoRouteMayTake(t *testing.T) {
	for name, tc := range map[string]struct {
		fault            chaos.Rule
		acceptDuplicates bool
		expected         roundtripper.Report
	}{
		"sent":                   {fault: chaos.Latency(5 * time.Second), expected: roundtripper.Report{Attempts: 1}},
		"sent, AcceptDuplicates": {chaos.Latency(5 * time.Second), true, roundtripper.Report{Attempts: 2, Route: 1}},
		"still connecting":       {fault: chaos.SlowConnect(5 * time.Second), expected: roundtripper.Report{Attempts: 2, Route: 1}},
	} {
		runInBubble(t, name, func(t *testing.T) {
			rt := newStack(t, newChaosTransport(tc.fault.Host(primaryHost)), policies.Default(),
				roundtripper.WithFallback(apiURL, roundtripper.Route{URL: backupURL, After: time.Second, AcceptDuplicates: tc.acceptDuplicates}))
			r := sendRequest(rt, newPOST(t.Context(), apiURL))
			r.requireOK(t, "ok")
			assert.Equal(t, tc.expected, r.getReport())
		})
	}
}

func TestRPCReservesTimeForAMirror(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newChaosTransport(chaos.Hang().Host(primaryHost), chaos.Latency(time.Second).Host(backupHost))
		r := sendGET(t.Context(), newStack(t, server, policies.RPC(), withMirror), apiURL)
		r.requireOK(t, "ok")
		assert.Equal(t, 1, r.getReport().Route)
		assert.Equal(t, policies.RPC().Timeouts.Attempt+time.Second, r.duration)
	})
}

func TestMirrorRespondsWithoutWaitingForRetryAfter(t *testing.T) {
	for _, method := range []string{http.MethodGet, http.MethodPost} {
		runInBubble(t, method, func(t *testing.T) {
			server := newChaosTransport(chaos.Status(429, chaos.RetryAfter(30*time.Second)).Host(primaryHost))
			rt := newStack(t, server, policies.Default(), withMirror)
			for range 10 { // the later calls find the primary held off
				r := sendRequest(rt, newRequest(t.Context(), method, apiURL, nil))
				r.requireOK(t, "ok")
				assert.Equal(t, 1, r.getReport().Route)
				assert.Zero(t, r.duration)
			}
		})
	}
}

func TestMirrorUsesTheConfigOfTheRequestsPrefix(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := policies.Config{
			Timeouts: policies.Timeouts{Attempt: time.Second},
			Prefixes: map[string]policies.Config{apiURL + "/audio": {Timeouts: policies.Timeouts{Attempt: time.Minute}}},
		}
		server := newChaosTransport(chaos.NoSuchHost().Host(primaryHost), chaos.Latency(20*time.Second).Host(backupHost))
		rt := newStack(t, server, cfg, withMirror)
		sendGET(t.Context(), rt, apiURL+"/audio/1").requireOK(t, "ok")
		assert.ErrorIs(t, sendGET(t.Context(), rt, apiURL+"/text/1").err, policies.ErrAttemptTimeout)
	})
}

// newScriptedTransport responds to each host with its statuses in order, and then with 200.
func newScriptedTransport(statuses map[string][]int) http.RoundTripper {
	return transportFunc(func(req *http.Request) (*http.Response, error) {
		resp := &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Retry-After": {"1"}}, Body: http.NoBody, Request: req}
		if rest := statuses[req.URL.Host]; len(rest) > 0 {
			resp.StatusCode, statuses[req.URL.Host] = rest[0], rest[1:]
		}
		return resp, req.Body.Close()
	})
}

func TestKeyedPOSTKeepsItsRetriesWithAMirror(t *testing.T) {
	for name, statuses := range map[string]map[string][]int{
		"409 after a deferral": {"api.test": {503, 409}},
		"503 on the mirror":    {"api.test": {429}, "backup.test": {503}},
	} {
		runInBubble(t, name, func(t *testing.T) {
			rt := newStack(t, newScriptedTransport(statuses), policies.Default(), roundtripper.WithFallback(apiURL, route{URL: backupURL, Mirror: true}))
			sendRequest(rt, newPOST(t.Context(), apiURL, "Idempotency-Key", "k")).requireOK(t, "")
		})
	}
}

func TestRouteAfterDoesNotOverrideWithoutRetry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newChaosTransport(chaos.Status(503).Host("backup.test"), chaos.Latency(5*time.Second).Host("api.test"))
		rt := newStack(t, server, policies.Default(), roundtripper.WithFallback(apiURL, route{URL: backupURL, Mirror: true, After: time.Second}))
		sendGET(roundtripper.WithoutRetry(t.Context()), rt, apiURL)
		assert.Equal(t, 2, countRequests(server))
	})
}

func TestSlowBackupGetsMostOfTheDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newChaosTransport(chaos.Status(503).Host("api.test"), chaos.Latency(35*time.Second).Host("backup.test"))
		rt := newStack(t, server, policies.Default(), roundtripper.WithFallback(apiURL, route{URL: backupURL, Mirror: true}))
		getWithTimeout(rt, apiURL, time.Minute).requireOK(t, "ok")
	})
}

func TestAcceptDuplicatesRouteGetsAnUnkeyedPOSTOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		slowRoute := newChaosTransport(chaos.Latency(5 * time.Second))
		rt := newStack(t, newChaosTransport(chaos.Status(500)), policies.Default(), roundtripper.WithFallback(apiURL,
			route{URL: backupURL, AcceptDuplicates: true, Transport: slowRoute},
			route{URL: "https://last.test", AcceptDuplicates: true, After: time.Second}))
		assert.Equal(t, http.StatusInternalServerError, sendRequest(rt, newPOST(t.Context(), apiURL)).status)
		assert.Equal(t, 1, countRequests(slowRoute))
	})
}
