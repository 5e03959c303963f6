package exchange

import (
	"errors"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/bodyio"
)

const (
	// connPollInterval is how often the connection is checked while the source of an upload blocks.
	connPollInterval = time.Second
	// unblockDelay is how long a Read gets to return after its connection has closed. net/http may then resend the request.
	unblockDelay = 250 * time.Millisecond
	// abandonDelay is how long an aborted transport gets to return.
	abandonDelay = 100 * time.Millisecond
)

var errConnClosed = errors.New("the connection or stream was closed while a Read of the request body was blocked")

// roundTrip calls the transport. net/http does not return while a Read of the request
// body blocks, and Close does not unblock every source. So an upload runs on a
// goroutine that can be abandoned until the source returns.
func (x *Exchange) roundTrip() (*http.Response, error) {
	if x.upload == nil {
		return x.callTransport()
	}
	type result struct {
		resp     *http.Response
		err      error
		panicked any
	}
	results, abandoned := make(chan result), make(chan struct{})
	go func() {
		var r result
		defer func() {
			r.panicked = recover()
			select {
			case results <- r:
			case <-abandoned:
				bodyio.CloseResponse(r.resp)
			}
		}()
		r.resp, r.err = x.callTransport()
	}()

	ticker := time.NewTicker(connPollInterval)
	defer ticker.Stop()
	var disconnectedRead activity // that was blocked on a closed connection at the last tick
	for aborted := (*exchangeContext)(x).Done(); ; {
		select {
		case r := <-results:
			if r.panicked != nil {
				panic(r.panicked)
			}
			return r.resp, r.err
		case <-aborted:
			aborted = nil
			ticker.Reset(abandonDelay)
		case <-ticker.C:
			x.mu.Lock()
			log, isDelegated := x.sendLog, x.delegateCount > 0
			x.mu.Unlock()
			upload := x.upload.getState()
			isBlocked := upload.activity.isReading() && !isDelegated // an inner exchange has the same check
			isDisconnected := func() bool { return log.Connected && (upload.closed || log.IsConnClosed()) }
			mayContinue := x.MayWrapRetries && !x.isDirect()
			switch {
			case aborted == nil && !isBlocked:
			case aborted == nil:
				close(abandoned)
				x.mu.Lock()
				x.sendLog.Connected = true // an untraced transport may be the reader
				x.mu.Unlock()
				return nil, errExchangeEnded
			case !isBlocked || mayContinue || !isDisconnected():
				ticker.Reset(connPollInterval)
			case upload.activity != disconnectedRead:
				disconnectedRead = upload.activity
				ticker.Reset(unblockDelay)
			default:
				x.abort(errConnClosed, PeerFailure)
			}
		}
	}
}

// isDirect reports whether the transport is net/http's own, with no layer between.
func (x *Exchange) isDirect() bool {
	_, ok := x.transport.(*http.Transport)
	return ok
}
