package propertytest_test

import (
	"cmp"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/holdfast/holdfast/roundtripper"
)

const (
	endpointKey    = "X-Endpoint-Key"
	endpointSecret = "password-of-"
	// endpointPath precedes the service's own path on a replica.
	endpointPath = "/replica"
	// outsideDirectory is on an endpoint's origin, but not under its URL.
	outsideDirectory = "outside"
)

// drawEndpoints draws from two replicas and two API keys of the primary's own origin.
func (s *scenario) drawEndpoints(random *randomSource) (endpoints []roundtripper.Endpoint) {
	mask := random.drawInt(1, 15)
	for i, host := range []string{"a.test", "b.test", primaryHost, primaryHost} {
		endpoint := roundtripper.Endpoint{URL: primaryURL, Header: http.Header{endpointKey: {fmt.Sprint(endpointSecret, host, "-", i)}}}
		if host != primaryHost {
			endpoint.URL = "http://" + host + endpointPath + "/v1"
		}
		if mask>>i&1 == 1 {
			endpoints = append(endpoints, endpoint)
		}
	}
	s.logSetup("endpoints from %v: %v", time.Since(s.startedAt), endpoints)
	return endpoints
}

func (s *scenario) replaceEndpoints(random *randomSource) {
	for range drawChoice(random, 0, 1, 5) {
		time.Sleep(random.drawDelay() + time.Nanosecond)
		if err := s.stack.standard.UpdateEndpoints(primaryURL, s.drawEndpoints(random)...); err != nil {
			s.reportViolation(nil, "UpdateEndpoints: %v", err)
		}
		s.incrementCounter("endpoint lists replaced")
	}
}

// getServerName names the server that deduplicates req and has its job. Endpoints share neither.
func getServerName(req *http.Request) string {
	return cmp.Or(req.Header.Get(endpointKey), req.Host, req.URL.Host)
}

// getOutsideJobPath returns a job's path that is outside the service, if req went to an endpoint.
func getOutsideJobPath(req *http.Request) string {
	if req.Header.Get(endpointKey) == "" {
		return "job"
	}
	return "/" + outsideDirectory + "/job"
}

// checkEndpointKey checks that an endpoint gets its own key, and that no other server or path gets one.
func (s *scenario) checkEndpointKey(req *http.Request, c *call) {
	keys, isChosenByBackup := req.Header.Values(endpointKey), strings.Contains(req.URL.Path, chosenByBackup)
	switch {
	case len(keys) == 0:
		if !isChosenByBackup && (strings.HasPrefix(req.URL.Path, endpointPath) || strings.HasPrefix(req.URL.Path, "/"+outsideDirectory)) {
			s.reportViolation(c, "%s%s received no endpoint key", req.Host, req.URL.Path)
		}
	case len(keys) > 1 || !strings.HasPrefix(keys[0], endpointSecret+req.Host) || isChosenByBackup:
		s.reportViolation(c, "%s%s received the keys %v", req.Host, req.URL.Path, keys)
	default:
		s.incrementCounter("requests to endpoints")
	}
}
