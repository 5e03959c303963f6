package state

import "sync/atomic"

// Policy is one section of a configuration. Each Transport.Update raises Version.
type Policy[T any] struct {
	Settings T
	Version  uint64
}

// latestPolicy keeps the newest policy, so that a call that began before an update cannot undo it.
type latestPolicy[T any] struct{ atomic.Pointer[Policy[T]] }

// update stores p if it is newer, and reports whether it did.
func (l *latestPolicy[T]) update(p *Policy[T]) bool {
	for {
		current := l.Load()
		if current != nil && current.Version >= p.Version {
			return false
		}
		if l.CompareAndSwap(current, p) {
			return true
		}
	}
}

func (l *latestPolicy[T]) get() *T { return &l.Load().Settings }
