package chaos_test

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/http/httptrace"
	"os"
	"slices"
	"sync"
	"syscall"
)

// traceRecorder records a request's trace.
type traceRecorder struct {
	mu      sync.Mutex
	events  []string
	onEvent func(name string)
}

func (r *traceRecorder) add(name string, err error) {
	if err != nil {
		name += " failed"
	}
	r.mu.Lock()
	r.events = append(r.events, name)
	r.mu.Unlock()
	if r.onEvent != nil {
		r.onEvent(name)
	}
}

// listEvents omits the excluded hooks, whose order net/http does not guarantee.
func (r *traceRecorder) listEvents(excluded ...string) []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(r.events), func(name string) bool { return slices.Contains(excluded, name) })
}

func (r *traceRecorder) attachTo(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GetConn:              func(string) { r.add("GetConn", nil) },
		DNSStart:             func(httptrace.DNSStartInfo) { r.add("DNSStart", nil) },
		DNSDone:              func(i httptrace.DNSDoneInfo) { r.add("DNSDone", i.Err) },
		ConnectStart:         func(_, _ string) { r.add("ConnectStart", nil) },
		ConnectDone:          func(_, _ string, err error) { r.add("ConnectDone", err) },
		TLSHandshakeStart:    func() { r.add("TLSHandshakeStart", nil) },
		TLSHandshakeDone:     func(_ tls.ConnectionState, err error) { r.add("TLSHandshakeDone", err) },
		GotConn:              func(httptrace.GotConnInfo) { r.add("GotConn", nil) },
		WroteHeaders:         func() { r.add("WroteHeaders", nil) },
		WroteRequest:         func(i httptrace.WroteRequestInfo) { r.add("WroteRequest", i.Err) },
		GotFirstResponseByte: func() { r.add("GotFirstResponseByte", nil) },
	})
}

// describeError lists the properties of err that a program can test, except its text.
func describeError(err error) []string {
	if err == nil {
		return nil
	}
	timeout, _ := err.(interface{ Timeout() bool }) // as url.Error does
	opErr, dnsErr, syscallErr := findError[*net.OpError](err), findError[*net.DNSError](err), findError[*os.SyscallError](err)
	found := []string{"error"}
	for name, hasProperty := range map[string]bool{
		"Timeout":          timeout != nil && timeout.Timeout(),
		"EOF":              errors.Is(err, io.EOF),
		"ErrUnexpectedEOF": errors.Is(err, io.ErrUnexpectedEOF),
		"Canceled":         errors.Is(err, context.Canceled),
		"cause":            errors.Is(err, errCancelled),
		"certificate":      findError[*tls.CertificateVerificationError](err) != nil,
		"authority":        errors.As(err, new(x509.UnknownAuthorityError)),
		"DNS not found":    dnsErr != nil && dnsErr.IsNotFound,
		"DNS temporary":    dnsErr != nil && dnsErr.IsTemporary,
	} {
		if hasProperty {
			found = append(found, name)
		}
	}
	if opErr != nil {
		found = append(found, "OpError "+opErr.Op+" "+opErr.Net)
	}
	if dnsErr != nil {
		found = append(found, "DNSError "+dnsErr.Name+" "+dnsErr.Err)
	}
	if syscallErr != nil {
		found = append(found, "SyscallError "+findError[syscall.Errno](syscallErr).Error())
	}
	slices.Sort(found)
	return found
}

var errCancelled = errors.New("the caller cancelled")

func findError[T error](err error) (target T) {
	errors.As(err, &target)
	return target
}
