package roundtripper

import (
	"context"
	"sync"

	"github.com/holdfast/holdfast/internal/callopts"
)

// WithReport returns a context and a function that reports on the calls made under it,
// for use with an SDK that hides the response. The function is safe for concurrent use
// at any time; a call in progress contributes what is known so far.
//
// Over several calls, such as an SDK's own retries, Attempts and Timing are sums,
// OutcomeUnknown is true if it is for any call, and Route and Declined are those of the last to return.
func WithReport(ctx context.Context) (context.Context, func() Report) {
	sink := &reportSink{parent: getReportSink(callopts.From(ctx)), active: map[*callRecorder]struct{}{}}
	return callopts.With(ctx, func(o *callopts.Options) { o.Report = sink }), sink.getReport
}

// reportSink sums the calls under one WithReport. Its mutex is acquired before a recorder's.
type reportSink struct {
	parent *reportSink // of an enclosing WithReport, or nil

	mu        sync.Mutex
	active    map[*callRecorder]struct{}
	report    Report // Attempts and OutcomeUnknown cover only the calls that are not active
	durations phaseDurations
}

// IsReportSink implements callopts.ReportSink.
func (*reportSink) IsReportSink() {}

func getReportSink(options *callopts.Options) *reportSink {
	sink, _ := options.Report.(*reportSink)
	return sink
}

// updateAll applies update to s and its ancestors. s may be nil.
func (s *reportSink) updateAll(update func(*reportSink)) {
	for ; s != nil; s = s.parent {
		s.mu.Lock()
		update(s)
		s.mu.Unlock()
	}
}

func (s *reportSink) addCall(r *callRecorder) {
	s.updateAll(func(s *reportSink) { s.active[r] = struct{}{} })
}

func (s *reportSink) setLastResult(last Report) {
	s.updateAll(func(s *reportSink) { s.report.Route, s.report.Declined = last.Route, last.Declined })
}

// removeCall keeps only the totals of r, so that a long-lived context retains no calls.
func (s *reportSink) removeCall(r *callRecorder) {
	s.updateAll(func(s *reportSink) {
		if _, isActive := s.active[r]; isActive {
			delete(s.active, r)
			r.addTo(&s.report, &s.durations)
		}
	})
}

func (s *reportSink) getReport() Report {
	s.mu.Lock()
	defer s.mu.Unlock()
	report, durations := s.report, s.durations
	for r := range s.active {
		r.addTo(&report, &durations)
	}
	report.Timing = durations.toTiming()
	return report
}

func (r *callRecorder) addTo(report *Report, durations *phaseDurations) {
	r.mu.Lock()
	defer r.mu.Unlock()
	report.Attempts += r.event.Attempts
	report.OutcomeUnknown = report.OutcomeUnknown || r.event.OutcomeUnknown
	durations.add(r.stopwatch.read())
}
