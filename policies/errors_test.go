package policies_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/bodydeadline"
	"github.com/holdfast/holdfast/policies"
)

func TestClassifyStatus(t *testing.T) {
	for expected, statuses := range map[policies.Class][]int{
		policies.Success:   {101, 200, 304, 400, 401, 403, 404, 409},
		policies.Transient: {408, 500, 502, 503, 504, 520, 524, 529, 599},
		policies.Throttled: {429},
		policies.Permanent: {501, 505, 525, 526},
	} {
		for _, status := range statuses {
			assert.Equal(t, expected, policies.Classify(&http.Response{StatusCode: status}, nil), status)
		}
	}
}

func TestClassifyError(t *testing.T) {
	newAlertError := func(code tls.AlertError) error {
		return &net.OpError{Op: "remote error", Err: errors.New(code.Error())}
	}
	for _, tc := range []struct {
		err   error
		class policies.Class
		kind  string
	}{
		{io.EOF, policies.Transient, "connection_lost"},
		{errors.New("boom"), policies.Transient, "other"},
		{&net.OpError{Op: "dial", Err: errors.New("refused")}, policies.Transient, "dial"},
		{&net.DNSError{IsTemporary: true}, policies.Transient, "dns"},
		{context.DeadlineExceeded, policies.Transient, "deadline_exceeded"},
		{policies.ErrTotalTimeout, policies.Transient, "total_timeout"},
		{bodydeadline.ErrTooSlow, policies.Transient, "body_idle"},
		{newAlertError(80), policies.Transient, "connection_lost"},
		{newAlertError(116), policies.Permanent, "tls"},
		{&net.DNSError{IsNotFound: true}, policies.Permanent, "dns"},
		{&tls.CertificateVerificationError{Err: errors.New("expired")}, policies.Permanent, "tls"},
		{x509.UnknownAuthorityError{}, policies.Permanent, "tls"},
		{tls.RecordHeaderError{}, policies.Permanent, "tls"},
		{context.Canceled, policies.Local, "canceled"},
		{&policies.Error{Local: true, Err: policies.ErrBulkheadFull}, policies.Local, "bulkhead_full"},
		{&policies.Error{Local: true, Err: errors.New("disk")}, policies.Local, "local"},
	} {
		err := fmt.Errorf("wrapped: %w", tc.err)
		assert.Equal(t, tc.class, policies.Classify(nil, err), err)
		assert.Equal(t, tc.kind, policies.ErrorType(err), err)
	}
	assert.Empty(t, policies.ErrorType(nil))
}

func TestErrorMatchesExactlyOneOutcomeSentinel(t *testing.T) {
	dns := &net.DNSError{Err: "timeout", IsTimeout: true}
	lastAttempt := fmt.Errorf("a layer: %w", &policies.Error{NotSent: true, Err: dns})
	call := &policies.Error{Err: lastAttempt}

	assert.ErrorIs(t, call, policies.ErrOutcomeUnknown)
	assert.NotErrorIs(t, call, policies.ErrNotSent)
	assert.ErrorIs(t, call, dns)
	assert.ErrorAs(t, call, new(*net.DNSError))
	assert.True(t, call.Timeout())

	assert.NotErrorIs(t, &policies.Error{NotSent: true, Err: call}, policies.ErrOutcomeUnknown)
	assert.NotErrorIs(t, &policies.Error{NotSent: true, Redirected: true, Err: dns}, policies.ErrNotSent)
}
