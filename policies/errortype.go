package policies

import (
	"context"
	"errors"
	"io"
	"net"

	"github.com/holdfast/holdfast/internal/sentinel"
)

var errorTypes = []struct {
	err  error
	name string
}{
	{ErrBreakerOpen, "breaker_open"},
	{ErrBulkheadFull, "bulkhead_full"},
	{ErrRateLimited, "rate_limited"},
	{ErrConnectTimeout, "connect_timeout"},
	{ErrAttemptTimeout, "attempt_timeout"},
	{ErrTotalTimeout, "total_timeout"},
	{sentinel.ErrIdle, "body_idle"},
	{context.Canceled, "canceled"},
	{context.DeadlineExceeded, "deadline_exceeded"},
	{io.ErrUnexpectedEOF, "connection_lost"},
	{io.EOF, "connection_lost"},
}

// ErrorType names the kind of err from a small fixed set, such as
// "attempt_timeout", "dns" or "other", and is empty for nil. Unlike an error's
// text, which other transports write, it is safe in logs and metric labels.
func ErrorType(err error) string {
	if err == nil {
		return ""
	}
	for _, known := range errorTypes {
		if errors.Is(err, known.err) {
			return known.name
		}
	}
	op, isNetwork := errors.AsType[*net.OpError](err)
	switch e := AsError(err); {
	case e != nil && e.Local:
		return "local"
	case hasType[*net.DNSError](err):
		return "dns"
	case isTLSMismatch(err):
		return "tls"
	case isNetwork && (op.Op == "dial" || op.Op == "proxyconnect"):
		return "dial"
	case isNetwork:
		return "connection_lost"
	}
	return "other"
}
