package outbox

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"runtime/debug"

	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// maxCrashCount is how often the process may exit during an entry's callbacks before it becomes a dead letter.
const maxCrashCount = 3

// isCrashSuspect reports whether r must run alone after a restart. Reconcile can
// block on a hung origin, so one exit during it does not justify delaying all others.
func (r *record) isCrashSuspect() bool {
	return r.CrashCount > 1 || r.CrashCount > 0 && r.Response != nil
}

// invokeCallback counts a crash on disk for the duration of callback. It returns a
// failure if it did not start callback, and otherwise the error of callback.
func (a *attempt) invokeCallback(hasNewFile bool, callback func() error) (*failure, error) {
	a.record.CrashCount++
	defer func() { a.record.CrashCount-- }()
	if f := a.saveCheckpoint(hasNewFile); f != nil {
		return f, nil
	}
	return nil, callWithRecover(callback)
}

// callWithRecover prevents a panic on one entry from ending every process that opens the outbox.
func callWithRecover(call func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		}
	}()
	return call()
}

// handleResponse saves the record, which makes a new response durable, and calls Config.Handle.
func (a *attempt) handleResponse(hasNewFile bool) *failure {
	var readErr error
	f, err := a.invokeCallback(hasNewFile, func() error {
		ctx, cancel := context.WithTimeout(a.ctx, a.config.Timeout)
		defer cancel()
		var resp *http.Response
		if resp, readErr = a.openResponse(ctx); readErr != nil {
			return readErr
		}
		defer resp.Body.Close()
		return a.config.Handle(ctx, a.record.toEntry(a.item.id), resp)
	})
	switch {
	case readErr != nil:
		return newReadFailure(readErr)
	case err != nil:
		return &failure{err: fmt.Errorf("Config.Handle: %w", err), label: "Handle failed"}
	}
	return f
}

func (a *attempt) openResponse(ctx context.Context) (*http.Response, error) {
	req, err := a.record.newRequest(ctx)
	if err != nil {
		return nil, err
	}
	stored := a.record.Response
	body, err := a.bodies.openVerified(a.item.id+responseSuffix, stored.Body)
	if err != nil {
		return nil, err
	}
	resp := newResponse(stored.Status, body, stored.Body.Size)
	resp.Header, resp.Request = stored.Header.clone(), req
	return resp, nil
}

// reconcileOutcome stores the response that Config.Reconcile finds, or sends the request if it is absent.
func (a *attempt) reconcileOutcome() *failure {
	ctx, cancel := context.WithTimeout(a.ctx, a.config.Timeout)
	defer cancel()
	var resp *http.Response
	f, err := a.invokeCallback(false, func() (err error) {
		resp, err = a.config.Reconcile(callopts.WithReconciliation(ctx), a.record.toEntry(a.item.id))
		return err
	})
	if resp != nil {
		if resp.Body == nil {
			resp.Body = http.NoBody
		}
		defer resp.Body.Close()
	}
	switch {
	case f != nil:
		return f
	case errors.Is(err, policies.ErrAbsent):
		a.record.clearOutcomeUnknown()
		return a.sendRequest()
	case err != nil:
	case resp == nil:
		err = errors.New("it returned neither a response nor an error")
	case isSuccess(resp):
		return a.storeResponse(resp)
	default:
		err = roundtripper.CheckStatus(resp)
	}
	return &failure{err: fmt.Errorf("Config.Reconcile: %w", err), label: "Reconcile failed", isOriginFailure: true}
}
