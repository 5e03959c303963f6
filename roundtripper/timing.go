package roundtripper

import (
	"net/http"
	"net/http/httptrace"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/policies"
)

// Timing divides the duration of a call into Queue, Backoff, Connect, Upload, Server and Body.
type Timing = policies.Timing

// phase is what a call is doing. A call is in exactly one, so their durations sum to its own.
type phase uint8

const (
	phaseLayers phase = iota // reported as Queue, but a wait in it is a backoff
	phaseQueue
	phaseBackoff
	phaseConnect
	phaseUpload
	phaseServer
	phaseBody
	phaseCount
)

type phaseDurations [phaseCount]time.Duration

func (d *phaseDurations) add(other phaseDurations) {
	for p, duration := range other {
		d[p] += duration
	}
}

func (d *phaseDurations) toTiming() Timing {
	return Timing{
		Queue: d[phaseLayers] + d[phaseQueue], Backoff: d[phaseBackoff], Connect: d[phaseConnect],
		Upload: d[phaseUpload], Server: d[phaseServer], Body: d[phaseBody],
	}
}

// stopwatch accumulates the time in each phase.
type stopwatch struct {
	durations phaseDurations
	phase     phase
	enteredAt clock.Instant
	isStopped bool
}

func (s *stopwatch) enter(next phase) {
	now := clock.Now()
	s.durations[s.phase] += now.Sub(s.enteredAt)
	s.phase, s.enteredAt = next, now
}

func (s *stopwatch) stop() {
	s.enter(s.phase)
	s.isStopped = true
}

func (s *stopwatch) read() phaseDurations {
	if !s.isStopped {
		s.enter(s.phase)
	}
	return s.durations
}

// enterPhase does nothing for a nil r, and is small enough to be inlined.
func (r *callRecorder) enterPhase(next phase) {
	if r != nil {
		r.enterPhaseIf(next, func(phase) bool { return true })
	}
}

// enterBackoff attributes a wait, unless admission has.
func (r *callRecorder) enterBackoff() {
	if r != nil {
		r.enterPhaseIf(phaseBackoff, func(current phase) bool { return current != phaseQueue })
	}
}

func (r *callRecorder) enterPhaseIf(next phase, canLeave func(current phase) bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.hasReturned && canLeave(r.stopwatch.phase) {
		r.stopwatch.enter(next)
	}
}

// startSend returns the hooks that time a send through t, or nil if the layers under t time it.
func (r *callRecorder) startSend(t *transportAdapter, req *http.Request) *httptrace.ClientTrace {
	if r == nil || t.inner != nil {
		return nil
	}
	r.enterPhase(phaseServer)
	connectedPhase := phaseServer
	if nethttp.HasBody(req) {
		connectedPhase = phaseUpload
	}
	return &httptrace.ClientTrace{
		GetConn: func(string) { r.enterPhase(phaseConnect) },
		GotConn: func(httptrace.GotConnInfo) { r.enterPhase(connectedPhase) },
		WroteRequest: func(httptrace.WroteRequestInfo) { // can follow the response
			r.enterPhaseIf(phaseServer, func(current phase) bool { return current == phaseUpload })
		},
	}
}

func (r *callRecorder) endSend(resp *http.Response) {
	if r != nil && resp != nil {
		r.enterPhase(phaseBody)
	}
}
