package roundtripper_test

import (
	"context"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

const (
	apiURL    = "https://api.test"
	backupURL = "https://backup.test"
)

// runInBubble runs a subtest in virtual time.
func runInBubble(t *testing.T, name string, test func(*testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

// newFastConfig is the default configuration with a 1ms backoff, for tests on the real clock.
func newFastConfig() policies.Config {
	return policies.Config{Retry: policies.Retry{BaseDelay: time.Millisecond}}
}

func newStack(t *testing.T, base http.RoundTripper, cfg policies.Config, opts ...roundtripper.Option) *roundtripper.Transport {
	t.Helper()
	rt, err := roundtripper.New(base, cfg, opts...)
	require.NoError(t, err)
	return rt
}

// newChaosTransport is a server that accepts any request and responds with "ok", behind faults.
func newChaosTransport(rules ...chaos.Rule) *chaos.Transport {
	return chaos.New(chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		_, _ = io.WriteString(w, "ok")
	})), rules...)
}

func countRequests(transport *chaos.Transport) int { return int(transport.Stats().Requests) }

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// thirdPartyLayer is a third-party layer: it derives a context, copies the request, and wraps the body and the error.
func thirdPartyLayer(next http.RoundTripper) http.RoundTripper {
	type key struct{}
	return transportFunc(func(req *http.Request) (*http.Response, error) {
		resp, err := next.RoundTrip(req.WithContext(context.WithValue(req.Context(), key{}, 1)))
		if err != nil {
			return nil, wrappedError{err}
		}
		resp.Body = struct{ io.ReadCloser }{resp.Body}
		return resp, nil
	})
}

// dropResponseRequest is a layer that replaces resp.Request.
func dropResponseRequest(next http.RoundTripper) http.RoundTripper {
	return transportFunc(func(req *http.Request) (*http.Response, error) {
		resp, err := next.RoundTrip(req)
		if err == nil {
			resp.Request = req
		}
		return resp, err
	})
}

type wrappedError struct{ error }

func (e wrappedError) Unwrap() error { return e.error }

// requestRecorder is a layer that records each request.
type requestRecorder struct {
	mu       sync.Mutex
	requests []*http.Request
}

func (r *requestRecorder) wrap(next http.RoundTripper) http.RoundTripper {
	t := &recordingTransport{recorder: r}
	t.Self, t.Next = t, next
	return t
}

// recordingTransport is known to add no credentials, so it can be the base of a route to another provider.
type recordingTransport struct {
	nethttp.PassThrough
	recorder *requestRecorder
}

func (t *recordingTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	t.recorder.mu.Lock()
	t.recorder.requests = append(t.recorder.requests, req.Clone(req.Context()))
	t.recorder.mu.Unlock()
	return t.Next.RoundTrip(req)
}

func (r *requestRecorder) getHeaderValues(name string) (values []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, req := range r.requests {
		values = append(values, req.Header.Get(name))
	}
	return values
}

func newRequest(ctx context.Context, method, url string, body io.Reader, headers ...string) *http.Request {
	req, err := http.NewRequestWithContext(ctx, method, url, body)
	if err != nil {
		panic(err)
	}
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	return req
}

func newPOST(ctx context.Context, url string, headers ...string) *http.Request {
	return newRequest(ctx, http.MethodPost, url, strings.NewReader("payload"), headers...)
}

// callResult is a completed call, with its body read and closed.
type callResult struct {
	resp     *http.Response
	status   int
	body     string
	err      error // of the call
	readErr  error
	duration time.Duration
}

func sendRequest(rt http.RoundTripper, req *http.Request) (r callResult) {
	start := time.Now()
	if r.resp, r.err = (&http.Client{Transport: rt}).Do(req); r.err == nil {
		defer r.resp.Body.Close()
		var body []byte
		body, r.readErr = io.ReadAll(r.resp.Body)
		r.status, r.body = r.resp.StatusCode, string(body)
	}
	r.duration = time.Since(start)
	return r
}

func sendGET(ctx context.Context, rt http.RoundTripper, url string) callResult {
	return sendRequest(rt, newRequest(ctx, http.MethodGet, url, nil))
}

// openResponse returns a response whose body is unread.
func openResponse(ctx context.Context, t *testing.T, rt http.RoundTripper, url string) *http.Response {
	t.Helper()
	resp, err := rt.RoundTrip(newRequest(ctx, http.MethodGet, url, nil))
	require.NoError(t, err)
	return resp
}

// getConcurrently sends count concurrent GETs.
func getConcurrently(ctx context.Context, rt http.RoundTripper, url string, count int) []callResult {
	results := make([]callResult, count)
	var wg sync.WaitGroup
	for i := range results {
		wg.Go(func() { results[i] = sendGET(ctx, rt, url) })
	}
	wg.Wait()
	return results
}

// getInBackground starts a GET, and returns when it has blocked.
func getInBackground(ctx context.Context, rt http.RoundTripper) <-chan callResult {
	done := make(chan callResult, 1)
	go func() { done <- sendGET(ctx, rt, apiURL) }()
	synctest.Wait()
	return done
}

func newTimeoutContext(t *testing.T, delay time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), delay)
	t.Cleanup(cancel)
	return ctx
}

func newCancelingContext(t *testing.T, delay time.Duration) context.Context {
	ctx, cancel := context.WithCancel(t.Context())
	timer := time.AfterFunc(delay, cancel)
	t.Cleanup(func() { timer.Stop() })
	return ctx
}

// getReport omits OutcomeUnknown, which isOutcomeUnknown returns.
func (r callResult) getReport() roundtripper.Report {
	report := roundtripper.ReportOf(r.resp, r.err)
	report.OutcomeUnknown = false
	return report
}

func (r callResult) isOutcomeUnknown() bool { return roundtripper.OutcomeUnknown(r.resp, r.err) }

func (r callResult) requireOK(t *testing.T, body string) {
	t.Helper()
	require.NoError(t, r.err)
	require.NoError(t, r.readErr)
	require.Equal(t, http.StatusOK, r.status)
	require.Equal(t, body, r.body)
}

func assertNotSent(t *testing.T, err error) {
	t.Helper()
	assert.ErrorIs(t, err, policies.ErrNotSent)
	assert.NotErrorIs(t, err, policies.ErrOutcomeUnknown)
	assert.False(t, roundtripper.OutcomeUnknown(nil, err))
}

func assertOutcomeUnknown(t *testing.T, err error) {
	t.Helper()
	assert.ErrorIs(t, err, policies.ErrOutcomeUnknown)
	assert.NotErrorIs(t, err, policies.ErrNotSent)
	assert.True(t, roundtripper.OutcomeUnknown(nil, err))
}

// requireTimeout checks the outermost error, as os.IsTimeout and url.Error do.
func requireTimeout(t *testing.T, err, sentinel error) {
	t.Helper()
	require.ErrorIs(t, err, sentinel)
	timeout, ok := err.(interface{ Timeout() bool })
	require.True(t, ok && timeout.Timeout(), "%T is not a timeout", err)
}

// nonReplayableBody is a request body without GetBody that counts calls to Close.
type nonReplayableBody struct {
	io.Reader
	closeCount atomic.Int32
}

func newNonReplayableBody(text string) *nonReplayableBody {
	return &nonReplayableBody{Reader: strings.NewReader(text)}
}

func (b *nonReplayableBody) Close() error {
	b.closeCount.Add(1)
	return nil
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

var zeroReader = readerFunc(func(p []byte) (int, error) {
	clear(p)
	return len(p), nil
})

// newUpload is a replayable request of size zero bytes.
func newUpload(ctx context.Context, method, url string, size int64) *http.Request {
	req := newRequest(ctx, method, url, io.LimitReader(zeroReader, size))
	req.ContentLength = size
	req.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(io.LimitReader(zeroReader, size)), nil }
	return req
}

// eventRecorder is an observer that records each event.
type eventRecorder struct {
	mu     sync.Mutex
	events []policies.Event
}

func (recorder *eventRecorder) observe(_ context.Context, e policies.Event) {
	recorder.mu.Lock()
	defer recorder.mu.Unlock()
	recorder.events = append(recorder.events, e)
}

func filterEvents[E policies.Event](recorder *eventRecorder) (matches []E) {
	recorder.mu.Lock()
	defer recorder.mu.Unlock()
	for _, event := range recorder.events {
		if e, ok := event.(E); ok {
			matches = append(matches, e)
		}
	}
	return matches
}
