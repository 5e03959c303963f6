package roundtripper

import (
	"cmp"
	"fmt"
	"net/http"

	"github.com/holdfast/holdfast/internal/httpsyntax"
)

// RequestID returns a layer that puts a random UUID in header, or in X-Request-Id
// if that is empty, unless the request has a value there. Above Retry and
// Fallback, as in [WithCallLayers], it gives all attempts, routes and redirects of a call one ID.
func RequestID(header string) Layer {
	header = cmp.Or(header, "X-Request-Id")
	if !httpsyntax.IsToken(header) {
		panic(fmt.Sprintf("holdfast: RequestID: %q is not a header name", header))
	}
	return newLayer(func(next sender) sender { return &requestIDLayer{http.CanonicalHeaderKey(header), next} })
}

type requestIDLayer struct {
	header string
	next   sender
}

func (l *requestIDLayer) send(c call, req *http.Request) outcome {
	req, _ = ensureID(req, l.header)
	c.recorder.setRequestID(req, l.header)
	return l.next.send(c, req)
}
