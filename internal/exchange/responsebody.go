package exchange

import (
	"io"
	"net/http"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/clock"
)

// responseBody enforces the timeouts and ends exactly once. Close may be called during a Read.
type responseBody Exchange

// WatchReader applies the timeouts to source alone, in place of Send.
func (x *Exchange) WatchReader(source io.ReadCloser) io.ReadCloser {
	now := clock.Now()
	x.source, x.hasHeaders, x.headersAt, x.chunked = source, true, now, x.timeouts.Idle > 0
	x.activity.Store(-int64(now))
	x.startTimer(now)
	return (*responseBody)(x)
}

// WatchResponse follows the body of a response that x did not send, in place of Send.
func (x *Exchange) WatchResponse(resp *http.Response) {
	if !mayBlock(resp) || bodyio.IsBuffered(resp.Body) || x.isDeclaredEmpty(resp) {
		x.listener.OnBodyEnd(Complete)
		return
	}
	x.isStream.Store(resp.ContentLength < 0)
	resp.Body = x.WatchReader(resp.Body)
}

func (x *Exchange) attachBody(resp *http.Response) {
	if x.isDeclaredEmpty(resp) {
		x.listener.OnBodyEnd(Complete)
	}
	resp.Body = (*responseBody)(x)
}

// mayBlock is false for no body, and for a tunnel, whose Write a wrapper would hide.
func mayBlock(resp *http.Response) bool {
	return resp.Body != nil && resp.Body != http.NoBody && resp.StatusCode != http.StatusSwitchingProtocols
}

// isDeclaredEmpty reports a response without content, whose body may still bring trailers.
// A zero ContentLength alone is also what a hand-built response has.
func (x *Exchange) isDeclaredEmpty(resp *http.Response) bool {
	return resp.StatusCode == http.StatusNoContent || resp.StatusCode == http.StatusNotModified ||
		x.caller.Method == http.MethodHead || resp.ContentLength == 0 && resp.ProtoMajor >= 2
}

func (b *responseBody) Read(p []byte) (int, error) {
	x := (*Exchange)(b)
	if terminal := x.terminal.Load(); terminal != nil {
		return 0, terminal.err
	}
	// Within a chunk, net/http's Read blocks until p is full, so a steady peer would seem stalled.
	const maxChunkedRead = 32 << 10
	if x.chunked {
		p = p[:min(len(p), maxChunkedRead)]
	}
	start := x.readClock.now()
	x.activity.Store(int64(start))
	if x.timerStopped.Load() && x.timerStopped.Swap(false) {
		x.wakeBy(start.After(x.timeouts.getWindow()))
	}
	n, err := x.source.Read(p)
	end := start
	switch {
	case err != nil:
		err = x.handleReadError(err)
	case x.readClock.cached.Load() == int64(start):
		x.meter.byteCount += int64(n)
	default:
		end = x.readClock.now()
		if x.countRead(end); x.timeouts.MinRate > 0 && x.meter.isTooSlow(n, end.Sub(start), x) {
			x.expire(MinRate, true, PeerFailure)
			err = x.terminal.Load().err
		}
	}
	x.activity.Store(-int64(end))
	return n, err
}

func (x *Exchange) handleReadError(err error) error {
	// A canceled HTTP/1.1 body can end in a clean EOF, so cancellation is checked first.
	switch {
	case err == io.EOF && x.getCancellationError() == nil: //nolint:errorlint // only EOF itself is a clean end
		x.finish()
	case x.abortIfDone():
	case x.upload.getState().sourceErr != nil:
		x.abort(err, Ignored)
	default:
		if x.terminal.Load() == nil {
			x.listener.OnTruncated(err)
		}
		x.abort(err, PeerFailure)
	}
	return x.terminal.Load().err
}

// Close returns once the listener has been notified.
func (b *responseBody) Close() error {
	x := (*Exchange)(b)
	if x.terminal.Load() == stateEOF && x.upload == nil && x.isCanceled.Load() {
		return x.closeSource() // the Read that ended it has released everything
	}
	if x.terminal.Load() == nil {
		// An outer layer closes the body after a timeout or a cancellation, which is then no success.
		if activity(x.activity.Load()).isReading() || x.getCancellationError() != nil {
			x.abortIfDone()
		}
		x.setTerminalState(stateClosed)
	}
	// HTTP/2's Close waits for the upload. Otherwise the cancellation comes last, since it would discard an HTTP/1.1 connection.
	if upload := x.upload.getState(); !upload.finished && (!upload.closed || upload.activity.isReading()) {
		x.release()
	}
	err := x.closeSource()
	x.interrupt()
	return err
}
