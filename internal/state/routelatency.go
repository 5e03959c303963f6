package state

import (
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

const (
	routeSlotCount = 32
	routeProbeLen  = 4
	// A route's peak halves in each peakHalfLife without a higher sample, and is unknown after maxPeakAge of them.
	peakHalfLife = 5 * time.Minute
	maxPeakAge   = 4
)

// RouteLatency holds the recent peak latency of an origin's routes, in constant memory. A route
// that does not fit has no history, which only makes its timeouts longer. Its zero value is empty.
type RouteLatency struct {
	// Each slot is a 24-bit tag, a 16-bit period and a 24-bit peak in milliseconds.
	slots [routeSlotCount]atomic.Uint64
}

const peakMask = 1<<24 - 1

// find returns the slot for route, and its peak in milliseconds, which is zero if the route has no history.
func (l *RouteLatency) find(route uint64, now clock.Instant) (slot *atomic.Uint64, header, peak uint64) {
	route *= 0x9e3779b97f4a7c15
	tag, period := route>>40, uint16(time.Duration(now)/peakHalfLife)
	header = tag<<40 | uint64(period)<<24
	for i := range uint64(routeProbeLen) {
		candidate := &l.slots[(tag+i)%routeSlotCount]
		value := candidate.Load()
		age := uint64(max(int16(period-uint16(value>>24)), 0))
		switch isLive := value != 0 && age <= maxPeakAge; {
		case isLive && value>>40 == tag:
			return candidate, header, max(value&peakMask>>(max(age, 1)-1), 1)
		case !isLive && slot == nil:
			slot = candidate
		}
	}
	return slot, header, 0
}

// Peak returns the recent peak latency of route, or zero if it has no history.
func (l *RouteLatency) Peak(route uint64, now clock.Instant) time.Duration {
	_, _, peak := l.find(route, now)
	return time.Duration(peak) * time.Millisecond
}

// Add takes one sample, and rarely writes. A lost update is harmless.
func (l *RouteLatency) Add(route uint64, latency time.Duration, now clock.Instant) {
	slot, header, peak := l.find(route, now)
	sample := min(uint64(latency/time.Millisecond)+1, peakMask)
	if slot != nil && sample >= peak && slot.Load() != header|sample {
		slot.Store(header | sample)
	}
}

// IsEmpty reports whether no route has ever had a sample.
func (l *RouteLatency) IsEmpty() bool {
	for i := range l.slots {
		if l.slots[i].Load() != 0 {
			return false
		}
	}
	return true
}
