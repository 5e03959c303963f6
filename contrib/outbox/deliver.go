package outbox

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// maxInlineResponseBytes is the largest response body stored in its record, which saves a file and two syncs.
const maxInlineResponseBytes = 2 << 10

// sendRequest delivers the entry and stores a successful response.
func (a *attempt) sendRequest() *failure {
	r, name := a.record, a.item.id+requestSuffix
	ctx, cancel := a.newDeliveryContext()
	defer cancel()
	req, err := r.newRequest(ctx)
	if err == nil {
		req.Body, err = a.bodies.openVerified(name, r.Body)
	}
	if err != nil {
		return newReadFailure(err)
	}
	body := r.Body // the transport may call GetBody after this attempt has ended
	req.ContentLength = body.Size
	req.GetBody = func() (io.ReadCloser, error) { return a.bodies.open(name, body) }

	// After a crash, the next process must assume that the request was processed.
	wasUnknown := r.isOutcomeUnknown()
	if !wasUnknown {
		r.UnknownSince = time.Now()
	}
	f, maybeProcessed := a.saveCheckpoint(false), false
	if f == nil {
		f, maybeProcessed = a.roundTrip(req, wasUnknown)
	} else {
		req.Body.Close()
	}
	if !maybeProcessed && !wasUnknown {
		r.clearOutcomeUnknown()
	}
	return f
}

// newDeliveryContext limits a delivery to the period in which it is safe.
func (a *attempt) newDeliveryContext() (context.Context, context.CancelFunc) {
	// A backup cannot deduplicate earlier deliveries, and the record does not store the route.
	r, ctx := a.record, roundtripper.WithoutFallback(a.ctx)
	if r.KeyHeader != "" {
		ctx = callopts.With(ctx, func(o *callopts.Options) { o.Affinity = a.newAffinity() })
	}
	switch {
	case r.Idempotent:
		return context.WithCancel(roundtripper.WithIdempotent(ctx))
	case r.isOutcomeUnknown():
		return context.WithDeadline(ctx, r.UnknownSince.Add(a.config.KeyLifetime))
	case r.isRepeatable():
		return context.WithCancel(ctx)
	}
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(a.ctx, func() {
		select {
		case <-time.After(a.config.Grace):
			cancel()
		case <-ctx.Done():
		}
	})
	return ctx, func() {
		stop()
		cancel()
	}
}

var errEndpointRemoved = errors.New("the load balancer no longer has the endpoint that may have processed the request")

// newAffinity stores the endpoint of a load balancer before it receives the key, which no other can deduplicate.
func (a *attempt) newAffinity() *callopts.Affinity {
	r, owner := a.record, a.record.EndpointID
	return &callopts.Affinity{EndpointID: owner, BeforeSend: func(endpointID string) error {
		if endpointID == r.EndpointID {
			return nil
		}
		if owner != "" {
			r.KeySpent = true
			return errEndpointRemoved
		}
		r.EndpointID = endpointID
		return a.saveRecord(false)
	}}
}

func (a *attempt) roundTrip(req *http.Request, wasUnknown bool) (f *failure, maybeProcessed bool) {
	req, monitor := monitorSend(req)
	var resp *http.Response
	err := callWithRecover(func() (err error) {
		resp, err = a.transport.RoundTrip(req)
		return err
	})
	if err != nil {
		// No error is permanent: being offline also causes DNS and certificate errors.
		maybeProcessed = roundtripper.OutcomeUnknown(nil, err) && !monitor.provesNotSent(err)
		isRejected := errors.Is(err, policies.ErrBreakerOpen) || errors.Is(err, policies.ErrBulkheadFull) || errors.Is(err, policies.ErrRateLimited)
		label := "error " + policies.ErrorType(err)
		return &failure{err: err, label: label, isUncounted: isRejected && !maybeProcessed, isOriginFailure: true}, maybeProcessed
	}
	defer resp.Body.Close()
	if isSuccess(resp) {
		return a.storeResponse(resp), true
	}
	// Many servers respond to a successful POST with a redirect.
	maybeProcessed = roundtripper.OutcomeUnknown(resp, nil) || resp.StatusCode < http.StatusBadRequest
	f = classifyStatus(resp, a.record.KeyHeader != "" && (wasUnknown || maybeProcessed))
	if !f.isOriginFailure && f.isPermanent {
		a.queue.recordSuccess(a.item) // the origin is up, and rejected only this entry
	}
	return f, maybeProcessed
}

func isSuccess(resp *http.Response) bool {
	return resp.StatusCode/100 == 2 || resp.StatusCode == http.StatusSeeOther
}

// classifyStatus consumes resp. isKeyInUse means that the server may still be processing the entry's key.
func classifyStatus(resp *http.Response, isKeyInUse bool) *failure {
	status := resp.StatusCode
	f := &failure{label: fmt.Sprint("status ", status)}
	switch {
	case httpsyntax.ForbidsRetry(resp) && status >= http.StatusInternalServerError:
		f.isPermanent, f.isOriginFailure = true, true
	case status == http.StatusConflict && isKeyInUse:
	case status == http.StatusUnauthorized, status == http.StatusProxyAuthRequired, // credentials come from Transport, not from the entry
		status >= http.StatusInternalServerError, policies.Classify(resp, nil).Retryable():
		f.isOriginFailure = true
	default:
		// Some services reject expired credentials with 403. Backing off keeps that from failing the whole backlog.
		f.isPermanent, f.isOriginFailure = true, status == http.StatusForbidden
	}
	f.retryAfter, _ = httpsyntax.ParseWait(resp)
	f.err = roundtripper.CheckStatus(resp)
	return f
}

// storeResponse writes the body and adds resp to the record, which the caller must save.
func (a *attempt) storeResponse(resp *http.Response) *failure {
	r, stored := a.record, &storedResponse{Status: resp.StatusCode}
	var err error
	if stored.Header, err = a.config.captureResponseHeader(resp.Header); err == nil {
		stored.Body, err = a.writeResponseBody(http.MaxBytesReader(nil, resp.Body, a.config.MaxResponseBytes))
	}
	if err != nil {
		isTooLarge := errors.Is(err, errHeaderTooLarge)
		if _, ok := errors.AsType[*http.MaxBytesError](err); ok {
			isTooLarge, err = true, fmt.Errorf("its body is too large (Config.MaxResponseBytes = %d)", a.config.MaxResponseBytes)
		}
		label := fmt.Sprintf("status %d, but the response was not stored", resp.StatusCode)
		return &failure{err: fmt.Errorf("%s: %w", label, err), label: label, isPermanent: isTooLarge, isOriginFailure: true}
	}
	a.queue.recordSuccess(a.item)
	a.quota.add(0, 0, stored.Body.Size)
	r.clearOutcomeUnknown()
	r.State, r.Response, r.Attempts, r.CrashCount, r.Failure = Answered, stored, 1, 0, ""
	return nil
}
