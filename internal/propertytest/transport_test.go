package propertytest_test

import (
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

const (
	requestIDHeader  = "X-Request-Id"
	sendNumberHeader = "X-Send-Number"
)

// checkingTransport is between the layers and the faults, and checks every request that is sent.
type checkingTransport struct {
	nethttp.PassThrough
	*scenario
}

func (s *scenario) newCheckingTransport() *checkingTransport {
	transport := &checkingTransport{scenario: s}
	transport.Self = transport
	return transport
}

// newBase returns the primary's transport, which may add its credential.
func (s *scenario) newBase() http.RoundTripper {
	if s.mayAddCredentials {
		s.logSetup("the base adds a credential")
		return addCredential(s.newCheckingTransport())
	}
	return s.newCheckingTransport()
}

// An exchange is a request in flight, until it fails or its body ends.
type exchange struct {
	call        *call
	req         *http.Request
	pool        permitPool
	respondedAt time.Time
}

// A permitPool is the requests that share a bulkhead's permits. The zero pool has no limit.
type permitPool struct {
	host       string
	isPrefixed bool
}

func (s *scenario) findCall(req *http.Request) *call { return s.calls[req.Header.Get(requestIDHeader)] }

func (transport *checkingTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	c := transport.findCall(req)
	x := &exchange{call: c, req: req, pool: transport.getPool(req)}
	out := req.Clone(req.Context())
	out.Header.Set(sendNumberHeader, strconv.Itoa(transport.beginExchange(x)))
	end := func() { transport.withLock(func() { delete(transport.active, x) }) }

	sent := time.Now()
	resp, err := transport.faults.RoundTrip(out)
	if err != nil {
		end()
		c.log("transport: %v", err)
		return nil, err
	}
	c.log("transport: status %d, Retry-After %q, length %d", resp.StatusCode, resp.Header.Get("Retry-After"), resp.ContentLength)
	resp.Request = req
	transport.withLock(func() {
		x.respondedAt = time.Now()
		// A late response can tie with a timeout, and then the layers never see it.
		if wait, hasRetryAfter := policies.RetryAfter(resp.Header, x.respondedAt); hasRetryAfter && c != nil && x.respondedAt.Equal(sent) {
			c.notBefore[getServerName(req)+req.URL.String()] = x.respondedAt.Add(wait)
		}
	})
	if resp.Body == http.NoBody {
		end()
		return resp, nil
	}
	resp.Body = transport.trackBody(c, "a response body", endHookBody{closeHookBody{resp.Body, end}, end})
	return resp, nil
}

// endHookBody calls end when a Read returns an error or EOF.
type endHookBody struct {
	io.ReadCloser
	end func()
}

func (e endHookBody) Read(p []byte) (int, error) {
	n, err := e.ReadCloser.Read(p)
	if err != nil {
		e.end()
	}
	return n, err
}

func (transport *checkingTransport) getPool(req *http.Request) permitPool {
	stack := &transport.stack
	switch {
	case req.Header.Get(endpointKey) != "" || stack.isBalanced && strings.Contains(req.URL.Path, chosenByBackup):
		return permitPool{} // an endpoint that is removed and added again has new permits
	// In a chain, Resume may run under a permit that an unread body has released.
	case stack.standard == nil && req.Header.Get("Range") != "":
		return permitPool{}
	case stack.isPrefixed && req.URL.Host == "mirror.test":
		// A mirror has the configuration of the request's prefix, which a poll's URL lacks.
		if c := transport.findCall(req); !c.usesPolling {
			return permitPool{req.URL.Host, strings.Contains(c.url, prefixPath)}
		}
		return permitPool{}
	case stack.hasPooledRoutes && getRouteName(req) != "v1" && (req.Response != nil || strings.HasSuffix(req.URL.Path, "/job") || strings.HasSuffix(req.URL.Path, "/result")):
		return permitPool{} // a route's own redirect or job has the permits of its own origin
	case stack.hasPooledRoutes && getRouteName(req) != "v1":
		return permitPool{host: primaryHost}
	}
	return permitPool{req.URL.Host, stack.isPrefixed && strings.HasPrefix(req.URL.Path, prefixPath)}
}

// beginExchange checks that x may be sent now, and returns its number within its call.
func (s *scenario) beginExchange(x *exchange) (number int) {
	c := x.call
	c.log("transport: %s %s%s %s", x.req.Method, x.req.URL.Host, x.req.URL.Path, x.req.Header.Get("Range"))
	var concurrent *exchange
	var remainingWait time.Duration
	s.withLock(func() {
		for other := range s.active {
			if c != nil && other.call == c && other.req.Context().Err() == nil {
				concurrent = other
			}
		}
		s.active[x] = true
		if c != nil {
			c.sendCount++
			number, remainingWait = c.sendCount, time.Until(c.notBefore[getServerName(x.req)+x.req.URL.String()])
		}
	})
	reportOverlap := func() {
		s.reportViolation(c, "a request to %s was sent while one to %s was active", getRouteName(x.req), getRouteName(concurrent.req))
	}
	if concurrent != nil && c.usesPolling && concurrent.req.Method == http.MethodGet {
		// A poll's cancellation crosses nested layers on other goroutines, within the same instant.
		time.AfterFunc(time.Nanosecond, func() {
			if concurrent.req.Context().Err() == nil {
				reportOverlap()
			}
		})
	} else if concurrent != nil {
		reportOverlap()
	}
	isResume := x.req.Header.Get("Range") != "" && s.stack.isBalanced // a resume ignores the Retry-After of earlier requests
	if remainingWait > 0 && !isResume && s.stack.standard != nil && !s.stack.ignoresRetryAfter && x.req.Response == nil && !c.usesPolling {
		s.reportViolation(c, "a retry was sent %v before Retry-After", remainingWait)
	}
	if s.countExcessPermits(x.pool) > 0 {
		// A cancellation frees the permit and stops the request in one instant, in either order.
		time.AfterFunc(time.Nanosecond, func() {
			if excess := s.countExcessPermits(x.pool); excess > 0 {
				s.reportViolation(c, "%d calls to %s are in flight beyond the bulkhead's limit", excess, x.pool.host)
			}
		})
	}
	return number
}

// countExcessPermits returns how many exchanges that certainly hold a permit of p exceed its limit.
func (s *scenario) countExcessPermits(p permitPool) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	excess := -s.stack.permits[p.isPrefixed]
	for x := range s.active {
		if p != (permitPool{}) && x.pool == p && x.req.Context().Err() == nil && (x.respondedAt.IsZero() || time.Since(x.respondedAt) < minBodyIdle) {
			excess++
		}
	}
	if excess == 0 {
		s.counts["full bulkheads"]++
	}
	return excess
}

// checkPermitsReleased fills the primary's bulkhead, while abandoned bodies are still open.
func (s *scenario) checkPermitsReleased() {
	stack := &s.stack
	if stack.standard != nil {
		for _, row := range stack.standard.Stats() {
			if row.InFlight != 0 || row.Queued != 0 {
				s.reportViolation(nil, "%s has %d calls in flight and %d queued while idle", row.Origin, row.InFlight, row.Queued)
			}
		}
	}
	permits := getPermitCount(stack.bulkhead)
	if permits > 10 {
		return
	}
	if stack.bulkhead.Adaptive {
		permits = 1
	}
	for i := range permits {
		req, _ := http.NewRequest(http.MethodGet, "http://"+primaryHost+"/probe", nil) // a valid URL
		longTimeouts := policies.Timeouts{BodyIdle: time.Hour, Total: time.Hour}
		resp, err := s.client.Do(req.WithContext(roundtripper.WithTimeouts(req.Context(), longTimeouts)))
		if errors.Is(err, policies.ErrBulkheadFull) {
			s.reportViolation(nil, "only %d of %d permits were released: %v", i, permits, err)
		}
		if err == nil {
			defer resp.Body.Close()
		}
	}
}
