package roundtripper

import (
	"cmp"
	"context"
	"log/slog"
	"net/http"
	"runtime/debug"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/policies"
)

// Observe returns a layer that sends the events of the layers under it to observer. An outer observer
// receives every event that an inner one does. A panic in observer reaches the caller, except
// for CallEnded and the events of a response body, which may occur on another goroutine: that is logged.
func Observe(observer policies.Observer) Layer {
	if observer == nil {
		panic("holdfast: Observe needs an observer")
	}
	return newLayer(func(next sender) sender { return &observeLayer{observer: observer, next: next} })
}

type observeLayer struct {
	observer       policies.Observer
	next           sender
	skipsCallEnded bool
}

func (l *observeLayer) send(c call, req *http.Request) outcome {
	if !l.skipsCallEnded {
		if c.recorder == nil { // the call entered above a layer that hides this one
			return c.sendRecorded(l, req, nil, nil)
		}
		c.recorder.addObservers(l)
	}
	outer := c.observer
	if c.observer = l.observer; outer != nil {
		c.observer = func(ctx context.Context, event policies.Event) {
			outer(ctx, event)
			l.observer(ctx, event)
		}
	}
	return l.next.send(c, req)
}

// SkipCallEnded implements callopts.CallEndedSkipper.
func (s *senderAdapter) SkipCallEnded() {
	if layer, ok := s.sender.(*observeLayer); ok {
		layer.skipsCallEnded, s.observers = true, findObservers(s.next)
	}
}

// findObservers returns the Observe layers that are known to be at or under rt, outermost first.
func findObservers(rt http.RoundTripper) []*observeLayer {
	if s := findSender(rt); s != nil {
		return s.observers
	}
	return nil
}

// emit is generic so that event is allocated only if there is an observer.
func emit[E policies.Event](c *call, req *http.Request, event E) {
	if c.observer != nil {
		c.observer(c.getObserverContext(req), event)
	}
}

func (c *call) describeCall(req *http.Request) policies.Call {
	if c.observer == nil {
		return policies.Call{}
	}
	return policies.Call{Method: cmp.Or(req.Method, http.MethodGet), Origin: c.getOriginName(req), Attempt: max(c.attemptNumber, 1), Endpoint: getEndpointNumber(c.backend)}
}

// logPanic must be deferred directly, where an observer may run on a goroutine that no caller can recover.
func logPanic() {
	if value := recover(); value != nil {
		slog.Error("holdfast: an observer panicked", "panic", value, "stack", string(debug.Stack()))
	}
}

// sendAttempt is next.send between the events of an attempt.
func (c *call) sendAttempt(next sender, req *http.Request) outcome {
	if c.observer == nil {
		return next.send(*c, req)
	}
	defer closeOnPanic(req, nil)
	if c.recorder != nil {
		c.recorder.resendCount.Store(c.history.attemptCount)
	}
	emit(c, req, policies.AttemptStarted{Call: c.describeCall(req)})
	start := clock.Now()
	o := next.send(*c, req)
	defer closeOnPanic(nil, o.resp)
	ended := policies.AttemptEnded{Call: c.describeCall(req), Err: o.getError(), Duration: clock.Now().Sub(start)}
	if o.resp != nil {
		ended.Status = o.resp.StatusCode
	}
	emit(c, req, ended)
	return o
}

// reportTimeout reports cause if it is a timeout of holdfast's, and not the caller's context.
func (c *call) reportTimeout(req *http.Request, cause error) {
	limit, ok := cause.(*policies.LimitError) //nolint:errorlint // a wrapped one has been reported already
	if !ok || !(&policies.Error{Err: limit}).Timeout() {
		return
	}
	if c.endpoint != nil {
		c.endpoint.Value.timeoutCount.Add(1)
	}
	emit(c, req, policies.TimedOut{Call: c.describeCall(req), Limit: limit})
}
