package propertytest_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptrace"
	"slices"

	"github.com/holdfast/holdfast/roundtripper"
)

// thirdPartyLayers imitate third-party middleware that is unaware of holdfast.
var thirdPartyLayers = map[string]func(next http.RoundTripper, req *http.Request) (*http.Response, error){
	"wraps the request body": func(next http.RoundTripper, req *http.Request) (*http.Response, error) {
		out := *req
		if out.Body != nil && out.Body != http.NoBody {
			out.Body = closeHookBody{out.Body, func() {}}
		}
		return next.RoundTrip(&out)
	},
	"wraps the response body": func(next http.RoundTripper, req *http.Request) (*http.Response, error) {
		resp, err := next.RoundTrip(req)
		if err == nil {
			resp.Body = closeHookBody{resp.Body, func() {}}
		}
		return resp, err
	},
	"clones the request": func(next http.RoundTripper, req *http.Request) (*http.Response, error) {
		return next.RoundTrip(req.Clone(req.Context()))
	},
	"copies the response": func(next http.RoundTripper, req *http.Request) (*http.Response, error) {
		resp, err := next.RoundTrip(req)
		if err != nil {
			return nil, err
		}
		copied := *resp
		return &copied, nil
	},
	"traces": func(next http.RoundTripper, req *http.Request) (*http.Response, error) {
		trace := &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) {}}
		return next.RoundTrip(req.WithContext(httptrace.WithClientTrace(req.Context(), trace)))
	},
	"derives a context": func(next http.RoundTripper, req *http.Request) (*http.Response, error) {
		ctx, cancel := context.WithCancel(req.Context())
		resp, err := next.RoundTrip(req.WithContext(ctx))
		if err != nil {
			cancel()
			return nil, err
		}
		resp.Body = closeHookBody{resp.Body, cancel}
		return resp, nil
	},
	"wraps errors": func(next http.RoundTripper, req *http.Request) (*http.Response, error) {
		resp, err := next.RoundTrip(req)
		if err != nil {
			err = fmt.Errorf("middleware: %w", err)
		}
		return resp, err
	},
	"adds a credential": func(next http.RoundTripper, req *http.Request) (*http.Response, error) {
		return addCredential(next).RoundTrip(req)
	},
	flattensErrors: func(next http.RoundTripper, req *http.Request) (*http.Response, error) {
		resp, err := next.RoundTrip(req)
		if err != nil {
			err = errors.New(err.Error())
		}
		return resp, err
	},
}

const flattensErrors = "flattens errors"

var thirdPartyNames = slices.Sorted(maps.Keys(thirdPartyLayers))

func (s *scenario) drawThirdParty(position string, n int) (layers []roundtripper.Layer) {
	for range n {
		name := drawChoice(s.random, thirdPartyNames...)
		s.logSetup("%s %s", position, name)
		s.stack.hidesErrorTypes = s.stack.hidesErrorTypes || name == flattensErrors
		layers = append(layers, func(next http.RoundTripper) http.RoundTripper {
			return transportFunc(func(req *http.Request) (*http.Response, error) { return thirdPartyLayers[name](next, req) })
		})
	}
	return layers
}

// addCredential adds the primary's credential to every request, as oauth2's transport does.
func addCredential(next http.RoundTripper) transportFunc {
	return func(req *http.Request) (*http.Response, error) {
		out := req.WithContext(req.Context())
		out.Header, out.URL = req.Header.Clone(), req.URL.Clone()
		out.Header.Set("Authorization", "Bearer "+secret)
		out.Header.Set("X-Signature", secret)
		out.URL.RawQuery = "token=" + secret
		return next.RoundTrip(out)
	}
}

type transportFunc func(*http.Request) (*http.Response, error)

func (f transportFunc) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// closeHookBody hides the type of a body, and calls onClose after Close.
type closeHookBody struct {
	io.ReadCloser
	onClose func()
}

func (c closeHookBody) Close() error {
	defer c.onClose()
	return c.ReadCloser.Close()
}
