package chaos_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/http/httputil"
	"os"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
)

func TestHandlerRespondsLikeAServer(t *testing.T) {
	longBody := strings.Repeat(text, 20_000)
	// respond sets pairs of header names and values, and writes body.
	respond := func(status int, body string, header ...string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			for i := 0; i < len(header); i += 2 {
				w.Header()[header[i]] = []string{header[i+1]}
			}
			w.WriteHeader(status)
			_, _ = io.WriteString(w, body)
			w.Header().Set("X-Late", "a trailer, if announced")
		}
	}
	chainHandlers := func(first http.HandlerFunc, next func(http.ResponseWriter)) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			first(w, r)
			next(w)
		}
	}
	flush := func(w http.ResponseWriter) { w.(http.Flusher).Flush() }
	abort := func(http.ResponseWriter) { panic(http.ErrAbortHandler) }
	serveContent := func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("ETag", `"v1"`)
		http.ServeContent(w, r, "", time.Unix(1e9, 0), strings.NewReader(longBody))
	}
	describeRequest := func(w http.ResponseWriter, r *http.Request) {
		declaredTrailer := fmt.Sprint(r.Trailer)
		body, err := io.ReadAll(r.Body)
		fmt.Fprintln(w, r.Method, r.URL, r.RequestURI, r.Host, r.Proto, r.Header, r.ContentLength, r.TransferEncoding,
			declaredTrailer, r.Trailer, string(body), err, r.TLS != nil, httptrace.ContextClientTrace(r.Context()))
	}
	withHeader := func(name, value string) func(*http.Request) {
		return func(r *http.Request) { r.Header[name] = []string{value} }
	}
	withUpload := func(length int64, trailer http.Header) func(*http.Request) {
		return func(r *http.Request) {
			r.Body, r.ContentLength, r.Trailer = io.NopCloser(strings.NewReader(text)), length, trailer
		}
	}

	for _, tt := range []struct {
		name, method string
		handler      http.HandlerFunc
		edit         func(*http.Request)
		tls          bool
	}{
		{name: "nothing written", handler: func(http.ResponseWriter, *http.Request) {}},
		{name: "short body", handler: respond(200, "<html>")},
		{name: "long body", handler: respond(200, longBody)},
		{name: "flushed", handler: chainHandlers(respond(200, text), flush)},
		{name: "flushed head", handler: chainHandlers(respond(202, ""), flush)},
		{name: "nonstandard status and header", handler: respond(599, text, "x-lower", " padded ")},
		{name: "declared length", handler: respond(200, longBody, "Content-Length", "200000")},
		{name: "body below its length", handler: respond(200, text, "Content-Length", "11")},
		{name: "body above its length", handler: respond(200, text, "Content-Length", "9")},
		{name: "204", handler: respond(204, text)},
		{name: "304", handler: respond(304, "", "Content-Type", "text/plain")},
		{name: "HEAD", method: "HEAD", handler: respond(200, text)},
		{name: "HEAD, empty", method: "HEAD", handler: respond(200, "")},
		{name: "HEAD, long", method: "HEAD", handler: respond(200, longBody)},
		{name: "declared trailer", handler: respond(200, text, "Trailer", "x-late, X-Never")},
		{name: "undeclared trailer", handler: chainHandlers(chainHandlers(respond(200, text), flush), func(w http.ResponseWriter) { w.Header().Set(http.TrailerPrefix+"X-Sum", "1") })},
		{name: "early hints", handler: func(w http.ResponseWriter, r *http.Request) { w.WriteHeader(http.StatusEarlyHints); helloHandler(w, r) }},
		{name: "abort before a flush", handler: chainHandlers(respond(200, text), abort)},
		{name: "abort after a flush", handler: chainHandlers(chainHandlers(respond(200, text), flush), abort)},
		{name: "Goexit", handler: chainHandlers(respond(200, text), func(http.ResponseWriter) { runtime.Goexit() })},
		{name: "ServeContent", handler: serveContent},
		{name: "ServeContent, HEAD", method: "HEAD", handler: serveContent},
		{name: "ServeContent, range", handler: serveContent, edit: withHeader("Range", "bytes=5-70000")},
		{name: "ServeContent, unchanged", handler: serveContent, edit: withHeader("If-None-Match", `"v1"`)},
		{name: "request", handler: describeRequest, edit: withHeader("x-lower", " padded ")},
		{name: "request over TLS", handler: describeRequest, tls: true, edit: withHeader("Accept-Encoding", "identity")},
		{name: "request with no agent", handler: describeRequest, edit: withHeader("User-Agent", "")},
		{name: "request for another host", handler: describeRequest, edit: func(r *http.Request) { r.Host = "other.test" }},
		{name: "empty POST", method: "POST", handler: describeRequest},
		{name: "sized upload", method: "PUT", handler: describeRequest, edit: withUpload(10, nil)},
		{name: "chunked upload", method: "PUT", handler: describeRequest, edit: withUpload(0, http.Header{"X-Sum": {"1"}})},
		{name: "unread upload", method: "PUT", handler: helloHandler, edit: withUpload(-1, nil)},
		{name: "upload below its length", method: "PUT", handler: describeRequest, edit: withUpload(11, nil)},
		{name: "line break in a header", handler: helloHandler, edit: withHeader("X-Name", "a\r\nb")},
		{name: "space in a header's name", handler: helloHandler, edit: withHeader("X Name", "a")},
		{name: "other scheme", handler: helloHandler, edit: func(r *http.Request) { r.URL.Scheme = "ftp" }},
	} {
		t.Run(tt.name, func(t *testing.T) {
			peer := newHTTPPeer(tt.handler)
			if tt.tls {
				peer = newTLSPeer(tt.handler, true)
			}
			socket, url := peer(t)
			observe := func(rt http.RoundTripper) []string {
				var trace traceRecorder
				req := newRequest(t, tt.method, url+"/a%2Fb/ü?q=1#part", nil).WithContext(trace.attachTo(t.Context()))
				if tt.edit != nil {
					tt.edit(req)
				}
				resp, body, err := fetchBody(rt, req)
				// The response may precede the report that its request was written.
				observations := []string{fmt.Sprint(err), body, fmt.Sprint(trace.listEvents("WroteRequest", "WroteRequest failed"))}
				if resp == nil {
					return observations
				}
				assert.NotEmpty(t, resp.Header.Get("Date"))
				resp.Header.Del("Date")
				return append(observations, fmt.Sprintln(resp.Status, resp.Proto, resp.Header, resp.ContentLength, resp.TransferEncoding,
					resp.Trailer, resp.Body == http.NoBody, resp.TLS != nil, resp.Request == req))
			}
			assert.Equal(t, observe(socket), observe(chaos.Handler(tt.handler)))
		})
	}
}

func newHandlerTransport(f http.HandlerFunc) http.RoundTripper { return chaos.Handler(f) }

func TestHandlerStreamsBothWaysAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := newHandlerTransport(func(w http.ResponseWriter, r *http.Request) {
			assert.NoError(t, http.NewResponseController(w).EnableFullDuplex())
			for err := error(nil); err == nil; _, err = io.CopyN(w, r.Body, 4) {
				w.(http.Flusher).Flush()
			}
		})
		body, bodyWriter := io.Pipe()
		resp, err := rt.RoundTrip(newRequest(t, http.MethodPost, apiURL, body))
		require.NoError(t, err)
		for _, word := range []string{"ping", "pong"} {
			fmt.Fprint(bodyWriter, word)
			actual, err := io.ReadAll(io.LimitReader(resp.Body, 4))
			require.NoError(t, err)
			assert.Equal(t, word, string(actual))
		}
		require.NoError(t, bodyWriter.Close())
		rest, err := io.ReadAll(resp.Body)
		require.NoError(t, err)
		assert.Empty(t, rest)
	})
}

// synctest fails each of these if a goroutine leaks.
func TestHandlerIsCanceledWithCaller(t *testing.T) {
	for name, tt := range map[string]struct {
		end      func(context.CancelCauseFunc, io.Closer, net.Conn)
		expected string
	}{
		"context":    {func(cancel context.CancelCauseFunc, _ io.Closer, _ net.Conn) { cancel(errCancelled) }, errCancelled.Error()},
		"body":       {func(_ context.CancelCauseFunc, body io.Closer, _ net.Conn) { body.Close() }, "closed response body"},
		"connection": {func(_ context.CancelCauseFunc, _ io.Closer, c net.Conn) { _ = c.Close() }, net.ErrClosed.Error()},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				handlerErrors := make(chan error, 2)
				rt := newHandlerTransport(func(w http.ResponseWriter, r *http.Request) {
					w.(http.Flusher).Flush()
					_, err := io.ReadAll(r.Body)
					handlerErrors <- err
					<-r.Context().Done()
					_, err = io.Copy(w, zeroReader{})
					handlerErrors <- err
				})
				var conn net.Conn
				ctx, cancel := context.WithCancelCause(httptrace.WithClientTrace(t.Context(),
					&httptrace.ClientTrace{GotConn: func(i httptrace.GotConnInfo) { conn = i.Conn }}))
				defer cancel(nil)
				body, bodyWriter := io.Pipe()
				resp, err := rt.RoundTrip(newRequest(t, http.MethodPost, apiURL, body).WithContext(ctx))
				require.NoError(t, err)
				assert.Equal(t, "192.0.2.1:80", conn.RemoteAddr().String())

				time.AfterFunc(time.Hour, func() { tt.end(cancel, resp.Body, conn) })
				for range 2 {
					_, err = resp.Body.Read(make([]byte, 1))
					require.ErrorContains(t, err, tt.expected)
				}
				require.ErrorIs(t, <-handlerErrors, io.ErrUnexpectedEOF)
				require.Error(t, <-handlerErrors)
				_, err = bodyWriter.Write([]byte("x"))
				assert.ErrorIs(t, err, io.ErrClosedPipe)
			})
		})
	}
}

func TestHandlerThatDoesNotReadStopsTheUpload(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := newHandlerTransport(func(http.ResponseWriter, *http.Request) { time.Sleep(time.Minute) })
		body := &countingBody{Reader: zeroReader{}}
		time.AfterFunc(time.Second, func() { assert.InDelta(t, 80<<10, body.bytes.Load(), 16<<10) })
		_, _, err := fetchBody(rt, newRequest(t, http.MethodPut, apiURL, body))
		require.NoError(t, err)
		assert.EqualValues(t, 1, body.closes.Load())
	})
}

func TestHandlerThatOutlivesTheCallDoesNotReadTheRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		written := make(chan error)
		rt := newHandlerTransport(func(w http.ResponseWriter, _ *http.Request) {
			time.Sleep(time.Minute)
			_, err := io.Copy(w, zeroReader{})
			written <- err
		})
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		req := newRequest(t, http.MethodGet, apiURL, nil).WithContext(ctx)
		_, _, err := fetchBody(rt, req)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		req.URL.Host = "other.test:81"
		assert.ErrorContains(t, <-written, "192.0.2.1:80")
	})
}

func TestHandlerReturnsTheErrorOfAnUpload(t *testing.T) {
	readErr := errors.New("disk read failed")
	_, _, err := fetchBody(newHandlerTransport(echoBody), newRequest(t, http.MethodPut, apiURL, iotest.ErrReader(readErr)))
	assert.ErrorIs(t, err, readErr)
}

func TestHandlerLogsAPanic(t *testing.T) {
	var logged bytes.Buffer
	log.SetOutput(&logged)
	defer log.SetOutput(os.Stderr)
	_, _, err := fetchBody(newHandlerTransport(func(http.ResponseWriter, *http.Request) { panic("boom") }), newRequest(t, http.MethodGet, apiURL, nil))
	require.ErrorIs(t, err, io.EOF)
	assert.Contains(t, logged.String(), "boom")
}

func TestProxyPropagatesTruncation(t *testing.T) {
	proxy := &httputil.ReverseProxy{
		Rewrite:   func(r *httputil.ProxyRequest) { r.Out.URL.Scheme, r.Out.URL.Host = "http", "origin.test" },
		Transport: chaos.New(newHandlerTransport(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.Copy(w, zeroReader{}) }), chaos.Download.Cut(1e5)),
		ErrorLog:  log.New(io.Discard, "", 0),
	}
	_, _, err := fetchBody(chaos.Handler(proxy), newRequest(t, http.MethodGet, apiURL, nil))
	assert.ErrorIs(t, err, io.ErrUnexpectedEOF)
}
