package propertytest_test

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// checkNotLate checks that a Do or Read that has just returned did not exceed the caller's timeout.
func (c *call) checkNotLate(operation string, startedAt time.Time) {
	s, deadline := c.scenario, c.cancelAt
	var isRedirected bool
	var total time.Duration
	s.withLock(func() { isRedirected, total = s.counts["redirects"] > 0, s.stack.total })
	// Timeouts.Total restarts at each hop, and covers only the layers under it.
	totalApplies := s.stack.standard != nil && !s.stack.ignoresRetryAfter && !isRedirected && !c.usesPolling
	if c.cancelMode == "WithTimeouts" && !totalApplies || c.cancelMode == "Client.Timeout" && c.usesPolling {
		return
	}
	if c.cancelMode == "" && totalApplies && total > 0 {
		deadline = s.startedAt.Add(c.start + total)
	}
	if s.reusesConnections && c.upload == "slow one-shot" && !deadline.IsZero() {
		deadline = deadline.Add(100 * ms) // net/http is abandoned that long after it blocks in the source
	}
	if overrun := min(time.Since(deadline), time.Since(startedAt)); !deadline.IsZero() && overrun > 0 {
		s.reportViolation(c, "%s returned %v late", operation, overrun)
	}
}

func (c *call) checkError(err error) {
	s, holdfastErr := c.scenario, policies.AsError(err)
	if status := (*roundtripper.StatusError)(nil); holdfastErr == nil && errors.As(err, &status) {
		return // Poll's error for a status
	}
	c.checkCause(err)
	if holdfastErr == nil {
		if s.stack.standard != nil && !s.stack.hidesErrorTypes && c.cancelMode != "Client.Timeout" && !errors.Is(err, errSource) {
			s.reportViolation(c, "the error is not a *policies.Error")
		}
		return
	}
	if errors.Is(err, policies.ErrNotSent) == errors.Is(err, policies.ErrOutcomeUnknown) {
		s.reportViolation(c, "the error must match exactly one of ErrNotSent and ErrOutcomeUnknown")
	}
	if strings.Contains(holdfastErr.Error(), secret) || strings.Contains(holdfastErr.Error(), endpointSecret) {
		s.reportViolation(c, "the error message contains a secret")
	}
}

// checkCause checks that an error is not wrongly attributed to the caller.
func (c *call) checkCause(err error) {
	s := c.scenario
	isCanceled := !c.cancelAt.IsZero() && !time.Now().Before(c.cancelAt)
	switch isClosed := c.readMode == "closes during a Read"; {
	case isCanceled || isClosed:
	case c.usesPolling && c.cancelMode != "" && errors.Is(err, context.DeadlineExceeded): // a wait past the deadline is rejected immediately
	case errors.Is(err, context.Canceled):
		s.reportViolation(c, "the error is a cancellation, but the caller did not cancel")
	case errors.Is(err, http.ErrBodyReadAfterClose), errors.Is(err, errReadAfterClose):
		s.reportViolation(c, "a body was read after it was closed")
	case s.isFaultFree:
		s.reportViolation(c, "the call failed with no fault")
	}
}

// checkAfterRun compares the call's result with the servers' final records.
func (c *call) checkAfterRun() {
	s := c.scenario
	s.mu.Lock()
	isEnded, resp, err, sideEffects := c.isEnded, c.resp, c.err, c.sideEffects
	s.mu.Unlock()
	if !isEnded || resp == nil && err == nil {
		s.reportViolation(c, "the call never ended")
		return
	}
	if resp != nil {
		resp.Body.Close() // for a caller that omitted Close
	}
	if c.hasDuplicate(sideEffects) {
		s.reportViolation(c, "a %s was processed %d times", c.method, len(sideEffects))
	}

	isLocal := resp != nil && resp.Header.Get(localResponseHeader) != ""
	switch isUnknown := roundtripper.OutcomeUnknown(resp, err); {
	case errors.Is(err, policies.ErrNotSent) && len(sideEffects) > 0:
		s.reportViolation(c, "ErrNotSent was returned for a request that was processed")
	case err == nil && resp.StatusCode < http.StatusBadRequest && !isLocal:
		if len(sideEffects) == 0 && c.method != http.MethodGet && c.method != http.MethodHead && resp.StatusCode != http.StatusTemporaryRedirect {
			s.reportViolation(c, "status %d was returned for a request that was not processed", resp.StatusCode)
		}
	case !isUnknown && len(sideEffects) > 0:
		s.reportViolation(c, "OutcomeUnknown is false for a request that was processed")
	case isUnknown:
		s.incrementCounter("outcome unknown")
	default:
		s.incrementCounter("not sent")
	}
}

func (c *call) hasDuplicate(sideEffects []*sideEffect) bool {
	if c.method != http.MethodPost && c.method != http.MethodPatch || c.key == "WithIdempotent" {
		return false
	}
	accepted := slices.ContainsFunc(sideEffects, func(effect *sideEffect) bool { return effect.acceptsDuplicates })
	for i, effect := range sideEffects {
		if i > 0 && !accepted || slices.ContainsFunc(sideEffects[:i], func(earlier *sideEffect) bool { return earlier.route == effect.route }) {
			return true
		}
	}
	return false
}
