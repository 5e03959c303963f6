package callopts

import "context"

// ReportSink is the destination that roundtripper.WithReport sets. Only that package implements it.
type ReportSink interface{ IsReportSink() }

// CallEndedSkipper is a transport from roundtripper.Observe. SkipCallEnded, before its first
// use, keeps an internal observer from causing calls to be timed.
type CallEndedSkipper interface{ SkipCallEnded() }

type resendCountKey struct{}

// WithResendCount tells an observer how many sends, on all routes, preceded the attempt of its event.
func WithResendCount(ctx context.Context, count int) context.Context {
	return context.WithValue(ctx, resendCountKey{}, count)
}

// ResendCount returns that count, or zero.
func ResendCount(ctx context.Context) int {
	count, _ := ctx.Value(resendCountKey{}).(int)
	return count
}
