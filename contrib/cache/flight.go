package cache

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptrace"
	"sync"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/sentinel"
	"github.com/holdfast/holdfast/roundtripper"
)

// hitForMissTTL is how long an unshareable response disables coalescing for its key.
const hitForMissTTL = 10 * time.Second

// flight is one request to the origin. The call that starts it is the leader, and calls that join it
// are followers. It runs on its own goroutine, so that it outlives any one call, and buffers a
// shareable body for all of them.
type flight struct {
	*transport
	request   cacheRequest // holds a clone, since the caller may reuse its request
	id        flightID
	location  location
	previous  *entry
	startedAt clock.Instant
	recorder  lookupRecorder
	sent      sentFields
	cancel    context.CancelCauseFunc

	awaitingResponse atomic.Bool   // net/http has requested a connection and received no response byte
	progress         chan struct{} // closed after a failed attempt, or after headersDone
	signalProgress   func()

	headersDone   chan struct{} // closed once the fields of this group are set
	headersDoneAt clock.Instant
	resp          *http.Response // owned by the leader after headersDone
	err           error
	failed        bool // the result indicates an outage
	lookups       contextLookups
	needsIdentity bool   // the request may have had a credential that the key does not cover
	entry         *entry // nil if the response is not shareable

	done    chan struct{} // closed when buffering has ended
	partial bool          // the body is truncated, exceeds maxBodyBytes or has trailers

	mu           sync.Mutex
	refCount     int
	deadline     time.Time
	background   *time.Timer
	source       io.ReadCloser
	sourceClosed atomic.Bool
	buffer       []byte        // append-only
	dataReady    chan struct{} // created by a reader that has consumed buffer
	completed    bool
	end          error // returned after buffer; nil means that source has more data
}

// newFlight returns a flight with one reference, owned by c.
func newFlight(c *call) *flight {
	f := &flight{
		transport: c.transport, request: c.cacheRequest, location: c.location, previous: c.entry, startedAt: clock.Now(),
		headersDone: make(chan struct{}), progress: make(chan struct{}), done: make(chan struct{}), refCount: 1,
	}
	f.signalProgress = sync.OnceFunc(func() { close(f.progress) })
	f.deadline, _ = callopts.WaitLimit(c.req.Context())
	ctx := context.WithoutCancel(c.req.Context())
	trace := &httptrace.ClientTrace{
		GetConn:              func(string) { f.awaitingResponse.Store(true) },
		GotFirstResponseByte: func() { f.awaitingResponse.Store(false) },
	}
	if c.identity == "" {
		f.recorder.Context = ctx
		ctx = callopts.WithObserverView(&f.recorder, f.recorder.newObserverContext)
		trace.WroteHeaderField = f.sent.record
	}
	ctx, f.cancel = context.WithCancelCause(httptrace.WithClientTrace(ctx, trace))
	f.request.req = c.req.Clone(flightContext{callopts.WithWaitLimit(ctx, f.latestDeadline)})
	f.request.req.Cancel = nil //nolint:staticcheck // it belongs to the leader only
	return f
}

func (f *flight) run() {
	end := sentinel.ErrNoResponse
	defer func() {
		// No caller could recover a panic on this goroutine.
		if p := recover(); p != nil {
			end = fmt.Errorf("holdfast: cache: panic in the transport: %v", p)
		}
		f.complete(end)
	}()
	resp, err := f.send()
	if end = err; err != nil {
		return
	}
	if resp.Body == nil {
		resp.Body = http.NoBody
	}
	f.attachSource(resp.Body)
	f.resp, f.failed = resp, isOutageStatus(resp.StatusCode)
	f.inspectSentRequest(resp)
	// A fallback route's response must not outlive the outage or replace the origin's.
	isFromOtherSource := roundtripper.ReportOf(resp, nil).Route > 0 || f.identityChanged()
	if !isFromOtherSource && !f.needsIdentity {
		f.entry = f.newEntry(&f.request, resp, f.startedAt)
	}
	shouldStore := !isFromOtherSource && !f.failed
	if shouldStore {
		f.store.setAuthenticated(&f.request, resp.StatusCode != http.StatusUnauthorized)
	}
	if f.entry == nil {
		if shouldStore {
			f.storeHitForMiss()
		}
		return
	}
	f.entry.location, f.entry.lookups = f.location, f.lookups
	if shouldStore {
		f.location.resource.setLookups(f.lookups)
	}
	f.headersDoneAt = clock.Now()
	close(f.headersDone)
	f.signalProgress()

	end = f.readAhead()
	f.partial = !isEOF(end) || len(resp.Trailer) > 0
	switch {
	case shouldStore && !f.partial:
		if f.entry.body = f.buffer; cap(f.buffer) > len(f.buffer)+len(f.buffer)/4 {
			f.entry.body = bytes.Clone(f.buffer)
		}
		f.store.put(&f.request, f.lookups.computeVariantKey(f.request.variant), f.entry)
	case shouldStore && !isTruncated(end):
		f.storeHitForMiss()
	}
}

// identityChanged reports whether Identity now returns another user. Some servers reuse a context
// after its handler returns, which a flight may outlive.
func (f *flight) identityChanged() bool {
	return f.Identity != nil && f.Identity(f.request.req) != f.request.identity
}

// send sends the request, as a conditional one if previous has a validator. It converts the resulting
// 304 to a full response.
func (f *flight) send() (*http.Response, error) {
	req := f.request.req
	var conditions http.Header
	if f.previous != nil {
		conditions = f.previous.buildConditionalHeader()
	}
	if conditions == nil {
		return f.roundTrip(req)
	}
	conditional := *req
	maps.Copy(conditions, req.Header)
	conditional.Header = conditions
	resp, err := f.roundTrip(&conditional)
	if err != nil || resp.StatusCode != http.StatusNotModified {
		return resp, err
	}
	if resp.Body != nil {
		resp.Body.Close()
	}
	f.inspectSentRequest(resp)
	if !f.previous.isValidatedBy(resp) || f.needsIdentity || !f.previous.lookups.matches(f.recorder.Context) {
		return f.roundTrip(req)
	}
	return f.previous.newRevalidatedResponse(resp), nil
}

func (f *flight) roundTrip(req *http.Request) (*http.Response, error) {
	observed := roundtripper.Observe(f.observeAttempt)(f.next)
	if skipper, ok := observed.(callopts.CallEndedSkipper); ok {
		skipper.SkipCallEnded()
	}
	resp, err := observed.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	if resp.Request == req {
		resp.Request = nil // set by takeLeaderResponse
	}
	if resp.Header == nil {
		resp.Header = http.Header{}
	}
	return resp, nil
}

// storeHitForMiss records that the origin's response was not shareable. That response supersedes the
// previous entry, whose key differs if the layers read other context values for it.
func (f *flight) storeHitForMiss() {
	f.discardPrevious()
	f.location.resource.setLookups(f.lookups)
	f.store.put(&f.request, f.lookups.computeVariantKey(f.request.variant), f.newHitForMiss())
}

func (f *flight) discardPrevious() {
	if f.previous != nil {
		f.store.put(&f.request, f.location.key, f.newHitForMiss())
	}
}

func (f *flight) newHitForMiss() *entry {
	return &entry{location: f.location, requestedAt: f.startedAt, hitForMiss: true, expiresAt: clock.Now().Add(hitForMissTTL)}
}

// complete publishes the result of the flight. Its entry must already be stored.
func (f *flight) complete(end error) {
	f.flights.remove(f)
	if end != nil {
		f.closeSource()
	}
	f.mu.Lock()
	f.completed, f.end = true, end
	f.wakeReaders()
	inBackground := f.background != nil && f.background.Stop()
	f.mu.Unlock()
	if !isClosed(f.headersDone) {
		if end != nil {
			f.inspectSentRequest(nil)
			if f.err, f.failed = end, f.isOutageError(end); !f.failed {
				f.revokeStale()
			}
		}
		close(f.headersDone)
	}
	if inBackground {
		f.releaseBackground(nil)
	}
	close(f.done)
	f.signalProgress()
}

// takeLeaderResponse returns the transport's own Response, on which net/http sets trailers.
func (f *flight) takeLeaderResponse(req *http.Request) *http.Response {
	resp := f.resp
	if resp.Request == nil {
		resp.Request = req
	}
	if resp.Body == http.NoBody {
		<-f.done // immediate, since the body is empty
		f.release(nil)
	} else {
		resp.Body = newBody(f, req)
	}
	if f.needsIdentity && roundtripper.ReportOf(resp, nil).Route == 0 {
		return addCacheStatus(resp, statusNeedsIdentity)
	}
	return addCacheStatus(resp, statusMiss)
}
