package cache_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/contrib/cache"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const targetURL = "http://origin.test/item"

// ttlConfig gives a lifetime to responses without cache headers, and allows background refreshes.
var ttlConfig = cache.Config{TTL: time.Minute, StaleWhileRevalidate: 30 * time.Second}

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// handler receives the number of the request, counted from 1.
type handler func(w http.ResponseWriter, req *http.Request, n int)

// fixture is a cache over a test origin.
type fixture struct {
	http.RoundTripper
	requests atomic.Int32
	server   *httptest.Server // nil for an in-memory origin
}

func newFixture(cfg cache.Config, h handler, innerLayers ...roundtripper.Layer) *fixture {
	f := new(fixture)
	base := chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		h(w, req, int(f.requests.Add(1)))
	}))
	f.RoundTripper = roundtripper.Chain(roundtripper.Chain(base, innerLayers...), cache.New(cfg))
	return f
}

func (f *fixture) requestCount() int { return int(f.requests.Load()) }

func (f *fixture) get(options ...requestOption) result { return fetch(f, options...) }

// respondVersion responds with v1, v2 and so on. header holds alternating names and values.
func respondVersion(header ...string) handler {
	return func(w http.ResponseWriter, _ *http.Request, n int) {
		for i := 0; i < len(header); i += 2 {
			w.Header().Add(header[i], header[i+1])
		}
		fmt.Fprint(w, "v", n)
	}
}

func respondStatus(code int, header ...string) handler {
	return func(w http.ResponseWriter, req *http.Request, n int) {
		for i := 0; i < len(header); i += 2 {
			w.Header().Add(header[i], header[i+1])
		}
		w.WriteHeader(code)
		respondVersion()(w, req, n)
	}
}

func respondAfter(delay time.Duration, h handler) handler {
	return func(w http.ResponseWriter, req *http.Request, n int) {
		select {
		case <-time.After(delay):
			h(w, req, n)
		case <-req.Context().Done():
		}
	}
}

func blockUntilCanceled(_ http.ResponseWriter, req *http.Request, _ int) { <-req.Context().Done() }

func abortResponse(http.ResponseWriter, *http.Request, int) { panic(http.ErrAbortHandler) }

// flushThen flushes text and then calls next.
func flushThen(text string, next handler, header ...string) handler {
	return func(w http.ResponseWriter, req *http.Request, n int) {
		for i := 0; i < len(header); i += 2 {
			w.Header().Add(header[i], header[i+1])
		}
		fmt.Fprint(w, text)
		w.(http.Flusher).Flush()
		next(w, req, n)
	}
}

// respondInSequence uses each handler once, and repeats the last.
func respondInSequence(handlers ...handler) handler {
	return func(w http.ResponseWriter, req *http.Request, n int) { handlers[min(n, len(handlers))-1](w, req, n) }
}

type requestOption func(*http.Request)

func withHeader(name, value string) requestOption {
	return func(req *http.Request) { req.Header[name] = append(req.Header[name], value) }
}

func withMethod(name string) requestOption { return func(req *http.Request) { req.Method = name } }

func withContext(ctx context.Context) requestOption {
	return func(req *http.Request) { *req = *req.WithContext(ctx) }
}

func withURL(address string) requestOption {
	return func(req *http.Request) {
		req.URL, _ = req.URL.Parse(address)
		req.Host = ""
	}
}

func withTimeout(t *testing.T, timeout time.Duration) requestOption {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	t.Cleanup(cancel)
	return withContext(ctx)
}

type result struct {
	*http.Response
	text    string
	err     error
	elapsed time.Duration
}

// formatSummary returns the cache status and the body, such as "hit v1".
func (actual result) formatSummary() string {
	if actual.err != nil {
		return "error"
	}
	return string(cache.StatusOf(actual.Response)) + " " + actual.text
}

func newRequest(options ...requestOption) *http.Request {
	req, _ := http.NewRequest(http.MethodGet, targetURL, nil)
	for _, option := range options {
		option(req)
	}
	return req
}

func fetch(rt http.RoundTripper, options ...requestOption) result {
	startedAt := time.Now()
	resp, err := rt.RoundTrip(newRequest(options...))
	var text []byte
	if err == nil {
		text, err = io.ReadAll(resp.Body)
		resp.Body.Close()
	}
	return result{resp, string(text), err, time.Since(startedAt)}
}

// openResponse returns a response with an unread body.
func openResponse(t *testing.T, rt http.RoundTripper, options ...requestOption) *http.Response {
	t.Helper()
	resp, err := rt.RoundTrip(newRequest(options...))
	require.NoError(t, err)
	return resp
}

// startFetch starts a call on another goroutine, and returns once it is blocked.
func startFetch(rt http.RoundTripper, options ...requestOption) <-chan result {
	results := make(chan result, 1)
	go func() { results <- fetch(rt, options...) }()
	synctest.Wait()
	return results
}

func runConcurrently(n int, call func(i int) result) []result {
	results := make([]result, n)
	var calls sync.WaitGroup
	for i := range n {
		calls.Go(func() { results[i] = call(i) })
	}
	calls.Wait()
	return results
}

// runSynctest runs a subtest under synctest, which fails if a goroutine leaks.
func runSynctest(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}
