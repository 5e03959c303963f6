package nethttp

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"runtime"
	"strings"
	"time"
)

// SendLog derives from httptrace's hooks what became of each send within one
// RoundTrip. It is not safe for concurrent use.
type SendLog struct {
	// Traced is whether a hook fired. Other transports than net/http's may fire none.
	Traced bool
	// Connected is whether the latest send has a connection, and Conn is that connection.
	Connected bool
	Conn      net.Conn
	// IsReused is whether Conn had carried an earlier request.
	IsReused bool
	// ResendCount counts the earlier sends that got no response.
	ResendCount int32
	// MaybeProcessedCount counts the earlier sends that the server may have processed.
	MaybeProcessedCount int32

	hasResponse bool
	rewound     bool // net/http itself asked for the body again
}

// OnGetConn records that a send of req begins, which ends the previous one.
func (l *SendLog) OnGetConn(transport http.RoundTripper, req *http.Request) {
	if l.Connected {
		// A wrapping transport's own retries fire the same hooks, and prove nothing.
		_, direct := transport.(*http.Transport)
		if l.hasResponse || !direct && !l.rewound || isReplayable(req) && !l.IsHTTP2(transport) {
			l.MaybeProcessedCount++
		}
		if !l.hasResponse {
			l.ResendCount++
		}
	}
	l.Traced, l.Connected, l.hasResponse, l.rewound = true, false, false, false
}

// OnGotConn records the connection of a send. HTTP/2 may skip GetConn.
func (l *SendLog) OnGotConn(transport http.RoundTripper, req *http.Request, info httptrace.GotConnInfo) {
	l.OnGetConn(transport, req)
	l.Connected, l.Conn, l.IsReused = true, info.Conn, info.Reused
}

// OnResponse records the first byte of a response.
func (l *SendLog) OnResponse() { l.hasResponse = true }

// OnGetBody must be called from Request.GetBody.
func (l *SendLog) OnGetBody() {
	var callers [16]uintptr
	frames := runtime.CallersFrames(callers[:runtime.Callers(2, callers[:])])
	for frame, more := frames.Next(); more; frame, more = frames.Next() {
		if strings.HasPrefix(frame.Function, "net/http") {
			l.rewound = l.rewound || strings.HasSuffix(frame.Function, ".rewindBody") || strings.HasSuffix(frame.Function, ".shouldRetryRequest")
			return
		}
	}
}

// IsHTTP2 reports whether Conn is known to use HTTP/2, where canceling in GotConn is certain to prevent the send.
func (l *SendLog) IsHTTP2(transport http.RoundTripper) bool {
	if conn, ok := l.Conn.(*tls.Conn); ok {
		return conn.ConnectionState().NegotiatedProtocol == "h2"
	}
	direct, ok := transport.(*http.Transport)
	return ok && direct.Protocols != nil && direct.Protocols.UnencryptedHTTP2() && !direct.Protocols.HTTP1()
}

// IsConnClosed reports whether net/http has closed the connection of the latest send.
// No hook reports that, and net/http sets no read deadline that this could clear.
func (l *SendLog) IsConnClosed() bool {
	if !l.Connected || l.Conn == nil {
		return false
	}
	err := l.Conn.SetReadDeadline(time.Time{})
	return errors.Is(err, net.ErrClosed) || errors.Is(err, io.ErrClosedPipe)
}
