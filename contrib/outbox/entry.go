package outbox

import (
	"net/http"
	"time"
)

// State is the delivery state of an entry.
type State string

const (
	// Pending waits for its next attempt.
	Pending State = "pending"
	// Active is being delivered, reconciled or handled.
	Active State = "active"
	// Answered has its response on disk, and waits for Config.Handle.
	Answered State = "answered"
	// Parked may have been processed and is not safe to resend. It requires an operator.
	Parked State = "parked"
	// Dead was rejected, failed too often or is damaged. It requires an operator.
	Dead State = "dead"
)

// Entry is a snapshot of a stored request.
type Entry struct {
	// ID is unique, and sorts in the order stored.
	ID      string
	State   State
	Created time.Time

	// Method, URL and Header are the request as it was stored, and Size is its body size.
	Method string
	URL    string
	Header http.Header
	Size   int64
	// Key is the request's idempotency key, if it has one.
	Key string

	// Attempts counts the delivery attempts or, once a response is stored, the calls of Config.Handle.
	Attempts int
	// NextAttempt is the earliest time for a Pending or Answered entry; zero means now.
	// Its origin's backoff, or an earlier entry with its order key, can delay it further.
	NextAttempt time.Time
	// Failure labels the last failure, such as "status 422". It never holds the text
	// of an error or a response, which can contain credentials: see Config.OnFailure.
	Failure string
	// OutcomeUnknown is whether a server may have processed the request, although no response is stored.
	OutcomeUnknown bool
	// KeySpent is whether that may have been a fallback route or an endpoint that Key does not
	// cover, so that Config.Reconcile has to query it too.
	KeySpent bool
}

// Values of Entry.Failure.
const (
	failureDamaged = "damaged"
	failureUnknown = "outcome unknown"
	failureStorage = "storage unavailable"
)

func (r *record) toEntry(id string) Entry {
	header := r.Header.clone()
	return Entry{
		ID: id, State: r.State, Created: r.Created,
		Method: r.Method, URL: r.URL, Header: header, Size: r.Body.Size, Key: header.Get(r.KeyHeader),
		Attempts: r.Attempts, NextAttempt: r.Due, Failure: r.Failure,
		OutcomeUnknown: r.isOutcomeUnknown(), KeySpent: r.KeySpent,
	}
}

// newDamagedEntry describes a record that cannot be decoded.
func newDamagedEntry(id string) Entry {
	return Entry{ID: id, State: Dead, Failure: failureDamaged, OutcomeUnknown: true}
}
