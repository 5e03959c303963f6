package roundtripper_test

import (
	"io"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func openTempFile(t *testing.T, content string, offset int64) *os.File {
	path := filepath.Join(t.TempDir(), "body")
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	file, err := os.Open(path)
	require.NoError(t, err)
	_, err = file.Seek(offset, io.SeekStart)
	require.NoError(t, err)
	return file
}

func assertFileCloses(t *testing.T, file *os.File) {
	t.Helper()
	assert.Eventually(t, func() bool { _, err := file.Stat(); return err != nil }, 10*time.Second, time.Millisecond)
}

func TestFileBodyIsReplayedFromItsStartingOffset(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		for _, declaredLength := range []int64{0, 7} {
			s := p.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) {
				body, _ := io.ReadAll(r.Body)
				if assert.Equal(t, "payload", string(body)); r.URL.Path != "/mirror" {
					w.WriteHeader(http.StatusServiceUnavailable)
				}
			})
			cfg, file := newFastConfig(), openTempFile(t, "skip payload", 5)
			cfg.Retry.MaxAttempts = 2
			req := newRequest(t.Context(), http.MethodPut, s.URL+"/primary", file)
			req.ContentLength = declaredLength
			sendRequest(newStack(t, s.Base, cfg, roundtripper.WithFallback(s.URL+"/primary", roundtripper.Route{URL: s.URL + "/mirror"})), req).requireOK(t, "")
			assert.Equal(t, 3, s.RequestCount())
			assertFileCloses(t, file)
		}
	})
}

func TestEmptyFileBodyHasAContentLength(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) {
			wiretest.WriteAndFlush(w, r.Header.Get("Content-Length"))
		})
		for _, hasGetBody := range []bool{false, true} {
			file := openTempFile(t, "", 0)
			req := newRequest(t.Context(), http.MethodPut, s.URL, file)
			if hasGetBody {
				req.GetBody = func() (io.ReadCloser, error) { return os.Open(file.Name()) }
			}
			sendRequest(newStack(t, s.Base, newFastConfig()), req).requireOK(t, "0")
			assertFileCloses(t, file)
		}
	})
}

func TestFileBodyThatChangedIsNotResent(t *testing.T) {
	file := openTempFile(t, "payload", 0)
	s := wiretest.HTTP1.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) {
		wiretest.DrainBody(r)
		assert.NoError(t, os.WriteFile(file.Name(), []byte("another payload"), 0o600))
		w.WriteHeader(http.StatusServiceUnavailable)
	})
	r := sendRequest(newStack(t, s.Base, newFastConfig()), newRequest(t.Context(), http.MethodPut, s.URL, file))
	assert.Equal(t, roundtripper.Report{Attempts: 1, Declined: policies.BodyNotReplayable}, r.getReport())
	assertFileCloses(t, file)
}
