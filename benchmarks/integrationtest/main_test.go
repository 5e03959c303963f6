// Package integrationtest_test runs the standard stack against third-party servers
// and under third-party clients, all on loopback.
package integrationtest_test

import (
	"cmp"
	"flag"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestMain(m *testing.M) {
	// Most of these tests wait on a peer, so more can run in parallel than there are cores.
	if err := flag.Set("test.parallel", "12"); err != nil {
		panic(err)
	}
	// Toxiproxy leaks goroutines when a client disconnects from a slow toxic.
	const toxics = "github.com/Shopify/toxiproxy/v2"
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction(toxics+"/toxics.(*ToxicStub).Run"), goleak.IgnoreAnyFunction(toxics+".(*ToxicLink).read"))
}

// newStackClient returns a client with the standard stack, which must have no call in flight when the test ends.
func newStackClient(t *testing.T, base http.RoundTripper, cfg policies.Config, opts ...roundtripper.Option) *http.Client {
	t.Helper()
	if base == nil {
		base = newBase(t)
	}
	transport, err := roundtripper.New(base, cfg, opts...)
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.EventuallyWithT(t, func(c *assert.CollectT) {
			for _, row := range transport.Stats() {
				assert.Zero(c, row.InFlight+row.Queued, "calls left at %s", row.Origin)
			}
		}, 5*time.Second, 5*time.Millisecond)
	})
	return &http.Client{Transport: transport}
}

func newBase(t *testing.T) *http.Transport {
	base := roundtripper.NewBase()
	base.Proxy = nil
	t.Cleanup(base.CloseIdleConnections)
	return base
}

func startServer(t *testing.T, handler http.Handler) *httptest.Server {
	server := httptest.NewServer(handler)
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	return server
}

// scriptedHandler serves each request with the next handler in steps, and repeats the last.
type scriptedHandler struct {
	mu       sync.Mutex
	steps    []http.HandlerFunc
	requests []*http.Request
}

func newScriptedHandler(steps ...http.HandlerFunc) *scriptedHandler {
	return &scriptedHandler{steps: steps}
}

func (s *scriptedHandler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	step := s.steps[min(len(s.requests), len(s.steps)-1)]
	s.requests = append(s.requests, r.Clone(r.Context()))
	s.mu.Unlock()
	step(w, r)
}

// getHeaderValues returns the value that each request so far had for a header.
func (s *scriptedHandler) getHeaderValues(name string) (values []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.requests {
		values = append(values, r.Header.Get(name))
	}
	return values
}

func (s *scriptedHandler) countRequests() int { return len(s.getHeaderValues("")) }

// respondWith429 reads the request and rejects it with the status that proves that it was not processed.
func respondWith429(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	w.Header().Set("Retry-After", "0")
	w.WriteHeader(http.StatusTooManyRequests)
}

// abortResponse reads the request and closes the connection.
func abortResponse(_ http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	panic(http.ErrAbortHandler)
}

func newTextHandler(body string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, body) }
}

// newRandomReader returns size bytes that differ for each seed.
func newRandomReader(seed byte, size int64) io.Reader {
	return io.LimitReader(rand.NewChaCha8([32]byte{seed}), size)
}

func newRandomBytes(size int64) []byte {
	data, _ := io.ReadAll(newRandomReader(0, size)) // never fails
	return data
}

// sendAndReadBody returns the response with its body read and closed.
func sendAndReadBody(client *http.Client, req *http.Request) (*http.Response, []byte, error) {
	resp, err := client.Do(req)
	if err != nil {
		return nil, nil, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return resp, body, err
}

func newRequest(t *testing.T, method, url string, body io.Reader) *http.Request {
	req, err := http.NewRequestWithContext(t.Context(), method, url, body)
	assert.NoError(t, err)
	return req
}

// billingHandler bills each order that it receives, unless the order has a key and was billed before.
type billingHandler struct {
	mu         sync.Mutex
	billCounts map[string]int
}

func (h *billingHandler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	order, err := io.ReadAll(r.Body)
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	h.mu.Lock()
	if h.billCounts == nil {
		h.billCounts = map[string]int{}
	}
	if r.Header.Get("Idempotency-Key") == "" || h.billCounts[string(order)] == 0 {
		h.billCounts[string(order)]++
	}
	h.mu.Unlock()
	_, _ = io.WriteString(w, cmp.Or(string(order), "nothing"))
}

func (h *billingHandler) getBillCount(order string) int {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.billCounts[order]
}
