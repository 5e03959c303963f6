package outbox

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/holdfast/holdfast/roundtripper"
)

// Run delivers entries until ctx ends or the outbox is closed. It then waits for the
// active entries and returns nil. Delivery and disk failures do not end it: they go
// to Config.OnFailure. Only one call of Run may be in progress.
//
// Entries for one URL are delivered in the order stored (see Config.OrderKey). An
// origin that keeps failing is probed with backoff, and its first success resumes its backlog.
func (o *Outbox) Run(ctx context.Context) error {
	if o.config.Transport == nil || o.config.Handle == nil {
		return errors.New("outbox: Run needs Config.Transport and Config.Handle")
	}
	select {
	case o.runPermit <- struct{}{}:
		defer func() { <-o.runPermit }()
	default:
		if o.openContext.Err() == nil {
			return errors.New("outbox: Run is already in progress")
		}
	}
	if o.openContext.Err() != nil {
		return fmt.Errorf("outbox: %w", ErrClosed)
	}
	ctx, cancel := o.withCloseCancel(ctx)
	defer cancel()
	// The layer also traces a plain transport, for proof that a request was not sent.
	transport := roundtripper.Chain(o.config.Transport, roundtripper.TotalTimeout(o.config.Timeout))
	runAttempt := func(item *queueItem) { (&attempt{Outbox: o, ctx: ctx, transport: transport, item: item}).run() }

	// Each runs alone, so that another crash is attributed to it and interrupts no delivery.
	for ; len(o.crashSuspects) > 0 && ctx.Err() == nil; o.crashSuspects = o.crashSuspects[1:] {
		if item := o.queue.tryAcquire(o.crashSuspects[0]); item != nil {
			runAttempt(item)
		}
	}

	var workers sync.WaitGroup
	defer workers.Wait()
	for {
		item := o.queue.acquireNext(ctx)
		if item == nil {
			return nil
		}
		workers.Go(func() { runAttempt(item) })
	}
}
