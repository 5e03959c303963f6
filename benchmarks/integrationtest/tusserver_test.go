package integrationtest_test

import (
	"context"
	"crypto/sha256"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tus/tusd/v2/pkg/filestore"
	tusd "github.com/tus/tusd/v2/pkg/handler"
	"github.com/tus/tusd/v2/pkg/memorylocker"
	"golang.org/x/exp/slog"
)

// tusServer is tusd with its file store. It also stores the body of a PUT, as a baseline.
type tusServer struct {
	endpoint  string
	directory string
	// receivedBytes counts what the server has read from its sockets, and sentBytes what client has written.
	receivedBytes, sentBytes atomic.Int64
	client                   *http.Client
	// failsToFinish makes the hook that follows the last byte return an error.
	failsToFinish atomic.Bool
}

// tusConnConfig configures connections to a tusServer.
type tusConnConfig struct {
	// afterRead receives the server's total after each Read. An error resets the connection.
	afterRead func(receivedBytes int64) error
	// socketBufferSize replaces the kernel's automatic sizes, unless it is zero.
	socketBufferSize int
}

func startTusServer(tb testing.TB, connConfig tusConnConfig) *tusServer {
	s := &tusServer{directory: tb.TempDir()}
	composer := tusd.NewStoreComposer()
	filestore.New(s.directory).UseIn(composer)
	composer.UseLocker(waitingLocker{memorylocker.New()})
	handler, err := tusd.NewHandler(tusd.Config{
		BasePath: "/files/", StoreComposer: composer, Logger: slog.New(slog.NewTextHandler(io.Discard, nil)),
		GracefulRequestCompletionTimeout: 50 * time.Millisecond, // each request's goroutine outlives it by this delay
		PreFinishResponseCallback: func(tusd.HookEvent) (resp tusd.HTTPResponse, err error) {
			if s.failsToFinish.Load() {
				err = assert.AnError
			}
			return resp, err
		},
	})
	require.NoError(tb, err)

	mux := http.NewServeMux()
	mux.Handle("/files/", http.StripPrefix("/files/", handler))
	mux.HandleFunc("PUT /files/raw", func(_ http.ResponseWriter, r *http.Request) {
		assert.NoError(tb, writeFileFrom(filepath.Join(s.directory, "raw"), r.Body))
	})
	server := httptest.NewUnstartedServer(mux)
	server.Listener = tusListener{server.Listener, connConfig, &s.receivedBytes}
	server.Start()
	tb.Cleanup(server.Close)

	base := &http.Transport{DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		if connConfig.socketBufferSize > 0 {
			assert.NoError(tb, conn.(*net.TCPConn).SetWriteBuffer(connConfig.socketBufferSize))
		}
		return tusClientConn{conn, &s.sentBytes}, nil
	}}
	tb.Cleanup(base.CloseIdleConnections)
	s.endpoint, s.client = server.URL+"/files/", &http.Client{Transport: base}
	return s
}

func (s *tusServer) getStoredPath(uploadURL string) string {
	return filepath.Join(s.directory, path.Base(uploadURL))
}

// waitingLocker makes a request wait for the one that holds its upload. tusd would interrupt the
// holder, and that races with the holder's assignment of httpContext.body, inside tusd.
type waitingLocker struct{ tusd.Locker }

func (l waitingLocker) NewLock(id string) (tusd.Lock, error) {
	lock, err := l.Locker.NewLock(id)
	return waitingLock{lock}, err
}

type waitingLock struct{ inner tusd.Lock }

func (l waitingLock) Lock(ctx context.Context, _ func()) error { return l.inner.Lock(ctx, func() {}) }
func (l waitingLock) Unlock() error                            { return l.inner.Unlock() }

type tusListener struct {
	net.Listener
	connConfig    tusConnConfig
	receivedBytes *atomic.Int64
}

func (l tusListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	if l.connConfig.socketBufferSize > 0 {
		err = conn.(*net.TCPConn).SetReadBuffer(l.connConfig.socketBufferSize)
	}
	return &tusServerConn{conn, l}, err
}

type tusServerConn struct {
	net.Conn
	listener tusListener
}

func (c *tusServerConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	total := c.listener.receivedBytes.Add(int64(n))
	if afterRead := c.listener.connConfig.afterRead; afterRead != nil && n > 0 {
		if err := afterRead(total); err != nil {
			_ = c.Conn.(*net.TCPConn).SetLinger(0) // a reset discards the buffers of both sockets
			_ = c.Close()
			return 0, err
		}
	}
	return n, err
}

type tusClientConn struct {
	net.Conn
	sentBytes *atomic.Int64
}

func (c tusClientConn) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	c.sentBytes.Add(int64(n))
	return n, err
}

func writeFileFrom(path string, content io.Reader) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	if _, err := io.Copy(file, content); err != nil {
		_ = file.Close()
		return err
	}
	return file.Close()
}

func createRandomFile(tb testing.TB, size int64) *os.File {
	path := filepath.Join(tb.TempDir(), "source")
	require.NoError(tb, writeFileFrom(path, newRandomReader(1, size)))
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	require.NoError(tb, err)
	tb.Cleanup(func() { assert.NoError(tb, file.Close()) })
	return file
}

func computeFileHash(tb testing.TB, path string) []byte {
	file, err := os.Open(path)
	require.NoError(tb, err)
	defer func() { assert.NoError(tb, file.Close()) }()
	digest := sha256.New()
	_, err = io.Copy(digest, file)
	require.NoError(tb, err)
	return digest.Sum(nil)
}
