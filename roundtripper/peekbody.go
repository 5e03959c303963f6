package roundtripper

import (
	"io"
	"net/http"

	"github.com/holdfast/holdfast/internal/bodyio"
)

// These limit the buffering of a failed response.
const (
	maxBufferedBytes = bodyio.MaxPeekBytes
	maxBufferingTime = bodyio.MaxPeekTime
)

// PeekBody returns up to 64 KiB of the start of the body of resp, so that a classifier can
// read an error code. The caller still reads the whole body. The result is nil for a stream,
// a tunnel, or a body whose start takes over a second to arrive, and must not be modified.
func PeekBody(resp *http.Response) []byte { return bodyio.Peek(resp) }

// prefetch reads the start of resp, losing nothing, and reports whether that is all of it.
func (c *call) prefetch(req *http.Request, resp *http.Response) (prefix []byte, isComplete bool) {
	if resp == nil {
		return nil, false
	}
	prefix, err := bodyio.Prefetch(resp, maxBufferedBytes, max(min(maxBufferingTime, c.getTimeLeft(req)/2), 1))
	return prefix, err == io.EOF //nolint:errorlint // only EOF itself is a clean end
}
