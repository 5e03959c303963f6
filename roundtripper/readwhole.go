package roundtripper

import (
	"fmt"
	"io"
	"net/http"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/policies"
)

// ReadWhole returns a layer that reads a response of up to maxBytes before
// returning it, so that a body that stalls or is truncated fails the attempt, and can be
// retried or fall back. It belongs under Retry and over AttemptTimeout, as in
// [WithAttemptLayers]. Longer bodies stream on, as do event and NDJSON streams, tunnels,
// responses that are failures already, the rest of a resumed download, and a 202
// with Location, which is all that is needed to find its job.
func ReadWhole(maxBytes int64) Layer {
	if maxBytes <= 0 {
		panic(fmt.Sprintf("holdfast: ReadWhole: maxBytes is %d; it must be positive", maxBytes))
	}
	return newLayer(func(next sender) sender { return &readWholeLayer{maxBytes, next} })
}

type readWholeLayer struct {
	maxBytes int64
	next     sender
}

func (l *readWholeLayer) send(c call, req *http.Request) outcome {
	o := l.next.send(c, req)
	if o.resp == nil || c.isResuming || l.isStream(o.resp) || o.classify(c.rules) != policies.Success {
		return o
	}
	_, err := bodyio.Prefetch(o.resp, l.maxBytes, 0)
	if err == nil || err == io.EOF { //nolint:errorlint // only EOF itself is a clean end
		return o
	}
	c.failRead(req, &o, err)
	return o
}

func (l *readWholeLayer) isStream(resp *http.Response) bool {
	return resp.ContentLength > l.maxBytes || resp.StatusCode == http.StatusSwitchingProtocols ||
		resp.StatusCode == http.StatusAccepted && resp.Header.Get("Location") != "" ||
		httpsyntax.IsStreamResponse(resp)
}
