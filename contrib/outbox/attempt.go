package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"
)

// attempt is one worker's processing of an active entry.
type attempt struct {
	*Outbox
	ctx       context.Context // ends when Run stops
	transport http.RoundTripper
	item      *queueItem
	record    *record
	isCounted bool // in record.Attempts
}

// failure is why an attempt left its entry in the outbox.
type failure struct {
	err             error
	label           string // for Entry.Failure
	retryAfter      time.Duration
	isPermanent     bool
	isUncounted     bool // it does not count against Config.MaxAttempts
	isOriginFailure bool // other entries of the origin would probably fail too
}

func (a *attempt) run() {
	id := a.item.id
	var err error
	if a.record, err = a.index.get(id); err != nil {
		a.queue.reschedule(a.item, nil, time.Time{})
		a.config.OnFailure(newDamagedEntry(id), wrapEntryError(id, err))
		return
	}
	if a.record.Response == nil && !a.checkStorage() {
		a.queue.unlock(a.item)
		return
	}
	if f := a.processEntry(); f != nil {
		a.applyFailure(f)
		return
	}
	if a.retryWrite(indexFile, func() error { return a.index.delete(id) }) == nil {
		a.cleanUpDeleted(a.item, a.record)
	} else {
		a.queue.reschedule(a.item, a.record, time.Now())
	}
}

// processEntry returns nil once the entry's response is handled.
func (a *attempt) processEntry() *failure {
	r := a.record
	switch {
	case r.CrashCount >= maxCrashCount:
		err := fmt.Errorf("the process exited %d times during Config.Handle or Config.Reconcile", r.CrashCount)
		return &failure{err: err, label: "process crashed", isPermanent: true}
	case r.Attempts >= a.config.MaxAttempts:
		return &failure{err: errors.New("its last attempt was interrupted (Config.MaxAttempts)"), label: "interrupted"}
	case a.requiresOperator(r):
		return &failure{err: errUnsafeToSend, label: failureUnknown}
	}
	r.Attempts, a.isCounted = r.Attempts+1, true
	if r.Response != nil {
		return a.handleResponse(false)
	}
	obtainResponse := a.sendRequest
	if a.config.Reconcile != nil && r.isUnsafeToSend(a.config.KeyLifetime) {
		obtainResponse = a.reconcileOutcome
	}
	if f := obtainResponse(); f != nil {
		return f
	}
	return a.handleResponse(r.Response.Body.hasFile())
}

// requiresOperator reports whether Run has no safe next step for r.
func (o *Outbox) requiresOperator(r *record) bool {
	return o.config.Reconcile == nil && r.isUnsafeToSend(o.config.KeyLifetime)
}

// applyFailure sets the entry's next state and due time, and unlocks it.
func (a *attempt) applyFailure(f *failure) {
	id, r := a.item.id, a.record
	isInterrupted := a.ctx.Err() != nil && !f.isPermanent
	if (f.isUncounted || isInterrupted) && a.isCounted {
		r.Attempts--
	}
	r.Due, r.Failure = time.Time{}, cmp.Or(f.label, r.Failure)
	switch isExhausted := r.Attempts >= a.config.MaxAttempts; {
	case f.isPermanent:
		r.State = Dead
	case a.requiresOperator(r) || isExhausted && r.isUnsafeToSend(a.config.KeyLifetime):
		r.State = Parked
	case isExhausted:
		r.State = Dead
	}
	if !isInterrupted || f.retryAfter > 0 {
		if delay := a.queue.recordFailure(a.item, f, !r.isRunnable()); r.isRunnable() {
			r.Due = time.Now().Add(delay)
		}
	}
	if a.saveRecord(r.Response != nil && r.Response.Body.hasFile()) == nil {
		a.queue.reschedule(a.item, r, r.getDueTime(time.Now()))
	} else { // Run has stopped, and the next one continues from the last checkpoint
		checkpoint, _ := a.index.get(id)
		a.quota.add(0, 0, cmp.Or(checkpoint, r).getResponseSize()-r.getResponseSize())
		a.queue.reschedule(a.item, checkpoint, time.Now())
	}
	if !isInterrupted || !r.isRunnable() {
		a.config.OnFailure(r.toEntry(id), wrapEntryError(id, f.err))
	}
}

// saveCheckpoint saves the record before a step, and fails if Run has stopped.
func (a *attempt) saveCheckpoint(hasNewFile bool) *failure {
	if a.saveRecord(hasNewFile) != nil || a.ctx.Err() != nil {
		return &failure{err: context.Cause(a.ctx)}
	}
	return nil
}

func (a *attempt) saveRecord(hasNewFile bool) error {
	return a.retryWrite(indexFile, func() error { return a.index.put(a.item.id, a.record, hasNewFile) })
}

func newReadFailure(err error) *failure {
	if errors.Is(err, ErrDamaged) {
		return &failure{err: err, label: failureDamaged, isPermanent: true}
	}
	return &failure{err: err, label: "unreadable"}
}
