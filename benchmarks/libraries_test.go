package benchmarks

import (
	"context"
	"errors"
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/failsafe-go/failsafe-go/bulkhead"
	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/failsafe-go/failsafe-go/timeout"
	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"resty.dev/v3"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// sendFunc sends a request the way that a library's users do.
type sendFunc func(*http.Request) (*http.Response, error)

// library is a library under comparison. Names have the form that benchstat's -col /lib needs.
type library struct {
	name      string
	newSender func(testing.TB, http.RoundTripper) sendFunc
}

func newClientSender(rt http.RoundTripper) sendFunc { return (&http.Client{Transport: rt}).Do }

func newChainLibrary(name string, layers ...func() roundtripper.Layer) library {
	return library{name, func(_ testing.TB, base http.RoundTripper) sendFunc {
		var instances []roundtripper.Layer
		for _, layer := range layers {
			instances = append(instances, layer())
		}
		return newClientSender(roundtripper.Chain(base, instances...))
	}}
}

func newHoldfastLibrary(name string, cfg policies.Config, opts ...roundtripper.Option) library {
	return library{name, func(tb testing.TB, base http.RoundTripper) sendFunc {
		rt, err := roundtripper.New(base, cfg, opts...)
		require.NoError(tb, err)
		return newClientSender(rt)
	}}
}

var (
	bare            = newChainLibrary("bare")
	defaultStack    = newHoldfastLibrary("holdfast", policies.Default())
	standaloneRetry = newChainLibrary("holdfast", func() roundtripper.Layer { return roundtripper.Retry(policies.Retry{}) })

	// failsafeStack has one set of policies for all origins, so it avoids the per-origin lookup that holdfast makes.
	failsafeStack = library{"failsafehttp", func(_ testing.TB, base http.RoundTripper) sendFunc {
		return newClientSender(failsafehttp.NewRoundTripper(base,
			failsafehttp.NewRetryPolicyBuilder().WithMaxAttempts(4).AbortOnErrors(circuitbreaker.ErrOpen).Build(),
			circuitbreaker.NewBuilder[*http.Response]().WithFailureThreshold(20).WithDelay(time.Hour).Build(),
			bulkhead.New[*http.Response](500),
			timeout.New[*http.Response](30*time.Second),
		))
	}}
	failsafeRetry = library{"failsafehttp", func(_ testing.TB, base http.RoundTripper) sendFunc {
		return newClientSender(failsafehttp.NewRoundTripper(base, failsafehttp.NewRetryPolicyBuilder().WithMaxAttempts(4).Build()))
	}}

	// retryable goes through the library's own client, which is faster than its RoundTripper.
	retryable = library{"retryablehttp", func(_ testing.TB, base http.RoundTripper) sendFunc {
		client := retryablehttp.NewClient()
		client.Logger, client.HTTPClient = nil, &http.Client{Transport: base}
		client.RetryWaitMin, client.RetryWaitMax = 0, 0
		return func(req *http.Request) (*http.Response, error) {
			wrapped, err := retryablehttp.FromRequest(req)
			if err != nil {
				return nil, err
			}
			return client.Do(wrapped)
		}
	}}

	retryableTransport = library{"retryablehttp-roundtripper", func(_ testing.TB, base http.RoundTripper) sendFunc {
		client := retryablehttp.NewClient()
		client.Logger, client.HTTPClient = nil, &http.Client{Transport: base}
		return client.StandardClient().Do
	}}

	// restyStack has no bulkhead, which resty lacks. It also builds its own request, as resty's users must.
	restyStack = newRestyLibrary(func(c *resty.Client) {
		c.SetTimeout(30 * time.Second).SetCircuitBreaker(resty.NewCircuitBreakerCount(20, 1, time.Hour))
	})
	restyRetry = newRestyLibrary(func(*resty.Client) {})
)

func newRestyLibrary(configure func(*resty.Client)) library {
	return library{"resty", func(tb testing.TB, base http.RoundTripper) sendFunc {
		client := resty.NewWithClient(&http.Client{Transport: base}).SetRetryCount(3).SetResponseDoNotParse(true)
		client.SetRetryWaitTime(1).SetRetryMaxWaitTime(2)
		configure(client)
		tb.Cleanup(func() { _ = client.Close() })
		return func(req *http.Request) (*http.Response, error) {
			r := client.R().SetContext(req.Context())
			if req.Body != nil {
				r.SetBody(payload)
			}
			resp, err := r.Execute(req.Method, req.URL.String())
			if err != nil {
				return nil, err
			}
			resp.RawResponse.Body = resp.Body
			return resp.RawResponse, nil
		}
	}}
}

// forEachLibrary runs a benchmark for each library.
func forEachLibrary(b *testing.B, libraries []library, run func(*testing.B, library)) {
	for _, lib := range libraries {
		b.Run("lib="+lib.name, func(b *testing.B) {
			b.ReportAllocs()
			run(b, lib)
		})
	}
}

// sendAndDrain makes a call, reads its body through buf, and closes it.
func sendAndDrain(send sendFunc, req *http.Request, buf []byte) (size int64, err error) {
	resp, err := send(req)
	if err != nil {
		return 0, err
	}
	defer resp.Body.Close()
	for err == nil {
		var n int
		n, err = resp.Body.Read(buf)
		size += int64(n)
	}
	if err == io.EOF && resp.StatusCode == http.StatusOK { //nolint:errorlint // only EOF itself is a clean end
		return size, nil
	}
	return size, errors.Join(err, errors.New(resp.Status))
}

func newRequest(ctx context.Context, method, url string, body io.Reader) *http.Request {
	req, err := http.NewRequestWithContext(ctx, method, url, body)
	if err != nil {
		panic(err)
	}
	return req
}
