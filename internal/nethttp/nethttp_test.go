package nethttp

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/holdfast/holdfast/internal/wiretest"
)

// These tests fail when the toolchain changes something that this package relies on. The behaviour
// that needs a misbehaving server is tested through package roundtripper, in delivery_test.go.

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestPrivateContextKeys(t *testing.T) {
	trace := new(httptrace.ClientTrace)
	assert.Same(t, trace, httptrace.WithClientTrace(t.Context(), trace).Value(TraceKey))
	assert.True(t, IsStandardContext(context.WithValue(t.Context(), TraceKey, nil)))
	assert.False(t, IsStandardContext(context.Background()))
}

func TestSizeInMemoryKnowsTheBodiesOfNewRequest(t *testing.T) {
	for _, source := range []io.Reader{strings.NewReader("abc"), bytes.NewReader([]byte("abc")), bytes.NewBufferString("abc"), io.MultiReader()} {
		req, err := http.NewRequest(http.MethodPost, "/", source)
		require.NoError(t, err)
		size, isKnown := SizeInMemory(req.Body)
		assert.Equal(t, req.ContentLength, size)
		assert.Equal(t, req.GetBody != nil, isKnown)
	}
}

func TestErrorTextsAreStillInTheSource(t *testing.T) {
	root, err := exec.Command("go", "env", "GOROOT").Output()
	require.NoError(t, err)
	var source strings.Builder
	for _, name := range []string{"transport.go", "internal/http2/transport.go", "internal/httpcommon/httpcommon.go"} {
		text, err := os.ReadFile(filepath.Join(strings.TrimSpace(string(root)), "src/net/http", name))
		require.NoError(t, err)
		source.Write(text)
	}
	for text, matches := range map[string]func(error) bool{
		"http2: client conn could not be established":                 ProvesUnprocessed,
		"http2: client conn not usable":                               ProvesUnprocessed,
		"http2: Transport: cannot retry err [":                        ProvesUnprocessed,
		"http2: Transport received GOAWAY from server ErrCode:":       ProvesUnprocessed,
		"http2: Transport received Server's graceful shutdown GOAWAY": ProvesUnprocessed,
		"http: server closed idle connection":                         ProvesUnprocessed,
		"net/http: cannot rewind body after connection loss":          ProvesUnprocessed,
		"invalid Host header":                                         IsUnencodable,
		"invalid Trailer key":                                         IsUnencodable,
		"invalid Upgrade request header":                              IsUnencodable,
		"invalid request :path":                                       IsUnencodable,
		"request header list larger than peer's advertised limit":     IsUnencodable,
		"net/http: server response headers exceeded":                  IsResponseHeaderTooLarge,
		"http2: response header list larger than advertised limit":    IsResponseHeaderTooLarge,
	} {
		assert.True(t, strings.Contains(source.String(), `"`+text), "net/http no longer has %q", text) //nolint:testifylint // Contains would print the source
		assert.True(t, matches(fmt.Errorf("wrapped: %w", errors.New(text))), text)
	}
	assert.False(t, ProvesUnprocessed(errors.New(`http2: server sent GOAWAY and closed the connection; debug="http2: client conn not usable"`)))
}

func TestHTTP1ResendsOnlyWhatIsReplayable(t *testing.T) {
	for name, tc := range map[string]struct {
		method, key       string
		preventsReplay    bool
		expectedSendCount int
	}{
		"GET": {"GET", "", false, 2}, "PUT": {"PUT", "", false, 1}, "POST": {"POST", "", false, 1},
		"keyed": {"POST", "k", false, 2}, "keyed and prevented": {"POST", "k", true, 1},
	} {
		s := wiretest.HTTP1.StartServer(t, func(n int, _ http.ResponseWriter, r *http.Request) {
			if n == 2 {
				assert.Equal(t, tc.key, r.Header.Get("Idempotency-Key"))
				wiretest.DrainBody(r)
				wiretest.AbortResponse()
			}
		})
		_, err := s.Client().Get(s.URL)
		require.NoError(t, err)

		var log SendLog
		req, err := http.NewRequest(tc.method, s.URL, strings.NewReader("x"))
		require.NoError(t, err)
		getBody, wasRewound := req.GetBody, false
		req.GetBody = func() (io.ReadCloser, error) {
			log.OnGetBody()
			wasRewound = log.rewound
			return getBody()
		}
		if tc.key != "" {
			req.Header.Set("Idempotency-Key", tc.key)
		}
		if tc.preventsReplay {
			PreventReplay(req)
		}
		_, _ = s.Base.RoundTrip(req)
		assert.Equal(t, tc.expectedSendCount, s.RequestCount()-1, name)
		assert.Equal(t, tc.expectedSendCount == 2, isReplayable(req), name)
		assert.Equal(t, tc.expectedSendCount == 2, wasRewound, name)
	}
}

func TestClientTimeoutIsRecognized(t *testing.T) {
	for _, timeout := range []time.Duration{0, time.Minute} {
		client := http.Client{Timeout: timeout, Transport: transportFunc(func(req *http.Request) (*http.Response, error) {
			assert.Equal(t, timeout > 0, HasClientTimeout(req))
			return nil, io.EOF
		})}
		_, err := client.Get("http://api.test")
		require.ErrorIs(t, err, io.EOF)
	}
}

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func TestTracesDialsRecognizesOnlyTheStandardDialer(t *testing.T) {
	assert.True(t, TracesDials(http.DefaultTransport))
	assert.True(t, TracesDials(new(http.Transport)))
	assert.False(t, TracesDials(&http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) { return nil, net.ErrClosed }}))
}
