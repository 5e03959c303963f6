package policies

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/http"
	"slices"
	"strings"

	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/internal/nethttp"
	"github.com/holdfast/holdfast/internal/sentinel"
)

// Class is the classification of an attempt's outcome, for retries and the breaker.
type Class int

const (
	// Success is a response from a healthy server, including a 404. It is not retried.
	Success Class = iota
	// Transient is a failure that may be temporary. It is retried and, unless it is a 408, counts against the origin.
	Transient
	// Throttled is a healthy server that requests a lower rate. It is retried, and the breaker ignores it.
	Throttled
	// Permanent is a failure that would only repeat. It is not retried. As a
	// response it counts against the origin. As an error it does not, so that an
	// open breaker never hides a bad certificate or a misspelt host.
	Permanent
	// Local is a client-side outcome: a cancellation, a rejection by a layer,
	// an invalid request or a failing body source. It is not retried.
	Local
)

// Retryable reports whether another attempt could succeed.
func (c Class) Retryable() bool { return c == Transient || c == Throttled }

// Classifier classifies an outcome, of which either resp or err is nil. It must
// not read the body, except through roundtripper.PeekBody. To extend the default, handle a case and pass the rest to [Classify].
type Classifier = func(resp *http.Response, err error) Class

// Classify is the default Classifier.
func Classify(resp *http.Response, err error) Class {
	if err != nil {
		return classifyError(err)
	}
	status := resp.StatusCode
	if status < http.StatusBadRequest {
		return Success
	}
	shouldRetry, _ := httpsyntax.ParseShouldRetry(resp)
	switch {
	case status >= http.StatusInternalServerError && !shouldRetry && slices.Contains(permanentServerErrors, status):
		return Permanent
	case status >= http.StatusInternalServerError, status == http.StatusRequestTimeout:
		return Transient
	case status == http.StatusTooManyRequests, shouldRetry:
		return Throttled
	case status == http.StatusForbidden:
		if _, hasWait := httpsyntax.ParseWait(resp); hasWait {
			return Throttled
		}
	}
	return Success
}

// permanentServerErrors describe the request or the server's configuration. 525 and 526 are Cloudflare's TLS failures at the origin.
var permanentServerErrors = []int{
	http.StatusNotImplemented, http.StatusHTTPVersionNotSupported, http.StatusVariantAlsoNegotiates, http.StatusInsufficientStorage,
	http.StatusLoopDetected, http.StatusNotExtended, http.StatusNetworkAuthenticationRequired, 525, 526,
}

func classifyError(err error) Class {
	if e := AsError(err); e != nil && e.Local || errors.Is(err, context.Canceled) {
		return Local
	}
	if dns, ok := errors.AsType[*net.DNSError](err); ok && dns.IsNotFound && !errors.Is(err, sentinel.ErrResolvedRecently) ||
		isTLSMismatch(err) || hasType[*net.AddrError](err) ||
		nethttp.IsResponseHeaderTooLarge(err) {
		return Permanent
	}
	return Transient
}

// transientAlerts follow corruption in transit (bad_record_mac, decryption_failed,
// record_overflow) or an overload (internal_error, user_canceled).
var transientAlerts = []tls.AlertError{20, 21, 22, 80, 90}

// isTLSMismatch reports whether err is a certificate or protocol negotiation failure.
func isTLSMismatch(err error) bool {
	if op, ok := errors.AsType[*net.OpError](err); ok && op.Op == "remote error" {
		// crypto/tls does not export the type of a peer's alert.
		return op.Err == nil || !slices.ContainsFunc(transientAlerts, func(alert tls.AlertError) bool { return op.Err.Error() == alert.Error() })
	}
	if record, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		return !strings.HasPrefix(record.Msg, "oversized record") && !strings.HasPrefix(record.Msg, "received record with version")
	}
	return hasType[*tls.CertificateVerificationError](err) ||
		hasType[x509.UnknownAuthorityError](err) || hasType[x509.HostnameError](err) ||
		hasType[x509.CertificateInvalidError](err) || errors.Is(err, http.ErrSchemeMismatch)
}

func hasType[T error](err error) bool {
	_, ok := errors.AsType[T](err)
	return ok
}
