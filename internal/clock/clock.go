// Package clock reads monotonic time as one integer, which fits an atomic and
// costs half of time.Now. It follows testing/synctest's clock.
package clock

import (
	"fmt"
	"math"
	"time"
)

// Instant is a point in time. Every real one is positive, so zero can mean unset.
type Instant int64

// Never is later than every other Instant.
const Never Instant = math.MaxInt64

// epochOffset keeps instants positive under synctest, whose clock starts in 2000.
const epochOffset = 100 * 365 * 24 * time.Hour

var epoch = time.Now()

// Now returns the current instant.
func Now() Instant { return Instant(time.Since(epoch) + epochOffset) }

// Add returns i+d, or Never where that would overflow.
func (i Instant) Add(d time.Duration) Instant {
	if d > Never.Sub(i) {
		return Never
	}
	return i + Instant(d)
}

// After returns when a timeout that starts at i expires, or Never if timeout is not positive.
func (i Instant) After(timeout time.Duration) Instant {
	if timeout <= 0 {
		return Never
	}
	return i.Add(timeout)
}

// MissingUnit returns an error message if timeout is evidently a number without a unit, such as
// 30, and otherwise "". One nanosecond is allowed, and means "immediately".
func MissingUnit(timeout time.Duration) string {
	if timeout <= time.Nanosecond || timeout >= time.Microsecond {
		return ""
	}
	return fmt.Sprintf("is %v; it needs a unit, as in %d * time.Second", timeout, timeout)
}

// Sub returns i-earlier.
func (i Instant) Sub(earlier Instant) time.Duration { return time.Duration(i - earlier) }

// Time converts i for use as a deadline.
func (i Instant) Time() time.Time { return epoch.Add(time.Duration(i) - epochOffset) }
