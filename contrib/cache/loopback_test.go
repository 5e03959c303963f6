package cache_test

import (
	"compress/gzip"
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/cache"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// protocol selects HTTP/1.1 or HTTP/2 for a loopback server.
type protocol struct{ http2 bool }

func forEachProtocol(t *testing.T, name string, test func(*testing.T, protocol)) {
	t.Run(name+"/h1", func(t *testing.T) { test(t, protocol{http2: false}) })
	t.Run(name+"/h2", func(t *testing.T) { test(t, protocol{http2: true}) })
}

// newFixture returns layers, outermost first, over a loopback TLS server.
func (p protocol) newFixture(t *testing.T, h handler, layers ...roundtripper.Layer) *fixture {
	f := new(fixture)
	f.server = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		h(w, req, int(f.requests.Add(1)))
	}))
	f.server.EnableHTTP2 = p.http2
	f.server.TLS = &tls.Config{ClientAuth: tls.RequestClientCert}
	f.server.StartTLS()
	t.Cleanup(f.server.Close)
	client := &http.Client{Transport: roundtripper.Chain(f.server.Client().Transport, layers...), Timeout: time.Minute}
	f.RoundTripper = transportFunc(func(req *http.Request) (*http.Response, error) {
		withURL(f.server.URL + req.URL.RequestURI())(req)
		return client.Do(req)
	})
	return f
}

// newStackLayer returns the standard stack as a layer.
func newStackLayer(cfg policies.Config, options ...roundtripper.Option) roundtripper.Layer {
	return func(next http.RoundTripper) http.RoundTripper {
		stack, err := roundtripper.New(next, cfg, options...)
		if err != nil {
			panic(err)
		}
		return stack
	}
}

// withCache returns the default stack with a cache as a call layer.
func withCache(cfg cache.Config) roundtripper.Layer {
	return newStackLayer(policies.Default(), roundtripper.WithCallLayers(roundtripper.RequestID(""), cache.New(cfg)))
}

func runOnBothProtocols(t *testing.T, name string, h handler, test func(*testing.T, *fixture)) {
	forEachProtocol(t, name, func(t *testing.T, p protocol) { test(t, p.newFixture(t, h, withCache(ttlConfig))) })
}

func TestOverLoopback(t *testing.T) {
	runOnBothProtocols(t, "a thousand calls", respondAfter(20*time.Millisecond, respondVersion()), func(t *testing.T, f *fixture) {
		for _, actual := range runConcurrently(1000, func(int) result { return f.get() }) {
			require.Equal(t, "v1", actual.text)
		}
		assert.Equal(t, 1, f.requestCount())
	})

	large := strings.Repeat("0123456789", 150_000)
	for name, h := range map[string]handler{
		"too large, chunked": flushThen(large, respondVersion()),
		"too large, sized":   flushThen(large, respondVersion(), "Content-Length", fmt.Sprint(len(large)+2)),
	} {
		runOnBothProtocols(t, name, h, func(t *testing.T, f *fixture) {
			for _, actual := range append(runConcurrently(2, func(int) result { return f.get() }), f.get()) {
				require.NoError(t, actual.err)
				assert.True(t, strings.HasPrefix(actual.text, large+"v"))
			}
			assert.Equal(t, 3, f.requestCount())
		})
	}

	for name, truncated := range map[string]handler{"truncated, chunked": flushThen("a", abortResponse), "truncated, sized": flushThen("a", abortResponse, "Content-Length", "9")} {
		runOnBothProtocols(t, name, respondInSequence(truncated, respondVersion()), func(t *testing.T, f *fixture) {
			assert.NotEqual(t, "miss a", f.get().formatSummary())
			assert.Equal(t, "v2", f.get().text)
		})
	}

	runOnBothProtocols(t, "an undeclared trailer", flushThen("a", func(w http.ResponseWriter, _ *http.Request, n int) {
		w.Header().Set(http.TrailerPrefix+"X-Sum", fmt.Sprint(n))
	}), func(t *testing.T, f *fixture) {
		assert.Equal(t, "1", f.get().Trailer.Get("X-Sum"))
		assert.Equal(t, "2", f.get().Trailer.Get("X-Sum"))
	})

	runOnBothProtocols(t, "no content", respondStatus(204), func(t *testing.T, f *fixture) {
		assert.Equal(t, "miss , hit ", f.get().formatSummary()+", "+f.get().formatSummary())
	})

	runOnBothProtocols(t, "gzip, revalidated", func(w http.ResponseWriter, req *http.Request, n int) {
		w.Header().Set("Content-Encoding", "gzip")
		if req.Header.Get("If-None-Match") != "" {
			w.WriteHeader(http.StatusNotModified)
			return
		}
		w.Header().Set("Etag", `"a"`)
		zipped := gzip.NewWriter(w)
		fmt.Fprint(zipped, "v", n)
		assert.NoError(t, zipped.Close())
	}, func(t *testing.T, f *fixture) {
		f.get()
		actual := f.get(withHeader(cacheControl, "no-cache"))
		assert.Equal(t, "miss v1", actual.formatSummary())
		assert.Empty(t, actual.Header.Get("Content-Encoding"))
		assert.Equal(t, "hit v1", f.get().formatSummary())
	})

	runOnBothProtocols(t, "cancelled mid-body", respondInSequence(flushThen("a", blockUntilCanceled), respondVersion()), func(t *testing.T, f *fixture) {
		resp := openResponse(t, f)
		var reader sync.WaitGroup
		reader.Go(func() {
			_, err := io.ReadAll(resp.Body)
			assert.Error(t, err)
		})
		resp.Body.Close()
		reader.Wait()
		assert.Equal(t, "miss v2", f.get().formatSummary())
	})

	runOnBothProtocols(t, "one connection", func(w http.ResponseWriter, req *http.Request, _ int) {
		fmt.Fprint(w, req.RemoteAddr)
	}, func(t *testing.T, f *fixture) {
		assert.Equal(t, f.get().text, f.get(withHeader(cacheControl, "no-cache")).text)
	})
}

type idleCloser struct {
	http.RoundTripper
	closed bool
}

func (c *idleCloser) CloseIdleConnections() { c.closed = true }

func TestCloseIdleConnectionsReachesTheBase(t *testing.T) {
	base := new(idleCloser)
	(&http.Client{Transport: cache.New(ttlConfig)(base)}).CloseIdleConnections()
	assert.True(t, base.closed)
}

func TestCloseDelimitedBodyIsNotStored(t *testing.T) {
	f := protocol{}.newFixture(t, func(w http.ResponseWriter, _ *http.Request, n int) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\nv", n)
		assert.NoError(t, conn.Close())
	}, withCache(ttlConfig))
	assert.Equal(t, "miss v1, miss v2", f.get().formatSummary()+", "+f.get().formatSummary())
}
