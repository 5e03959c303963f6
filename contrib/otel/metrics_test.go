package otel_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"

	"github.com/holdfast/holdfast/contrib/otel"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

const (
	api    = "https://api.test"
	server = "server.address=api.test,server.port=443"
)

type values = map[string]float64

func TestARetriedCallIsOneCallOfSeveralAttempts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newSDK(t)
		require.Equal(t, 200, sendRequest(t.Context(), t, s.newTransport(newStatusTransport(503, 503, 200), policies.Config{}), "GET", api))
		actual := s.collectMetrics()
		const ok = "http.request.method=GET,http.response.status_code=200," + server
		assert.Equal(t, values{ok: 1}, actual["holdfast.call.duration"])
		assert.Equal(t, values{ok: 1, "error.type=503,http.request.method=GET,http.response.status_code=503," + server: 2}, actual["holdfast.attempt.duration"])
		assert.Equal(t, values{server: 2}, actual["holdfast.retry.wait"])
	})
}

func TestEachEventHasAMetricAndASpanEvent(t *testing.T) {
	c := policies.Call{Method: "PUT", Origin: api, Attempt: 1}
	const putAttribute = "http.request.method=PUT,"
	for _, tc := range []struct {
		event                                 policies.Event
		metric, labels, spanEvent, attributes string
	}{
		{policies.AttemptEnded{Call: c, Err: errors.New("unclassified"), Duration: time.Second},
			"attempt.duration", "error.type=_OTHER," + putAttribute, "attempt", "error.type=_OTHER,holdfast.duration=1,"},
		{policies.RetryScheduled{Call: c, Wait: time.Second / 2}, "retry.wait", "", "retry", "holdfast.wait=0.5,"},
		{policies.RetryDeclined{Call: c, Reason: policies.BudgetEmpty},
			"retry.declined", "holdfast.reason=budget_empty,", "retry.declined", "holdfast.reason=budget_empty,"},
		{policies.TimedOut{Call: c, Limit: &policies.LimitError{Err: policies.ErrConnectTimeout, Field: "Timeouts.Connect", Limit: "1s"}},
			"timeouts", "error.type=connect_timeout,holdfast.limit=Timeouts.Connect,",
			"timeout", "error.type=connect_timeout,holdfast.limit=Timeouts.Connect,holdfast.limit.value=1s,"},
		{policies.Refused{Call: c, Limit: &policies.LimitError{Err: policies.ErrBreakerOpen, Field: "Breaker.Failures", Limit: "20"}},
			"refusals", "error.type=breaker_open,holdfast.limit=Breaker.Failures,",
			"refusal", "error.type=breaker_open,holdfast.limit=Breaker.Failures,holdfast.limit.value=20,"},
		{policies.BreakerChanged{Call: c, From: policies.BreakerClosed, To: policies.BreakerOpen},
			"breaker.changes", "holdfast.breaker.state=open,", "breaker.change", "holdfast.breaker.previous_state=closed,holdfast.breaker.state=open,"},
		{policies.EndpointChanged{Call: c, Ejected: true},
			"endpoint.changes", "holdfast.endpoint.state=ejected,", "endpoint.change", "holdfast.endpoint.state=ejected,"},
		{policies.HoldOffStarted{Call: c, Pause: time.Second}, "hold_offs", "", "hold_off", "holdfast.wait=1,"},
		{policies.RouteTaken{Call: c, Route: 2}, "fallbacks", "holdfast.route=2,", "fallback", "holdfast.route=2,"},
		{policies.Resumed{Call: c, Offset: 7}, "resumes", "", "resume", "holdfast.offset=7,"},
		{policies.BodyCut{Call: c, Err: io.ErrUnexpectedEOF}, "bodies.cut", "error.type=connection_lost,", "body.cut", "error.type=connection_lost,"},
		{policies.BodyNeglected{Call: c}, "bodies.neglected", "", "body.neglected", ""},
	} {
		t.Run(tc.metric, func(t *testing.T) {
			s := newSDK(t, otel.WithAttributes(attribute.String("team", "a")))
			ctx, span := s.traces.Tracer("test").Start(t.Context(), "job")
			s.Observe(ctx, tc.event)
			span.End()
			assert.Equal(t, map[string]values{"holdfast." + tc.metric: {tc.labels + server + ",team=a": 1}}, s.collectMetrics())
			events := s.spans.Ended()[0].Events()
			require.Len(t, events, 1)
			assert.Equal(t, "holdfast."+tc.spanEvent, events[0].Name)
			assert.Equal(t, tc.attributes+putAttribute+server, encodeAttributes(attribute.NewSet(events[0].Attributes...)))
		})
	}
}

func TestBreakerChangesAndRejectionsHaveTheScope(t *testing.T) {
	for scope, getKey := range map[string]policies.KeyFunc{"path": nil, "key": func(*http.Request) string { return "secret" }} {
		synctest.Test(t, func(t *testing.T) {
			s := newSDK(t)
			transport := s.newTransport(newStatusTransport(500), policies.Config{
				Retry:   policies.Retry{Disabled: true},
				Breaker: policies.Breaker{Failures: 20, OpenFor: time.Hour, Grace: policies.Off, Key: getKey},
			})
			for range 19 {
				sendRequest(t.Context(), t, transport, "GET", api+"/secret")
			}
			ctx, span := s.traces.Tracer("test").Start(t.Context(), "job")
			assert.Equal(t, 500, sendRequest(ctx, t, transport, "GET", api+"/secret"))
			assert.Zero(t, sendRequest(ctx, t, transport, "GET", api+"/secret"))
			span.End()

			metrics, labels := s.collectMetrics(), "holdfast.scope="+scope+","+server
			assert.Equal(t, values{"holdfast.breaker.state=open," + labels: 1, server: 0}, metrics["holdfast.breaker.changes"])
			assert.Equal(t, values{"error.type=breaker_open,holdfast.limit=Breaker.Failures," + labels: 1, server: 0}, metrics["holdfast.refusals"])
			scopeByEvent := map[string]string{}
			for _, event := range s.spans.Ended()[0].Events() {
				attributes := attribute.NewSet(event.Attributes...)
				assert.NotContains(t, encodeAttributes(attributes), "secret")
				if value, ok := attributes.Value("holdfast.scope"); ok {
					scopeByEvent[event.Name] = value.AsString()
				}
			}
			assert.Equal(t, map[string]string{"holdfast.breaker.change": scope, "holdfast.refusal": scope}, scopeByEvent)
		})
	}
}

// Go cannot list a package's types or constants, so this reads their source.
func TestEveryEventAndReasonIsMapped(t *testing.T) {
	findNames := func(path, pattern string) (names []string) {
		source, err := os.ReadFile(path)
		require.NoError(t, err)
		for _, match := range regexp.MustCompile(pattern).FindAllSubmatch(source, -1) {
			names = append(names, string(match[1]))
		}
		require.NotEmpty(t, names)
		return names
	}
	assert.ElementsMatch(t, findNames("../../policies/events.go", `type (\w+) struct ?\{\s*Call\b`), findNames("otel.go", `case policies\.(\w+):`))
	assert.ElementsMatch(t, findNames("../../policies/reason.go", `(\w+) +Reason = `), findNames("label.go", `policies\.(\w+): +"`))
}

func TestServerAttributesFollowSemanticConventions(t *testing.T) {
	for url, expected := range map[string]string{
		"http://API.test:80/a": "server.address=api.test,server.port=80",
		"https://[::1]:8443":   "server.address=::1,server.port=8443",
	} {
		s := newSDK(t)
		sendRequest(t.Context(), t, s.newTransport(newStatusTransport(200), policies.Config{}), "GET", url)
		assert.Equal(t, values{expected: 0}, s.collectMetrics()["holdfast.calls.in_flight"])
	}
}

func TestInvalidUTF8HostIsSanitized(t *testing.T) {
	s := newSDK(t)
	s.Observe(t.Context(), policies.Resumed{Origin: "https://\xff" + strings.Repeat("é", 500)})
	require.Len(t, s.collectMetrics()["holdfast.resumes"], 1)
	for labels := range s.collectMetrics()["holdfast.resumes"] {
		assert.True(t, utf8.ValidString(labels))
		assert.NotContains(t, labels, string(utf8.RuneError))
		assert.Less(t, len(labels), 300)
	}
}

func TestStatsAreSummedOverPrefixesAndTransports(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, release := newSDK(t), make(chan struct{})
		slowTransport := transportFunc(func(*http.Request) (*http.Response, error) {
			<-release
			return newResponse(200), nil
		})
		singlePermitConfig := policies.Config{Bulkhead: policies.Bulkhead{MaxConcurrent: 1}}
		saturatedTransport := s.newTransport(slowTransport, policies.Config{Bulkhead: singlePermitConfig.Bulkhead, Prefixes: map[string]policies.Config{api + "/b": singlePermitConfig}})
		failing := s.newTransport(newStatusTransport(500), policies.Config{
			Retry: policies.Retry{MaxAttempts: 2, Budget: policies.Budget{Tokens: 5, PerSecond: 1e-9}}, Breaker: policies.Breaker{Failures: 2},
		})
		sendRequest(t.Context(), t, failing, "GET", api)
		for _, path := range []string{"/a", "/a", "/a", "/b", "/b"} {
			go sendRequest(t.Context(), t, saturatedTransport, "GET", api+path)
		}
		synctest.Wait()

		actual := s.collectMetrics()
		assert.Equal(t, values{server: 2}, actual["holdfast.calls.in_flight"])
		assert.Equal(t, values{server: 3}, actual["holdfast.calls.queued"])
		assert.InDelta(t, 4, actual["holdfast.retry.budget"][server], 0.01)
		const state = "holdfast.breaker.state="
		assert.Equal(t, values{state + "closed," + server: 2, state + "open," + server: 1, state + "half-open," + server: 0}, actual["holdfast.breakers"])

		s.Track(saturatedTransport)()
		assert.Equal(t, values{server: 0}, s.collectMetrics()["holdfast.calls.queued"])
		close(release)
		synctest.Wait()
	})
}

func sumValues(series values) (sum float64) {
	for _, value := range series {
		sum += value
	}
	return sum
}

func TestHostAndMethodCardinalityIsBounded(t *testing.T) {
	s := newSDK(t, otel.WithOrigins("https://API.test:443/v1"))
	transport := s.newTransport(newStatusTransport(200), policies.Config{})
	var callers sync.WaitGroup
	for c := range 4 {
		callers.Go(func() {
			for i := range 500 {
				sendRequest(t.Context(), t, transport, fmt.Sprint("CUSTOM", c, "-", i), fmt.Sprintf("https://h%d-%d.test", c, i))
			}
		})
	}
	callers.Wait()
	sendRequest(t.Context(), t, transport, "GET", api)

	actual := s.collectMetrics()
	for _, name := range []string{"holdfast.call.duration", "holdfast.attempt.duration"} {
		assert.Len(t, actual[name], 102)
		assert.InDelta(t, 1900, actual[name]["http.request.method=_OTHER,http.response.status_code=200,server.address=_OTHER"], 0)
		assert.Contains(t, actual[name], "http.request.method=GET,http.response.status_code=200,"+server)
	}
	assert.Len(t, actual["holdfast.calls.in_flight"], 102)
	assert.InDelta(t, 1900, actual["holdfast.breakers"]["holdfast.breaker.state=closed,server.address=_OTHER"], 0)
}

func TestSeriesOverflowPreservesCounts(t *testing.T) {
	s := newSDK(t, otel.WithOrigins(api))
	for status := 100; status < 1000; status++ {
		for _, method := range []string{"GET", "POST"} {
			for _, origin := range []string{"https://a.test", "https://b.test", api} {
				s.Observe(t.Context(), policies.AttemptEnded{Method: method, Origin: origin, Status: status})
			}
		}
	}
	actual := s.collectMetrics()["holdfast.attempt.duration"]
	assert.Len(t, actual, 1000+2*3)
	assert.InDelta(t, 900*6, sumValues(actual), 0)
	assert.InDelta(t, 500*2, actual["error.type=5xx,http.request.method=_OTHER,"+server], 0)
}

func TestKeyFuncResultIsNotAnAttribute(t *testing.T) {
	s := newSDK(t, otel.WithMaxOrigins(2))
	transport := s.newTransport(newStatusTransport(200), policies.Config{Bulkhead: policies.Bulkhead{Key: func(r *http.Request) string { return "https://secret" + r.URL.Path[1:] }}})
	for i := range 9 {
		sendRequest(t.Context(), t, transport, "GET", api+"/"+strconv.Itoa(i))
	}
	s.collectMetrics()
	sendRequest(t.Context(), t, transport, "GET", "http://late.test/0")
	assert.Equal(t, values{
		server: 0, "server.address=late.test,server.port=80": 0, "holdfast.scope=key": 0,
	}, s.collectMetrics()["holdfast.calls.in_flight"])
}

func TestInvalidOptionsAreRejected(t *testing.T) {
	_, err := otel.New(otel.WithOrigins(api, "api.test"))
	require.ErrorContains(t, err, "origin 2 of WithOrigins must be an absolute URL")
	_, err = otel.New(otel.WithMaxOrigins(-1))
	require.ErrorContains(t, err, "WithMaxOrigins")
}

func TestAHealthyAttemptIsRecordedWithoutAllocating(t *testing.T) {
	s := newSDK(t)
	var event policies.Event = policies.AttemptEnded{Method: "GET", Origin: api, Attempt: 1, Status: 200}
	assert.Zero(t, testing.AllocsPerRun(100, func() { s.Observe(context.Background(), event) }))
}

func BenchmarkCall(b *testing.B) {
	s := newSDK(b)
	observe := roundtripper.WithObserver(s.Observe)
	for _, tc := range []struct {
		name  string
		hosts int
		opts  []roundtripper.Option
	}{
		{"unobserved", 1, nil},
		{"observed", 1, []roundtripper.Option{observe}},
		{"observed and measured", 1, []roundtripper.Option{observe, roundtripper.WithCallLayers(s.MeasureCalls)}},
		{"unobserved, 5000 hosts", 5000, nil},
		{"observed, 5000 hosts", 5000, []roundtripper.Option{observe}},
	} {
		b.Run(tc.name, func(b *testing.B) {
			transport, err := roundtripper.New(newStatusTransport(200), policies.Config{}, tc.opts...)
			require.NoError(b, err)
			requests := make([]*http.Request, tc.hosts)
			for i := range requests {
				requests[i], err = http.NewRequest(http.MethodGet, fmt.Sprintf("https://h%d.test", i), nil)
				require.NoError(b, err)
			}
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				resp, err := transport.RoundTrip(requests[i%len(requests)])
				if err != nil {
					b.Fatal(err)
				}
				resp.Body.Close()
			}
		})
	}
}
