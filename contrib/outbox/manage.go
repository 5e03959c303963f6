package outbox

import (
	"errors"
	"fmt"
	"io"
	"iter"
	"time"
)

// List yields every entry, oldest first, or ends with one error. The loop may
// call any method, and may or may not see concurrent changes.
func (o *Outbox) List() iter.Seq2[Entry, error] {
	const pageSize = 256
	return func(yield func(Entry, error) bool) {
		for afterID := ""; ; {
			var page []Entry
			err := o.index.scan(afterID, func(id string, r *record) bool {
				page, afterID = append(page, o.describeEntry(id, r)), id
				return len(page) < pageSize
			})
			if err != nil {
				yield(Entry{}, fmt.Errorf("outbox: %w", err))
				return
			}
			for _, entry := range page {
				if !yield(entry, nil) {
					return
				}
			}
			if len(page) < pageSize {
				return
			}
		}
	}
}

// Get returns one entry. If its record is damaged, only the ID is known.
func (o *Outbox) Get(id string) (Entry, error) {
	r, err := o.index.get(id)
	if err != nil && !errors.Is(err, ErrDamaged) {
		return Entry{}, wrapEntryError(id, err)
	}
	return o.describeEntry(id, r), nil
}

func (o *Outbox) describeEntry(id string, r *record) Entry {
	if r == nil {
		return newDamagedEntry(id)
	}
	entry := r.toEntry(id)
	if o.queue.isActive(id) {
		entry.State = Active
	}
	return entry
}

// Body opens the body of an entry's request. The caller must close it.
func (o *Outbox) Body(id string) (io.ReadCloser, error) {
	r, err := o.index.get(id)
	if err != nil {
		return nil, wrapEntryError(id, err)
	}
	body, err := o.bodies.openVerified(id+requestSuffix, r.Body)
	return body, wrapEntryError(id, err)
}

// Retry makes an entry due now, and resets its attempts. It never risks a duplicate:
// a stored response goes to Config.Handle, and a request that is not safe to send
// goes to Config.Reconcile. Without Reconcile, Retry fails with policies.ErrOutcomeUnknown.
//
// A parked or dead entry does not block later entries for its URL, so those may
// have been delivered already.
func (o *Outbox) Retry(id string) error {
	return wrapEntryError(id, o.requeue(id, func(*record) {}))
}

// Resend is Retry for a caller who asserts that no server processed the request, or
// that a duplicate is acceptable. It discards a stored response.
func (o *Outbox) Resend(id string) error {
	return wrapEntryError(id, o.requeue(id, func(r *record) {
		r.clearOutcomeUnknown()
		r.Response = nil
	}))
}

func (o *Outbox) requeue(id string, modify func(*record)) (err error) {
	item, err := o.queue.lock(id)
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			o.queue.unlock(item)
		}
	}()
	r, err := o.index.get(id)
	if err != nil {
		return err
	}
	previousResponseSize := r.getResponseSize()
	if modify(r); o.requiresOperator(r) {
		return fmt.Errorf("%w; use Resend once you know that no server processed it", errUnsafeToSend)
	}
	r.State, r.Attempts, r.CrashCount, r.Due = Pending, 0, 0, time.Time{}
	if r.Response != nil {
		r.State = Answered
	}
	if err = o.index.put(id, r, false); err != nil {
		return err
	}
	if r.Response == nil {
		o.bodies.remove(id + responseSuffix)
	}
	o.quota.add(0, 0, r.getResponseSize()-previousResponseSize)
	o.queue.requeue(item, r)
	return nil
}

// Delete permanently removes an entry in any state but [Active].
func (o *Outbox) Delete(id string) error {
	item, err := o.queue.lock(id)
	if err != nil {
		return wrapEntryError(id, err)
	}
	r, _ := o.index.get(id) // a damaged record is deleted too
	if err = o.index.delete(id); err != nil && !errors.Is(err, ErrClosed) {
		defer o.reserve.release(err)() // bbolt needs free pages even to delete
		err = o.index.delete(id)
	}
	if err != nil {
		o.queue.unlock(item)
		return wrapEntryError(id, err)
	}
	o.cleanUpDeleted(item, r)
	return nil
}
