// Package outbox stores requests on disk when no server can accept them, and
// delivers them later, across restarts and crashes.
//
// [Outbox.Route] makes an outbox the last route of a roundtripper.Fallback, and
// [Outbox.Run] delivers its entries. An entry is removed only when its response has
// been handled, or by [Outbox.Delete]. One that a server may have processed is
// resent only if that cannot duplicate a side effect.
package outbox

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"time"
)

// Errors, all for errors.Is. A full disk is reported with the operating system's error.
var (
	// ErrFull means that Config.MaxEntries or Config.MaxBytes is reached.
	ErrFull = errors.New("the outbox is full")
	// ErrLocked means that the directory is already open, in this process or another.
	ErrLocked = errors.New("the directory is in use by another outbox")
	// ErrDamaged means that stored data is missing or corrupt.
	ErrDamaged = errors.New("damaged")
	// ErrNotFound means that no entry has that id. It may have been delivered.
	ErrNotFound = errors.New("no such entry")
	// ErrBusy means that the entry is [Active], or is being modified by another call.
	ErrBusy = errors.New("the entry is in use")
	// ErrClosed means that [Outbox.Close] has been called.
	ErrClosed = errors.New("the outbox is closed")
)

// Outbox is a directory of stored requests. It is safe for concurrent use.
type Outbox struct {
	config  Config
	index   *index
	bodies  bodyStore
	reserve diskReserve
	queue   *queue
	quota   quota

	openContext   context.Context // ends at Close
	cancelOpen    context.CancelCauseFunc
	runPermit     chan struct{} // full while Run is in progress
	crashSuspects []string      // ids; guarded by runPermit

	idMu            sync.Mutex
	lastIDTimestamp int64
}

// Open opens the outbox in dir, which it creates if necessary, and locks it until Close.
func Open(dir string, cfg Config) (*Outbox, error) {
	cfg, err := cfg.withDefaults()
	if err != nil {
		return nil, err
	}
	o := &Outbox{config: cfg, runPermit: make(chan struct{}, 1)}
	o.queue, o.quota.limit = newQueue(&o.config), Usage{cfg.MaxEntries, cfg.MaxBytes}
	if err := o.openDirectory(dir); err != nil {
		return nil, fmt.Errorf("outbox: opening %q: %w", dir, err)
	}
	o.openContext, o.cancelOpen = context.WithCancelCause(context.Background())
	return o, nil
}

func (o *Outbox) openDirectory(dir string) error {
	if dir == "" {
		return errors.New("the directory name is empty")
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return err
	}
	o.bodies, o.reserve.path = bodyStore(filepath.Join(dir, bodiesDirectory)), filepath.Join(dir, reserveFile)
	if err = makeDirectory(string(o.bodies)); err != nil {
		return err
	}
	indexPath := filepath.Join(dir, indexFile)
	if o.index, err = openIndex(indexPath, o.bodies); err != nil {
		return err
	}
	// A directory that was copied or restored may have lost its modes.
	err = errors.Join(os.Chmod(indexPath, 0o600), os.Chmod(string(o.bodies), 0o700), syncDirectory(dir), o.loadEntries())
	if err != nil {
		return errors.Join(err, o.index.db.Close())
	}
	return nil
}

// loadEntries rebuilds the queue and the quota from the index, and removes orphaned bodies.
func (o *Outbox) loadEntries() error {
	now, isReferenced, hasDamagedRecord := time.Now(), map[string]bool{}, false
	err := o.index.scan("", func(id string, r *record) bool {
		if r == nil {
			hasDamagedRecord = true
			o.quota.add(1, 0, 0)
			o.queue.add(id, nil, now) // for Run to report
			return true
		}
		isReferenced[id+requestSuffix] = true
		if r.Response != nil {
			isReferenced[id+responseSuffix] = true
		}
		// New ids must sort after this one even if the clock was set back.
		timestamp, _ := strconv.ParseInt(id[:min(len(id), idTimestampDigits)], 16, 64)
		o.lastIDTimestamp = max(o.lastIDTimestamp, timestamp)
		o.quota.add(1, r.Body.Size, r.getResponseSize())
		due := r.getDueTime(now)
		if due.Equal(now) && r.isCrashSuspect() {
			o.crashSuspects = append(o.crashSuspects, id)
		}
		// The server may still be processing a delivery from the previous process.
		if earliest := now.Add(o.config.BaseDelay); r.isRunnable() && r.isOutcomeUnknown() && due.Before(earliest) {
			due = earliest
		}
		o.queue.add(id, r, due)
		return true
	})
	if err != nil || hasDamagedRecord { // any file could belong to a damaged record
		return err
	}
	return o.bodies.removeOrphans(isReferenced)
}

// Close stops Run and waits for it, fails requests that are still being stored,
// and unlocks the directory. It must not be called from a function in the Config.
func (o *Outbox) Close() error {
	o.cancelOpen(ErrClosed)
	o.runPermit <- struct{}{}
	defer func() { <-o.runPermit }()
	return o.index.db.Close()
}

// withCloseCancel returns a context that also ends when the outbox closes.
func (o *Outbox) withCloseCancel(parent context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	if o.openContext.Err() != nil {
		cancel(ErrClosed)
	}
	stop := context.AfterFunc(o.openContext, func() { cancel(ErrClosed) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

const idTimestampDigits = 16

func (o *Outbox) newID() string {
	var suffix [6]byte
	rand.Read(suffix[:])
	o.idMu.Lock()
	defer o.idMu.Unlock()
	o.lastIDTimestamp = max(o.lastIDTimestamp+1, time.Now().UnixNano())
	return fmt.Sprintf("%0*x%x", idTimestampDigits, o.lastIDTimestamp, suffix)
}

// cleanUpDeleted releases a locked entry's resources after its record is deleted. r is nil if that was damaged.
func (o *Outbox) cleanUpDeleted(item *queueItem, r *record) {
	o.bodies.remove(item.id + requestSuffix)
	o.bodies.remove(item.id + responseSuffix)
	if r == nil {
		r = new(record)
	}
	o.quota.add(-1, -r.Body.Size, -r.getResponseSize())
	o.queue.remove(item)
}

// logFailure is the default Config.OnFailure. It omits the error of a delivery,
// which the transport wrote and which may contain a credential.
func logFailure(entry Entry, err error) {
	logger := slog.With("id", entry.ID, "state", entry.State, "failure", entry.Failure, "attempts", entry.Attempts)
	switch {
	case entry.ID == "":
		slog.Error("outbox: a request was not stored", "error", err)
	case entry.Failure == failureStorage:
		logger.Error("outbox: delivery is paused", "error", err)
	case entry.State == Parked || entry.State == Dead:
		logger.Error("outbox: an entry requires an operator")
	default:
		logger.Info("outbox: an entry will be retried")
	}
}

func wrapEntryError(id string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("outbox: entry %q: %w", id, err)
}
