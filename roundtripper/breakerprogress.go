package roundtripper

// The breaker ignores a failure that only interrupts a transfer which is advancing. Counting those
// would open the breaker that the transfer needs for its next request.

// isInterruptedAfterProgress applies before the response body: to an upload, or to the next chunk of a resumable one.
func (c *call) isInterruptedAfterProgress(o *outcome) bool {
	return c.options.FollowsProgress && o.delivery != notSent ||
		o.err != nil && o.attempt != nil && o.attempt.exchange.HasUploadProgress(o.err.Timeout())
}

// isResumingAfterProgress applies to the response body of a.
func (a *attempt) isResumingAfterProgress() bool {
	b := a.download.Load()
	if b == nil || !b.hasProgressed.Load() || a.getCall().checkDone(a.exchange.Caller()) != nil {
		return false
	}
	_, isStrong := b.version.getStrongValidator()
	return isStrong
}
