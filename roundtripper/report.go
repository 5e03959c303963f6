package roundtripper

import (
	"errors"
	"net/http"

	"github.com/holdfast/holdfast/policies"
)

// Report is what happened on the way to a call's response or error.
type Report struct {
	// Attempts counts the sends on all routes before the response arrived, including
	// net/http's own resends. Requests that resume its body are not among them.
	Attempts int
	// Route is the fallback route that responded, counted from 1, or 0 for the primary.
	Route int
	// Declined is why a failure was not retried, or empty.
	Declined policies.Reason
	// OutcomeUnknown is the result of [OutcomeUnknown]. From [WithReport] it
	// is also true if reading the body of a successful response failed.
	OutcomeUnknown bool
	// Timing sums to the call's duration. Only [WithReport] measures it.
	Timing Timing
}

// ReportOf takes what a client or a transport returned. After a redirect it describes the last hop.
func ReportOf(resp *http.Response, err error) Report {
	if e := policies.AsError(err); e != nil {
		return Report{Attempts: e.Attempts, Declined: e.Declined, OutcomeUnknown: OutcomeUnknown(resp, err)}
	}
	if resp != nil {
		o := getOutcome(resp)
		report := o.getReport()
		report.OutcomeUnknown = OutcomeUnknown(resp, err)
		return report
	}
	if status, ok := errors.AsType[*StatusError](err); ok {
		return status.Report
	}
	return Report{OutcomeUnknown: err != nil && OutcomeUnknown(nil, err)}
}

func (o *outcome) getReport() Report {
	return Report{Attempts: int(o.history.attemptCount), Route: o.route.getNumber(), Declined: o.declined, OutcomeUnknown: o.isUnknown()}
}

// OutcomeUnknown reports whether the server may have processed a call that did
// not succeed. In doubt it is true. It is false for a success, for a request that
// was provably not processed, and for a 4xx that rejects the only attempt that
// counted. For a response from a route's Respond it describes the earlier routes.
func OutcomeUnknown(resp *http.Response, err error) bool {
	if status, ok := errors.AsType[*StatusError](err); ok && policies.AsError(err) == nil {
		return status.outcomeUnknown
	}
	if err != nil || resp == nil {
		return resp != nil || !errors.Is(err, policies.ErrNotSent) || errors.Is(err, policies.ErrOutcomeUnknown)
	}
	o := getOutcome(resp)
	o.resp = resp
	return o.isUnknown()
}

func (o *outcome) isUnknown() bool {
	resp := o.resp
	if resp == nil {
		return OutcomeUnknown(nil, o.getError())
	}
	isLocalResponse := o.route.respondsLocally()
	if !isLocalResponse && resp.StatusCode < http.StatusBadRequest {
		return false
	}
	hasEarlier := o.getRedirectHistory().maybeProcessedCount > 0 || resp.Request != nil && resp.Request.Response != nil
	return hasEarlier || !isLocalResponse && o.delivery == maybeProcessed &&
		(resp.StatusCode >= http.StatusInternalServerError || resp.StatusCode == http.StatusRequestTimeout)
}
