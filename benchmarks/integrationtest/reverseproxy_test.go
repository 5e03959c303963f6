package integrationtest_test

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
)

// startReverseProxy starts a ReverseProxy with the standard stack in front of backend, and returns its URL.
func startReverseProxy(t *testing.T, backend http.Handler, cfg policies.Config, faults ...chaos.Rule) string {
	target, err := url.Parse(startServer(t, backend).URL)
	require.NoError(t, err)
	var base http.RoundTripper = newBase(t)
	if len(faults) > 0 {
		base = chaos.New(base, faults...)
	}
	proxy := &httputil.ReverseProxy{
		Rewrite:   func(r *httputil.ProxyRequest) { r.SetURL(target) },
		Transport: newStackClient(t, base, cfg).Transport,
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			http.Error(w, err.Error(), http.StatusBadGateway)
		},
	}
	return startServer(t, proxy).URL
}

func newPlainClient(t *testing.T) *http.Client { return &http.Client{Transport: newBase(t)} }

func TestReverseProxyRetriesAndResumesADownload(t *testing.T) {
	t.Parallel()
	data := newRandomBytes(1 << 20)
	url := startReverseProxy(t, newScriptedHandler(respondWith429, newFileHandler(data)), policies.Config{}, chaos.Download.Cut(400_000))
	_, actual, err := sendAndReadBody(newPlainClient(t), newRequest(t, http.MethodGet, url, nil))
	require.NoError(t, err)
	assert.True(t, bytes.Equal(data, actual))
}

func TestReverseProxyRetriesAnUploadOnlyWhileItIsUnread(t *testing.T) {
	t.Parallel()
	backend := newScriptedHandler(new(billingHandler).ServeHTTP, respondWith429)
	url := startReverseProxy(t, backend, policies.Config{}, chaos.Refuse().First(2))
	postOrder(t, newPlainClient(t), url)

	resp, _, err := sendAndReadBody(newPlainClient(t), newRequest(t, http.MethodPost, url, strings.NewReader("order")))
	require.NoError(t, err)
	assert.Equal(t, http.StatusTooManyRequests, resp.StatusCode)
	assert.Equal(t, 2, backend.countRequests())
}

func TestReverseProxyStreamsASlowUploadAndPassesTrailersBack(t *testing.T) {
	t.Parallel()
	started := make(chan struct{})
	url := startReverseProxy(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		lines := bufio.NewReader(r.Body)
		firstLine, _ := lines.ReadString('\n')
		close(started)
		remainder, _ := io.ReadAll(lines)
		fmt.Fprint(w, firstLine, string(remainder))
		w.(http.Flusher).Flush()
		w.Header().Set(http.TrailerPrefix+"Checksum", "abc")
	}), policies.Config{Timeouts: policies.Timeouts{Attempt: shortTimeout, BodyIdle: shortTimeout}})

	upload, source := io.Pipe()
	go func() {
		fmt.Fprintln(source, "first")
		select {
		case <-started:
			time.Sleep(shortTimeout * 3 / 2) // a pause of the sender is not a backend stall
			fmt.Fprint(source, "second")
		case <-t.Context().Done():
		}
		source.CloseWithError(nil)
	}()
	resp, body, err := sendAndReadBody(newPlainClient(t), newRequest(t, http.MethodPost, url, upload))
	require.NoError(t, err)
	assert.Equal(t, "first\nsecond", string(body))
	assert.Equal(t, "abc", resp.Trailer.Get("Checksum"))
}

func TestReverseProxyTunnelCanBeHalfClosed(t *testing.T) {
	t.Parallel()
	url := startReverseProxy(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		conn, buffered, err := http.NewResponseController(w).Hijack()
		if !assert.NoError(t, err) {
			return
		}
		defer conn.Close() //nolint:errcheck // the caller checks what arrived
		fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: uppercase\r\n\r\n")
		received, _ := io.ReadAll(buffered)
		fmt.Fprint(conn, strings.ToUpper(string(received)))
	}), policies.Config{})

	conn, err := net.Dial("tcp", strings.TrimPrefix(url, "http://"))
	require.NoError(t, err)
	defer conn.Close() //nolint:errcheck // all has been read
	require.NoError(t, conn.SetDeadline(time.Now().Add(20*time.Second)))
	fmt.Fprint(conn, "GET / HTTP/1.1\r\nHost: gateway\r\nConnection: Upgrade\r\nUpgrade: uppercase\r\n\r\n")
	tunnel := bufio.NewReader(conn)
	resp, err := http.ReadResponse(tunnel, nil)
	require.NoError(t, err)
	require.Equal(t, http.StatusSwitchingProtocols, resp.StatusCode)

	fmt.Fprint(conn, "hello")
	require.NoError(t, conn.(*net.TCPConn).CloseWrite())
	response, err := io.ReadAll(tunnel)
	require.NoError(t, err)
	assert.Equal(t, "HELLO", string(response))
}
