package roundtripper

import (
	"net/http"
	"strings"

	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/policies"
)

// Resume returns a layer that continues a GET whose body is truncated or stalls, with
// Range and If-Range, transparently. It needs a 200, or a 206 of one range, with a strong
// validator and a body that net/http did not decompress. It joins only a 206 of the same
// representation at the right offset. Otherwise Read returns the original error.
func Resume(p policies.Resume) Layer {
	p = mustValidate(policies.Config{Resume: p}).Resume
	return newLayer(func(next sender) sender { return &resumeLayer{p, next} })
}

type resumeLayer struct {
	policy policies.Resume
	next   sender
}

func (l *resumeLayer) send(c call, req *http.Request) outcome {
	o := l.next.send(c, req)
	l.makeResumable(&c, req, &o)
	return o
}

// makeResumable follows a send of c through l.next.
func (l *resumeLayer) makeResumable(c *call, req *http.Request, o *outcome) {
	if l.policy.Disabled || o.resp == nil || req.Method != http.MethodGet && req.Method != "" || nethttp.HasBody(req) || c.options.NoRetry {
		return
	}
	c.history.lastBackend = o.backend // which the load balancer prefers for a resume
	if isFollowedRedirect(o.resp) {
		o.redirectedHop = &downloadHop{l, *c, req}
	} else if span, ok := getResumableSpan(o.resp); ok {
		o.resp.Body = newResumableBody(downloadHop{l, *c, req}, o, span)
		o.attempt = nil // a layer above holds its permits through every range
	}
}

// getResumableSpan returns the bytes that resp carries. Last and Total are -1 if unknown.
func getResumableSpan(resp *http.Response) (httpsyntax.ContentRange, bool) {
	etag := getHeader(resp.Header, "Etag")
	switch {
	case etag == "" && resp.Header["Last-Modified"] == nil, strings.HasPrefix(etag, "W/"):
	case len(resp.Trailer) > 0, getHeader(resp.Header, "Accept-Ranges") == "none":
	case resp.Uncompressed, resp.Body == nil, resp.Body == http.NoBody:
	case resp.StatusCode != http.StatusOK:
		return getPartialSpan(resp)
	case resp.ContentLength > 0:
		return httpsyntax.ContentRange{Last: resp.ContentLength - 1, Total: resp.ContentLength}, true
	default:
		return httpsyntax.ContentRange{Last: -1, Total: -1}, true
	}
	return httpsyntax.ContentRange{}, false
}

// getPartialSpan returns the range of a 206 whose Content-Range agrees with its body.
func getPartialSpan(resp *http.Response) (httpsyntax.ContentRange, bool) {
	if resp.StatusCode != http.StatusPartialContent || resp.Body == nil || resp.Uncompressed {
		return httpsyntax.ContentRange{}, false
	}
	span, ok := httpsyntax.ParseContentRange(getHeader(resp.Header, "Content-Range"))
	return span, ok && (resp.ContentLength <= 0 || resp.ContentLength == span.Last-span.First+1)
}
