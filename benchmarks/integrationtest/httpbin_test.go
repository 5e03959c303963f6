package integrationtest_test

import (
	"net/http"
	"net/http/cookiejar"
	"strings"
	"testing"
	"time"

	"github.com/mccutchen/go-httpbin/v2/httpbin"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/bodydeadline"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// observedResponse is everything that a caller can observe of a call.
type observedResponse struct {
	Status          int
	URL, Body       string
	Header, Trailer http.Header
	Length          int64
	Uncompressed    bool
}

func TestHttpbinResponsesAreIdenticalWithAndWithoutTheStack(t *testing.T) {
	t.Parallel()
	url := startServer(t, httpbin.New()).URL
	observeResponse := func(t *testing.T, client *http.Client, method, path string) observedResponse {
		var err error
		client.Jar, err = cookiejar.New(nil)
		require.NoError(t, err)
		req := newRequest(t, method, url+path, nil)
		if strings.HasPrefix(method, "P") {
			req = newRequest(t, method, url+path, strings.NewReader("a payload"))
		}
		resp, body, err := sendAndReadBody(client, req)
		require.NoError(t, err)
		resp.Header.Del("Date")
		return observedResponse{resp.StatusCode, resp.Request.URL.String(), string(body), resp.Header, resp.Trailer, resp.ContentLength, resp.Uncompressed}
	}
	for _, call := range []string{
		"GET /headers", "HEAD /get", "OPTIONS /get", "POST /status/201", "PUT /status/204", "DELETE /status/404", "GET /status/304",
		"GET /status/418", "GET /status/503", "POST /status/500", "GET /redirect-to?url=/headers",
		"POST /redirect-to?url=/headers&status_code=307", "POST /redirect-to?url=/headers&status_code=303",
		"GET /cookies/set?flavour=ginger", "GET /basic-auth/user/password", "GET /range/5000", "GET /image/png",
		"GET /stream-bytes/50000?seed=1&chunk_size=999", "GET /drip?duration=50ms&numbytes=5&delay=0",
		"GET /trailers?Checksum=abc", "GET /encoding/utf8",
	} {
		t.Run(call, func(t *testing.T) {
			method, path, _ := strings.Cut(call, " ")
			wrapped := newStackClient(t, nil, policies.Config{Retry: policies.Retry{BaseDelay: time.Millisecond}})
			assert.Equal(t, observeResponse(t, &http.Client{Transport: newBase(t)}, method, path), observeResponse(t, wrapped, method, path))
		})
	}
}

func TestHttpbinGzipIsDecompressed(t *testing.T) {
	t.Parallel()
	resp, body, err := sendAndReadBody(newStackClient(t, nil, policies.Config{}), newRequest(t, http.MethodGet, startServer(t, httpbin.New()).URL+"/gzip", nil))
	require.NoError(t, err)
	assert.True(t, resp.Uncompressed)
	assert.Contains(t, string(body), `"gzipped": true`)
}

func TestHttpbinDelaysTriggerTheMatchingTimeout(t *testing.T) {
	t.Parallel()
	url := startServer(t, httpbin.New()).URL
	for name, tc := range map[string]struct {
		path     string
		timeouts policies.Timeouts
		expected error
	}{
		"late headers":   {"/delay/9", policies.Timeouts{Attempt: shortTimeout}, policies.ErrAttemptTimeout},
		"a stalled body": {"/drip?duration=9s&numbytes=2&delay=0", policies.Timeouts{BodyIdle: shortTimeout}, bodydeadline.ErrIdle},
		"a steady body":  {"/drip?duration=1s&numbytes=50&delay=0", policies.Timeouts{BodyIdle: shortTimeout}, nil},
		"a lengthy body": {"/drip?duration=9s&numbytes=90&delay=0", policies.Timeouts{Total: shortTimeout}, policies.ErrTotalTimeout},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			req := newRequest(t, http.MethodGet, url+tc.path, nil)
			_, _, err := sendAndReadBody(newStackClient(t, nil, policies.Config{Timeouts: tc.timeouts}), req.WithContext(roundtripper.WithoutRetry(t.Context())))
			assert.ErrorIs(t, err, tc.expected)
		})
	}
}
