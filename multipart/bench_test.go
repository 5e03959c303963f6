package multipart_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	stdmultipart "mime/multipart"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/multipart"
)

// A formInput is the input from which each implementation builds its request.
type formInput struct {
	fields [][2]string
	file   []byte
}

func newFieldsInput(count int) formInput {
	var s formInput
	for i := range count {
		s.fields = append(s.fields, [2]string{"field" + strconv.Itoa(i), "a value of usual size"})
	}
	return s
}

func (s formInput) newRequest(url string) (*http.Request, error) {
	if s.file != nil {
		// A small form is passed as literal arguments.
		return newHoldfastRequest(url,
			multipart.Field(s.fields[0][0], s.fields[0][1]),
			multipart.Field(s.fields[1][0], s.fields[1][1]),
			multipart.Bytes("file", s.file).WithFilename("clip.wav"))
	}
	parts := make([]multipart.Part, len(s.fields))
	for i, f := range s.fields {
		parts[i] = multipart.Field(f[0], f[1])
	}
	return newHoldfastRequest(url, parts...)
}

func (s formInput) writeTo(w *stdmultipart.Writer) error {
	for _, f := range s.fields {
		if err := w.WriteField(f[0], f[1]); err != nil {
			return err
		}
	}
	if s.file != nil {
		part, err := w.CreateFormFile("file", "clip.wav")
		if err != nil {
			return err
		}
		if _, err := part.Write(s.file); err != nil {
			return err
		}
	}
	return w.Close()
}

func newHoldfastRequest(url string, parts ...multipart.Part) (*http.Request, error) {
	body, err := multipart.New(parts...)
	if err != nil {
		return nil, err
	}
	return body.NewRequest(context.Background(), http.MethodPost, url)
}

func newWriterRequest(url string, body io.Reader, w *stdmultipart.Writer) (*http.Request, error) {
	req, err := http.NewRequest(http.MethodPost, url, body)
	if err == nil {
		req.Header.Set("Content-Type", w.FormDataContentType())
	}
	return req, err
}

var implementations = []struct {
	name       string
	newRequest func(s formInput, url string) (*http.Request, error)
}{
	{"holdfast", formInput.newRequest},
	{"pipe", func(s formInput, url string) (*http.Request, error) {
		pr, pw := io.Pipe()
		w := stdmultipart.NewWriter(pw)
		go func() { pw.CloseWithError(s.writeTo(w)) }()
		return newWriterRequest(url, pr, w)
	}},
	{"buffer", func(s formInput, url string) (*http.Request, error) {
		var buf bytes.Buffer
		w := stdmultipart.NewWriter(&buf)
		if err := s.writeTo(w); err != nil {
			return nil, err
		}
		return newWriterRequest(url, &buf, w)
	}},
}

// drainBody reads r as net/http does, in chunks and never through WriteTo.
func drainBody(r io.Reader, buf []byte) (total int64, err error) {
	for err == nil {
		var n int
		n, err = r.Read(buf)
		total += int64(n)
	}
	if err == io.EOF {
		return total, nil
	}
	return total, err
}

func startDiscardServer(b *testing.B, p protocol) *httptest.Server {
	buf := make([]byte, 256<<10) // requests come one at a time
	return p.startServer(b, func(w http.ResponseWriter, r *http.Request) {
		if _, err := drainBody(r.Body, buf); err != nil {
			w.WriteHeader(http.StatusBadRequest)
		}
	})
}

func sendRequest(server *httptest.Server, req *http.Request) error {
	resp, err := server.Client().Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("status %s", resp.Status)
	}
	return nil
}

func benchmarkForms(b *testing.B, url string, consume func(*http.Request) error) {
	for _, form := range []struct {
		name string
		formInput
	}{
		{"16KiB", formInput{newFieldsInput(2).fields, generateRandomBytes(16 << 10)}},
		{"1000fields", newFieldsInput(1000)},
		{"10000fields", newFieldsInput(10000)},
	} {
		for _, c := range implementations {
			b.Run("form="+form.name+"/with="+c.name, func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					req, err := c.newRequest(form.formInput, url)
					if err == nil {
						err = consume(req)
					}
					if err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}

// BenchmarkForm builds a request and reads its body, with no network.
func BenchmarkForm(b *testing.B) {
	buf := make([]byte, 32<<10)
	benchmarkForms(b, "http://localhost/", func(req *http.Request) error {
		defer req.Body.Close()
		_, err := drainBody(req.Body, buf)
		return err
	})
}

// BenchmarkFormOverLoopback sends the same requests over HTTP/1.1.
func BenchmarkFormOverLoopback(b *testing.B) {
	server := startDiscardServer(b, "h1")
	benchmarkForms(b, server.URL, func(req *http.Request) error { return sendRequest(server, req) })
}

// BenchmarkUpload sends a 64 MiB file raw and as a form alternately, so that machine load affects
// all equally. x-raw is the form's throughput relative to the raw file's. On plain HTTP/1.1 the
// kernel can send a raw file by itself, with sendfile; x-copied compares with a raw file that goes
// through Read, as any form must.
func BenchmarkUpload(b *testing.B) {
	const size = 64 << 20
	path := writeFile(b, "recording.wav", generateRandomBytes(size))
	for _, p := range protocols {
		b.Run(string(p), func(b *testing.B) {
			server := startDiscardServer(b, p)
			sendRaw := func(body func(*os.File) io.ReadCloser) {
				f, err := os.Open(path)
				require.NoError(b, err)
				req, err := http.NewRequest(http.MethodPost, server.URL, body(f))
				require.NoError(b, err)
				req.ContentLength = size
				require.NoError(b, sendRequest(server, req))
			}
			var raw, copied, form resourceUsage
			for b.Loop() {
				raw.measure(func() { sendRaw(func(f *os.File) io.ReadCloser { return f }) })
				copied.measure(func() { sendRaw(func(f *os.File) io.ReadCloser { return struct{ io.ReadCloser }{f} }) })
				form.measure(func() {
					req, err := newHoldfastRequest(server.URL, multipart.File("file", path))
					require.NoError(b, err)
					require.NoError(b, sendRequest(server, req))
				})
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(b.N)*size/1e6/form.time.Seconds(), "form-MB/s")
			b.ReportMetric(raw.time.Seconds()/form.time.Seconds(), "x-raw")
			b.ReportMetric(copied.time.Seconds()/form.time.Seconds(), "x-copied")
			b.ReportMetric(float64(form.bytes)/float64(b.N), "form-B/op")
		})
	}
}

// resourceUsage sums the time and the memory that the whole process spends in measure.
type resourceUsage struct {
	time  time.Duration
	bytes uint64
}

func (c *resourceUsage) measure(operation func()) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	start := time.Now()
	operation()
	c.time += time.Since(start)
	runtime.ReadMemStats(&after)
	c.bytes += after.TotalAlloc - before.TotalAlloc
}
