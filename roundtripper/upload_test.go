package roundtripper_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/bodydeadline"
	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
)

func TestBodyOfTheWrongLengthIsNeverDeliveredAsComplete(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		var completeCount atomic.Int32
		s := p.StartServer(t, func(_ int, _ http.ResponseWriter, r *http.Request) {
			if _, err := io.Copy(io.Discard, r.Body); err == nil {
				completeCount.Add(1)
			}
		})
		large := strings.Repeat("x", 128<<10) // a multiple of every read size
		for _, tc := range []struct {
			body     io.Reader
			declared int
		}{
			{strings.NewReader("amount=1000"), 9},
			{iotest.OneByteReader(strings.NewReader("amount=1000")), 9},
			{newNonReplayableBody(large + "0"), len(large)},
			{newNonReplayableBody(large), len(large) + 1},
		} {
			req := newRequest(t.Context(), "POST", s.URL, tc.body)
			req.ContentLength = int64(tc.declared)
			r := sendRequest(newStack(t, s.Base, newFastConfig()), req)
			require.ErrorContains(t, r.err, fmt.Sprintf("not the %d bytes of Request.ContentLength", tc.declared))
			assert.True(t, policies.AsError(r.err).Local)
		}
		s.CloseClientConnections()
		s.Close() // waits for the handlers
		assert.Zero(t, completeCount.Load())
	})
}

// serveEarlyResponse ends the response to a cleartext HTTP/2 request at its headers, and then receives the body.
func serveEarlyResponse(t *testing.T) (base *http.Transport, receivedSize <-chan int64) {
	const preface, endStream = 24, 1
	sizes := make(chan int64, 1)
	serve := func(conn net.Conn) {
		var size int64
		defer func() { sizes <- size }()
		_, _ = io.CopyN(io.Discard, conn, preface)
		write := func(frame []byte) { go conn.Write(frame) } //nolint:errcheck // a pipe has no buffer
		for header, hasSettings := make([]byte, 9), false; ; {
			if _, err := io.ReadFull(conn, header); err != nil {
				return
			}
			length, stream := binary.BigEndian.Uint32(header)>>8, binary.BigEndian.Uint32(header[5:])
			_, _ = io.CopyN(io.Discard, conn, int64(length))
			switch kind := header[3]; {
			case kind == 1 && !hasSettings:
				hasSettings = true
				write(slices.Concat(newFrame(4, 0, 0), newEmptyOKFrame(stream)))
			case kind == 3: // RST_STREAM
				return
			case kind == 0:
				if size += int64(length); header[4]&endStream != 0 {
					return
				}
				time.Sleep(time.Millisecond)
				increment := binary.BigEndian.AppendUint32(nil, length)
				write(slices.Concat(newFrame(8, 0, 0, increment...), newFrame(8, 0, stream, increment...)))
			}
		}
	}
	base = &http.Transport{Protocols: new(http.Protocols), DialContext: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		t.Cleanup(func() { _ = server.Close() })
		go func() { serve(server); _, _ = io.Copy(io.Discard, server) }()
		return client, nil
	}}
	base.Protocols.SetUnencryptedHTTP2(true)
	return base, sizes
}

func TestUploadFinishesAfterAnEarlyResponse(t *testing.T) {
	for _, size := range []int64{64 << 10, 8 << 20} {
		t.Run(fmt.Sprint(size, " bytes after the end of the response"), func(t *testing.T) {
			t.Parallel()
			base, receivedSize := serveEarlyResponse(t)
			req := newRequest(t.Context(), "PUT", "http://api.test", bytes.NewReader(make([]byte, size)))
			sendRequest(newStack(t, base, newFastConfig()), req).requireOK(t, "")
			assert.Equal(t, size, <-receivedSize)
		})
	}
	t.Run("after flushed headers", func(t *testing.T) {
		receivedSize := make(chan int64, 1)
		s := wiretest.HTTP2.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Length", "0")
			wiretest.WriteAndFlush(w, "")
			receivedSize <- wiretest.DrainBody(r)
		})
		sendRequest(newStack(t, s.Base, newFastConfig()), newUpload(t.Context(), "PUT", s.URL, 8<<20)).requireOK(t, "")
		assert.EqualValues(t, 8<<20, <-receivedSize)
	})
}

func TestFullDuplexUploadTimesOut(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		release := make(chan struct{})
		defer close(release)
		s := p.StartServer(t, func(_ int, w http.ResponseWriter, _ *http.Request) {
			_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/2 always is
			wiretest.WriteAndFlush(w, "")
			<-release
		})
		source, writer := io.Pipe()
		rt := newStack(t, s.Base, newTimeoutConfig(policies.Timeouts{BodyIdle: 300 * time.Millisecond}))
		resp, err := rt.RoundTrip(newRequest(newTimeoutContext(t, 20*time.Second), "POST", s.URL, source))
		require.NoError(t, err)
		defer resp.Body.Close()

		_, err = io.Copy(writer, zeroReader) // the response is not being read
		require.ErrorIs(t, err, io.ErrClosedPipe)
		_, err = io.ReadAll(resp.Body)
		requireTimeout(t, err, bodydeadline.ErrIdle)
	})
}

func TestUploadFromAnIdlePipeFailsWhenItsConnectionCloses(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		var s *wiretest.Server
		s = p.StartServer(t, func(_ int, _ http.ResponseWriter, r *http.Request) {
			_, _ = r.Body.Read(make([]byte, 1))
			go s.CloseClientConnections()
			wiretest.DrainBody(r)
			wiretest.AbortResponse()
		})
		for _, isClosable := range []bool{true, false} {
			source, writer := io.Pipe()
			go io.WriteString(writer, "x") //nolint:errcheck // the server reads it
			req := newRequest(newTimeoutContext(t, 20*time.Second), "POST", s.URL, source)
			if !isClosable {
				req.Body = io.NopCloser(source)
			}
			err := sendRequest(newStack(t, s.Base, newFastConfig()), req).err
			assertOutcomeUnknown(t, err)
			assert.NotErrorIs(t, err, context.DeadlineExceeded)
			require.NoError(t, writer.Close())
		}
	})
}

// After GOAWAY, net/http calls GetBody and discards the result if it then has no connection.
func TestBodyThatTheBaseDiscardsIsClosed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newChaosTransport()
		base := transportFunc(func(req *http.Request) (*http.Response, error) {
			_, err := req.GetBody()
			assert.NoError(t, err)
			return server.RoundTrip(req)
		})
		discarded, req := newNonReplayableBody("payload"), newRequest(t.Context(), http.MethodPost, apiURL, newNonReplayableBody("payload"))
		req.GetBody = func() (io.ReadCloser, error) { return discarded, nil }
		sendRequest(newStack(t, base, policies.Config{}), req).requireOK(t, "ok")
		synctest.Wait()
		assert.EqualValues(t, 1, discarded.closeCount.Load())
	})
}
