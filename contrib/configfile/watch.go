package configfile

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/holdfast/holdfast/policies"
)

const (
	// debounceDelay is how long a file must be unchanged before it is validated.
	debounceDelay = 100 * time.Millisecond
	// pollInterval bounds the delay where no event is delivered: on a network file system,
	// for a file mounted alone, or when an ancestor directory is replaced.
	pollInterval = 2 * time.Second
	// historySize is how many applied versions are recognized in a rollback.
	historySize = 100
)

// Watcher applies a file as it changes. It is safe for concurrent use.
type Watcher struct {
	options
	path  string
	apply func(policies.Config) error

	events  *fsnotify.Watcher
	writers *writerTracker
	stop    func()
	done    chan struct{}
	err     atomic.Pointer[error]

	// Owned by the run goroutine.
	target     string // path with its symlinks resolved
	isReplaced bool
	lastRead   snapshot // at the last read
	applied    snapshot
	activeDoc  *document
	history    [][sha256.Size]byte // of the last historySize versions applied
}

// snapshot is the content of the file at one moment.
type snapshot struct {
	data []byte
	err  error
}

func (s snapshot) equals(other snapshot) bool {
	return bytes.Equal(s.data, other.data) && fmt.Sprint(s.err) == fmt.Sprint(other.err)
}

// Watch loads the file at path and passes it to apply, which is usually a
// Transport's Update, or else returns the error. It repeats that whenever the
// content changes by a write, a rename or a symlink swap. Calls of apply never overlap.
// Update fails rather than remove or replace a function or Limiter that the program set: see [WithCode].
//
// A file that is missing, empty, invalid or possibly truncated is not applied: see
// [WithReport] and [Watcher.Err]. JSON, and YAML whose last line is "...", is
// complete. Other YAML is rejected while its writer has it open (on Linux). Unless it
// is one of the last 100 versions applied, it is also rejected if it lacks the active
// version's "...", newly ends within a line or at an empty section, or was written in
// place and lacks the active version's last setting.
func Watch(path string, apply func(policies.Config) error, opts ...Option) (*Watcher, error) {
	if apply == nil {
		return nil, errors.New("configfile: Watch needs a function to apply the configuration")
	}
	w := &Watcher{options: collectOptions(opts), apply: apply, done: make(chan struct{})}
	var err error
	if w.path, err = filepath.Abs(path); err != nil {
		return nil, fmt.Errorf("configfile: %w", err)
	}
	if w.writers, err = newWriterTracker(); err != nil {
		return nil, fmt.Errorf("configfile: watching %s: %w", path, err)
	}
	if w.events, err = fsnotify.NewWatcher(); err != nil {
		w.writers.close()
		return nil, fmt.Errorf("configfile: watching %s: %w", path, err)
	}
	w.lastRead, _ = w.readFile()
	if err := w.validateAndApply(writeState{}); err != nil {
		w.closeWatches()
		return nil, err
	}
	stopped := make(chan struct{})
	w.stop = sync.OnceFunc(func() { close(stopped) })
	go w.run(stopped)
	return w, nil
}

// Err returns why the file's current content is not applied, or nil if it is.
func (w *Watcher) Err() error {
	if err := w.err.Load(); err != nil {
		return *err
	}
	return nil
}

// Close stops watching, and waits for a change that is being applied, so it must
// not be called from a function given to Watch. It always returns nil.
func (w *Watcher) Close() error {
	w.stop()
	<-w.done
	return nil
}

func (w *Watcher) closeWatches() {
	w.writers.close()
	_ = w.events.Close()
}

func (w *Watcher) run(stopped <-chan struct{}) {
	defer close(w.done)
	defer w.closeWatches()
	timer, isCheckPending := time.NewTimer(pollInterval), false
	defer timer.Stop()
	for {
		select {
		case <-stopped:
			return
		case err := <-w.events.Errors:
			// Events may be lost, so how the file was written is unknown. The next poll finds any change.
			slog.Debug("holdfast: watching the configuration", "error", err)
			w.isReplaced = false
		case event := <-w.events.Events:
			// Later events do not reset the timer, or a busy directory could delay the read indefinitely.
			if w.isRelevant(event) && !isCheckPending {
				isCheckPending = true
				timer.Reset(debounceDelay / 10)
			}
		case <-timer.C:
			if isCheckPending = w.checkFile(); isCheckPending {
				timer.Reset(debounceDelay)
			} else {
				timer.Reset(pollInterval)
			}
		}
	}
}

// isRelevant reports whether event may have changed what the path resolves to.
func (w *Watcher) isRelevant(event fsnotify.Event) bool {
	if filepath.Clean(event.Name) != w.target {
		return event.Has(fsnotify.Create | fsnotify.Remove | fsnotify.Rename)
	}
	// A file that is created and then filled has both events, and a renamed one only the first.
	if event.Has(fsnotify.Create | fsnotify.Write) {
		w.isReplaced = !event.Has(fsnotify.Write)
	}
	return true
}

// checkFile reads the file once, and reports whether to read it again after debounceDelay.
func (w *Watcher) checkFile() (needsRecheck bool) {
	current, isOpen := w.readFile()
	if !current.equals(w.lastRead) {
		w.lastRead = current
		return true
	}
	previousErr := w.Err()
	if current.equals(w.applied) && previousErr == nil {
		return false
	}
	err := w.validateAndApply(writeState{isReplaced: w.isReplaced, isOpen: isOpen})
	w.err.Store(&err)
	if err == nil || previousErr == nil || err.Error() != previousErr.Error() {
		w.report(err)
	}
	return isOpen && err != nil
}

// readFile reads the file, after checking whether it is open: if the writer had
// closed it by then, the content is complete.
func (w *Watcher) readFile() (current snapshot, isOpen bool) {
	if err := w.watchDirectories(); err != nil {
		w.isReplaced = false // the next file may be written with no event
		return snapshot{err: fmt.Errorf("configfile: %w", err)}, false
	}
	isOpen = w.writers.isOpenForWriting(w.target)
	current.data, current.err = readLimited(w.path)
	return current, isOpen
}

// watchDirectories watches the directories of the path and of its target. A watch on the file
// itself would follow the old inode after a rename.
func (w *Watcher) watchDirectories() error {
	directory, err := filepath.EvalSymlinks(filepath.Dir(w.path))
	if err != nil {
		return err
	}
	target, err := filepath.EvalSymlinks(w.path)
	if err != nil {
		return err
	}
	if info, err := os.Stat(target); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", w.path) // opening a pipe could block
	}
	if target != w.target {
		w.target, w.isReplaced = target, true
		for _, old := range w.events.WatchList() {
			if old != directory && old != filepath.Dir(target) {
				_ = w.events.Remove(old) // fails if the directory was deleted
			}
		}
	}
	if err := errors.Join(w.events.Add(directory), w.events.Add(filepath.Dir(target)), w.writers.watchDirectory(target)); err != nil {
		return fmt.Errorf("watching the directory of %s: %w", w.path, err)
	}
	return nil
}

// validateAndApply applies the last snapshot, unless it is already active, or returns why not.
func (w *Watcher) validateAndApply(state writeState) error {
	if w.lastRead.err != nil || w.activeDoc != nil && w.lastRead.equals(w.applied) {
		return w.lastRead.err
	}
	doc, err := parseDocument(w.path, w.lastRead.data)
	if err != nil {
		return err
	}
	cfg, err := decode(doc, w.code)
	if err != nil {
		return err
	}
	checksum := sha256.Sum256(w.lastRead.data)
	state.wasApplied = slices.Contains(w.history, checksum)
	if w.activeDoc != nil {
		if reason := doc.detectTruncation(w.activeDoc, state); reason != "" {
			return &Error{File: w.path, Problem: "the file " + ErrIncomplete.Error() + ": " + reason, Err: ErrIncomplete}
		}
	}
	cfg.RequireCode = true
	if err := w.apply(cfg); err != nil {
		return fmt.Errorf("configfile: applying %s: %w", w.path, err)
	}
	w.applied, w.activeDoc, w.isReplaced = w.lastRead, doc, false
	w.history = append(w.history[max(len(w.history)+1-historySize, 0):], checksum)
	return nil
}
