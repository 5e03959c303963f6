package tus

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// transientError is a failure that a later attempt may not repeat.
type transientError struct {
	error
	retryAfter time.Duration
}

func (e *transientError) Unwrap() error { return e.error }

func asTransient(err error) *transientError {
	transient, _ := errors.AsType[*transientError](err)
	return transient
}

// getStatusCode returns the status of the response that err describes, or zero.
func getStatusCode(err error) int {
	if statusErr, ok := errors.AsType[*roundtripper.StatusError](err); ok {
		return statusErr.StatusCode
	}
	return 0
}

// hasErrorCode reports whether err describes a response whose body starts with code, as tusd's do.
func hasErrorCode(err error, code string) bool {
	statusErr, ok := errors.AsType[*roundtripper.StatusError](err)
	return ok && bytes.HasPrefix(statusErr.Body, []byte(code))
}

// checkResponse closes the body of resp, and returns an error unless its status is 2xx.
func checkResponse(method string, resp *http.Response) error {
	statusErr, ok := errors.AsType[*roundtripper.StatusError](roundtripper.CheckStatus(resp))
	if !ok {
		resp.Body.Close()
		return nil
	}
	statusErr.Declined = "" // it would name WithoutRetry, although this package retries
	isTransient := policies.Classify(resp, nil).Retryable()
	switch resp.StatusCode {
	case http.StatusMovedPermanently, http.StatusFound:
		return fmt.Errorf("%s: %w; that redirect would change the method, so check the scheme and the trailing slash of endpoint", method, statusErr)
	case http.StatusConflict, http.StatusLocked:
		isTransient = true
	case http.StatusNotFound, http.StatusGone: // the next HEAD decides whether to recreate the upload
		isTransient = method == http.MethodPatch
	case http.StatusBadRequest: // tusd's status for a body that ended early
		isTransient = hasErrorCode(statusErr, "ERR_UPLOAD_INTERRUPTED") || hasErrorCode(statusErr, "ERR_UNEXPECTED_EOF")
	}
	err := fmt.Errorf("%s: %w", method, statusErr)
	if !isTransient || httpsyntax.ForbidsRetry(resp) {
		return err
	}
	retryAfter, _ := httpsyntax.ParseWait(resp)
	return &transientError{err, retryAfter}
}

// isTransientFailure reports a transport error that may not repeat, a timeout, or a rejection by a breaker or a limit.
func isTransientFailure(err error) bool {
	// A timeout in the queue of an inner stack has the class Local.
	callErr := policies.AsError(err)
	return policies.Classify(nil, err).Retryable() || callErr != nil && callErr.Timeout() ||
		errors.Is(err, policies.ErrBreakerOpen) || errors.Is(err, policies.ErrBulkheadFull) || errors.Is(err, policies.ErrRateLimited)
}

// redactedError shortens a URL to its origin in the text of a third-party transport's error.
type redactedError struct {
	error
	url *url.URL
}

func (e *redactedError) Unwrap() error { return e.error }

func (e *redactedError) Error() string {
	return strings.ReplaceAll(e.error.Error(), e.url.String(), urlprefix.OriginOf(e.url).String())
}
