package policies

import "time"

// Timing divides the duration of a call among its phases, over all attempts, routes and redirects.
type Timing struct {
	// Queue is the wait for the breaker, a hold-off, a quota, a rate limit or the
	// bulkhead, and the time that other layers take before a send.
	Queue time.Duration
	// Backoff is the wait between attempts, including Retry-After.
	Backoff time.Duration
	// Connect is the wait for a connection: the pool, DNS, the dial and TLS.
	Connect time.Duration
	// Upload is the time to write a request that has a body.
	Upload time.Duration
	// Server is the wait for the response headers. For a transport that
	// calls no httptrace hooks, it includes Connect and Upload.
	Server time.Duration
	// Body runs from the response headers to EOF, a read error or Close. It
	// includes the caller's time between reads, and requests that resume the body.
	Body time.Duration
}

// Total returns the sum of the phases.
func (t Timing) Total() time.Duration {
	return t.Queue + t.Backoff + t.Connect + t.Upload + t.Server + t.Body
}
