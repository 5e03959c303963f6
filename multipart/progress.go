package multipart

import "sync"

// progress orders the reports of a Body's attempts. net/http can keep reading
// an abandoned attempt after the next has begun.
type progress struct {
	report func(sent, total int64)
	total  int64

	mu            sync.Mutex
	latestAttempt uint64 // the number of the attempt that began last
}

// A progressCounter counts the bytes of one attempt.
type progressCounter struct {
	progress *progress
	attempt  uint64 // zero until its first bytes
	sent     int64
}

func (c *progressCounter) add(n int) {
	p := c.progress
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.attempt == 0 {
		p.latestAttempt++
		c.attempt = p.latestAttempt
	}
	c.sent += int64(n)
	if c.attempt == p.latestAttempt {
		p.report(c.sent, p.total)
	}
}
