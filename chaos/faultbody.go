package chaos

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"time"
)

var errBodyClosed = errors.New("http: read on closed response body")

type readFunc func(p []byte) (int, error)

// faultBody is a body under a fault. Close may be called during a Read, and ends it.
type faultBody struct {
	src         io.Reader
	closeSource func() error // safe to call twice
	length      int64        // -1 when unknown
	conn        simulatedConn
	seed        uint64

	ctx    context.Context // cancels every delay
	cancel context.CancelCauseFunc
	read   readFunc
	err    error
}

func (f *faultBody) Read(p []byte) (n int, err error) {
	if f.err == nil && len(p) > 0 {
		if n, f.err = f.read(p); f.err != nil {
			f.cancel(errBodyClosed)
		}
	}
	return n, f.err
}

func (f *faultBody) Close() error {
	f.cancel(errBodyClosed)
	return f.closeSource()
}

// returnAfter returns a read's result once d has passed.
func (f *faultBody) returnAfter(d time.Duration, n int, err error) (int, error) {
	if ctxErr := sleep(f.ctx, d); ctxErr != nil {
		return 0, ctxErr
	}
	return n, err
}

// newBodyRule returns a rule that reads the body in direction d through the readFunc that start
// returns.
func (d Direction) newBodyRule(name string, faultStage stage, start func(*faultBody) readFunc) Rule {
	must(d == Upload || d == Download, "%s: the Direction is neither Upload nor Download", name)
	return newRule(d.String()+"."+name, faultStage, func(req *http.Request, next nextTransport) (*http.Response, error) {
		wrap := func(ctx context.Context, body io.ReadCloser, length int64) io.ReadCloser {
			f := &faultBody{src: body, closeSource: sync.OnceValue(body.Close), length: length, conn: newSimulatedConn(req), seed: next.seed}
			f.ctx, f.cancel = context.WithCancelCause(ctx)
			f.read = start(f)
			return f
		}
		if d == Upload {
			return wrapUpload(req, next, wrap)
		}
		resp, err := next.send(req)
		if err == nil && hasDownload(req, resp) {
			resp.Body = wrap(req.Context(), resp.Body, getDownloadLength(resp))
		}
		return resp, err
	})
}

func wrapUpload(req *http.Request, next nextTransport, wrap func(context.Context, io.ReadCloser, int64) io.ReadCloser) (*http.Response, error) {
	if !hasBody(req) {
		return next.send(req)
	}
	// net/http does not interrupt a blocked upload after an early response, so the
	// end of the exchange has to end the stall.
	ctx, release := context.WithCancel(req.Context())
	out := *req
	out.Body = wrap(ctx, req.Body, getUploadLength(req))
	if req.GetBody != nil {
		out.GetBody = func() (io.ReadCloser, error) {
			body, err := req.GetBody()
			if err != nil {
				return nil, err
			}
			return wrap(ctx, body, getUploadLength(req)), nil
		}
	}
	resp, err := next.send(&out)
	if err != nil || !hasDownload(req, resp) {
		release()
		return resp, err
	}
	resp.Body = &releasingBody{resp.Body, release}
	return resp, nil
}

// hasDownload excludes a 101, whose body is a connection that must stay writable.
func hasDownload(req *http.Request, resp *http.Response) bool {
	return resp.Body != http.NoBody && req.Method != http.MethodHead && isBodyAllowed(resp.StatusCode)
}

func isBodyAllowed(status int) bool {
	return status >= http.StatusOK && status != http.StatusNoContent && status != http.StatusNotModified
}

// getDownloadLength ignores a ContentLength of 0 without the header, since stubs leave the field
// unset.
func getDownloadLength(resp *http.Response) int64 {
	if resp.ContentLength == 0 && resp.Header.Get("Content-Length") == "" {
		return -1
	}
	return resp.ContentLength
}

type releasingBody struct {
	io.ReadCloser
	release func()
}

func (b *releasingBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil {
		b.release()
	}
	return n, err
}

func (b *releasingBody) Close() error {
	b.release()
	return b.ReadCloser.Close()
}
