package outbox_test

import (
	"context"
	"errors"
	"flag"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/holdfast/holdfast/contrib/outbox"
)

func TestMain(m *testing.M) {
	if runJSON := os.Getenv(childVariable); runJSON != "" {
		runChild(runJSON)
	}
	useMemoryTempDir()
	goleak.VerifyTestMain(m)
}

// useMemoryTempDir moves temporary directories to tmpfs, because fsync dominates the run time and no
// test depends on it: a killed process leaves the page cache intact. Benchmarks, the -outbox flags
// and an explicit TMPDIR keep the disk.
func useMemoryTempDir() {
	const tmpfsDirectory = "/dev/shm"
	needsDisk := os.Getenv("TMPDIR") != ""
	flag.Parse()
	flag.Visit(func(f *flag.Flag) {
		needsDisk = needsDisk || f.Name == "test.bench" || strings.HasPrefix(f.Name, "outbox.")
	})
	if needsDisk {
		return
	}
	if probe, err := os.MkdirTemp(tmpfsDirectory, "outbox"); err == nil {
		must(0, errors.Join(os.Remove(probe), os.Setenv("TMPDIR", tmpfsDirectory)))
	}
}

const jobsURL = "http://primary.test/jobs"

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// Scripted transport results.
var (
	// refuseConnection fails as net/http does when the dial fails.
	refuseConnection transportFunc = func(req *http.Request) (*http.Response, error) {
		return (&http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
			return nil, &net.OpError{Op: "dial", Err: errors.New("connection refused")}
		}}).RoundTrip(req)
	}
	dropResponse       transportFunc = func(*http.Request) (*http.Response, error) { return nil, io.ErrUnexpectedEOF }
	blockUntilCanceled transportFunc = func(req *http.Request) (*http.Response, error) {
		<-req.Context().Done()
		return nil, req.Context().Err()
	}
	respondOK = respondWith(http.StatusOK, "done")
)

func respondWith(status int, body string, header ...string) transportFunc {
	return func(req *http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: status, Header: newHeader(header), Body: io.NopCloser(strings.NewReader(body)), Request: req}, nil
	}
}

func newHeader(pairs []string) http.Header {
	header := http.Header{}
	for pair := range slices.Chunk(pairs, 2) {
		header.Add(pair[0], pair[1])
	}
	return header
}

// eventRecorder is an append-only list that is safe for concurrent use.
type eventRecorder[T any] struct {
	mu    sync.Mutex
	items []T
}

func (r *eventRecorder[T]) add(item T) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.items = append(r.items, item)
	return len(r.items)
}

func (r *eventRecorder[T]) snapshot() []T {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.items)
}

type delivery struct {
	req  *http.Request
	body string
	at   time.Time
}

// testOutbox records deliveries, handled responses and failures.
type testOutbox struct {
	*outbox.Outbox
	t        *testing.T
	dir      string
	config   outbox.Config
	sent     eventRecorder[delivery]
	handled  eventRecorder[string]
	failures eventRecorder[error]
}

// newTestOutbox uses a transport that returns responses in order and then repeats the last.
func newTestOutbox(t *testing.T, cfg outbox.Config, responses ...transportFunc) *testOutbox {
	r := &testOutbox{t: t, dir: t.TempDir(), config: cfg}
	if cfg.Transport == nil {
		r.config.Transport = transportFunc(func(req *http.Request) (*http.Response, error) {
			n := r.sent.add(delivery{req, readAll(t, req.Body), time.Now()})
			return responses[min(n, len(responses))-1](req)
		})
	}
	if cfg.Handle == nil {
		r.config.Handle = func(_ context.Context, _ outbox.Entry, resp *http.Response) error {
			r.handled.add(readAll(t, resp.Body))
			return nil
		}
	}
	r.config.OnFailure = func(_ outbox.Entry, err error) { r.failures.add(err) }
	r.reopen()
	t.Cleanup(func() { assert.NoError(t, r.Close()) })
	return r
}

func (r *testOutbox) reopen() {
	if r.Outbox != nil {
		require.NoError(r.t, r.Close())
	}
	box, err := outbox.Open(r.dir, r.config)
	require.NoError(r.t, err)
	r.Outbox = box
}

// start calls Run, and returns a function that stops it.
func (r *testOutbox) start() (stop func()) {
	ctx, cancel := context.WithCancel(r.t.Context())
	finished := make(chan error, 1)
	go func() { finished <- r.Run(ctx) }()
	return func() {
		cancel()
		require.NoError(r.t, <-finished)
	}
}

// runFor calls Run for d of synctest time.
func (r *testOutbox) runFor(d time.Duration) {
	defer r.start()()
	time.Sleep(d)
	synctest.Wait()
}

// drain runs in real time until only parked and dead entries remain.
func (r *testOutbox) drain() {
	defer r.start()()
	require.Eventually(r.t, func() bool {
		for entry, err := range r.List() {
			if err != nil || entry.State != outbox.Parked && entry.State != outbox.Dead {
				return false
			}
		}
		return true
	}, 2*time.Minute, 5*time.Millisecond)
}

func (r *testOutbox) enqueue(req *http.Request) string {
	id, err := r.Enqueue(req)
	require.NoError(r.t, err)
	return id
}

func (r *testOutbox) getEntry(id string) outbox.Entry {
	entry, err := r.Get(id)
	require.NoError(r.t, err)
	return entry
}

func (r *testOutbox) listEntries() (entries []outbox.Entry) {
	for entry, err := range r.List() {
		require.NoError(r.t, err)
		entries = append(entries, entry)
	}
	return entries
}

func (r *testOutbox) getBodyPath(name string) string { return filepath.Join(r.dir, "bodies", name) }

func (r *testOutbox) assertEmpty() {
	r.t.Helper()
	assert.Empty(r.t, r.listEntries())
	assert.Zero(r.t, r.Usage())
	files, err := os.ReadDir(r.getBodyPath(""))
	require.NoError(r.t, err)
	assert.Empty(r.t, files)
}

// readAllFiles concatenates every file in the outbox directory.
func (r *testOutbox) readAllFiles() string {
	var contents strings.Builder
	require.NoError(r.t, filepath.WalkDir(r.dir, func(path string, file fs.DirEntry, err error) error {
		if err != nil || file.IsDir() {
			return err
		}
		content, err := os.ReadFile(path)
		contents.Write(content)
		return err
	}))
	return contents.String()
}

func newRequest(t testing.TB, method, url string, body io.Reader, header ...string) *http.Request {
	req, err := http.NewRequestWithContext(t.Context(), method, url, body)
	require.NoError(t, err)
	req.Header = newHeader(header)
	return req
}

func newPost(t testing.TB, body string, header ...string) *http.Request {
	return newRequest(t, http.MethodPost, jobsURL, strings.NewReader(body), header...)
}

func newKeyedPost(t testing.TB, body string) *http.Request {
	return newPost(t, body, "Idempotency-Key", "key-1")
}

func readAll(t testing.TB, body io.ReadCloser) string {
	defer body.Close()
	content, err := io.ReadAll(body)
	if err != nil {
		t.Error(err) // not FailNow: this runs on other goroutines
	}
	return string(content)
}

func runSynctest(t *testing.T, name string, test func(t *testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

// zeroReader is an infinite body.
type zeroReader struct{}

func (zeroReader) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

// forEachProtocol runs test in synctest against an in-memory server, over HTTP/1.1 and HTTP/2.
// The transport reaches that server for any https URL.
func forEachProtocol(t *testing.T, test func(t *testing.T, serve func(http.HandlerFunc) http.RoundTripper)) {
	for name, protoMajor := range map[string]int{"HTTP1": 1, "HTTP2": 2} {
		runSynctest(t, name, func(t *testing.T) {
			test(t, func(handler http.HandlerFunc) http.RoundTripper {
				server := httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
					assert.Equal(t, protoMajor, req.ProtoMajor)
					handler(w, req)
				}))
				server.EnableHTTP2 = protoMajor == 2
				return server.Client().Transport
			})
		})
	}
}
