// Package exchange follows one request from its connection to the end of both
// bodies. One object, one timer and one cancelable context serve every phase.
package exchange

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"sync"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/internal/sentinel"
)

// Listener follows an exchange. Its methods may be called on a timer's goroutine.
type Listener interface {
	// TimeoutError converts an expired timeout to the error that the caller receives.
	TimeoutError(phase Phase, hasHeaders bool) error
	// OnResend is called when the transport resends the request by itself. An error aborts the exchange.
	OnResend(log nethttp.SendLog) error
	// IsRetired reports a reused connection that must carry no further request.
	IsRetired(info httptrace.GotConnInfo) bool
	// IsQueuedInPool reports whether a request that shows no dial is waiting for a free connection.
	IsQueuedInPool() bool
	// OnTruncated is called when the peer breaks the response body.
	OnTruncated(err error)
	// OnBodyEnd is called at least once after a response. Only the first result counts.
	OnBodyEnd(result BodyResult)
	// IsComplete is the function of that name, for the response that an inner layer returned.
	IsComplete() bool
	// Value adds values to the context of Request; nil means none.
	Value(key any) any
}

// NopListener has the optional methods of Listener, for one that only converts timeouts. It is meant to be embedded.
type NopListener struct{}

func (NopListener) OnResend(nethttp.SendLog) error       { return nil }   //nolint:revive // see Listener
func (NopListener) IsRetired(httptrace.GotConnInfo) bool { return false } //nolint:revive // see Listener
func (NopListener) IsQueuedInPool() bool                 { return false } //nolint:revive // see Listener
func (NopListener) OnTruncated(error)                    {}               //nolint:revive // see Listener
func (NopListener) OnBodyEnd(BodyResult)                 {}               //nolint:revive // see Listener
func (NopListener) IsComplete() bool                     { return false } //nolint:revive // see Listener
func (NopListener) Value(any) any                        { return nil }   //nolint:revive // see Listener

// Exchange is one request and its response. Embedded in its Listener, it costs no allocation of its own.
// Its size is a large part of the cost of a call, so the small fields are kept together.
type Exchange struct {
	// Request is the copy that is sent. Its fields may be changed between Init and Send.
	Request http.Request

	caller    *http.Request // nil for a reader without a request
	transport http.RoundTripper
	listener  Listener
	timeouts  Timeouts
	upload    *upload // nil when the request body cannot stall
	trace     httptrace.ClientTrace

	terminal  atomic.Pointer[terminalState] // written under mu
	activity  atomic.Int64                  // of the response body
	meter     rateMeter                     // of the response body
	readClock readClock

	mu                    sync.Mutex
	source                io.ReadCloser // the response body
	done                  chan struct{} // made only for a transport that asks for it
	cancelFirstChild      func()
	laterChildren         childSet
	timer                 *time.Timer // nil while timeouts.SharedTimer replaces it
	wakeAt                clock.Instant
	stopWatching          func() bool
	sendLog               nethttp.SendLog
	phaseStart, headersAt clock.Instant
	delegateCount         int16
	queuedCount           int16 // of the delegates
	connecting            bool
	connectStage          connectStage
	isUsingPool           bool // and counted in timeouts.PoolUse
	hasDialedOwnHost      bool // or asked the pool for it
	writing               bool // between GotConn and WroteRequest, for a request with a body
	hasHeaders            bool
	chunked               bool // or may be
	isMultiplexed         bool
	isReleased            bool // from its timer and its watch
	// ExpectsHTTP1, if set before Send, saves a hook that only HTTP/2 needs.
	ExpectsHTTP1 bool
	// MayWrapRetries, if set before Send, declares that the transport may continue after a send has failed.
	MayWrapRetries bool

	runReadCount            uint8 // since readClock.runStart; only the reader uses it
	subscriberIndex         int32 // in timeouts.SharedTimer, from 1, which guards it
	hasTrace, hasDone       atomic.Bool
	isCanceled              atomic.Bool
	timerStopped            atomic.Bool // until the next Read
	sourceClosed, isClosing atomic.Bool
	isDiscarded             atomic.Bool // the latest connection
	isStream                atomic.Bool // the current body has no declared length
	wasDelegated            atomic.Bool
}

// Init prepares x for one Send or one WatchReader. req may be nil for the latter.
func (x *Exchange) Init(req *http.Request, timeouts *Timeouts, listener Listener) {
	x.timeouts = *timeouts
	x.caller, x.listener = req, listener
	if req != nil {
		x.Request = *req.WithContext((*exchangeContext)(x))
	}
}

// Caller returns the request that Init was given.
func (x *Exchange) Caller() *http.Request { return x.caller }

// Send sends Request within timeouts that start at now. The request body is closed on every path.
func (x *Exchange) Send(transport http.RoundTripper, now clock.Instant) (*http.Response, error) {
	x.transport, x.phaseStart = transport, now
	x.wrapRequestBody()
	x.startTimer(now)

	returned := false
	defer func() {
		if !returned {
			x.abort(errTransportPanicked, Ignored)
			bodyio.CloseRequest(&x.Request)
		}
	}()
	resp, err := x.roundTrip()
	returned = true

	if err == nil && resp == nil {
		err = sentinel.ErrNoResponse
	}
	if err != nil {
		return nil, x.handleError(err)
	}
	return x.handleResponse(resp)
}

var errTransportPanicked = errors.New("the transport panicked")

// handleError returns the real cause: HTTP/2 reports every abort as context.Canceled.
func (x *Exchange) handleError(err error) error {
	x.abortIfDone()
	if sourceErr := x.upload.getState().sourceErr; sourceErr != nil && !x.wasDelegated.Load() {
		x.abort(fmt.Errorf("reading the request body: %w", sourceErr), Ignored)
	}
	x.abort(err, PeerFailure)
	x.mu.Lock()
	defer x.mu.Unlock()
	x.headersAt = clock.Now()
	return x.terminal.Load().err
}

func (x *Exchange) handleResponse(resp *http.Response) (*http.Response, error) {
	now := clock.Now()
	isComplete := !mayBlock(resp) || bodyio.IsBuffered(resp.Body)

	x.mu.Lock()
	aborted := x.terminal.Load()
	x.hasHeaders, x.connecting, x.headersAt = aborted == nil, false, now
	if isStream := resp.ContentLength < 0; x.hasHeaders && x.isStream.Load() != isStream {
		x.isStream.Store(isStream)
	}
	x.writing = x.writing && resp.ProtoMajor == 2 // an HTTP/1.1 write survives the cancellation
	x.activity.Store(-int64(now))
	if aborted == nil && !isComplete {
		x.source, x.chunked, x.isMultiplexed = resp.Body, len(resp.TransferEncoding) > 0, resp.ProtoMajor == 2
	}
	x.startPhaseLocked(now)
	x.mu.Unlock()

	switch {
	case aborted != nil && !IsComplete(resp) && !x.listener.IsComplete():
		bodyio.CloseResponse(resp)
		return nil, aborted.err
	case resp.StatusCode == http.StatusSwitchingProtocols:
		x.finishUpgrade()
	case isComplete || aborted != nil:
		x.finish()
	default:
		x.attachBody(resp)
	}
	return resp, nil
}

// IsComplete reports a response that needs nothing more from the peer, and so outranks an abort that
// it raced with. An empty 2xx is not one: a handler sends that once its client has disconnected.
func IsComplete(resp *http.Response) bool {
	return bodyio.IsBuffered(resp.Body) || !mayBlock(resp) && resp.StatusCode >= http.StatusMultipleChoices
}

// Summary describes an exchange whose Send has returned.
type Summary struct {
	SendLog nethttp.SendLog
	// Latency runs from the end of the upload to the headers or the error.
	Latency time.Duration
	// SentAt is when the last send got its connection.
	SentAt clock.Instant
	// IsLocal is whether it failed through no fault of the peer.
	IsLocal bool
	// IsDialing is whether it ended during a dial. Dials are traced only under Timeouts.MayQueueInPool.
	IsDialing bool
}

// Summary describes x after Send has returned.
func (x *Exchange) Summary() (s Summary) {
	x.mu.Lock()
	terminal, waitStart := x.terminal.Load(), x.phaseStart
	if x.upload != nil {
		waitStart = max(waitStart, x.upload.getState().activity.since())
	}
	s.SendLog, s.Latency, s.SentAt, s.IsLocal = x.sendLog, max(x.headersAt.Sub(waitStart), 0), x.phaseStart, terminal != nil && terminal.result == Ignored
	s.IsDialing = x.connecting && x.connectStage == stageDialing
	x.mu.Unlock()
	return s
}

// Transport returns the one that Send was given.
func (x *Exchange) Transport() http.RoundTripper { return x.transport }

// Timeouts returns those that apply to the current body.
func (x *Exchange) Timeouts() Timeouts {
	timeouts := x.timeouts
	timeouts.Idle, timeouts.MinRate = timeouts.getIdle(x.isStream.Load())
	return timeouts
}
