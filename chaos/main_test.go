package chaos_test

import (
	"io"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const apiURL = "http://api.test/"

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// stub responds with 200 and fires no hook.
var stub = transportFunc(func(req *http.Request) (*http.Response, error) {
	if req.Body != nil {
		req.Body.Close()
	}
	return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
})

// countingBody is a request body that counts its reads and closes.
type countingBody struct {
	io.Reader
	bytes, closes atomic.Int64
}

func (s *countingBody) Read(p []byte) (int, error) {
	n, err := s.Reader.Read(p)
	s.bytes.Add(int64(n))
	return n, err
}

func (s *countingBody) Close() error {
	s.closes.Add(1)
	return nil
}

type zeroReader struct{}

func (zeroReader) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

func newRequest(tb testing.TB, method, url string, body io.Reader) *http.Request {
	tb.Helper()
	req, err := http.NewRequestWithContext(tb.Context(), method, url, body)
	require.NoError(tb, err)
	return req
}

// fetchBody returns the response, the bytes read from its body, and the first error.
func fetchBody(rt http.RoundTripper, req *http.Request) (*http.Response, string, error) {
	resp, err := rt.RoundTrip(req)
	if err != nil {
		return nil, "", err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return resp, string(body), err
}

// getStatuses sends n GETs.
func getStatuses(t *testing.T, rt http.RoundTripper, n int) []int {
	t.Helper()
	var actual []int
	for range n {
		resp, _, err := fetchBody(rt, newRequest(t, http.MethodGet, apiURL, nil))
		require.NoError(t, err)
		actual = append(actual, resp.StatusCode)
	}
	return actual
}

func echoBody(w http.ResponseWriter, r *http.Request) {
	body, _ := io.ReadAll(r.Body)
	_, _ = w.Write(body)
}
