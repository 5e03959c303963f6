package multipart_test

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/multipart"
)

func TestRedirectResendsTheSameForm(t *testing.T) {
	mixedForm, _ := newMixedForm(t)
	bodies := map[string]*multipart.Body{
		"fields":  newBody(t, multipart.Field("a", "b")),
		"mixed":   newBody(t, mixedForm...),
		"chunked": newBody(t, newOpenerPart(-1, func() io.Reader { return bytes.NewReader(generateRandomBytes(100_000)) })),
	}
	forEachProtocol(t, func(t *testing.T, p protocol) {
		for name, body := range bodies {
			t.Run(name, func(t *testing.T) {
				received := make(chan []byte, 2)
				server := p.startServer(t, func(w http.ResponseWriter, r *http.Request) {
					assert.Equal(t, p == "h2", r.ProtoMajor == 2)
					assert.Equal(t, body.Len(), r.ContentLength)
					assert.Equal(t, body.ContentType(), r.Header.Get("Content-Type"))
					raw, err := io.ReadAll(r.Body)
					assert.NoError(t, err)
					received <- raw
					if r.URL.Path == "/" {
						http.Redirect(w, r, "/moved", http.StatusTemporaryRedirect)
					}
				})
				req, err := body.NewRequest(t.Context(), http.MethodPost, server.URL)
				require.NoError(t, err)
				require.NoError(t, sendRequest(server, req))
				expected := readAll(t, body)
				assert.Equal(t, expected, <-received)
				assert.Equal(t, expected, <-received)
			})
		}
	})
}

func TestFormOfFieldsReportsProgress(t *testing.T) {
	var lastSent int64
	body := newBody(t, multipart.Field("a", "b")).WithProgress(func(sent, _ int64) { lastSent = sent })
	req, err := body.NewRequest(t.Context(), http.MethodPost, "http://localhost/")
	require.NoError(t, err)
	require.NoError(t, req.Write(io.Discard))
	assert.Equal(t, body.Len(), lastSent)
}

func TestRedirectOfAReaderPartIsReturned(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, p protocol) {
		server := p.startServer(t, func(w http.ResponseWriter, r *http.Request) {
			_, _, err := r.FormFile("file")
			assert.NoError(t, err)
			http.Redirect(w, r, "/moved", http.StatusTemporaryRedirect)
		})
		req, err := newHoldfastRequest(server.URL, multipart.Reader("file", strings.NewReader("text")))
		require.NoError(t, err)
		assert.ErrorContains(t, sendRequest(server, req), "307")
	})
}

func TestServerNeverReceivesCompleteFormOfChangedFile(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, p protocol) {
		started, parsed := make(chan struct{}), make(chan error, 1)
		server := p.startServer(t, func(_ http.ResponseWriter, r *http.Request) {
			close(started)
			parsed <- r.ParseMultipartForm(2 << 20)
		})
		path := writeFile(t, "a.wav", generateRandomBytes(1<<20))
		body := newBody(t, multipart.File("file", path)).WithProgress(func(sent, total int64) {
			if sent > total/4 {
				<-started
				assert.NoError(t, os.Chtimes(path, time.Time{}, time.Unix(1e9, 0)))
			}
		})
		req, err := body.NewRequest(t.Context(), http.MethodPost, server.URL)
		require.NoError(t, err)
		require.ErrorIs(t, sendRequest(server, req), multipart.ErrChanged)
		assert.Error(t, <-parsed)
	})
}

func TestCancelEndsAnUploadWhoseSourceIsBlocked(t *testing.T) {
	forEachProtocol(t, func(t *testing.T, p protocol) {
		server := p.startServer(t, func(_ http.ResponseWriter, r *http.Request) {
			_, err := io.Copy(io.Discard, r.Body)
			assert.Error(t, err)
			panic(http.ErrAbortHandler) // over TLS, a response could arrive before the cancellation closes the socket
		})
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		blocked := make(eofOnCloseReader)
		source := struct {
			io.Reader
			io.Closer
		}{readFunc(func(p []byte) (int, error) { cancel(); return blocked.Read(p) }), blocked}

		req, err := newBody(t, multipart.Reader("file", source)).NewRequest(ctx, http.MethodPost, server.URL)
		require.NoError(t, err)
		require.ErrorIs(t, sendRequest(server, req), context.Canceled)
		<-blocked
	})
}
