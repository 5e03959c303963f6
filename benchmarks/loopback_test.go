package benchmarks

import (
	"io"
	stdmultipart "mime/multipart"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"resty.dev/v3"

	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/multipart"
	"github.com/holdfast/holdfast/policies"
)

func forEachProtocol(b *testing.B, run func(*testing.B, wiretest.Protocol)) {
	for _, p := range []wiretest.Protocol{wiretest.HTTP1, wiretest.TLS, wiretest.HTTP2} {
		b.Run("proto="+string(p), func(b *testing.B) { run(b, p) })
	}
}

func BenchmarkConcurrentGETs(b *testing.B) {
	const callerCount = 64
	compareLibraries(b, stackLibraries, func(tb testing.TB, lib library) func(int) {
		s := wiretest.HTTP1.StartServer(tb, func(_ int, w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(payload) })
		s.Base.MaxIdleConnsPerHost = callerCount
		return newConcurrentGETs(tb, callerCount, lib.newSender(tb, s.Base), s.URL)
	})
}

// newDownloadWorkload transfers a body of size bytes that is written and read in chunks. It has an ETag, so Resume follows it too.
func newDownloadWorkload(size int64, writeSize, readSize int, isChunked bool) workload {
	return func(tb testing.TB, lib library) func(int) {
		chunk, buf := make([]byte, writeSize), make([]byte, readSize)
		s := wiretest.HTTP1.StartServer(tb, func(_ int, w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("ETag", `"1"`)
			if !isChunked {
				w.Header().Set("Content-Length", strconv.FormatInt(size, 10))
			}
			for range size / int64(writeSize) {
				_, _ = w.Write(chunk)
				if isChunked {
					w.(http.Flusher).Flush()
				}
			}
		})
		send, req := lib.newSender(tb, s.Base), newRequest(tb.Context(), http.MethodGet, s.URL, nil)
		return func(count int) {
			defer s.Base.CloseIdleConnections() // a connection's throughput varies, and would bias every round
			for range count {
				actual, err := sendAndDrain(send, req, buf)
				require.NoError(tb, err)
				require.Equal(tb, size, actual)
			}
		}
	}
}

func BenchmarkDownload(b *testing.B) {
	pair := []library{bare, defaultStack}
	b.Run("1GiB", func(b *testing.B) { compareLibraries(b, pair, newDownloadWorkload(1<<30, 1<<20, 32<<10, false)) })
	b.Run("64B-reads", func(b *testing.B) { compareLibraries(b, pair, newDownloadWorkload(16<<20, 1<<20, 64, false)) })
	b.Run("64B-reads-chunked", func(b *testing.B) { compareLibraries(b, pair, newDownloadWorkload(16<<20, 32<<10, 64, true)) })
	b.Run("64B-events", func(b *testing.B) { compareLibraries(b, pair, newDownloadWorkload(1<<20, 64, 64, true)) })
}

// BenchmarkUpload sends a 64 MiB file so that it could be sent again, with the raw file as the baseline.
func BenchmarkUpload(b *testing.B) {
	const size = 64 << 20
	path := filepath.Join(b.TempDir(), "recording.wav")
	require.NoError(b, os.WriteFile(path, make([]byte, size), 0o600))

	newRawRequestFactory := func(wrapFile func(*os.File) io.Reader) func(testing.TB, string) *http.Request {
		return func(tb testing.TB, url string) *http.Request {
			file, err := os.Open(path)
			require.NoError(tb, err)
			req := newRequest(tb.Context(), http.MethodPost, url, wrapFile(file))
			req.ContentLength = size
			return req
		}
	}
	newFormRequest := func(tb testing.TB, url string) *http.Request {
		body, err := multipart.New(multipart.File("file", path))
		require.NoError(tb, err)
		req, err := body.NewRequest(tb.Context(), http.MethodPost, url)
		require.NoError(tb, err)
		return req
	}
	newPipedRequest := func(tb testing.TB, url string) *http.Request {
		return newRequest(tb.Context(), http.MethodPost, url, newPipedForm(path))
	}
	restyForm := library{"resty", func(tb testing.TB, base http.RoundTripper) sendFunc {
		client := resty.NewWithClient(&http.Client{Transport: base}).SetRetryCount(3).SetResponseDoNotParse(true)
		tb.Cleanup(func() { _ = client.Close() })
		return func(req *http.Request) (*http.Response, error) {
			resp, err := client.R().SetFile("file", path).Post(req.URL.String())
			return resp.RawResponse, err
		}
	}}
	requests := map[string]func(testing.TB, string) *http.Request{
		"bare":             newRawRequestFactory(func(f *os.File) io.Reader { return f }),
		"bare-no-sendfile": newRawRequestFactory(func(f *os.File) io.Reader { return struct{ io.ReadCloser }{f} }),
		"holdfast":         newFormRequest,
		"failsafehttp":     newPipedRequest,
		"retryablehttp":    newPipedRequest,
		"resty": func(tb testing.TB, url string) *http.Request {
			return newRequest(tb.Context(), http.MethodPost, url, nil)
		},
	}
	libraries := []library{bare, newChainLibrary("bare-no-sendfile"), newHoldfastLibrary("holdfast", policies.Upload()), failsafeStack, retryable, restyForm}
	forEachProtocol(b, func(b *testing.B, p wiretest.Protocol) {
		compareLibraries(b, libraries, func(tb testing.TB, lib library) func(int) {
			s := p.StartServer(tb, func(_ int, w http.ResponseWriter, r *http.Request) {
				if wiretest.DrainBody(r) < size {
					w.WriteHeader(http.StatusBadRequest)
				}
			})
			send := lib.newSender(tb, s.Base)
			return func(count int) {
				defer s.Base.CloseIdleConnections() // as for a download
				for range count {
					_, err := sendAndDrain(send, requests[lib.name](tb, s.URL), make([]byte, 1))
					require.NoError(tb, err)
				}
			}
		})
	})
}

// newPipedForm is how the standard library streams a form.
func newPipedForm(path string) io.Reader {
	pr, pw := io.Pipe()
	write := func(form *stdmultipart.Writer) error {
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer file.Close() //nolint:errcheck // it was only read
		part, err := form.CreateFormFile("file", filepath.Base(path))
		if err != nil {
			return err
		}
		if _, err := io.Copy(part, file); err != nil {
			return err
		}
		return form.Close()
	}
	go func() { pw.CloseWithError(write(stdmultipart.NewWriter(pw))) }()
	return pr
}
