package state

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

const (
	// A connection is retired after this many consecutive failures. One that has
	// recovered before takes more, since the failures then seem to be random.
	failuresToRetire, failuresToRetireRecovered = 3, 5
	// For this long after a retirement, a new connection is retired on its first failure.
	fastRetirementPeriod = 10 * time.Second

	// Retirements come from a token bucket, so that a total outage causes few handshakes.
	maxRetirementBurst    = 8
	retirementsPerSuccess = 0.2
	retirementInterval    = 5 * time.Second
	// A success on a new connection shows that dialing helps, even if the pool has no room to keep that connection.
	retirementsPerNewConnection = 2

	// Records are dropped when there are too many, or after this long without a failure.
	maxConnectionRecords = 512
	connectionRecordTime = time.Minute
)

// Connections finds the connections of one origin that keep failing, as those to one
// broken replica do. It records nothing until a failure. Its zero value is ready.
type Connections struct {
	isTracking  atomic.Bool
	staleBefore atomic.Int64 // a clock.Instant

	mu                           sync.Mutex
	records                      map[uint64]connectionRecord
	lastFailureAt, lastRetiredAt clock.Instant
	withdrawnTokens              float64
}

type connectionRecord struct {
	failureCount int32 // consecutive
	hasRecovered bool
	isRetired    bool // and not yet closed
	retiredAt    clock.Instant
}

// ConnectionUse is one send on a connection.
type ConnectionUse struct {
	ID     uint64
	SentAt clock.Instant
	// IsFirst is whether the connection was new, and IsLast whether the request closes it.
	IsFirst, IsLast bool
	// IsExclusive is whether the connection carries one request at a time.
	IsExclusive bool
}

// IsTracking reports whether a success needs to be recorded.
func (c *Connections) IsTracking() bool { return c.isTracking.Load() }

// RecordSuccess ends a run of failures.
func (c *Connections) RecordSuccess(use ConnectionUse) {
	c.mu.Lock()
	defer c.mu.Unlock()
	deposit := retirementsPerSuccess
	if use.IsFirst {
		deposit = retirementsPerNewConnection
	}
	c.withdrawnTokens = max(c.withdrawnTokens-deposit, 0)
	if _, isKnown := c.records[use.ID]; isKnown {
		c.records[use.ID] = connectionRecord{hasRecovered: true}
	}
	if use.SentAt.Sub(c.lastFailureAt) > connectionRecordTime {
		c.records = nil
		c.isTracking.Store(false)
	}
}

// RecordFailure reports whether the failure retires the connection.
func (c *Connections) RecordFailure(use ConnectionUse) (isRetired bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := clock.Now()
	c.withdrawnTokens, c.lastFailureAt = max(c.withdrawnTokens-float64(now.Sub(c.lastFailureAt))/float64(retirementInterval), 0), now
	if c.records == nil || len(c.records) >= maxConnectionRecords {
		c.records = map[uint64]connectionRecord{}
		c.isTracking.Store(true)
	}
	record := c.records[use.ID]
	if use.IsFirst && use.IsExclusive {
		record = connectionRecord{} // IDs can be reused
	}
	threshold := int32(failuresToRetire)
	if record.hasRecovered {
		threshold = failuresToRetireRecovered
	} else if use.IsFirst && now.Sub(c.lastRetiredAt) < fastRetirementPeriod {
		threshold = 1
	}
	if !use.IsExclusive {
		threshold-- // the request that closes it is one more
	}
	switch record.failureCount++; {
	case use.IsLast:
		record = connectionRecord{retiredAt: now}
	case use.SentAt <= record.retiredAt:
		return false // a stream that was in flight on a retired connection
	case record.failureCount >= threshold && c.withdrawnTokens+1 <= maxRetirementBurst:
		record, isRetired = connectionRecord{isRetired: use.IsExclusive, retiredAt: now}, true
		c.withdrawnTokens, c.lastRetiredAt = c.withdrawnTokens+1, now
	}
	c.records[use.ID] = record
	return isRetired
}

// TakeRetired reports, once, an exclusive connection that RecordFailure has retired.
func (c *Connections) TakeRetired(id uint64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	isRetired := c.records[id].isRetired
	if isRetired {
		delete(c.records, id)
	}
	return isRetired
}

// MarkStale makes IsStale true of the connections that have been idle since before at.
func (c *Connections) MarkStale(at clock.Instant) { c.staleBefore.Store(int64(at)) }

// IsStale reports whether a connection has been idle since before another turned out to be dead.
func (c *Connections) IsStale(idleTime time.Duration) bool {
	before := clock.Instant(c.staleBefore.Load())
	if before == 0 {
		return false
	}
	const maxIdleTime = time.Hour // after which the clock need not be read
	age := clock.Now().Sub(before)
	if age > maxIdleTime {
		c.staleBefore.CompareAndSwap(int64(before), 0)
	}
	return idleTime >= age
}
