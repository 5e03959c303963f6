package roundtripper

import (
	"hash/maphash"
	"net"
	"net/http"
	"net/http/httptrace"
	"reflect"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/state"
	"github.com/holdfast/holdfast/policies"
)

// getConnectionID identifies conn without retaining it. The ID is zero if conn has no identity.
func getConnectionID(conn net.Conn) uint64 {
	if conn == nil || !reflect.ValueOf(conn).Comparable() {
		return 0
	}
	return maphash.Comparable(hashSeed, conn)
}

// getConnection returns the ID of the connection of the last send, or zero, and when the send got it.
func (a *attempt) getConnection() (uint64, clock.Instant) {
	if summary := a.exchange.Summary(); summary.SendLog.Connected {
		return getConnectionID(summary.SendLog.Conn), summary.SentAt
	}
	return 0, 0
}

// recordConnection attributes the outcome of a send to its connection.
func (s *endpointState) recordConnection(o *outcome) {
	isFailure := o.resp == nil || o.resp.StatusCode >= http.StatusInternalServerError
	if !isFailure && !s.connections.IsTracking() || isFailure && o.classify(nil) != policies.Transient {
		return
	}
	a, summary := o.attempt, o.attempt.exchange.Summary()
	use := state.ConnectionUse{IsFirst: !summary.SendLog.IsReused, IsLast: a.exchange.Caller().Close, IsExclusive: o.resp != nil && o.resp.ProtoMajor == 1}
	switch use.ID, use.SentAt = a.getConnection(); {
	case o.resp == nil && (o.err.Timeout() || !summary.SendLog.IsHTTP2(a.exchange.Transport())):
		if o.delivery != notSent {
			a.markConnectionDead(0, o.err.Timeout())
		}
	case use.ID == 0:
	case !isFailure:
		s.connections.RecordSuccess(use)
	case s.connections.RecordFailure(use) && !use.IsExclusive:
		s.closesNextConnection.Store(true)
	}
}

// markConnectionDead follows a timeout or a lost connection. It attributes that to the connection only if the
// origin responded to no other call meanwhile, since retiring a busy connection makes every caller dial.
func (a *attempt) markConnectionDead(ownResponseCount uint32, isTimeout bool) {
	summary := a.exchange.Summary()
	e := a.basics.endpoint
	if e == nil || a.countResponses() > ownResponseCount {
		return
	}
	if summary.SendLog.IsReused && ownResponseCount == 0 {
		e.Value.connections.MarkStale(summary.SentAt) // a NAT that dropped it has dropped the idle ones too
	}
	if isTimeout {
		e.Value.closesNextConnection.Store(true) // HTTP/2 would keep it in the pool
	}
}

// countResponses returns how many responses the origin has sent since the last send of a began.
func (a *attempt) countResponses() uint32 {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.basics.endpoint == nil {
		return 0
	}
	return a.basics.endpoint.Value.responseCount.Load() - a.resends.responseCount
}

// IsRetired implements exchange.Listener.
func (a *attempt) IsRetired(info httptrace.GotConnInfo) bool {
	if a.basics.endpoint == nil {
		return false
	}
	connections := &a.basics.endpoint.Value.connections
	return connections.IsTracking() && connections.TakeRetired(getConnectionID(info.Conn)) || info.WasIdle && connections.IsStale(info.IdleTime)
}

// withConnectionClose returns req as the last on its connection. That is the
// only way to retire an HTTP/2 connection while its other streams finish.
func withConnectionClose(req *http.Request) *http.Request {
	if req.Close || req.Header.Get("Upgrade") != "" {
		return req
	}
	out := *req
	out.Close = true
	return &out
}
