package cache

import (
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

const (
	// maxRounds limits a call's attempts to coalesce before it sends its own request.
	maxRounds = 4
	// unknownLengthTimeout limits a follower's wait for a body of unknown length, which may be unbounded.
	unknownLengthTimeout = time.Second
	// minRefreshInterval limits the refresh rate of an entry whose origin fails quickly.
	minRefreshInterval = time.Second
)

// call is the state of one cacheable GET.
type call struct {
	*transport
	cacheRequest
	startedAt      clock.Instant
	location       location
	entry          *entry // the stored entry, or nil
	skipCoalescing bool   // the call sends its own request
}

func (c *call) getResponse() (*http.Response, error) {
	c.startedAt, c.skipCoalescing = clock.Now(), c.control.rejectsStale()
	for now, round := c.startedAt, 0; ; now, round = clock.Now(), round+1 {
		if cancellation := nethttp.CancellationError(c.req); cancellation != nil {
			return nil, c.newError(cancellation, round > 0)
		}
		c.location, c.entry = c.store.find(&c.cacheRequest)
		if resp := c.serveFromStore(now); resp != nil {
			return resp, nil
		}
		c.skipCoalescing = c.skipCoalescing || round >= maxRounds || c.entry != nil && c.entry.disablesCoalescing(now)
		f, isLeader := c.flights.joinOrStart(c)
		if f == nil {
			continue
		}
		if resp, err := c.awaitFlight(f, isLeader); resp != nil || err != nil {
			return resp, err
		}
	}
}

func (e *entry) disablesCoalescing(now clock.Instant) bool {
	if e.hitForMiss {
		return now < e.expiresAt
	}
	return !e.reusable
}

// serveFromStore returns a response that needs no wait for the origin, or nil.
func (c *call) serveFromStore(now clock.Instant) *http.Response {
	switch e := c.entry; {
	case e == nil || e.hitForMiss || e.location.generation != c.location.generation:
	case e.isFreshFor(&c.control, now):
		return e.serve(c.req, now, statusHit)
	case !c.control.rejectsStale() && now < e.expiresAt.Add(e.staleWhileRevalidate) && c.store.isAuthenticated(&c.cacheRequest):
		nextRefresh := e.nextRefresh.Load()
		if !c.control.onlyIfCached && int64(now) >= nextRefresh && e.nextRefresh.CompareAndSwap(nextRefresh, int64(now.Add(minRefreshInterval))) {
			c.flights.refresh(c)
		}
		return e.serve(c.req, now, statusStale)
	}
	if !c.control.onlyIfCached {
		return nil
	}
	return addCacheStatus(&http.Response{
		Status: "504 Gateway Timeout", StatusCode: http.StatusGatewayTimeout,
		Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1, Body: http.NoBody, Request: c.req,
	}, statusOnlyIfCached)
}

// awaitFlight waits for f, and then releases its reference or transfers it to the response body. If both
// results are nil, the call must repeat its lookup.
func (c *call) awaitFlight(f *flight, isLeader bool) (*http.Response, error) {
	if c.findStaleEntry() != nil && c.waitForOutage(f) && nethttp.CancellationError(c.req) == nil {
		if e := c.findStaleEntry(); e != nil {
			f.continueInBackground()
			f.release(nil)
			return e.serve(c.req, clock.Now(), statusStale), nil
		}
	}
	deadline := clock.Never
	if !isLeader {
		deadline = c.startedAt.Add(c.RefreshTimeout)
	}
	ready := c.waitForEvent(f.headersDone, deadline)
	isUsable := ready && (isLeader || c.canShareResult(f, deadline))
	switch cancellation := nethttp.CancellationError(c.req); {
	case cancellation != nil:
		f.release(cancellation)
		return nil, c.newError(cancellation, true)
	case !isUsable:
		// A follower with other context values coalesces again, under its own variant key.
		c.skipCoalescing = !ready || f.entry == nil || f.failed || f.lookups.matches(c.req.Context())
		f.release(nil)
		return nil, nil
	case f.err != nil:
		f.release(nil)
		return nil, f.err
	case isLeader:
		return f.takeLeaderResponse(c.req), nil
	}
	resp := f.entry.newResponse(c.req)
	resp.Body = newBody(f, c.req)
	return addCacheStatus(resp, statusCollapsed), nil
}

// canShareResult reports whether a follower may use the result of f.
func (c *call) canShareResult(f *flight, deadline clock.Instant) bool {
	switch {
	case f.needsIdentity || !f.lookups.matches(c.req.Context()):
		return false
	case f.err != nil:
		return f.failed // any other error may be specific to the leader's credential
	case f.entry == nil || !f.entry.reusable:
		return false
	case !f.failed && c.startedAt >= f.entry.expiresAt:
		return false // the response had expired when this call started
	case f.entry.length >= 0:
		return true
	}
	// Only the leader can read beyond maxBodyBytes, so a follower needs the complete body.
	return c.waitForEvent(f.done, min(deadline, f.headersDoneAt.Add(unknownLengthTimeout))) && !f.partial
}

// waitForEvent reports whether event was closed before limit and before the call was cancelled.
func (c *call) waitForEvent(event <-chan struct{}, deadline clock.Instant) bool {
	var expired <-chan time.Time
	if deadline != clock.Never {
		timer := time.NewTimer(deadline.Sub(clock.Now()))
		defer timer.Stop()
		expired = timer.C
	}
	select {
	case <-event:
	case <-expired:
	case <-c.req.Context().Done():
	case <-c.req.Cancel: //nolint:staticcheck // deprecated, but net/http still uses it
	}
	return isClosed(event)
}

func isClosed(event <-chan struct{}) bool {
	select {
	case <-event:
		return true
	default:
		return false
	}
}

func (c *call) newError(cause error, sent bool) error {
	err := &policies.Error{
		Origin: urlprefix.OriginOf(c.req.URL).String(), NotSent: !sent, Redirected: c.req.Response != nil, Local: !sent, Err: cause,
	}
	if sent {
		err.Attempts = 1
	}
	return err
}
