package simulation

import (
	"net/http"
	"time"

	"github.com/failsafe-go/failsafe-go/budget"
	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/failsafe-go/failsafe-go/timeout"
	"github.com/hashicorp/go-retryablehttp"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// library makes one client's transport.
type library struct {
	name         string
	newTransport func(base http.RoundTripper) (http.RoundTripper, error)
}

var (
	bare      = library{"bare client", func(base http.RoundTripper) (http.RoundTripper, error) { return base, nil }}
	retryable = library{"retryablehttp", newDefaultRetryable}
	tuned     = library{"tuned failsafehttp", newTunedFailsafe}
	holdfast  = newHoldfastLibrary("holdfast", policies.Default())

	libraries = []library{bare, retryable, tuned, holdfast}
)

func newHoldfastLibrary(name string, cfg policies.Config) library {
	return library{name, func(base http.RoundTripper) (http.RoundTripper, error) { return roundtripper.New(base, cfg) }}
}

func newDefaultRetryable(base http.RoundTripper) (http.RoundTripper, error) {
	client := retryablehttp.NewClient()
	client.HTTPClient.Transport, client.Logger = base, nil
	return &retryablehttp.RoundTripper{Client: client}, nil
}

// newTunedFailsafe gives each host its own policies, with holdfast's numbers where both have the setting.
func newTunedFailsafe(base http.RoundTripper) (http.RoundTripper, error) {
	hosts := hostRouter{}
	for _, host := range []string{mainHost, otherHost} {
		retry := failsafehttp.NewRetryPolicyBuilder().
			WithMaxAttempts(4).
			WithBackoff(100*time.Millisecond, 10*time.Second).
			WithJitterFactor(0.25).
			WithBudget(budget.New()).
			AbortOnErrors(circuitbreaker.ErrOpen).
			Build()
		breaker := circuitbreaker.NewBuilder[*http.Response]().
			HandleIf(func(resp *http.Response, err error) bool {
				return err != nil || resp.StatusCode >= http.StatusInternalServerError
			}).
			WithFailureRateThreshold(0.5, 20, 10*time.Second).
			WithDelay(5 * time.Second).
			WithSuccessThreshold(1). // one probe at a time, where the default would send 20
			Build()
		hosts[host] = failsafehttp.NewRoundTripper(base, retry, breaker, timeout.New[*http.Response](3*time.Second))
	}
	return hosts, nil
}

type hostRouter map[string]http.RoundTripper

func (b hostRouter) RoundTrip(req *http.Request) (*http.Response, error) {
	return b[req.URL.Host].RoundTrip(req)
}
