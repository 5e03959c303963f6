package exchange

import (
	"errors"
	"net"
	"net/http"

	"github.com/holdfast/holdfast/internal/nethttp"
)

var errConnDiscarded = errors.New("the connection was retired before the request was written")

// discardConn closes an HTTP/1.1 connection that the listener has retired. GotConn
// is the only time at which it certainly belongs to this request and has carried none of it.
func (x *Exchange) discardConn(conn net.Conn) bool {
	x.mu.Lock()
	log := x.sendLog
	isOwn := x.delegateCount == 0 && !x.hasHeaders
	x.mu.Unlock()
	log.Conn = conn
	isReplayable := x.caller.GetBody != nil || !nethttp.HasBody(x.caller) || x.upload != nil && x.upload.getState().activity == 0
	if !isOwn || log.Connected || log.IsHTTP2(x.transport) || !isReplayable || !x.isDirect() && log.MaybeProcessedCount > 0 {
		return false
	}
	x.isDiscarded.Store(true)
	_ = conn.Close() // it is unusable either way
	return true
}

// callTransport calls the transport again if net/http does not itself replace a discarded connection.
func (x *Exchange) callTransport() (*http.Response, error) {
	for req := &x.Request; ; {
		resp, err := x.transport.RoundTrip(req)
		if err == nil || !x.isDiscarded.Load() || x.terminal.Load() != nil || x.Summary().SendLog.MaybeProcessedCount > 0 {
			return resp, err
		}
		x.isDiscarded.Store(false)
		if req = new(x.Request); req.GetBody != nil && nethttp.HasBody(req) {
			if req.Body, err = req.GetBody(); err != nil {
				return nil, err
			}
		}
	}
}

// preventSend keeps a request that was aborted just before it got conn from being written, so that it stays unsent.
func (x *Exchange) preventSend(conn net.Conn) {
	if log := (nethttp.SendLog{Conn: conn}); log.IsHTTP2(x.transport) {
		(*exchangeContext)(x).cancel() // HTTP/2 checks the context before it writes
	} else {
		_ = conn.Close() // the abort would close it too
	}
}
