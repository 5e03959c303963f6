package otel_test

import (
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// sendToEndpoints makes calls through count endpoints, of which the second is broken.
func sendToEndpoints(t *testing.T, count int) map[string]map[string]float64 {
	s, endpoints := newSDK(t), make([]roundtripper.Endpoint, count)
	for i := range endpoints {
		endpoints[i] = roundtripper.Endpoint{URL: "https://api.test", Header: http.Header{"X-Key": {fmt.Sprint("secret-", i+1)}}}
	}
	transport := s.newTransport(transportFunc(func(req *http.Request) (*http.Response, error) {
		if req.Header.Get("X-Key") == "secret-2" {
			return newResponse(http.StatusBadGateway), nil
		}
		return newResponse(http.StatusOK), nil
	}), policies.Default(), roundtripper.WithLoadBalancer("https://api.test", endpoints...))
	for range 50 * count {
		sendRequest(t.Context(), t, transport, http.MethodGet, "https://api.test")
		time.Sleep(10 * time.Millisecond)
	}
	return s.collectMetrics()
}

func TestMetricsNumberEndpointsAndCountEjections(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		metrics := sendToEndpoints(t, 2)
		assert.Equal(t, values{server: 0, "holdfast.endpoint=2,holdfast.endpoint.state=ejected," + server: 1}, metrics["holdfast.endpoint.changes"])
		assert.Equal(t, values{"holdfast.endpoint=1," + server: 0, "holdfast.endpoint=2," + server: 1}, metrics["holdfast.endpoints.ejected"])
		assert.InDelta(t, 100, metrics["holdfast.attempt.duration"]["holdfast.endpoint=1,http.request.method=GET,http.response.status_code=200,"+server], 0)
		assert.NotContains(t, fmt.Sprint(metrics), "secret")
	})
}

func TestEndpointSeriesAreBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		metrics := sendToEndpoints(t, 50)
		assert.Len(t, metrics["holdfast.attempt.duration"], 33)
		assert.Len(t, metrics["holdfast.calls.in_flight"], 33)
	})
}
