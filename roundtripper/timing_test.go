package roundtripper_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func requireCallEnded(t *testing.T, events *eventRecorder) policies.CallEnded {
	t.Helper()
	time.Sleep(time.Hour) // a duplicate from a timer would arrive meanwhile
	synctest.Wait()
	ended := filterEvents[policies.CallEnded](events)
	require.Len(t, ended, 1)
	return ended[0]
}

func writeSlowBody(w http.ResponseWriter, delay time.Duration) {
	_, _ = io.WriteString(w, "o")
	_ = http.NewResponseController(w).Flush()
	time.Sleep(delay)
	_, _ = io.WriteString(w, "k")
}

func TestTimingAttributesEachPhase(t *testing.T) {
	for name, opts := range map[string][]roundtripper.Option{
		"standard stack":     nil,
		"third-party layers": {roundtripper.WithCallLayers(thirdPartyLayer), roundtripper.WithAttemptLayers(thirdPartyLayer)},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var requestCount atomic.Int32
			base := httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				_, _ = io.Copy(io.Discard, r.Body)
				time.Sleep(2 * time.Second)
				switch requestCount.Add(1) {
				case 2:
					w.WriteHeader(http.StatusServiceUnavailable)
				case 3:
					w.Header().Set("Request-Id", "req_1")
					writeSlowBody(w, 7*time.Second)
				}
			})).Client().Transport.(*http.Transport)
			dial := base.DialContext
			base.DisableKeepAlives, base.DialContext = true, func(ctx context.Context, network, address string) (net.Conn, error) {
				time.Sleep(300 * time.Millisecond)
				return dial(ctx, network, address)
			}
			const prefix = "http://api.test/v1"
			var events eventRecorder
			rt := newStack(t, base, policies.Config{Prefixes: map[string]policies.Config{prefix: {Bulkhead: policies.Bulkhead{MaxConcurrent: 1, MaxWait: time.Minute}}}},
				append(opts, roundtripper.WithCallLayers(roundtripper.RequestID("X-Trace")), roundtripper.WithObserver(events.observe))...)
			go sendGET(t.Context(), rt, prefix) // holds the only permit for 2.3s
			synctest.Wait()

			ctx, getReport := roundtripper.WithReport(t.Context())
			req := newRequest(ctx, "PUT", prefix+"/file", nil, "X-Trace", "id-1")
			req.GetBody = func() (io.ReadCloser, error) {
				return io.NopCloser(io.MultiReader(strings.NewReader("x"), readerFunc(func([]byte) (int, error) {
					time.Sleep(500 * time.Millisecond)
					return 0, io.EOF
				}))), nil
			}
			req.Body, _ = req.GetBody()
			r := sendRequest(rt, req)
			r.requireOK(t, "ok")

			expected := roundtripper.Timing{
				Queue: 2300 * time.Millisecond, Backoff: filterEvents[policies.RetryScheduled](&events)[0].Wait,
				Connect: 600 * time.Millisecond, Upload: time.Second, Server: 4 * time.Second, Body: 7 * time.Second,
			}
			assert.Equal(t, roundtripper.Report{Attempts: 2, Timing: expected}, getReport())
			assert.Equal(t, r.duration, expected.Total())
			ended := filterEvents[policies.CallEnded](&events)
			require.Len(t, ended, 2)
			assert.Equal(t, policies.CallEnded{
				Method: "PUT", Origin: "http://api.test", Attempt: 2, Status: 200, Attempts: 2, Timing: expected,
				RequestID: "id-1", ServerRequestID: "req_1", Prefix: prefix,
			}, ended[1])
		})
	}
}

func TestCallEndsOnceOnEveryPath(t *testing.T) {
	latency := chaos.Latency(time.Second)
	redirect := transportFunc(func(req *http.Request) (*http.Response, error) {
		time.Sleep(3 * time.Second)
		resp := &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: io.NopCloser(strings.NewReader("ok"))}
		if len(req.URL.Path) < 3 {
			resp.StatusCode, resp.Header["Location"] = http.StatusFound, []string{apiURL + "/a" + req.URL.Path}
		}
		return resp, nil
	})
	for name, tc := range map[string]struct {
		base                    http.RoundTripper
		method                  string
		timeouts                policies.Timeouts
		attempts, route, status int
		hasError, isUnknown     bool
	}{
		"success":          {base: newChaosTransport(latency), method: "POST", attempts: 1, status: 200},
		"no body":          {base: newChaosTransport(latency), method: "HEAD", attempts: 1, status: 200},
		"client error":     {base: newChaosTransport(chaos.Status(400)), method: "POST", attempts: 1, status: 400},
		"server error":     {base: newChaosTransport(chaos.Status(500)), method: "POST", attempts: 1, status: 500, isUnknown: true},
		"lost response":    {base: newChaosTransport(chaos.LoseReply()), method: "POST", attempts: 1, hasError: true, isUnknown: true},
		"truncated body":   {base: newChaosTransport(chaos.Download.Cut(1)), method: "POST", attempts: 1, status: 200, hasError: true, isUnknown: true},
		"timeout":          {base: newChaosTransport(chaos.Hang()), method: "POST", attempts: 1, hasError: true, isUnknown: true},
		"invalid timeouts": {base: newChaosTransport(), method: "POST", timeouts: policies.Timeouts{Total: 5}, hasError: true},
		"fallback":         {base: newChaosTransport(chaos.Hang().First(1)), method: "GET", attempts: 2, route: 1, status: 200},
		"redirects":        {base: redirect, method: "GET", attempts: 3, status: 200},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var events eventRecorder
			rt := newStack(t, tc.base, policies.Config{}, roundtripper.WithCallLayers(thirdPartyLayer), roundtripper.WithObserver(events.observe),
				roundtripper.WithFallback(apiURL, route{URL: backupURL, Transport: tc.base}))
			ctx, getReport := roundtripper.WithReport(roundtripper.WithTimeouts(t.Context(), tc.timeouts))
			r := sendRequest(rt, newRequest(ctx, tc.method, apiURL, nil))

			ended, report := requireCallEnded(t, &events), getReport()
			assert.Equal(t, r.duration, report.Timing.Total())
			assert.Equal(t, roundtripper.Report{Attempts: tc.attempts, Route: tc.route, Declined: report.Declined, OutcomeUnknown: tc.isUnknown, Timing: report.Timing}, report)
			assert.Equal(t, policies.CallEnded{
				Method: tc.method, Origin: apiURL, Attempt: max(tc.attempts, 1), Status: tc.status, Err: ended.Err,
				Attempts: tc.attempts, Route: tc.route, OutcomeUnknown: tc.isUnknown, Timing: report.Timing,
			}, ended)
			assert.Equal(t, tc.hasError, ended.Err != nil)
			assert.Equal(t, tc.isUnknown && r.readErr == nil, roundtripper.ReportOf(r.resp, r.err).OutcomeUnknown)
		})
	}
}

func TestCallEndsWithoutEOF(t *testing.T) {
	for name, makeCall := range map[string]func(*testing.T, *roundtripper.Transport){
		"closed twice": func(t *testing.T, rt *roundtripper.Transport) {
			resp := openResponse(t.Context(), t, rt, apiURL)
			resp.Body.Close()
			resp.Body.Close()
		},
		"unread past BodyIdle": func(t *testing.T, rt *roundtripper.Transport) {
			resp := openResponse(t.Context(), t, rt, apiURL)
			t.Cleanup(func() { resp.Body.Close() })
		},
		"canceled and never closed": func(t *testing.T, rt *roundtripper.Transport) {
			openResponse(newCancelingContext(t, time.Second), t, rt, apiURL)
		},
		"redirect that is not followed": func(t *testing.T, rt *roundtripper.Transport) {
			openResponse(t.Context(), t, rt, apiURL+"/redirect").Body.Close()
		},
		"panic": func(t *testing.T, rt *roundtripper.Transport) {
			assert.Panics(t, func() { sendGET(t.Context(), rt, apiURL+"/panic") })
		},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var events eventRecorder
			makeCall(t, newStack(t, transportFunc(func(req *http.Request) (*http.Response, error) {
				resp := &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Location": {apiURL}}, Body: newNonReplayableBody("ok")}
				switch req.URL.Path {
				case "/panic":
					panic("transport")
				case "/redirect":
					resp.StatusCode = http.StatusFound
				}
				return resp, nil
			}), policies.Config{}, roundtripper.WithObserver(events.observe)))
			assert.Equal(t, name == "panic", requireCallEnded(t, &events).OutcomeUnknown)
		})
	}
}

func TestStatsCountUnknownOutcomesWithoutAnObserver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Sequence(chaos.LoseReply(), chaos.Status(400), chaos.Download.Cut(1), chaos.Status(500))), policies.Config{})
		for _, expected := range []int64{1, 1, 2, 3, 3} {
			sendRequest(rt, newPOST(t.Context(), apiURL))
			assert.Equal(t, expected, rt.Stats()[0].UnknownOutcomes)
		}
	})
}

func TestReportSumsCallsAndExcludesNestedOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tokenClient := newStack(t, transportFunc(func(*http.Request) (*http.Response, error) { return nil, io.ErrUnexpectedEOF }), policies.Config{})
		fetchToken := func(next http.RoundTripper) http.RoundTripper {
			return transportFunc(func(req *http.Request) (*http.Response, error) {
				sendRequest(tokenClient, newPOST(req.Context(), backupURL+"/token"))
				return next.RoundTrip(req)
			})
		}
		rt := newStack(t, newChaosTransport(chaos.Sequence(chaos.LoseReply(), chaos.Latency(time.Second))), policies.Config{}, roundtripper.WithAttemptLayers(fetchToken))
		outer, getOuterReport := roundtripper.WithReport(t.Context())
		require.Error(t, sendRequest(rt, newPOST(outer, apiURL)).err)
		inner, getInnerReport := roundtripper.WithReport(outer)
		sendRequest(rt, newPOST(inner, apiURL)).requireOK(t, "ok")

		expected := roundtripper.Report{Attempts: 1, Timing: roundtripper.Timing{Server: time.Second}}
		assert.Equal(t, expected, getInnerReport())
		expected.Attempts, expected.OutcomeUnknown = 2, true
		assert.Equal(t, expected, getOuterReport())
	})
}

func TestSkipCallEndedKeepsTheOtherEvents(t *testing.T) {
	var events eventRecorder
	rt := roundtripper.Chain(newChaosTransport(), roundtripper.Observe(events.observe), roundtripper.Retry(policies.Retry{}))
	rt.(callopts.CallEndedSkipper).SkipCallEnded()
	sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
	assert.Equal(t, []string{"AttemptStarted1", "AttemptEnded1"}, getEventNames(&events))
}

func TestLogOfCallEnded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		base := transportFunc(func(*http.Request) (*http.Response, error) {
			time.Sleep(9 * time.Second)
			return nil, errors.New("secret")
		})
		rt := newStack(t, base, policies.Config{Prefixes: map[string]policies.Config{apiURL + "/v1": {}}},
			roundtripper.WithObserver(roundtripper.LogTo(slog.New(slog.NewTextHandler(&log, nil)))))
		sendRequest(rt, newPOST(t.Context(), "https://user:secret@api.test/v1/secret?secret", "X-Request-Id", "id-1", "Authorization", "secret"))
		assert.NotContains(t, log.String(), "secret")
		assert.Contains(t, log.String(), `level=WARN msg="holdfast: call ended" method=POST origin=https://api.test attempt=1 status=0 route=0 outcome_unknown=true `+
			"duration=9s queue=0s backoff=0s connect=0s upload=0s server=9s body=0s error=other request_id=id-1 prefix=https://api.test/v1\n")
	})
}

func TestReportOnLoopbackWithConcurrentCalls(t *testing.T) {
	const callCount, delay = 8, 20 * time.Millisecond
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		time.Sleep(delay)
		writeSlowBody(w, delay)
	}))
	defer server.Close()
	for _, rt := range []http.RoundTripper{newStack(t, server.Client().Transport, policies.Default()), roundtripper.Retry(policies.Retry{})(server.Client().Transport)} {
		var elapsed, connectionCount atomic.Int64
		ctx, getReport := roundtripper.WithReport(httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{
			GotConn: func(httptrace.GotConnInfo) { connectionCount.Add(1) },
		}))
		var callers sync.WaitGroup
		for range callCount {
			callers.Go(func() {
				elapsed.Add(int64(sendGET(ctx, rt, server.URL).duration))
				assert.Positive(t, getReport().Attempts)
			})
		}
		callers.Wait()

		report := getReport()
		assert.Equal(t, callCount, report.Attempts)
		assert.EqualValues(t, callCount, connectionCount.Load(), "the caller's hooks are still called")
		assert.Positive(t, report.Timing.Connect)
		assert.Zero(t, report.Timing.Backoff)
		assert.GreaterOrEqual(t, report.Timing.Total(), 2*callCount*delay)
		assert.LessOrEqual(t, report.Timing.Total(), time.Duration(elapsed.Load()))
	}
}
