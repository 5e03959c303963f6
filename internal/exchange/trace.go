package exchange

import (
	"context"
	"net/http/httptrace"
	"strings"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/nethttp"
)

func (x *Exchange) getTrace() *httptrace.ClientTrace {
	if !x.hasTrace.Load() {
		x.InitTrace(nil)
	}
	return &x.trace
}

// InitTrace may be called before Send, to add hooks to those in the caller's context.
// Otherwise the trace is built only for a transport that asks for it.
func (x *Exchange) InitTrace(hooks *httptrace.ClientTrace) {
	callerHooks := httptrace.ContextClientTrace(x.caller.Context())
	x.mu.Lock()
	if t := &x.trace; !x.hasTrace.Load() {
		t.GetConn, t.GotConn, t.GotFirstResponseByte = x.onGetConn, x.onGotConn, x.onFirstByte
		if !x.ExpectsHTTP1 && nethttp.HasBody(x.caller) {
			t.WroteRequest = x.onWroteRequest
		}
		if x.timeouts.MayQueueInPool {
			x.traceDials()
		}
		if hooks != nil || callerHooks != nil {
			addHooks(t, hooks, callerHooks)
		}
		x.hasTrace.Store(true)
	}
	x.mu.Unlock()
}

func (x *Exchange) traceDials() {
	x.trace.DNSStart = func(httptrace.DNSStartInfo) { x.onDial() }
	x.trace.ConnectStart = func(_, _ string) { x.onDial() }
	x.trace.TLSHandshakeStart = x.onDial
}

// addHooks makes trace also call the hooks of others, of which any may be nil.
func addHooks(trace *httptrace.ClientTrace, others ...*httptrace.ClientTrace) {
	for _, other := range others {
		if other != nil {
			httptrace.WithClientTrace(httptrace.WithClientTrace(context.Background(), other), trace)
		}
	}
}

// Delegate adds delta to the number of inner layers that are recording the sends in place of x.
func (x *Exchange) Delegate(delta int16) {
	x.mu.Lock()
	defer x.mu.Unlock()
	if !x.wasDelegated.Load() && !x.hasDialedOwnHost {
		x.sendLog = nethttp.SendLog{} // the layer's own requests, such as for a token
	}
	x.delegateCount += delta
	x.wasDelegated.Store(true)
}

// TrackQueued adds delta to the number of inner layers that wait for a permit. That wait has
// a timeout of its own and is no phase of x, so only the deadlines of x apply until it ends.
func (x *Exchange) TrackQueued(delta int16) {
	x.mu.Lock()
	defer x.mu.Unlock()
	now := clock.Now()
	if x.isQueued() {
		x.phaseStart = now
	}
	x.queuedCount += delta
	x.wakeByLocked(x.getNextExpiry(now).at)
}

// isQueued needs x.mu.
func (x *Exchange) isQueued() bool { return x.delegateCount > 0 && x.queuedCount >= x.delegateCount }

func (x *Exchange) onGetConn(hostPort string) {
	if x.isDiscarded.Load() {
		x.isDiscarded.Store(false)
	}
	x.mu.Lock()
	if x.delegateCount == 0 {
		x.sendLog.OnGetConn(x.transport, &x.Request)
		x.hasDialedOwnHost = x.hasDialedOwnHost || strings.HasPrefix(hostPort, x.caller.URL.Host)
	}
	if !x.connecting && !x.hasHeaders {
		x.connecting, x.connectStage, x.phaseStart = true, stageUnknown, clock.Now()
		x.startPhaseLocked(x.phaseStart)
	}
	x.mu.Unlock()
}

func (x *Exchange) onDial() {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.connecting && x.connectStage != stageDialing {
		x.connectStage, x.phaseStart = stageDialing, clock.Now()
		x.startPhaseLocked(x.phaseStart)
	}
}

func (x *Exchange) onGotConn(info httptrace.GotConnInfo) {
	if info.Reused && x.listener.IsRetired(info) && x.discardConn(info.Conn) {
		return
	}
	x.mu.Lock()
	if x.hasHeaders { // a layer is reusing the context, to resume a download for example
		x.mu.Unlock()
		return
	}
	isOwn := x.delegateCount == 0
	if x.isDirect() && isOwn && x.connecting && x.terminal.Load() != nil {
		x.mu.Unlock()
		x.preventSend(info.Conn)
		return
	}
	if isOwn {
		x.sendLog.OnGotConn(x.transport, &x.Request, info)
	}
	if x.timeouts.PoolUse != nil && !x.isUsingPool && !x.isReleased {
		x.isUsingPool = true
		x.timeouts.PoolUse.Add(1)
	}
	x.connecting, x.writing, x.phaseStart = false, x.upload == nil && nethttp.HasBody(x.caller), clock.Now()
	x.startPhaseLocked(x.phaseStart)
	isResend := isOwn && x.sendLog.ResendCount > 0
	x.mu.Unlock()

	if isResend {
		if err := x.listener.OnResend(x.Summary().SendLog); err != nil {
			x.abort(err, PeerFailure)
		}
	}
}

func (x *Exchange) onWroteRequest(httptrace.WroteRequestInfo) {
	x.mu.Lock()
	x.writing = false
	x.mu.Unlock()
	x.releaseIfFinished()
}

func (x *Exchange) onFirstByte() {
	x.mu.Lock()
	x.sendLog.OnResponse()
	x.mu.Unlock()
}

func (x *Exchange) onGetBody() {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.sendLog.OnGetBody()
}
