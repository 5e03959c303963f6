package roundtripper_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// signalServer fails its first failureCount requests to apiURL, and counts all of those.
type signalServer struct {
	failureCount int64
	status       int
	header       []string
	requestCount atomic.Int64
}

func (s *signalServer) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Body != nil {
		defer req.Body.Close()
	}
	resp := &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: io.NopCloser(strings.NewReader("ok")), ContentLength: 2, Request: req}
	if req.URL.Host == "api.test" && s.requestCount.Add(1) <= s.failureCount {
		resp.StatusCode, resp.Body = s.status, io.NopCloser(strings.NewReader("no"))
		for i := 0; i < len(s.header); i += 2 {
			resp.Header.Add(s.header[i], s.header[i+1])
		}
	}
	return resp, nil
}

func TestServerSignalsDecideRetries(t *testing.T) {
	const post, wait = http.MethodPost, 20 * time.Second
	for _, tc := range []struct {
		method       string
		status       int
		header       []string
		attemptCount int64
		minDuration  time.Duration
	}{
		{"", 529, nil, 2, 0},
		{"", 522, nil, 2, 0},
		{post, 529, nil, 1, 0},
		{"", 403, nil, 1, 0},
		{"", 403, []string{"Retry-After", "20"}, 2, wait},
		{post, 403, []string{"Retry-After", "20"}, 1, 0},
		{"", 403, []string{"X-RateLimit-Remaining", "0", "X-RateLimit-Reset", "20"}, 2, wait},
		{"", 403, []string{"X-RateLimit-Remaining", "7", "X-RateLimit-Reset", "20"}, 1, 0},
		{"", 429, []string{"Retry-After", "1800000020", "Date", "Fri, 15 Jan 2027 08:00:00 GMT"}, 2, wait},
		{"", 429, []string{"X-RateLimit-Reset", "1800000020", "Date", "Fri, 15 Jan 2027 08:00:00 GMT"}, 2, wait},
		{"", 429, []string{"RateLimit", `"day";r=9;t=5000, "minute";r=0;t=20`}, 2, wait},
		{"", 429, []string{"RateLimit", "limit=100, remaining=0, reset=20"}, 2, wait},
		{"", 429, []string{"Retry-After-Ms", "20000", "Retry-After", "50"}, 2, wait},
		{"", 500, []string{"X-Should-Retry", "false"}, 1, 0},
		{"", 429, []string{"Stripe-Should-Retry", "false", "X-Should-Retry", "true"}, 1, 0},
		{"", 409, []string{"X-Should-Retry", "true"}, 2, 0},
		{post, 409, []string{"X-Should-Retry", "true"}, 1, 0},
		{post, 500, []string{"Stripe-Should-Retry", "true"}, 1, 0},
	} {
		runInBubble(t, fmt.Sprint(tc.method, tc.status, tc.header), func(t *testing.T) {
			server := &signalServer{failureCount: 1, status: tc.status, header: tc.header}
			r := sendRequest(newStack(t, server, policies.Default()), newRequest(t.Context(), tc.method, apiURL, nil))
			require.NoError(t, r.err)
			assert.Equal(t, tc.attemptCount, server.requestCount.Load())
			assert.GreaterOrEqual(t, r.duration, tc.minDuration)
			assert.LessOrEqual(t, r.duration, tc.minDuration*5/4+time.Second)
		})
	}
}

func TestJitterStaysUnderMaxRetryAfterAndTheDeadline(t *testing.T) {
	runInBubble(t, "one hour", func(t *testing.T) {
		for range 20 {
			server := &signalServer{failureCount: 2, status: 429, header: []string{"Retry-After", "3600"}}
			cfg := policies.Config{Retry: policies.Retry{MaxRetryAfter: 61 * time.Minute}}
			r := sendGET(t.Context(), newStack(t, server, cfg), apiURL)
			r.requireOK(t, "ok")
			assert.LessOrEqual(t, r.duration, 122*time.Minute)

			server = &signalServer{failureCount: 1, status: 429, header: []string{"Retry-After", "20"}}
			sendGET(newTimeoutContext(t, 21*time.Second), newStack(t, server, cfg), apiURL).requireOK(t, "ok")
		}
	})
}

func TestHintAndClassifyApplyToEveryLayer(t *testing.T) {
	runInBubble(t, "418", func(t *testing.T) {
		cfg := policies.Config{Retry: policies.Retry{
			Disabled: true,
			Hint: func(_ *http.Response, bodyStart []byte) (time.Duration, bool) {
				return time.Duration(len(bodyStart)) * time.Second, true
			},
			Classify: func(resp *http.Response, err error) policies.Class {
				if bytes.Equal(roundtripper.PeekBody(resp), []byte("no")) {
					return policies.Throttled
				}
				return policies.Classify(resp, err)
			},
		}}
		rt := newStack(t, &signalServer{failureCount: 5, status: http.StatusTeapot}, cfg)
		for range 5 {
			var status *roundtripper.StatusError
			require.ErrorAs(t, roundtripper.CheckStatus(openResponse(t.Context(), t, rt, apiURL)), &status) //nolint:bodyclose // CheckStatus closes it
			assert.Equal(t, 2*time.Second, status.RetryAfter)
			assert.Equal(t, "no", string(status.Body))
		}
		r := sendGET(t.Context(), rt, apiURL)
		r.requireOK(t, "ok")
		assert.Equal(t, 2*time.Second, r.duration, "hold-off")
		assert.Zero(t, rt.Stats()[0].InFlight)
	})
}

func TestPOSTFallsBackOnlyAfterAKnownOutcome(t *testing.T) {
	cfg := policies.Config{Retry: policies.Retry{Classify: func(*http.Response, error) policies.Class { return policies.Transient }}}
	for _, tc := range []struct {
		status int
		header []string
		route  int
	}{{402, nil, 1}, {408, nil, 0}, {409, nil, 0}, {500, nil, 0}, {400, []string{"X-Should-Retry", "true"}, 0}} {
		runInBubble(t, fmt.Sprint(tc.status), func(t *testing.T) {
			server := &signalServer{failureCount: 9, status: tc.status, header: tc.header}
			rt := newStack(t, server, cfg, roundtripper.WithFallback(apiURL, roundtripper.Route{URL: backupURL, Transport: server}))
			assert.Equal(t, tc.route, sendRequest(rt, newPOST(t.Context(), apiURL)).getReport().Route)
			assert.EqualValues(t, 1, server.requestCount.Load())
		})
	}
}

func TestIsIdempotentPermitsRetriesAndRoutes(t *testing.T) {
	cfg := policies.Config{Retry: policies.Retry{IsIdempotent: func(req *http.Request) bool { return req.URL.Path == "/search" }}}
	runInBubble(t, "retry", func(t *testing.T) {
		rt := newStack(t, &signalServer{failureCount: 2, status: 500}, cfg)
		assert.Equal(t, 500, sendRequest(rt, newPOST(t.Context(), apiURL+"/charge")).status)
		sendRequest(rt, newPOST(t.Context(), apiURL+"/search")).requireOK(t, "ok")
	})
	runInBubble(t, "route", func(t *testing.T) {
		server := &signalServer{failureCount: 99, status: 500}
		rt := newStack(t, server, cfg, roundtripper.WithFallback(apiURL, roundtripper.Route{URL: backupURL, Transport: server}))
		assert.Equal(t, 500, sendRequest(rt, newPOST(t.Context(), apiURL+"/charge")).status)
		sendRequest(rt, newPOST(t.Context(), apiURL+"/search")).requireOK(t, "ok")
	})
}

func TestRecordStreamsAreNotBuffered(t *testing.T) {
	runInBubble(t, "NDJSON", func(t *testing.T) {
		body, _ := io.Pipe()
		base := transportFunc(func(req *http.Request) (*http.Response, error) {
			header := http.Header{"Content-Type": {"application/x-ndjson"}}
			return &http.Response{StatusCode: http.StatusOK, Header: header, Body: body, ContentLength: -1, Request: req}, nil
		})
		start := time.Now()
		resp := openResponse(t.Context(), t, newStack(t, base, policies.Default(), roundtripper.WithAttemptLayers(roundtripper.ReadWhole(1<<20))), apiURL)
		defer resp.Body.Close()
		assert.Nil(t, roundtripper.PeekBody(resp))
		assert.Zero(t, time.Since(start))
	})
}

func TestPeekBodyDoesNotDelayASlowBody(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, isHTTP2 bool) {
		s := newMemoryServer(t, isHTTP2, func(_ int32, w http.ResponseWriter, _ *http.Request) {
			for i := range 3 {
				wiretest.WriteAndFlush(w, strconv.Itoa(i))
				time.Sleep(10 * time.Second)
			}
		})
		cfg, start := policies.Default(), time.Now()
		cfg.Retry.Classify = func(resp *http.Response, err error) policies.Class {
			assert.Nil(t, roundtripper.PeekBody(resp))
			return policies.Classify(resp, err)
		}
		resp, buffer := openResponse(t.Context(), t, newStack(t, s.base, cfg), apiURL), make([]byte, 100)
		defer resp.Body.Close()
		for i, expected := range []time.Duration{time.Second, 10 * time.Second, 20 * time.Second} {
			n, err := resp.Body.Read(buffer)
			require.NoError(t, err)
			assert.Equal(t, strconv.Itoa(i), string(buffer[:n]))
			assert.Equal(t, expected, time.Since(start))
		}
		time.Sleep(time.Minute)
	})
}

func TestBreakerIgnoresWhatRetryClassifiesAsThrottled(t *testing.T) {
	server := newChaosTransport(chaos.Status(http.StatusServiceUnavailable))
	rt := newStack(t, server, policies.Config{Retry: policies.Retry{
		Disabled: true, Classify: func(*http.Response, error) policies.Class { return policies.Throttled },
	}})
	for range 21 {
		sendGET(t.Context(), rt, apiURL)
	}
	assert.Equal(t, policies.BreakerClosed, rt.Stats()[0].Breaker)
}
