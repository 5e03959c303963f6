package roundtripper_test

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/bodydeadline"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// newSlowChunkTransport is net/http's own transport, to a server that sends size bytes as one chunk at 10 KiB a second.
func newSlowChunkTransport(size int) *http.Transport {
	serve := func(conn net.Conn) {
		defer conn.Close() //nolint:errcheck // a pipe
		_, err := http.ReadRequest(bufio.NewReader(conn))
		fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n", size)
		for sent := 0; sent < size && err == nil; sent += 1 << 10 {
			time.Sleep(100 * time.Millisecond)
			_, err = conn.Write(make([]byte, 1<<10))
		}
		fmt.Fprint(conn, "\r\n0\r\n\r\n")
	}
	return &http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
		clientConn, serverConn := net.Pipe()
		go serve(serverConn)
		return clientConn, nil
	}}
}

func TestLargeReadOfOneSlowChunkIsNotAStall(t *testing.T) {
	const size = 1 << 20
	for name, openBody := range map[string]func(*testing.T) io.ReadCloser{
		"the stack": func(t *testing.T) io.ReadCloser {
			return openResponse(t.Context(), t, newStack(t, newSlowChunkTransport(size), policies.Config{}), "http://api.test").Body
		},
		"a reader": func(t *testing.T) io.ReadCloser {
			return bodydeadline.NewReader(openResponse(t.Context(), t, newSlowChunkTransport(size), "http://api.test").Body, time.Minute)
		},
	} {
		runInBubble(t, name, func(t *testing.T) {
			defer time.Sleep(time.Second) // lets the server end
			body := openBody(t)
			defer body.Close()
			n, err := io.ReadFull(body, make([]byte, size))
			require.NoError(t, err)
			assert.Equal(t, size, n)
		})
	}
}

func TestUploadInHTTP2SizedReadsIsNotAStall(t *testing.T) {
	for name, fastBytes := range map[string]int{"slow once its buffers are full": 4 << 20, "slow throughout": 0} {
		runInBubble(t, name, func(t *testing.T) {
			const bytesPerSecond = 2 << 10 // 512 KiB would take over four minutes
			base := transportFunc(func(req *http.Request) (*http.Response, error) {
				defer req.Body.Close()
				for buffer, readSize := make([]byte, 512<<10), 0; ; {
					n, err := req.Body.Read(buffer)
					if errors.Is(err, io.EOF) {
						return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
					} else if err != nil {
						return nil, err
					}
					if readSize += n; readSize > fastBytes {
						time.Sleep(time.Duration(n) * time.Second / bytesPerSecond)
					}
				}
			})
			rt := roundtripper.AttemptTimeout(policies.Timeouts{Attempt: time.Minute})(base)
			sendRequest(rt, newUpload(t.Context(), "POST", apiURL, 20<<20)).requireOK(t, "")
		})
	}
}

// A handler that returns when its client disconnects sends an empty 200, which can still arrive over TLS.
func TestEmpty200AfterATimeoutIsDiscarded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := newStack(t, transportFunc(func(req *http.Request) (*http.Response, error) {
			<-req.Context().Done()
			return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
		}), policies.Config{})
		err := sendRequest(rt, newPOST(t.Context(), apiURL)).err
		requireTimeout(t, err, policies.ErrAttemptTimeout)
		assertOutcomeUnknown(t, err)
	})
}
