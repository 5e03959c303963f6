package state

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

const (
	// A pause takes this many throttled among recentAttempts, so an isolated 429 starts none.
	rejectionsToPause = 5
	recentAttempts    = 20

	// During a bypass it takes nearly all.
	rejectionsDuringBypass = 45
	attemptsDuringBypass   = 50

	maxRejections = 64
)

// Why a call was not admitted by a Throttle.
var (
	ErrWaitTooLong = errors.New("the pause outlasts the wait")
	ErrQueueFull   = errors.New("too many calls are waiting")
)

// Throttle pauses all calls when many were throttled with a wait, and then admits them at a limited
// rate, newest first: under lasting overload only the newest can meet their deadlines.
// Its zero value admits everything.
type Throttle struct {
	attempts atomic.Uint64
	isPacing atomic.Bool // from a pause until the interval is negligible

	mu          sync.Mutex
	pausedAfter uint64      // the last attempt before the last pause
	rejections  []rejection // since then, in the order sent
	pacer       pacer
	detector    rateIndependenceDetector
	queue       waitQueue[Admission]
}

type rejection struct {
	attempt uint64
	wait    time.Duration
}

// Admission is an admitted attempt.
type Admission struct {
	attempt uint64
	Waited  bool
}

// AttemptCounter numbers attempts that have no Throttle yet, so that the one made for the
// first of them to be throttled knows how far apart they were sent.
type AttemptCounter struct{ attempts atomic.Uint64 }

// Next numbers an attempt.
func (t *AttemptCounter) Next() Admission { return Admission{attempt: t.attempts.Add(1)} }

// TransferTo makes a new Throttle continue the numbering.
func (t *AttemptCounter) TransferTo(p *Throttle) { p.attempts.Store(t.attempts.Load()) }

// TryAdmit admits an attempt, with no lock and no wait, unless pacing is active.
func (p *Throttle) TryAdmit() (Admission, bool) {
	if p.isPacing.Load() {
		return Admission{}, false
	}
	return Admission{attempt: p.attempts.Add(1)}, true
}

// Enter waits for admission until ctx ends or latest passes.
func (p *Throttle) Enter(ctx context.Context, latest clock.Instant) (Admission, error) {
	p.mu.Lock()
	now := clock.Now()
	switch {
	case p.getAdmissionTime(now) <= now:
		defer p.mu.Unlock()
		return p.admit(now), nil
	case p.pacer.nextAt > latest:
		p.mu.Unlock()
		return Admission{}, ErrWaitTooLong
	case p.queue.len() >= MaxWaiters:
		p.mu.Unlock()
		return Admission{}, ErrQueueFull
	}
	w := p.queue.add(p, now, true)
	p.mu.Unlock()

	timeout := time.NewTimer(latest.Sub(now))
	defer timeout.Stop()
	err := ErrWaitTooLong
	select {
	case <-w.Admitted:
		return w.ticket, nil
	case <-ctx.Done():
		err = ctx.Err()
	case <-timeout.C:
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if admission, isAdmitted := p.queue.remove(p, w); isAdmitted {
		return admission, nil
	}
	return Admission{}, err
}

// RecordRejection records an attempt that was throttled with a wait. It returns the pause
// that this started, if any, and whether pacing is active.
func (p *Throttle) RecordRejection(admission Admission, wait time.Duration) (started *time.Duration, isPacing bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := clock.Now()
	if p.isPacing.Load() {
		p.detector.recordRejection(admission.attempt, p.pacer.interval, now)
	}
	if admission.attempt <= p.pausedAfter { // the last pause accounts for it
		return nil, p.isPacing.Load()
	}
	switch shortest, isFrequent := p.countRejection(rejection{admission.attempt, wait}, now); {
	case isFrequent && p.isPacing.Load() && p.detector.recordPause(p.rejections, p.pausedAfter, now):
		p.pausedAfter, p.rejections = p.attempts.Load(), nil
	case isFrequent:
		p.pausedAfter, p.rejections = p.attempts.Load(), nil
		if !p.isPacing.Swap(true) || p.detector.isBypassing(now) {
			p.detector.reset(p.pausedAfter, now)
		}
		p.pacer.pauseUntil(now.Add(shortest))
		started = &shortest
	case p.isPacing.Load() && !p.detector.isBypassing(now):
		p.pacer.decreaseRate(now)
	}
	p.queue.admitDue(p, now)
	return started, p.isPacing.Load()
}

// countRejection uses the order sent. Rejections arrive sooner than successes, so in
// the order received a few 429s in a large batch would seem to be all of it.
func (p *Throttle) countRejection(t rejection, now clock.Instant) (shortest time.Duration, isFrequent bool) {
	at, _ := slices.BinarySearchFunc(p.rejections, t, func(a, b rejection) int { return cmp.Compare(a.attempt, b.attempt) })
	p.rejections = slices.Insert(p.rejections, at, t)
	requiredCount, windowSize := rejectionsToPause, uint64(recentAttempts)
	switch {
	case p.detector.isBypassing(now):
		requiredCount, windowSize = rejectionsDuringBypass, attemptsDuringBypass
	case p.isPacing.Load():
		// While some attempts are accepted, slowing wastes less of the quota than stopping.
		windowSize = rejectionsToPause
	}
	for rest := p.rejections; len(rest) >= requiredCount; rest = rest[1:] {
		if run := rest[:requiredCount]; run[len(run)-1].attempt-run[0].attempt < windowSize {
			return slices.MinFunc(run, func(a, b rejection) int { return cmp.Compare(a.wait, b.wait) }).wait, true
		}
	}
	p.rejections = slices.Delete(p.rejections, 0, max(len(p.rejections)-maxRejections, 0))
	return 0, false
}

func (p *Throttle) getAdmissionTime(now clock.Instant) clock.Instant {
	if p.isPacing.Load() {
		return p.pacer.nextAt
	}
	return now
}

func (p *Throttle) admit(now clock.Instant) Admission {
	if p.pacer.take(now); p.pacer.interval < negligibleInterval && p.queue.len() == 0 && p.isPacing.Swap(false) {
		p.rejections = nil // the pacer accounts for them
	}
	return Admission{attempt: p.attempts.Add(1)}
}

func (p *Throttle) admitWaiter(now clock.Instant) Admission {
	admission := p.admit(now)
	admission.Waited = true
	return admission
}

func (p *Throttle) getLock() *sync.Mutex { return &p.mu }
