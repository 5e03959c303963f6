package roundtripper

import (
	"context"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/internal/state"
	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

// call is the state of one RoundTrip as a layer receives it. It is passed by value, so a change
// reaches only the layers below and costs no allocation. It crosses a third-party layer inside an attempt.
type call struct {
	callBasics
	callDetails
	options       *callopts.Options
	observer      policies.Observer
	scopes        state.Scopes // zero until a layer has computed them
	breakerPermit breakerPermit
	rateLimiters  *state.Entry[rateLimiters] // from which the call has a token, or nil
}

// callBasics is the part of a call that every attempt stores.
type callBasics struct {
	service       *service    // resolved once, so Update and URL rewrites cannot change it; nil outside the standard stack
	endpoint      *endpoint   // nil until a layer has looked it up
	rules         *retryRules // of the nearest Retry layer above, or nil
	total         deadline
	attemptNumber int // from 1 on each route; zero if no layer above counts attempts

	// isCrossOrigin is whether the request goes to another provider, through layers that belong to the primary.
	isCrossOrigin        bool
	usesPrimaryRules     bool // and rules describe the primary
	nextRoute            routeKind
	isDeferred           bool // an admitter would have waited, but for nextRoute or hasOtherBackend
	isDeclaredIdempotent bool // by Retry.IsIdempotent
	isLastAttempt        bool
	timeoutCount         uint8 // of the earlier attempts
	keySource            keySource
	hasOtherBackend      bool // that could take the call now
	isResuming           bool // the request continues a download
	measuresLatency      bool
}

// callDetails is the part of a call that is zero on the first attempt of most.
type callDetails struct {
	recorder  *callRecorder // nil without an observer or WithReport
	history   history
	keyHeader string // the configured header that holds the idempotency key

	route             *route            // nil for the primary
	routeBase         *transportAdapter // replaces the base
	headerDeadline    deadline          // of this route
	usedAttempts      int               // by this route, before the call attempted the others
	primaryRetryAfter time.Duration

	balancer        *balancer          // for the next Retry layer, or nil
	keyHash         uint64             // of an idempotency key that the balancer keeps with one endpoint, or zero
	backend         *backend           // the endpoint that the call must use, or is using
	serviceEndpoint *endpoint          // what endpoint was before backend replaced it
	attempted       *attemptedBackends // by this route, before the call attempted the others
}

// deadline is enforced by waits and by the attempt's timer, with no context of its own. The zero deadline is none.
type deadline struct {
	at    clock.Instant
	limit *policies.LimitError
	// isOnlyBeforeSend is set when no route could take over a request that has been sent.
	isOnlyBeforeSend bool
}

func (d deadline) orEarlier(other deadline) deadline {
	if d.at == 0 || other.at != 0 && other.at < d.at {
		return other
	}
	return d
}

// getDeadline returns the earliest of holdfast's own deadlines.
func (c *call) getDeadline() deadline { return c.total.orEarlier(c.headerDeadline) }

// checkDone returns why the call cannot continue, or nil.
func (c *call) checkDone(req *http.Request) error {
	if _, hasDeadline := req.Context().Deadline(); !hasDeadline && c.getDeadline().at == 0 {
		return nethttp.CancellationError(req) // without reading the clock
	}
	return c.checkDoneAt(req, clock.Now())
}

func (c *call) checkDoneAt(req *http.Request, now clock.Instant) error {
	// This comes first, because an outer attempt cancels the context at the same instant.
	if d := c.getDeadline(); d.at != 0 && now >= d.at {
		return d.limit
	}
	if err := nethttp.CancellationError(req); err != nil {
		return err
	}
	// A timer of ours can fire just before the context's own does.
	if at, ok := req.Context().Deadline(); ok && !now.Time().Before(at) {
		return context.DeadlineExceeded
	}
	return nil
}

// getTimeLeft returns the time to the earliest deadline of any kind.
func (c *call) getTimeLeft(req *http.Request) time.Duration {
	timeLeft := time.Duration(clock.Never)
	if d := c.getDeadline(); d.at != 0 {
		timeLeft = d.at.Sub(clock.Now())
	}
	if at, ok := callopts.WaitLimit(req.Context()); ok {
		timeLeft = min(timeLeft, time.Until(at))
	}
	return timeLeft
}

// wait returns after duration or when wake closes, and earlier with an error if the call ends.
func (c *call) wait(req *http.Request, duration time.Duration, wake <-chan struct{}) error {
	if duration > 0 {
		c.recorder.enterBackoff()
		timer := time.NewTimer(min(duration, c.getTimeLeft(req)))
		defer timer.Stop()
		select {
		case <-timer.C:
		case <-wake:
		case <-req.Context().Done():
		case <-nethttp.CancelChannel(req):
		}
	}
	return c.checkDone(req)
}

// getMaxWait resolves a MaxWait setting, and caps it at the time left.
func (c *call) getMaxWait(req *http.Request, setting time.Duration) time.Duration {
	timeLeft := c.getTimeLeft(req)
	switch {
	case setting > 0:
		return min(setting, timeLeft)
	case setting == 0 && timeLeft == time.Duration(clock.Never):
		return exchange.MaxAutomaticWait
	}
	return timeLeft
}

// loadScopes computes the scopes of req, unless a layer above has. That must precede the send:
// bases edit the headers in place, and callers reuse them while the body is being read.
func (c *call) loadScopes(req *http.Request) {
	if c.scopes.Path == 0 {
		c.setScopes(req)
	}
}

func (c *call) setScopes(req *http.Request) {
	path := httpsyntax.HashString(req.URL.Path) | 1
	if req.URL.RawQuery != "" {
		path += 2 * httpsyntax.HashString(req.URL.RawQuery)
	}
	c.scopes = state.Scopes{Credential: httpsyntax.HashCredential(req.Header), Route: httpsyntax.HashRoute(req.Method, req.URL.Path), Path: path}
}

func (c *call) newError(req *http.Request, cause error) *policies.Error {
	return &policies.Error{Origin: c.getOriginName(req), Redirected: req.Response != nil, Err: cause, IdempotencyKey: getHeader(req.Header, c.keyHeader)}
}

// failUnsent ends a request that goes no further than this layer.
func (c *call) failUnsent(req *http.Request, cause error) outcome {
	c.reportTimeout(req, cause)
	bodyio.CloseRequest(req)
	err := c.newError(req, cause)
	err.Local = true
	return outcome{err: err, history: c.history, isDeferred: c.isDeferred}
}

func (c *call) getOriginName(req *http.Request) string {
	if c.endpoint != nil {
		return c.endpoint.Value.name
	}
	return urlprefix.OriginOf(req.URL).String()
}
