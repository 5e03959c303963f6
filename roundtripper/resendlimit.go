package roundtripper

import (
	"fmt"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/nethttp"
)

const (
	// maxConsecutiveSends caps the sends that the transport makes by itself, with no backoff, while the origin responds to no call.
	maxConsecutiveSends = 3
	// maxSends caps them in every case. A server that retires each connection after a few requests rejects a burst many times.
	maxSends = 1000
)

// resendLimiter counts the transport's own resends within one attempt.
type resendLimiter struct {
	responseCount    uint32 // the origin's, at the start or at the last resend
	consecutiveCount int32
}

// resendLimitError ends an attempt in the GotConn hook of a resend.
type resendLimitError struct {
	sendCount int32
	prevented bool // that resend was certainly not written
}

func (e *resendLimitError) Error() string {
	return fmt.Sprintf("the server rejected or dropped the request %d times without a response", e.sendCount)
}

// OnResend implements exchange.Listener.
func (a *attempt) OnResend(log nethttp.SendLog) error {
	isHTTP2, isUnprocessed := log.IsHTTP2(a.exchange.Transport()), log.MaybeProcessedCount == 0
	a.mu.Lock()
	if e := a.basics.endpoint; e != nil && e.Value.responseCount.Load() != a.resends.responseCount {
		a.resends = resendLimiter{responseCount: e.Value.responseCount.Load()}
	} else if e != nil && !isHTTP2 {
		e.Value.connections.MarkStale(clock.Now())
	}
	a.resends.consecutiveCount++
	// Aborting the HTTP/1.1 resend of an unprocessed request would make the outcome unknown, and each one uses up a stale connection.
	isAllowed := a.resends.consecutiveCount < maxConsecutiveSends || isUnprocessed && !isHTTP2
	a.mu.Unlock()
	if isAllowed && log.ResendCount < maxSends {
		return nil
	}
	if !isHTTP2 && a.basics.endpoint == nil {
		closeIdle(a.exchange.Transport()) // no state tracks the rest of the pool, which is probably stale too
	}
	return &resendLimitError{log.ResendCount, isHTTP2}
}
