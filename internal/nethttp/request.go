package nethttp

import (
	"bytes"
	"context"
	"io"
	"maps"
	"net/http"
	"reflect"
	"strings"

	"github.com/holdfast/holdfast/internal/httpsyntax"
)

// HasBody reports whether req has a body to send.
func HasBody(req *http.Request) bool { return req.Body != nil && req.Body != http.NoBody }

var nopCloserType = reflect.TypeOf(io.NopCloser(strings.NewReader("")))

// SizeInMemory measures the bodies that http.NewRequest measures. net/http
// recognizes the same ones, and sends any other body in a second packet.
func SizeInMemory(body io.ReadCloser) (size int64, known bool) {
	if reflect.TypeOf(body) != nopCloserType {
		return 0, false
	}
	switch source := reflect.ValueOf(body).Field(0).Interface().(type) {
	case *bytes.Reader, *bytes.Buffer, *strings.Reader:
		return int64(source.(interface{ Len() int }).Len()), true
	}
	return 0, false
}

// isReplayable reports whether HTTP/1.1 resends req after the server may have received it.
func isReplayable(req *http.Request) bool {
	_, hasKey := req.Header[httpsyntax.KeyHeaders[0]]
	_, hasPrefixedKey := req.Header[httpsyntax.KeyHeaders[1]]
	return hasKey || hasPrefixedKey || httpsyntax.IsSafe(req.Method)
}

// PreventReplay keeps HTTP/1.1 from resending req because of an idempotency header. Its check is
// case-sensitive, so the server still receives a key. req must be the caller's own copy.
func PreventReplay(req *http.Request) {
	for _, name := range httpsyntax.KeyHeaders {
		if values, present := req.Header[name]; present {
			req.Header = maps.Clone(req.Header)
			delete(req.Header, name)
			if strings.TrimSpace(strings.Join(values, "")) != "" {
				req.Header[strings.ToLower(name)] = values
			}
		}
	}
}

// RestoreRequest removes the traces of sent, a copy of original under another context, from resp.Request.
func RestoreRequest(resp *http.Response, sent, original *http.Request) {
	actual := resp.Request
	switch {
	case actual == nil || actual == sent:
		resp.Request = original
	case actual == original:
	case actual.Context() == sent.Context() && actual.URL == sent.URL && IsSameHeader(actual.Header, sent.Header):
		resp.Request = original // a pooled HTTP/2 connection returns net/http's copy
	default:
		// The transport changed the request, as it would have shown without holdfast.
		ctx := original.Context()
		if actual.Context() != sent.Context() {
			ctx = mergedContext{ctx, context.WithoutCancel(actual.Context())}
		}
		resp.Request = actual.WithContext(ctx)
		if actual.GetBody != nil && actual.ContentLength == original.ContentLength {
			resp.Request.GetBody = original.GetBody
		}
	}
}

// IsSameHeader reports whether a and b are one map.
func IsSameHeader(a, b http.Header) bool {
	return reflect.ValueOf(a).UnsafePointer() == reflect.ValueOf(b).UnsafePointer()
}

// mergedContext has the lifetime of one context and the values of both.
type mergedContext struct {
	context.Context
	values context.Context
}

func (c mergedContext) Value(key any) any {
	if value := c.values.Value(key); value != nil {
		return value
	}
	return c.Context.Value(key)
}
