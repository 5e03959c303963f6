package multipart_test

import (
	"bytes"
	"io"
	"math/rand/v2"
	"mime"
	stdmultipart "mime/multipart"
	"net/http"
	"net/http/httptest"
	"net/textproto"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/holdfast/holdfast/multipart"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// An entry is a part parsed by a server.
type entry struct {
	Name, Filename, Type, Content string
}

func newBody(tb testing.TB, parts ...multipart.Part) *multipart.Body {
	tb.Helper()
	body, err := multipart.New(parts...)
	require.NoError(tb, err)
	return body
}

func openBody(tb testing.TB, body *multipart.Body) io.ReadCloser {
	tb.Helper()
	r, err := body.Open()
	require.NoError(tb, err)
	tb.Cleanup(func() { r.Close() })
	return r
}

func readAll(tb testing.TB, body *multipart.Body) []byte {
	tb.Helper()
	raw, err := io.ReadAll(openBody(tb, body))
	require.NoError(tb, err)
	if body.Len() != -1 {
		require.Equal(tb, body.Len(), int64(len(raw)), "Len is not exact")
	}
	return raw
}

func getBoundary(tb testing.TB, body *multipart.Body) string {
	tb.Helper()
	mediaType, params, err := mime.ParseMediaType(body.ContentType())
	require.NoError(tb, err)
	require.Equal(tb, "multipart/form-data", mediaType)
	return params["boundary"]
}

// parseForm decodes raw with the standard library's reader.
func parseForm(tb testing.TB, body *multipart.Body, raw []byte) (entries []entry, headers []textproto.MIMEHeader) {
	tb.Helper()
	r := stdmultipart.NewReader(bytes.NewReader(raw), getBoundary(tb, body))
	for {
		part, err := r.NextRawPart()
		if err == io.EOF { //nolint:errorlint // a truncated form gives a wrapped EOF
			return entries, headers
		}
		require.NoError(tb, err)
		content, err := io.ReadAll(part)
		require.NoError(tb, err)
		// Part.FileName would drop directories.
		_, params, err := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		require.NoError(tb, err)
		entries = append(entries, entry{part.FormName(), params["filename"], part.Header.Get("Content-Type"), string(content)})
		headers = append(headers, part.Header)
	}
}

func encodeAndParse(tb testing.TB, parts ...multipart.Part) []entry {
	tb.Helper()
	body := newBody(tb, parts...)
	entries, _ := parseForm(tb, body, readAll(tb, body))
	return entries
}

func generateRandomBytes(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

func writeFile(tb testing.TB, name string, data []byte) string {
	tb.Helper()
	path := filepath.Join(tb.TempDir(), name)
	require.NoError(tb, os.WriteFile(path, data, 0o600))
	return path
}

// newOpenerPart returns an Opener part whose content newReader returns.
func newOpenerPart(size int64, newReader func() io.Reader) multipart.Part {
	return multipart.Opener("file", size, func() (io.ReadCloser, error) { return io.NopCloser(newReader()), nil })
}

type readFunc func([]byte) (int, error)

func (f readFunc) Read(p []byte) (int, error) { return f(p) }

type closeCounter struct {
	io.Reader
	err    error
	closes atomic.Int32
}

func (c *closeCounter) Close() error {
	c.closes.Add(1)
	return c.err
}

type protocol string

var protocols = []protocol{"h1", "tls", "h2"}

func (p protocol) startServer(tb testing.TB, handler http.HandlerFunc) *httptest.Server {
	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2 = p == "h2"
	if p == "h1" {
		server.Start()
	} else {
		server.StartTLS()
	}
	tb.Cleanup(server.Close)
	return server
}

func forEachProtocol(t *testing.T, test func(*testing.T, protocol)) {
	for _, p := range protocols {
		t.Run(string(p), func(t *testing.T) { test(t, p) })
	}
}
