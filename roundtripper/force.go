package roundtripper

import (
	"fmt"
	"maps"
	"sync/atomic"

	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

// forcedStates maps an origin to the state that ForceBreaker set. The map is copied on write.
type forcedStates struct {
	atomic.Pointer[map[string]policies.BreakerState]
}

var errForcedOpen = withScope(newLimit(policies.ErrBreakerOpen, "Transport.ForceBreaker", policies.BreakerOpen), policies.ScopeOrigin, nil)

// ForceBreaker overrides the breakers of an origin such as
// "https://api.example.com": [policies.BreakerOpen] rejects every attempt, and
// [policies.BreakerClosed] admits every one. That outlasts Update and idleness,
// until the empty state removes the override.
func (t *Transport) ForceBreaker(origin string, state policies.BreakerState) error {
	prefix, err := urlprefix.Parse(origin)
	switch {
	case err != nil:
		return fmt.Errorf("holdfast: ForceBreaker: the origin %w", err)
	case prefix.Path != "":
		return fmt.Errorf("holdfast: ForceBreaker: give the origin %s without a path", prefix.Origin)
	case state != "" && state != policies.BreakerOpen && state != policies.BreakerClosed:
		return fmt.Errorf("holdfast: ForceBreaker: the state is %q; it must be open, closed or empty", state)
	}
	t.updateMu.Lock()
	defer t.updateMu.Unlock()
	forced := map[string]policies.BreakerState{}
	if old := t.forced.Load(); old != nil {
		maps.Copy(forced, *old)
	}
	if forced[prefix.String()] = state; state == "" {
		delete(forced, prefix.String())
	}
	t.forced.Store(&forced)
	return nil
}

// get returns the forced state of origin, if any. f may be nil.
func (f *forcedStates) get(origin *endpointState) policies.BreakerState {
	if f == nil || f.Load() == nil {
		return ""
	}
	return (*f.Load())[origin.name]
}
