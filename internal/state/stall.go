package state

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/policies"
)

const (
	// StallCount is how many calls of a scope must await headers before it can stall.
	StallCount = 256
	// untrackedCount calls are only counted, so that an origin with few calls in flight takes no lock.
	untrackedCount = 32
	// A scope has stalled after no response for the larger of these.
	minStallTime    = time.Second
	stallPeakFactor = 4
)

// StallDetector holds back new calls to a scope that has stopped responding. Its zero value is ready.
type StallDetector struct {
	pendingCount, trackedCount atomic.Int32

	mu          sync.Mutex
	scopes      map[uint64]*pendingScope // those with tracked calls, so the concurrency limit bounds it
	waiterCount int
}

type pendingScope struct {
	id          uint64
	count       int
	progressAt  clock.Instant // the last response, or the first call
	probeAt     probeSchedule
	hasTimedOut bool          // since progressAt
	wake        chan struct{} // nil while no call waits
}

// StallTicket holds the scopes in which a call is counted, widest first. It is zero for an untracked call.
type StallTicket [levelCount]*pendingScope

// StallDecision is the result of Enter. If neither Admitted nor Wake is set, too many calls are waiting.
type StallDecision struct {
	Admitted bool
	Ticket   StallTicket
	Scope    policies.Scope
	// Wake is set if the call may wait for it or for Until. It must then call StopWaiting, and Enter again.
	Wake  <-chan struct{}
	Until clock.Instant
}

// TryEnter counts a call as awaiting headers, with no lock, if few are.
func (s *StallDetector) TryEnter() bool {
	if s.pendingCount.Add(1)-s.trackedCount.Load() <= untrackedCount {
		return true
	}
	s.pendingCount.Add(-1)
	return false
}

// Enter counts a call as awaiting headers, unless one of its scopes has stalled.
// peak is the latency that a stall is measured against. If it is zero, the call is never held back.
// After waitUntil it is held back only by a scope that has had a timeout.
func (s *StallDetector) Enter(scopes Scopes, peak time.Duration, waitUntil clock.Instant, maxWaiters int) (d StallDecision) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now, found := clock.Now(), s.findScopes(scopes)
	if stalled, level := found.findStalled(now, peak); stalled != nil {
		// A call from a scope with no pending call is not known to be affected, and may probe.
		d.Scope, d.Until = scopeNames[level], clock.Never
		level = scopes.findHealthyLevel(level, func(level int) bool { return found[level] == nil })
		if level < scopes.getDepth() {
			d.Until = stalled.probeAt[level]
		}
		if !stalled.hasTimedOut {
			d.Until = min(d.Until, waitUntil)
		}
		if now < d.Until {
			if s.waiterCount < maxWaiters {
				if s.waiterCount++; stalled.wake == nil {
					stalled.wake = make(chan struct{})
				}
				d.Wake = stalled.wake
			}
			return d
		}
		if now >= stalled.probeAt[level] {
			stalled.probeAt.postpone(level, now, now.Add(graceProbeInterval))
		}
	}
	if s.scopes == nil {
		s.scopes = map[uint64]*pendingScope{}
	}
	for level := range scopes.getDepth() {
		if found[level] == nil {
			found[level] = &pendingScope{id: scopes.getID(level), progressAt: now}
			s.scopes[found[level].id] = found[level]
		}
		found[level].count++
	}
	s.trackedCount.Add(1)
	s.pendingCount.Add(1)
	return StallDecision{Admitted: true, Ticket: found}
}

func (s *StallDetector) findScopes(scopes Scopes) (found StallTicket) {
	for level := range scopes.getDepth() {
		found[level] = s.scopes[scopes.getID(level)]
	}
	return found
}

func (t *StallTicket) findStalled(now clock.Instant, peak time.Duration) (*pendingScope, int) {
	for level, scope := range t {
		if peak > 0 && scope != nil && scope.count >= StallCount-untrackedCount && now.Sub(scope.progressAt) >= max(minStallTime, stallPeakFactor*peak) {
			return scope, level
		}
	}
	return nil, 0
}

// StopWaiting ends a wait that Enter permitted.
func (s *StallDetector) StopWaiting() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiterCount--
}

// Leave ends a call's wait for headers.
func (s *StallDetector) Leave(scopes Scopes, t *StallTicket, hasResponse, isTimeout bool) {
	s.pendingCount.Add(-1)
	isTracked := t[originLevel] != nil
	if !isTracked && (!hasResponse || s.trackedCount.Load() == 0) {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !isTracked {
		found := s.findScopes(scopes)
		found.recordResult(hasResponse, isTimeout)
		return
	}
	s.trackedCount.Add(-1)
	for _, scope := range t[:scopes.getDepth()] {
		if scope.count--; scope.count == 0 {
			delete(s.scopes, scope.id)
		}
	}
	t.recordResult(hasResponse, isTimeout)
}

func (t *StallTicket) recordResult(hasResponse, isTimeout bool) {
	now := clock.Now()
	for _, scope := range t {
		if scope == nil {
			continue
		}
		if scope.hasTimedOut = !hasResponse && (scope.hasTimedOut || isTimeout); hasResponse {
			scope.progressAt = now
		}
		// Waking all waiters for each timeout would cost more than the calls do.
		if scope.wake != nil && (hasResponse || scope.count <= StallCount*3/4) {
			close(scope.wake)
			scope.wake = nil
		}
	}
}

// PendingCount returns how many calls await headers.
func (s *StallDetector) PendingCount() int { return int(s.pendingCount.Load()) }
