package roundtripper

import (
	"io"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/policies"
)

// emitDelay is how long CallEnded waits when only the caller knows whether the call
// continues: http.Client closes a redirect's body before it sends the next hop.
const emitDelay = time.Second

// watchBody ends the hop with the body of resp, or now if there is none. resp may be nil.
func (r *callRecorder) watchBody(hop int, resp *http.Response) {
	// A wrapper would hide the Write of a tunnel.
	if resp == nil || resp.Body == nil || resp.Body == http.NoBody || resp.StatusCode == http.StatusSwitchingProtocols {
		r.end(hop, nil)
		return
	}
	resp.Body = &recordedBody{resp.Body, r, hop}
}

type recordedBody struct {
	source   io.ReadCloser
	recorder *callRecorder
	hop      int
}

func (b *recordedBody) Read(p []byte) (int, error) {
	b.recorder.isReading.Store(true)
	defer b.recorder.isReading.Store(false)
	n, err := b.source.Read(p)
	if err == io.EOF {
		b.recorder.end(b.hop, nil)
	} else if err != nil {
		b.recorder.end(b.hop, err)
	}
	return n, err
}

// Close stops the stopwatch first, so that a Read that it interrupts is no failure.
func (b *recordedBody) Close() error {
	if b.recorder.stop(b.hop, nil) {
		defer b.recorder.publish(b.hop)
	}
	return b.source.Close()
}

func (r *callRecorder) end(hop int, readErr error) {
	if r.stop(hop, readErr) {
		r.publish(hop)
	}
}

// stop ends the hop once, and reports whether that ends the call.
func (r *callRecorder) stop(hop int, readErr error) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if hop != r.hopCount || r.stopwatch.isStopped {
		return false
	}
	r.stopwatch.stop()
	if readErr != nil {
		r.event.Err, r.event.OutcomeUnknown = readErr, r.event.OutcomeUnknown || r.event.Status < http.StatusBadRequest
	}
	if r.isRedirect {
		r.startEmitTimer()
	}
	return !r.isRedirect
}

// onBodyEnd covers a body that is neglected, or aborted between reads, and then never read or closed. r may be nil.
func (r *callRecorder) onBodyEnd(result exchange.BodyResult) {
	if r == nil || result == exchange.Complete || r.isReading.Load() {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.hasReturned && !r.stopwatch.isStopped && !r.isEmitted {
		r.startEmitTimer()
	}
}

// startEmitTimer needs r.mu.
func (r *callRecorder) startEmitTimer() {
	r.stopEmitTimer()
	hop := r.hopCount
	r.emitTimer = time.AfterFunc(emitDelay, func() {
		if !r.isReading.Load() {
			r.publish(hop)
		}
	})
}

// stopEmitTimer needs r.mu.
func (r *callRecorder) stopEmitTimer() {
	if r.emitTimer != nil {
		r.emitTimer.Stop()
	}
}

// publish emits CallEnded once, unless a later hop has started.
func (r *callRecorder) publish(hop int) {
	r.mu.Lock()
	if hop != r.hopCount {
		r.mu.Unlock()
		return
	}
	r.stopEmitTimer()
	durations := r.stopwatch.read()
	event, observers, wasEmitted, isStopped := r.event, r.observers, r.isEmitted, r.stopwatch.isStopped
	r.isEmitted = true
	r.mu.Unlock()

	if isStopped { // a neglected body stays readable, so its report can still change
		r.sink.removeCall(r)
	}
	if wasEmitted {
		return
	}
	event.Timing, event.Attempt = durations.toTiming(), max(event.Attempts, 1)
	for _, layer := range observers {
		r.notifyObserver(layer.observer, event)
	}
}

func (r *callRecorder) notifyObserver(observer policies.Observer, event policies.CallEnded) {
	defer logPanic()
	observer(callopts.ObserverContext(r.ctx), event)
}
