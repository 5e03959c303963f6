package chaos

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"net"
	"net/http"
	"os"
	"sync/atomic"
	"time"
)

// Refuse fails the dial, as when nothing listens on the port. Nothing is sent.
func Refuse() Rule {
	return newConnectRule("Refuse", stageDial, func(conn simulatedConn) error {
		return conn.dial(func() error { return conn.newDialError(os.NewSyscallError("connect", errRefused)) })
	})
}

// DialTimeout leaves the dial pending, and fails it with a timeout after d,
// which may be [Forever]. Nothing is sent.
func DialTimeout(d time.Duration) Rule {
	mustBeNonNegative("DialTimeout", d)
	return newConnectRule("DialTimeout("+formatDuration(d)+")", stageDial, func(conn simulatedConn) error {
		return conn.dial(func() error {
			if err := sleep(conn.req.Context(), d); err != nil {
				return err
			}
			return conn.newDialError(dialTimeoutError{})
		})
	})
}

// NoSuchHost fails the DNS lookup permanently: the name does not exist. Nothing is sent.
func NoSuchHost() Rule {
	return newDNSRule("NoSuchHost", net.DNSError{Err: "no such host", IsNotFound: true})
}

// DNSFailure fails the DNS lookup temporarily, as a resolver's SERVFAIL does.
// Nothing is sent.
func DNSFailure() Rule {
	return newDNSRule("DNSFailure", net.DNSError{Err: "server misbehaving", IsTemporary: true})
}

// BadCertificate fails the TLS handshake with a certificate from an unknown
// authority, whatever the URL's scheme. Nothing is sent.
func BadCertificate() Rule {
	return newTLSRule("BadCertificate", func(simulatedConn) error {
		cert := new(x509.Certificate)
		return &tls.CertificateVerificationError{
			UnverifiedCertificates: []*x509.Certificate{cert},
			Err:                    x509.UnknownAuthorityError{Cert: cert},
		}
	})
}

// ResetHandshake resets the connection during the TLS handshake, whatever the
// URL's scheme. Nothing is sent.
func ResetHandshake() Rule {
	return newTLSRule("ResetHandshake", func(conn simulatedConn) error { return conn.reset("read") })
}

// SlowConnect makes the request wait d for its connection, and then continue.
func SlowConnect(d time.Duration) Rule {
	mustBeNonNegative("SlowConnect", d)
	return newRule("SlowConnect("+formatDuration(d)+")", stageBeforeConnect, func(req *http.Request, next nextTransport) (*http.Response, error) {
		conn := newSimulatedConn(req)
		conn.fireGetConn()
		if err := sleep(req.Context(), d); err != nil {
			return nil, failRequest(req, err)
		}
		if conn.trace.GetConn == nil {
			return next.send(req)
		}
		var hasCalledGetConn atomic.Bool
		trace := *conn.trace
		trace.GetConn = func(getHostPort string) {
			if hasCalledGetConn.Swap(true) { // the first is the one reported above
				conn.trace.GetConn(getHostPort)
			}
		}
		resp, err := next.send(conn.replaceTrace(&trace))
		if !hasCalledGetConn.Load() {
			// The base fires no hooks. GetConn alone would imply that it sent nothing.
			conn.fireGotConn(func(error) {})
		}
		return resp, err
	})
}

func newConnectRule(name string, faultStage stage, fail func(simulatedConn) error) Rule {
	return newRule(name, faultStage, func(req *http.Request, _ nextTransport) (*http.Response, error) {
		return nil, failRequest(req, fail(newSimulatedConn(req)))
	})
}

func newDNSRule(name string, template net.DNSError) Rule {
	return newConnectRule(name, stageResolve, func(conn simulatedConn) error {
		err := template
		err.Name = conn.host
		conn.fireGetConn()
		conn.resolve(&err)
		return &net.OpError{Op: "dial", Net: "tcp", Err: &err}
	})
}

func newTLSRule(name string, fail func(simulatedConn) error) Rule {
	return newConnectRule(name, stageHandshake, func(conn simulatedConn) error {
		_ = conn.dial(returnNil)
		return conn.handshake(func() error { return fail(conn) })
	})
}

func (conn simulatedConn) newDialError(err error) error {
	return &net.OpError{Op: "dial", Net: "tcp", Addr: conn.getRemoteAddr(), Err: err}
}

// dialTimeoutError matches both deadline errors, because a real dial ends with
// whichever of its two timers fires first.
type dialTimeoutError struct{}

func (dialTimeoutError) Error() string   { return "i/o timeout" }
func (dialTimeoutError) Timeout() bool   { return true }
func (dialTimeoutError) Temporary() bool { return true }

func (dialTimeoutError) Is(target error) bool {
	return target == context.DeadlineExceeded || target == os.ErrDeadlineExceeded
}
