package tus

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

const maxRedirects = 10

// originClient sends the requests of one upload. It is the transport of its copy of
// the caller's client, where it sees each redirect and restricts credentials to origin.
type originClient struct {
	httpClient           http.Client
	origin               urlprefix.Origin
	header               http.Header
	sameOriginTransport  http.RoundTripper
	crossOriginTransport http.RoundTripper // nil rejects other origins
	allowsDowngrade      bool
}

func newOriginClient(client *http.Client, endpoint *url.URL, opts Options) *originClient {
	client = cmp.Or(client, http.DefaultClient)
	transport := cmp.Or(client.Transport, http.DefaultTransport)
	c := &originClient{httpClient: *client, origin: urlprefix.OriginOf(endpoint), header: http.Header{}, sameOriginTransport: addTimeouts(transport)}
	if password, _ := endpoint.User.Password(); endpoint.User != nil {
		(&http.Request{Header: c.header}).SetBasicAuth(endpoint.User.Username(), password)
	}
	for name, values := range opts.Header {
		c.header[http.CanonicalHeaderKey(name)] = values
	}
	if opts.OtherOrigins != nil {
		c.crossOriginTransport, c.allowsDowngrade = addTimeouts(opts.OtherOrigins), true
	} else if !nethttp.MayAddCredentials(transport) {
		c.crossOriginTransport = c.sameOriginTransport
	}
	c.httpClient.Transport = c
	c.httpClient.CheckRedirect = func(req *http.Request, via []*http.Request) error {
		switch {
		case req.Method != via[0].Method: // 301, 302 and 303 would turn the request into a GET
			return http.ErrUseLastResponse
		case len(via) > maxRedirects:
			return fmt.Errorf("stopped after %d redirects", maxRedirects)
		case client.CheckRedirect != nil:
			return client.CheckRedirect(req, via)
		}
		return nil
	}
	return c
}

// addTimeouts returns the standard stack unchanged, since that has timeouts of its own.
func addTimeouts(transport http.RoundTripper) http.RoundTripper {
	if _, ok := transport.(*roundtripper.Transport); ok {
		return transport
	}
	return roundtripper.AttemptTimeout(policies.Upload().Timeouts)(transport)
}

// send makes one attempt, and returns a 2xx response whose body is closed. body may be nil.
func (c *originClient) send(ctx context.Context, method, target string, header http.Header, body *chunk) (*http.Response, error) {
	// A resent PATCH would have a stale offset, and a fallback route does not have the upload.
	req, err := http.NewRequestWithContext(roundtripper.WithoutRetry(roundtripper.WithoutFallback(ctx)), method, target, nil)
	if err != nil {
		return nil, fmt.Errorf("%s: the URL or the context is invalid", method) // err would quote target
	}
	req.Header = header
	req.Header.Set("Tus-Resumable", "1.0.0")
	if body != nil {
		req.ContentLength, req.GetBody = body.end-body.start, body.openBody
		req.Body, _ = body.openBody()
	}
	resp, err := c.httpClient.Do(req)
	if err == nil {
		return resp, checkResponse(method, resp)
	}
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err
	}
	if callErr := policies.AsError(err); callErr != nil {
		callErr.Declined = "" // it would name WithoutRetry, although this package retries
	}
	// Only CheckRedirect gives both a response and an error.
	if err = fmt.Errorf("%s: %w", method, err); resp != nil || ctx.Err() != nil || !isTransientFailure(err) {
		return nil, err
	}
	return nil, &transientError{error: err}
}

// RoundTrip sends one request of a redirect chain by the transport for its origin.
func (c *originClient) RoundTrip(req *http.Request) (*http.Response, error) {
	out, origin, transport := req.Clone(req.Context()), urlprefix.OriginOf(req.URL), c.sameOriginTransport
	out.Header.Del("Referer") // http.Client sets it to the previous URL
	switch {
	case origin == c.origin:
		for name, values := range c.header.Clone() {
			if out.Header[name] == nil || name == "Cookie" {
				out.Header[name] = append(out.Header[name], values...)
			}
		}
	case c.crossOriginTransport == nil:
		return nil, rejectRequest(req, "this is not the endpoint's origin, and the client's transport may add credentials")
	case c.origin.Scheme == "https" && origin.Scheme != "https" && !c.allowsDowngrade:
		return nil, rejectRequest(req, "the endpoint uses https, and this origin does not")
	default:
		out.Header.Del("Cookie") // a jar ignores the port
		transport = c.crossOriginTransport
	}
	resp, err := transport.RoundTrip(out)
	if err != nil {
		return nil, &redactedError{err, req.URL}
	}
	if _, err := url.Parse(resp.Header.Get("Location")); err != nil {
		resp.Header.Del("Location") // http.Client would quote it in an error
	}
	resp.Request = req
	return resp, nil
}

func rejectRequest(req *http.Request, reason string) error {
	bodyio.CloseRequest(req)
	cause := errors.New(reason + "; set Options.OtherOrigins to allow it")
	return &policies.Error{Origin: urlprefix.OriginOf(req.URL).String(), Local: true, NotSent: true, Redirected: req.Response != nil, Err: cause}
}
