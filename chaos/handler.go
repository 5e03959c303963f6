package chaos

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/url"
	"runtime/debug"
	"strconv"
	"sync"
)

// Handler returns a RoundTripper that serves every request with h, whatever its
// host, with no socket. It works inside testing/synctest.
//
// Each request behaves as on an HTTP/1.1 connection of its own, and fires the
// same httptrace hooks. Both bodies stream, concurrently if h enables full duplex, each
// through a buffer of 64 KiB. A panic in h closes the connection, and is logged
// unless it is http.ErrAbortHandler. The context of h has none of the caller's
// values, and ends when the caller cancels or has the whole response.
//
// There is no Hijack, no read or write deadline and no transparent gzip.
func Handler(h http.Handler) http.RoundTripper {
	must(h != nil, "Handler: the handler is nil")
	// httputil.ReverseProxy propagates a truncated body only when it finds a server here.
	s := &server{handler: h, ctx: context.WithValue(context.Background(), http.ServerContextKey, &http.Server{Handler: h})}
	s.Self = s
	return s
}

type server struct {
	passThrough
	handler http.Handler
	ctx     context.Context
}

func (s *server) RoundTrip(req *http.Request) (*http.Response, error) {
	if err := validateRequest(req); err != nil {
		return nil, failRequest(req, err)
	}
	x := &exchange{conn: newSimulatedConn(req), ctx: req.Context(), headerSent: make(chan struct{})}
	in, err := x.accept(s.ctx)
	if err != nil {
		return nil, failRequest(req, err)
	}
	x.conn.open(x.closeConnection)
	// A hook may have cancelled, to keep the request from being sent.
	if err := x.checkClientDone(); err != nil {
		return nil, err
	}
	if hasBody(req) {
		go x.sendUpload(req.Body, getUploadLength(req), req.Trailer)
	} else {
		x.closeUpload()
		x.conn.fireWroteRequest(nil)
	}
	go x.serve(s.handler, in, context.AfterFunc(x.ctx, func() { x.closeConnection(context.Cause(x.ctx)) }))

	select {
	case <-x.headerSent:
	case <-x.clientCtx.Done():
	}
	if err := x.checkClientDone(); err != nil {
		return nil, err
	}
	x.conn.fireGotFirstByte()
	if x.resp.Body == http.NoBody {
		x.closeConnection(io.EOF)
	}
	return &x.resp, nil
}

// An exchange is one request and its response, between a caller and a handler.
type exchange struct {
	conn                     simulatedConn
	ctx                      context.Context // the caller's
	uploadPipe, downloadPipe pipe
	closeUpload              func() // closes the caller's body, once

	resp       http.Response
	headerSent chan struct{} // closed once the caller owns resp

	clientCtx    context.Context // its cause is the error that the caller receives
	cancelClient context.CancelCauseFunc
	stopHandler  context.CancelFunc
}

// accept initializes x, and returns the request as a server would have parsed it.
func (x *exchange) accept(base context.Context) (*http.Request, error) {
	req := x.conn.req
	target := req.URL.RequestURI()
	u, err := url.ParseRequestURI(target)
	if err != nil {
		return nil, fmt.Errorf("chaos: invalid request URL: %w", errors.Unwrap(err))
	}
	x.closeUpload = sync.OnceFunc(func() { _ = failRequest(req, nil) })
	x.clientCtx, x.cancelClient = context.WithCancelCause(context.Background())
	ctx, stop := context.WithCancel(context.WithValue(base, http.LocalAddrContextKey, x.conn.getRemoteAddr()))
	x.stopHandler = stop

	in := (&http.Request{
		Method: getMethod(req), URL: u, RequestURI: target, Host: cmp.Or(req.Host, req.URL.Host),
		Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1,
		Header: canonicalizeHeader(req.Header), Body: http.NoBody, ContentLength: getUploadLength(req), Close: req.Close,
		RemoteAddr: x.conn.getLocalAddr().String(), TLS: x.conn.getTLSState(),
	}).WithContext(ctx)
	for _, name := range []string{"Host", "Content-Length", "Transfer-Encoding", "Trailer"} {
		delete(in.Header, name) // net/http takes these from the request's fields
	}
	if userAgent, isSet := in.Header["User-Agent"]; !isSet {
		in.Header["User-Agent"] = []string{"Go-http-client/1.1"}
	} else if userAgent[0] == "" {
		delete(in.Header, "User-Agent")
	}
	switch {
	case in.ContentLength < 0:
		in.TransferEncoding = []string{"chunked"}
		for name := range req.Trailer {
			declareTrailer(&in.Trailer, name)
		}
	case in.ContentLength > 0, in.Method == http.MethodPost, in.Method == http.MethodPut, in.Method == http.MethodPatch:
		in.Header["Content-Length"] = []string{strconv.FormatInt(in.ContentLength, 10)}
	}
	if hasBody(req) {
		in.Body = io.NopCloser(&x.uploadPipe)
	}
	x.uploadPipe.init(&in.Trailer)
	x.downloadPipe.init(&x.resp.Trailer)
	return in, nil
}

// sendUpload sends the caller's body whether or not the handler reads, until the pipe's buffer is
// full.
func (x *exchange) sendUpload(body io.Reader, length int64, trailer http.Header) {
	err := copyExactly(&x.uploadPipe, body, length)
	x.closeUpload()
	x.conn.fireWroteRequest(err)
	switch {
	case err == nil && length < 0:
		x.uploadPipe.end(io.EOF, canonicalizeHeader(trailer))
	case err == nil:
		x.uploadPipe.end(io.EOF, nil)
	case !x.uploadPipe.isEnded(): // otherwise the handler has returned, and its response is kept
		x.closeConnection(cmp.Or(context.Cause(x.ctx), err))
	}
}

func copyExactly(dst io.Writer, src io.Reader, length int64) error {
	if length < 0 {
		_, err := io.Copy(dst, struct{ io.Reader }{src}) // by Read, never WriteTo
		return err
	}
	n, err := io.Copy(dst, io.LimitReader(src, length))
	if err != nil {
		return err
	}
	extraBytes, err := io.Copy(io.Discard, io.LimitReader(src, pipeSize))
	if err == nil && n+extraBytes != length {
		err = fmt.Errorf("http: ContentLength=%d with Body length %d", length, n+extraBytes)
	}
	return err
}

func (x *exchange) serve(h http.Handler, in *http.Request, stopAfterFunc func() bool) {
	w := newResponseWriter(x, in)
	returned := false
	defer func() {
		if p := recover(); p != nil && p != http.ErrAbortHandler { //nolint:errorlint // net/http compares it so
			log.Printf("chaos: panic serving %s %q: %v\n%s", in.Method, in.URL.Path, p, debug.Stack())
		}
		if !returned {
			w.abort()
		}
		x.stopHandler()
		stopAfterFunc()
	}()
	h.ServeHTTP(w, in)
	w.finish()
	returned = true
}

// endUpload stops reading the request body, and closes it.
func (x *exchange) endUpload() {
	x.uploadPipe.end(io.ErrUnexpectedEOF, nil)
	x.closeUpload()
}

// closeConnection ends the caller's side with err. The handler can still read buffered bytes.
func (x *exchange) closeConnection(err error) {
	x.cancelClient(err)
	x.downloadPipe.end(context.Cause(x.clientCtx), nil)
	x.stopHandler()
	x.endUpload()
}

// checkClientDone returns the error that ended the caller's side, or nil.
func (x *exchange) checkClientDone() error {
	err := cmp.Or(context.Cause(x.clientCtx), context.Cause(x.ctx))
	if err != nil {
		x.closeConnection(err)
	}
	return err
}

// responseBody is the caller's response body.
type responseBody struct{ x *exchange }

func (b responseBody) Read(p []byte) (int, error) {
	if err := b.x.checkClientDone(); err != nil {
		return 0, err
	}
	n, err := b.x.downloadPipe.Read(p)
	if err != nil {
		b.x.closeConnection(err)
	}
	return n, err
}

func (b responseBody) Close() error {
	b.x.closeConnection(errBodyClosed)
	return nil
}
