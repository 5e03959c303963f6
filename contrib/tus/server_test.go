package tus_test

import (
	"bytes"
	"io"
	"maps"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/holdfast/holdfast/contrib/tus"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	kib      = 1 << 10
	endpoint = "http://tus.test/files/"
	// secret is in the path of every upload.
	secret = "s3cr3t"
)

var content = func() []byte {
	data := make([]byte, 1024*kib+17)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}()

// fault replaces the handling of one request. It may call server.serveProtocol.
type fault func(server *fakeServer, w http.ResponseWriter, r *http.Request)

// faults holds the fault of each request by method. A nil one handles the request normally.
type faults map[string][]fault

type storedUpload struct {
	length, metadata string
	data             []byte
}

// fakeServer is a tus server in memory.
type fakeServer struct {
	faults faults

	mu       sync.Mutex
	uploads  map[string]*storedUpload // by path
	requests []*http.Request
}

func (s *fakeServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	index := len(s.filterRequests(r.Method))
	s.requests = append(s.requests, r.Clone(r.Context()))
	s.mu.Unlock()
	if list := s.faults[r.Method]; index < len(list) && list[index] != nil {
		list[index](s, w, r)
		return
	}
	s.serveProtocol(w, r)
}

func (s *fakeServer) serveProtocol(w http.ResponseWriter, r *http.Request) {
	body := make([]byte, r.ContentLength)
	n, _ := io.ReadFull(r.Body, body) // an incomplete body is stored too
	s.mu.Lock()
	defer s.mu.Unlock()
	switch upload := s.uploads[r.URL.Path]; {
	case r.Header.Get("Tus-Resumable") != "1.0.0":
		w.WriteHeader(http.StatusPreconditionFailed)
	case r.Method == http.MethodPost:
		if s.uploads == nil {
			s.uploads = map[string]*storedUpload{}
		}
		name := secret + strconv.Itoa(len(s.filterRequests(http.MethodPost)))
		s.uploads["/files/"+name] = &storedUpload{length: r.Header.Get("Upload-Length"), metadata: r.Header.Get("Upload-Metadata")}
		w.Header().Set("Location", name)
		w.WriteHeader(http.StatusCreated)
	case upload == nil:
		w.WriteHeader(http.StatusNotFound)
	case r.Method == http.MethodHead:
		w.Header().Set("Upload-Length", upload.length)
		w.Header().Set("Upload-Metadata", upload.metadata)
		w.Header().Set("Upload-Offset", strconv.Itoa(len(upload.data)))
	case r.Header.Get("Upload-Offset") != strconv.Itoa(len(upload.data)):
		w.WriteHeader(http.StatusConflict)
	default:
		upload.data = append(upload.data, body[:n]...)
		w.Header().Set("Upload-Offset", strconv.Itoa(len(upload.data)))
		w.WriteHeader(http.StatusNoContent)
	}
}

// filterRequests needs s.mu.
func (s *fakeServer) filterRequests(method string) []*http.Request {
	return slices.DeleteFunc(slices.Clone(s.requests), func(r *http.Request) bool { return r.Method != method })
}

func (s *fakeServer) getRequests(method string) []*http.Request {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.filterRequests(method)
}

// getData returns the bytes of the newest upload.
func (s *fakeServer) getData() []byte {
	s.mu.Lock()
	defer s.mu.Unlock()
	if upload := s.uploads["/files/"+secret+strconv.Itoa(len(s.filterRequests(http.MethodPost)))]; upload != nil {
		return upload.data
	}
	return nil
}

func (s *fakeServer) assertComplete(t *testing.T) {
	t.Helper()
	assert.True(t, bytes.Equal(content, s.getData()), "the server has %d bytes, expected the %d of content", len(s.getData()), len(content))
}

// start serves s in memory, for every host.
func (s *fakeServer) start(t *testing.T) *http.Client { return httptest.NewTestServer(t, s).Client() }

func repeatFault(count int, f fault) []fault { return slices.Repeat([]fault{f}, count) }

// respondWith takes header as names and values in alternation.
func respondWith(status int, body string, header ...string) fault {
	return func(_ *fakeServer, w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		for pair := range slices.Chunk(header, 2) {
			w.Header().Set(pair[0], pair[1])
		}
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

// replaceHeader processes the request, and changes one header of the response.
func replaceHeader(name, value string) fault {
	return func(s *fakeServer, w http.ResponseWriter, r *http.Request) {
		recorder := httptest.NewRecorder()
		s.serveProtocol(recorder, r)
		maps.Copy(w.Header(), recorder.Header())
		w.Header().Set(name, value)
		w.WriteHeader(recorder.Code)
	}
}

// disconnectAfter stores at most byteCount bytes, and closes the connection.
func disconnectAfter(byteCount int64) fault {
	return func(s *fakeServer, w http.ResponseWriter, r *http.Request) {
		if r.ContentLength > byteCount {
			acceptOnly(byteCount)(s, httptest.NewRecorder(), r)
			panic(http.ErrAbortHandler)
		}
		s.serveProtocol(w, r)
	}
}

func acceptOnly(byteCount int64) fault {
	return func(s *fakeServer, w http.ResponseWriter, r *http.Request) {
		limitedRequest := r.Clone(r.Context())
		limitedRequest.ContentLength = min(r.ContentLength, byteCount)
		s.serveProtocol(w, limitedRequest)
	}
}

func dropResponse(s *fakeServer, _ http.ResponseWriter, r *http.Request) {
	s.serveProtocol(httptest.NewRecorder(), r)
	panic(http.ErrAbortHandler)
}

func neverRespond(_ *fakeServer, _ http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	<-r.Context().Done()
}

// readAndRespondWith is a proxy that has buffered the whole body.
func readAndRespondWith(status int) fault {
	return func(_ *fakeServer, w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.WriteHeader(status)
	}
}

func deleteUpload(s *fakeServer, w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	delete(s.uploads, r.URL.Path)
	s.mu.Unlock()
	s.serveProtocol(w, r)
}

func truncateUpload(s *fakeServer, w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	s.uploads[r.URL.Path].data = nil
	s.mu.Unlock()
	s.serveProtocol(w, r)
}

func runInBubble(t *testing.T, name string, test func(*testing.T)) {
	t.Run(name, func(t *testing.T) { synctest.Test(t, test) })
}

// runWithEachClient runs test with a bare client and with wrapped ones.
func runWithEachClient(t *testing.T, name string, serverFaults faults, test func(*testing.T, *fakeServer, *http.Client)) {
	for clientName, config := range map[string]*policies.Config{"bare": nil, "Default": new(policies.Default()), "Upload": new(policies.Upload())} {
		runInBubble(t, name+"/"+clientName, func(t *testing.T) {
			server := &fakeServer{faults: serverFaults}
			client := server.start(t)
			if config != nil {
				client = wrapClient(t, client, *config)
			}
			test(t, server, client)
		})
	}
}

func wrapClient(t *testing.T, client *http.Client, config policies.Config, opts ...roundtripper.Option) *http.Client {
	wrapped, err := roundtripper.Wrap(client, config, opts...)
	require.NoError(t, err)
	return wrapped
}

// uploadBytes also checks that an error omits the upload's URL.
func uploadBytes(t *testing.T, client *http.Client, data []byte, opts tus.Options) (string, error) {
	t.Helper()
	uploadURL, err := tus.Upload(t.Context(), client, endpoint, bytes.NewReader(data), int64(len(data)), opts)
	if err != nil {
		assert.NotContains(t, err.Error(), secret)
	}
	return uploadURL, err
}

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }
