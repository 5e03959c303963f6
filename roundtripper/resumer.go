package roundtripper

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/internal/sentinel"
	"github.com/holdfast/holdfast/policies"
)

const (
	// With these delays, the default three resumes span at least 3s without a Retry layer.
	resumeBaseDelay = 2 * time.Second
	resumeMaxDelay  = 30 * time.Second
	// maxRangePosition ends a range of a representation of unknown size (RFC 8673, section 4).
	maxRangePosition = 1<<53 - 1
)

// resumer requests and reads the rest of an interrupted download, on the goroutine that calls Read.
type resumer struct {
	body            *resumableBody
	rangeEnd        int64 // exclusive
	noProgressCount int   // resumes since the last substantial progress
	rangeErr        error // that ended the last range, until the next one is installed
	terminalErr     error
}

func (r *resumer) read(p []byte) (int, error) {
	for r.terminalErr == nil {
		if r.rangeErr != nil {
			r.terminalErr = r.resume()
		} else if n := r.readRange(p); n > 0 || r.rangeErr == nil {
			return n, r.terminalErr
		}
	}
	return 0, r.terminalErr
}

func (r *resumer) readRange(p []byte) int {
	b := r.body
	n, err := b.rangeBody.Read(p[:min(int64(len(p)), r.rangeEnd-b.offset)])
	switch b.advance(n); {
	case b.offset > b.span.Last:
		r.terminalErr = io.EOF
		_ = b.Close() // every byte has been read
	case err == io.EOF || err == nil && b.offset == r.rangeEnd:
		r.rangeErr = io.ErrUnexpectedEOF // a 206 may be shorter than the requested range
	default:
		r.rangeErr = err
	}
	return n
}

// resume replaces the range that failed, or returns the error that ends the download.
func (r *resumer) resume() error {
	b := r.body
	validator, isStrong := b.version.getStrongValidator()
	switch offset := b.offset; {
	case errors.Is(r.rangeErr, http.ErrBodyReadAfterClose):
		return r.rangeErr
	case b.span.Last >= 0 && offset == b.span.Last+1:
		_ = b.Close() // every byte has been read
		return io.EOF
	case !isStrong, b.span.Last >= 0 && offset > b.span.Last:
		return r.rangeErr
	}
	b.rangeBody.Close()
	if b.cancel != nil {
		b.cancel()
	}
	// Low throughput is no progress, or resuming would undo Timeouts.MinRate.
	if b.hasProgressed.Load() {
		if b.resetProgress(); !errors.Is(r.rangeErr, sentinel.ErrTooSlow) {
			r.noProgressCount = 0
		}
	}
	ctx, cancel := context.WithCancel(b.req.Context())
	b.call.prepareResume()
	if b.setRange(http.NoBody, cancel) {
		if body := r.fetchRange(rangeRequest{ctx: ctx, validator: validator, first: b.offset, last: b.span.Last}); body != nil && b.setRange(body, cancel) {
			emit(&b.call, b.req, policies.Resumed{Call: b.call.describeCall(b.req), Offset: b.offset})
			r.rangeErr = nil
			return nil
		}
	}
	cancel()
	if doneErr := b.call.checkDone(b.req); doneErr != nil && !errors.Is(r.rangeErr, doneErr) {
		return errorChain{doneErr, r.rangeErr}
	}
	return r.rangeErr
}

// prepareResume clears what applied only to the wait for the first headers.
func (c *call) prepareResume() {
	c.headerDeadline, c.breakerPermit, c.nextRoute, c.usedAttempts, c.isResuming = deadline{}, breakerPermit{}, noRoute, 0, true
}

// rangeRequest is what a resume changes in a request of the download.
type rangeRequest struct {
	ctx         context.Context
	validator   string
	first, last int64 // last is -1 for an open range
}

func (r rangeRequest) applyTo(req *http.Request) *http.Request {
	value := fmt.Sprintf("bytes=%d-", r.first)
	if r.last >= 0 {
		value += fmt.Sprint(r.last)
	}
	out := withHeader(req, "If-Range", r.validator).WithContext(r.ctx)
	out.Header.Set("Range", value)
	return out
}

// fetchRange returns the body of the next range, or nil.
func (r *resumer) fetchRange(request rangeRequest) io.ReadCloser {
	b, req := r.body, r.body.req.WithContext(request.ctx)
	for retryAfter := time.Duration(0); r.noProgressCount < b.layer.policy.MaxResumes && r.waitBackoff(req, retryAfter); {
		r.noProgressCount++
		o, source := b.sendRange(request)
		if o.resp != nil && o.resp.StatusCode == http.StatusRequestedRangeNotSatisfiable && request.last < 0 {
			bodyio.CloseResponse(o.resp)
			request.last = maxRangePosition // some servers accept only a range with both ends
			o, source = b.sendRange(request)
		}
		if o.resp != nil && r.acceptRange(o.resp, source) {
			b.attachTo(o.attempt)
			return o.resp.Body
		}
		isTemporary := isTemporaryFailure(&o, b.call.rules)
		if retryAfter = 0; o.resp != nil {
			retryAfter = max(o.retryAfter, 0)
		}
		if bodyio.CloseResponse(o.resp); !isTemporary || retryAfter > resumeMaxDelay {
			break
		}
	}
	return nil
}

// isTemporaryFailure is false once a Retry layer has used its attempts, so that the two limits do not multiply.
// The budget and the breaker are shared, and reject most downloads that one outage interrupts together.
func isTemporaryFailure(o *outcome, rules *retryRules) bool {
	switch o.declined {
	case policies.BudgetEmpty, policies.AttemptRefused:
		return true
	case "", policies.RetryDisabled:
		return o.isRejectedLocally() || o.classify(rules).Retryable() && (o.resp == nil || !httpsyntax.ForbidsRetry(o.resp))
	}
	return false
}

// waitBackoff delays a resume that follows one without progress, and reports whether the call continues.
func (r *resumer) waitBackoff(req *http.Request, retryAfter time.Duration) bool {
	c := &r.body.call
	if r.noProgressCount == 0 {
		return c.checkDone(req) == nil
	}
	timeLeft := c.getTimeLeft(req)
	wait := policies.AtLeast(retryAfter, min(policies.Backoff(r.noProgressCount, resumeBaseDelay, resumeMaxDelay), timeLeft/2))
	return wait < timeLeft && c.wait(req, wait, nil) == nil
}

// acceptRange makes resp the current range if it continues the download exactly. source is the hop that returned it.
func (r *resumer) acceptRange(resp *http.Response, source downloadHop) bool {
	b := r.body
	span, ok := getPartialSpan(resp)
	total, last := max(b.span.Total, span.Total), b.span.Last
	if last < 0 {
		last = total - 1
	}
	hasBothSizes := b.span.Total >= 0 && span.Total >= 0
	switch {
	case !ok, span.First != b.offset, last < 0, total >= 0 && max(span.Last, last) >= total:
	case hasBothSizes && span.Total != b.span.Total:
	case !b.version.matchesPartial(getVersion(resp.Header), hasBothSizes):
	case source.req.URL.Path != b.req.URL.Path && !b.version.hasUniqueTag():
	default:
		b.downloadHop, b.span.Total, b.span.Last, r.rangeEnd = source, total, last, min(span.Last, last)+1
		b.progressOffset = min(b.progressOffset, b.getProgressOffset()) // the size may be new
		return true
	}
	return false
}
