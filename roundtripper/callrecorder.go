package roundtripper

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/policies"
)

// callRecorder follows one call, with its redirects, to the end of its body. Only a call
// that has an observer or is under WithReport has one.
type callRecorder struct {
	sink        *reportSink // may be nil
	isReading   atomic.Bool
	resendCount atomic.Int32 // the sends before the current attempt

	mu          sync.Mutex
	ctx         context.Context // for the observers
	observers   []*observeLayer
	stopwatch   stopwatch
	event       policies.CallEnded
	hopCount    int
	hasReturned bool // from the current hop
	isRedirect  bool // and another hop may follow
	isEmitted   bool
	emitTimer   *time.Timer
}

var errPanicked = errors.New("a layer or transport panicked")

// sendRecorded is next.send for a call that has no recorder yet. sink may be nil.
func (c call) sendRecorded(next sender, req *http.Request, observers []*observeLayer, sink *reportSink) outcome {
	var r *callRecorder
	if req.Response != nil {
		r = getOutcome(req.Response).recorder
	}
	if r == nil || !r.startNextHop() {
		r = &callRecorder{sink: sink, ctx: req.Context(), stopwatch: stopwatch{enteredAt: clock.Now()}}
		r.event.Call = policies.Call{Method: cmp.Or(req.Method, http.MethodGet), Origin: c.getOriginName(req), Attempt: 1}
		r.event.RequestID = cloneID(getHeader(req.Header, "X-Request-Id"))
		sink.addCall(r)
	}
	r.addObservers(observers...)
	c.recorder = r

	hasReturned := false
	defer func() {
		if !hasReturned {
			r.end(r.recordResult(nil, errPanicked, Report{OutcomeUnknown: true}), nil)
		}
	}()
	o := next.send(c, req)
	hasReturned = true

	report := o.getReport()
	hop := r.recordResult(o.resp, o.getError(), report)
	if o.resp != nil && isFollowedRedirect(o.resp) {
		o.recorder = r
	}
	o.updateComplete()
	r.watchBody(hop, o.resp)
	return o
}

// isFollowedRedirect reports a response that http.Client follows by default.
func isFollowedRedirect(resp *http.Response) bool {
	switch resp.StatusCode {
	case http.StatusMovedPermanently, http.StatusFound, http.StatusSeeOther, http.StatusTemporaryRedirect, http.StatusPermanentRedirect:
		return isRedirect(resp)
	}
	return false
}

// startNextHop continues the call after a redirect, unless its end has been reported.
func (r *callRecorder) startNextHop() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.isEmitted || !r.isRedirect {
		return false
	}
	r.stopEmitTimer()
	r.stopwatch.enter(phaseLayers)
	r.hopCount++
	r.stopwatch.isStopped, r.hasReturned, r.isRedirect = false, false, false
	return true
}

func (r *callRecorder) addObservers(layers ...*observeLayer) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, layer := range layers {
		if !slices.Contains(r.observers, layer) {
			r.observers = append(r.observers, layer)
		}
	}
}

// recordResult takes what RoundTrip returns, and returns the index of the hop.
func (r *callRecorder) recordResult(resp *http.Response, err error, report Report) int {
	r.sink.setLastResult(report)
	r.mu.Lock()
	defer r.mu.Unlock()
	e := &r.event
	e.Attempts += report.Attempts
	e.Status, e.Err, e.Route, e.OutcomeUnknown, e.ServerRequestID = 0, err, report.Route, report.OutcomeUnknown, ""
	if r.hasReturned = true; resp != nil {
		r.stopwatch.enter(phaseBody)
		r.isRedirect, e.Status, e.ServerRequestID = isFollowedRedirect(resp), resp.StatusCode, getServerRequestID(resp.Header)
	}
	return r.hopCount
}

// setPrefix applies to the first hop, as the event's Origin does.
func (r *callRecorder) setPrefix(prefix string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.hopCount == 0 {
		r.event.Prefix = prefix
	}
}

// setRequestID reads header from req. r may be nil.
func (r *callRecorder) setRequestID(req *http.Request, header string) {
	if r != nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.event.RequestID = cloneID(getHeader(req.Header, header))
	}
}

var serverRequestIDHeaders = []string{"Request-Id", "X-Request-Id", "X-Github-Request-Id", "X-Amzn-Requestid", "X-Amz-Request-Id", "X-Ms-Request-Id"}

func getServerRequestID(header http.Header) string {
	for _, name := range serverRequestIDHeaders {
		if id := getHeader(header, name); id != "" {
			return cloneID(id)
		}
	}
	return ""
}

// cloneID bounds a header value that goes into logs and traces.
func cloneID(id string) string {
	const maxLength = 128
	return strings.Clone(strings.ToValidUTF8(id[:min(len(id), maxLength)], "?"))
}

// getObserverContext returns the context for an event of req.
func (c *call) getObserverContext(req *http.Request) context.Context {
	ctx := callopts.ObserverContext(req.Context())
	if c.recorder != nil {
		if count := c.recorder.resendCount.Load(); count > 0 {
			return callopts.WithResendCount(ctx, int(count))
		}
	}
	return ctx
}
