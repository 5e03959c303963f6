package chaos_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
)

func TestLogRecordsFaultsAndDeliveries(t *testing.T) {
	rt := chaos.New(stub, chaos.Sequence(
		chaos.Pass(),
		chaos.All(chaos.Status(503), chaos.Duplicate(), chaos.Latency(0)),
		chaos.LoseReply(),
		chaos.Duplicate(),
		chaos.All(chaos.Latency(0), chaos.Refuse(), chaos.NoSuchHost()),
		chaos.Fail(errCancelled),
		chaos.Respond(http.NotFoundHandler()),
	))
	rt.SetSeed(9)
	for range 7 {
		_, _, _ = fetchBody(rt, newRequest(t, http.MethodPut, "http://user:secret@api.test/a%0Ab?key=secret", nil))
	}
	assert.Equal(t, `chaos: seed 9, requests 7, faults 7, deliveries 4
#1 PUT "api.test/a\nb" [] delivered 1: 200
#2 PUT "api.test/a\nb" [Latency(0s) Status(503)] delivered 0: 503
#3 PUT "api.test/a\nb" [LoseReply] delivered 1: "EOF"
#4 PUT "api.test/a\nb" [Duplicate] delivered 2: 200
#5 PUT "api.test/a\nb" [NoSuchHost] delivered 0: "dial tcp: lookup api.test: no such host"
#6 PUT "api.test/a\nb" [Fail] delivered 0: "the caller cancelled"
#7 PUT "api.test/a\nb" [Respond] delivered 0: 404`, rt.String())
}

func TestLogKeepsTheLatestRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := chaos.New(stub, chaos.All(chaos.SlowConnect(time.Second), status500).Nth(1))
		slow := newRequest(t, http.MethodGet, apiURL, nil)
		go func() { _, _, _ = fetchBody(rt, slow) }()
		synctest.Wait()
		assert.Contains(t, rt.String(), "in flight")
		getStatuses(t, rt, 5000)
		time.Sleep(time.Minute) // the first request ends after its entry was overwritten

		log := rt.Log()
		require.Len(t, log, 4096)
		for i, e := range log {
			require.Equal(t, fmt.Sprintf(`#%d GET "api.test/" [] delivered 1: 200`, 906+i), e.String())
		}
		assert.Equal(t, chaos.Stats{Requests: 5001, Faults: 2, Deliveries: 5000}, rt.Stats())
	})
}

type idleCloser struct {
	http.RoundTripper
	calls int
}

func (c *idleCloser) CloseIdleConnections() { c.calls++ }

func TestCloseIdleConnectionsReachesTheBase(t *testing.T) {
	base := &idleCloser{}
	(&http.Client{Transport: chaos.New(base)}).CloseIdleConnections()
	assert.Equal(t, 1, base.calls)
}

func TestEveryFaultHonoursTheContextAndClosesTheBody(t *testing.T) {
	for _, pair := range listFaultPairs() {
		for _, timeout := range []time.Duration{0, time.Microsecond, time.Hour} {
			t.Run(fmt.Sprint(pair.name, " ", timeout), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					var trace traceRecorder
					ctx, cancel := context.WithTimeout(trace.attachTo(t.Context()), timeout)
					defer cancel()
					body, start := &countingBody{Reader: io.LimitReader(zeroReader{}, 2000)}, time.Now()
					req := newRequest(t, http.MethodPost, apiURL, body).WithContext(ctx)

					resp, _, err := fetchBody(chaos.New(newHandlerTransport(serveText), pair.rule), req)

					assert.LessOrEqual(t, time.Since(start), timeout)
					if time.Since(start) == timeout {
						require.ErrorIs(t, err, context.DeadlineExceeded)
					}
					assert.Equal(t, timeout == 0, len(trace.listEvents()) == 0)
					synctest.Wait()
					assert.EqualValues(t, 1, body.closes.Load())
					assert.Same(t, body, req.Body)
					if resp != nil {
						assert.Same(t, req, resp.Request)
					}
				})
			})
		}
	}
}

func TestSlowConnectFiresGotConnForASentRequest(t *testing.T) {
	var trace traceRecorder
	req := newRequest(t, http.MethodPost, apiURL, nil).WithContext(trace.attachTo(t.Context()))
	_, _, err := fetchBody(chaos.New(stub, chaos.SlowConnect(0), chaos.LoseReply()), req)
	require.ErrorIs(t, err, io.EOF)
	assert.Equal(t, []string{"GetConn", "GotConn"}, trace.listEvents())
}

func TestRequestBodyReceivedUnderEachFault(t *testing.T) {
	for name, tt := range map[string]struct {
		rule     chaos.Rule
		expected []string
	}{
		"drop":            {chaos.Drop(), nil},
		"lost response":   {chaos.LoseReply(), []string{text}},
		"duplicate":       {chaos.Duplicate(), []string{text, text}},
		"cut":             {chaos.Upload.Cut(4), []string{"0123 unexpected EOF"}},
		"cut at the end":  {chaos.Upload.Cut(10), []string{text}},
		"corrupt":         {chaos.Upload.Corrupt(9), []string{"012345678\xc6"}},
		"sliced, delayed": {chaos.All(chaos.Upload.Slice(1, 3, 0), chaos.Upload.SlowClose(time.Millisecond)), []string{text}},
	} {
		t.Run(name, func(t *testing.T) {
			actual := make(chan string, 4)
			record := func(_ http.ResponseWriter, r *http.Request) {
				body, err := io.ReadAll(r.Body)
				if err != nil {
					body = fmt.Append(body, " ", err)
				}
				actual <- string(body)
			}
			socket, url := newHTTPPeer(record)(t)
			for _, base := range []http.RoundTripper{socket, newHandlerTransport(record)} {
				_, _, _ = fetchBody(chaos.New(base, tt.rule), newRequest(t, http.MethodPost, url, strings.NewReader(text)))
				for _, expected := range tt.expected {
					assert.Equal(t, expected, <-actual)
				}
				assert.Empty(t, actual)
			}
		})
	}
}

func TestDuplicateRejectsOversizedBodyBeforeSending(t *testing.T) {
	rt, body := chaos.New(stub, chaos.Duplicate()), &countingBody{Reader: zeroReader{}}
	req := newRequest(t, http.MethodPut, apiURL, body)
	req.ContentLength = 128<<20 + 1
	_, _, err := fetchBody(rt, req)
	require.ErrorContains(t, err, "128 MiB")
	assert.Zero(t, rt.Stats().Deliveries)
	assert.EqualValues(t, 1, body.closes.Load())
}

func TestRequestWithoutFaultDoesNotAllocate(t *testing.T) {
	rt, req := newIdleTransport(t, 10), newRequest(t, http.MethodGet, apiURL, nil)
	assert.Zero(t, testing.AllocsPerRun(100, func() { _, _ = rt.RoundTrip(req) }))
}

// newIdleTransport returns a transport with a full log, and rules that never apply.
func newIdleTransport(tb testing.TB, rules int) *chaos.Transport {
	resp := &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}
	rt := chaos.New(transportFunc(func(*http.Request) (*http.Response, error) { return resp, nil }))
	req := newRequest(tb, http.MethodGet, apiURL, nil)
	for range 4096 {
		_, _ = rt.RoundTrip(req)
	}
	kinds := []chaos.Rule{status500.Probability(0), status500.Path("/other"), status500.Host("other.test"), status500.Method("POST"), status500.First(0)}
	list := make([]chaos.Rule, rules)
	for i := range list {
		list[i] = kinds[i%len(kinds)]
	}
	rt.SetRules(list...)
	return rt
}

func BenchmarkRules(b *testing.B) {
	for _, n := range []int{0, 10, 100} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			rt, req := newIdleTransport(b, n), newRequest(b, http.MethodGet, apiURL, nil)
			b.ReportAllocs()
			for b.Loop() {
				_, _ = rt.RoundTrip(req)
			}
		})
	}
}

func BenchmarkHandler(b *testing.B) {
	for _, size := range []int64{16, 16 << 20} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			body := make([]byte, size)
			rt := newHandlerTransport(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(body) })
			req := newRequest(b, http.MethodGet, apiURL, nil)
			b.SetBytes(size)
			b.ReportAllocs()
			for b.Loop() {
				resp, err := rt.RoundTrip(req)
				require.NoError(b, err)
				_, _ = io.Copy(io.Discard, resp.Body)
			}
		})
	}
}
