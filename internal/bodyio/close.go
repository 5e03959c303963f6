// Package bodyio replays request bodies, and prefetches and closes response bodies. It knows nothing of calls.
package bodyio

import (
	"io"
	"net/http"
)

// CloseRequest closes the body of req, if it has one.
func CloseRequest(req *http.Request) {
	if req.Body != nil {
		req.Body.Close()
	}
}

// CloseResponse closes the body of resp. Either may be nil.
func CloseResponse(resp *http.Response) {
	if resp != nil && resp.Body != nil {
		resp.Body.Close()
	}
}

// CloseWithResponse closes other along with the body of resp, or immediately if there is none.
func CloseWithResponse(resp *http.Response, other io.Closer) {
	switch {
	case other == nil:
	case resp == nil || resp.Body == nil || resp.Body == http.NoBody:
		other.Close()
	default:
		body := linkedBody{resp.Body, other}
		if writer, isTunnel := resp.Body.(io.Writer); isTunnel {
			resp.Body = &linkedTunnel{body, writer}
		} else {
			resp.Body = &body
		}
	}
}

type linkedBody struct {
	io.ReadCloser
	other io.Closer
}

func (b *linkedBody) Close() error {
	defer b.other.Close()
	return b.ReadCloser.Close()
}

// linkedTunnel has the methods of the body that net/http gives a 101 response.
type linkedTunnel struct {
	linkedBody
	io.Writer
}

func (t *linkedTunnel) CloseWrite() error {
	if closer, ok := t.Writer.(interface{ CloseWrite() error }); ok {
		return closer.CloseWrite()
	}
	return http.ErrNotSupported
}

// CloserFunc adapts a function to io.Closer.
type CloserFunc func()

// Close calls f.
func (f CloserFunc) Close() error {
	f()
	return nil
}
