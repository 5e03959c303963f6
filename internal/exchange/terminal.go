package exchange

import (
	"context"
	"errors"
	"io"
	"net/http"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/nethttp"
)

// BodyResult is what the end of a response body shows about the peer.
type BodyResult uint8

// The results.
const (
	// Ignored is a cancellation or a local fault.
	Ignored BodyResult = iota
	// Unread is a body that the caller has neither read nor closed for the idle timeout. It stays readable.
	Unread
	// Complete is EOF or Close.
	Complete
	// PeerFailure is a truncation or a stall.
	PeerFailure
)

type terminalState struct {
	err    error // of every further Read
	result BodyResult
	cause  error // with which the context is canceled
}

var (
	stateEOF    = &terminalState{err: io.EOF, result: Complete}
	stateClosed = &terminalState{err: http.ErrBodyReadAfterClose, result: Complete}
)

// setTerminalState has an effect once.
func (x *Exchange) setTerminalState(state *terminalState) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.terminal.CompareAndSwap(nil, state)
}

// abort ends the exchange with err, and unblocks whatever waits on it.
func (x *Exchange) abort(err error, result BodyResult) {
	cause := err
	if errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, context.Canceled) {
		cause = &nethttp.TimeoutCause{Err: err} // a derived context would report it as a cancellation
	}
	x.setTerminalState(&terminalState{err, result, cause})
	x.interrupt()
}

// expire is abort for a timeout, which was computed with or without the headers. It fails if its phase has ended meanwhile.
func (x *Exchange) expire(phase Phase, hasHeaders bool, result BodyResult) bool {
	if x.terminal.Load() != nil { // only the upload was left
		x.interrupt()
		return true
	}
	err := x.listener.TimeoutError(phase, hasHeaders)
	x.mu.Lock()
	isCurrent := (hasHeaders || !x.hasHeaders) && (phase != Connect || x.connecting)
	hasExpired := isCurrent && x.terminal.CompareAndSwap(nil, &terminalState{err, result, &nethttp.TimeoutCause{Err: err}})
	x.mu.Unlock()
	if hasExpired {
		x.interrupt()
	}
	return isCurrent
}

// abortIfDone aborts if a deadline has passed or the caller has canceled, and reports whether it did.
// The deadline comes first, because an outer exchange cancels this one at the same instant.
func (x *Exchange) abortIfDone() bool {
	err := x.getCancellationError()
	x.mu.Lock()
	hasHeaders, next := x.hasHeaders, expiry{at: clock.Never}
	x.considerDeadlines(&next, x.delegateCount == 0 || err != nil)
	x.mu.Unlock()
	if next.at != clock.Never && next.at <= clock.Now() {
		// If the headers have arrived meanwhile, only Total still applies.
		return x.expire(next.phase, hasHeaders, x.attributeFault(context.DeadlineExceeded, hasHeaders)) || x.abortIfDone()
	}
	if err != nil {
		x.abort(err, x.attributeFault(err, hasHeaders))
	}
	return err != nil
}

func (x *Exchange) getCancellationError() error {
	if x.caller == nil {
		return nil
	}
	return nethttp.CancellationError(x.caller)
}

// attributeFault counts a deadline against the peer only if it passed during a wait for the headers, or for a body
// of declared length that has been silent for most of its time. A healthy stream often ends at its caller's deadline.
func (x *Exchange) attributeFault(cause error, hasHeaders bool) BodyResult {
	download := activity(x.activity.Load())
	isWaiting := !hasHeaders || download.isReading() && !x.isStream.Load() && clock.Now().Sub(download.since()) > download.since().Sub(x.headersAt)
	if isWaiting && !x.upload.getState().activity.isReading() && errors.Is(cause, context.DeadlineExceeded) {
		return PeerFailure
	}
	return Ignored
}

// interrupt stops both directions. The terminal state is set, so source no longer changes.
func (x *Exchange) interrupt() {
	x.release()
	_ = x.closeSource() // the terminal error says more
	x.listener.OnBodyEnd(x.terminal.Load().result)
}

// finish records the clean end of the response. An upload that is still in progress continues, with its timeouts.
func (x *Exchange) finish() {
	x.mu.Lock()
	x.terminal.CompareAndSwap(nil, stateEOF)
	x.unlockAndReleaseIfFinished()
	x.listener.OnBodyEnd(x.terminal.Load().result)
}

func (x *Exchange) releaseIfFinished() {
	x.mu.Lock()
	x.unlockAndReleaseIfFinished()
}

func (x *Exchange) unlockAndReleaseIfFinished() {
	if x.terminal.Load() != nil && !x.writing && (x.upload == nil || x.upload.getState().closed) {
		x.unlockAndRelease()
	} else {
		x.mu.Unlock()
	}
}

// release frees the timer, the context and the request body, once the terminal state is set.
func (x *Exchange) release() {
	x.mu.Lock()
	x.unlockAndRelease()
}

func (x *Exchange) unlockAndRelease() {
	x.stopTimerLocked()
	(*exchangeContext)(x).unlockAndCancel()
	if x.upload != nil {
		x.upload.stop()
	}
}

// finishUpgrade is finish for a tunnel, whose context must stay alive.
func (x *Exchange) finishUpgrade() {
	x.mu.Lock()
	x.terminal.CompareAndSwap(nil, stateEOF)
	x.stopTimerLocked()
	x.mu.Unlock()
	x.listener.OnBodyEnd(Complete)
}
