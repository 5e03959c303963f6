package tus

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/policies"
)

const (
	minProgress    = 256 << 10 // the advance of the offset that resets failureCount
	retryChunkSize = 16 << 10  // the size of the first PATCH after a failure, without Options.ChunkSize
	maxDelay       = 30 * time.Second
	maxRetryAfter  = 5 * time.Minute
	maxRecreations = 3
)

// run sends chunks until the server holds the whole source.
func (u *upload) run(ctx context.Context) error {
	if err := u.synchronizeWithRetries(ctx); err != nil {
		return err
	}
	u.progressOffset, u.previousChunkStart = u.offset, u.offset
	for chunkSize := u.source.size; u.offset < u.source.size; {
		failure := u.sendChunk(ctx, cmp.Or(u.opts.ChunkSize, chunkSize))
		if failure == nil {
			chunkSize += min(chunkSize, u.source.size-chunkSize)
		} else {
			// A small request can complete, and so pass a proxy that discards incomplete bodies.
			chunkSize = retryChunkSize
			u.failureCount++
			if err := u.waitToRetry(ctx, failure, u.failureCount); err != nil {
				return err
			}
			if err := u.synchronizeWithRetries(ctx); err != nil {
				return err
			}
			if u.offset == u.source.size && hasErrorCode(failure, "ERR_INTERNAL_SERVER_ERROR") {
				u.mayBeComplete = true // tusd's store or hook failed after the last byte, and no request repeats that step
				return failure
			}
		}
		// progressOffset never decreases, so a server that loses data cannot cause endless retries.
		if u.offset == u.source.size || u.offset-u.progressOffset >= min(minProgress, cmp.Or(u.opts.ChunkSize, minProgress)) {
			u.progressOffset, u.failureCount = u.offset, 0
		}
		if u.failureCount >= u.opts.MaxAttempts {
			return fmt.Errorf("too little progress (Options.MaxAttempts = %d): %w", u.opts.MaxAttempts, failure)
		}
	}
	return nil
}

func (u *upload) synchronizeWithRetries(ctx context.Context) error {
	for attempt := 1; ; attempt++ {
		failure := u.synchronize(ctx)
		if failure == nil || u.source.size == 0 && u.mayBeComplete {
			return failure
		}
		if attempt == u.opts.MaxAttempts && asTransient(failure) != nil {
			return fmt.Errorf("no attempts left (Options.MaxAttempts = %d): %w", attempt, failure)
		}
		if err := u.waitToRetry(ctx, failure, attempt); err != nil {
			return err
		}
	}
}

// synchronize gets the server's offset, and creates the upload if it does not exist.
func (u *upload) synchronize(ctx context.Context) error {
	if u.url == "" {
		return u.create(ctx)
	}
	err := u.fetchOffset(ctx)
	status := getStatusCode(err)
	isMissing := status == http.StatusNotFound || status == http.StatusGone || status == http.StatusForbidden && asTransient(err) == nil
	switch {
	case !isMissing:
		return err
	case u.mayCompleteLater || u.mayBeComplete: // servers also remove completed uploads, and another would be a duplicate
		u.mayBeComplete = true
		return err
	case u.recreationCount == maxRecreations:
		return fmt.Errorf("the upload is missing after it was recreated %d times: %w", maxRecreations, err)
	}
	if err = u.create(ctx); err == nil {
		u.recreationCount++
	}
	return err
}

// waitToRetry waits for the backoff after failure, or returns why there is no retry.
func (u *upload) waitToRetry(ctx context.Context, failure error, failureCount int) error {
	transient := asTransient(failure)
	if transient == nil {
		return failure
	}
	if transient.retryAfter > maxRetryAfter {
		return fmt.Errorf("Retry-After exceeds the limit of %v: %w", maxRetryAfter, failure)
	}
	delay := policies.AtLeast(transient.retryAfter, policies.Backoff(failureCount, u.opts.BaseDelay, maxDelay))
	if deadline, ok := ctx.Deadline(); ok && delay >= time.Until(deadline) {
		return fmt.Errorf("%w before the next attempt: %w", context.DeadlineExceeded, failure)
	}
	select {
	case <-time.After(delay):
		return nil
	case <-ctx.Done():
		return fmt.Errorf("%w before the next attempt: %w", nethttp.ContextError(ctx), failure)
	}
}
