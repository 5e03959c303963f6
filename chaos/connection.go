package chaos

import (
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/netip"
	"os"
	"strconv"
	"time"
)

// simulatedConn simulates a new connection: it has addresses, and calls the
// request's trace hooks in the order that net/http does.
type simulatedConn struct {
	req   *http.Request
	trace *httptrace.ClientTrace
	// Copied from the URL: a handler may outlive the call, after which the
	// caller is free to change its request.
	host, port string
	isTLS      bool
}

func newSimulatedConn(req *http.Request) simulatedConn {
	trace := httptrace.ContextClientTrace(req.Context())
	if trace == nil {
		trace = &noTrace
	}
	return simulatedConn{req, trace, req.URL.Hostname(), getPort(req.URL), req.URL.Scheme == "https"}
}

var noTrace httptrace.ClientTrace

// Simulated addresses come from the range that RFC 5737 reserves for documentation.
func (simulatedConn) getLocalAddr() *net.TCPAddr {
	return &net.TCPAddr{IP: net.IPv4(192, 0, 2, 2), Port: 49152}
}

func (conn simulatedConn) getRemoteAddr() *net.TCPAddr {
	port, _ := strconv.Atoi(conn.port)
	ip := net.ParseIP(conn.host)
	if ip == nil {
		ip = net.IPv4(192, 0, 2, 1)
	}
	return &net.TCPAddr{IP: ip, Port: port}
}

func (conn simulatedConn) reset(op string) error {
	return &net.OpError{Op: op, Net: "tcp", Source: conn.getLocalAddr(), Addr: conn.getRemoteAddr(), Err: os.NewSyscallError(op, errReset)}
}

func (conn simulatedConn) getTLSState() *tls.ConnectionState {
	if !conn.isTLS {
		return nil
	}
	return &tls.ConnectionState{Version: tls.VersionTLS13, HandshakeComplete: true, ServerName: conn.host}
}

func (conn simulatedConn) fireGetConn() {
	if conn.trace.GetConn != nil {
		conn.trace.GetConn(getHostPort(conn.req.URL))
	}
}

// resolve reports a lookup that ends with err. An IP address needs none.
func (conn simulatedConn) resolve(err error) {
	if conn.trace.DNSStart == nil && conn.trace.DNSDone == nil {
		return
	}
	if _, parseErr := netip.ParseAddr(conn.host); parseErr == nil && err == nil {
		return
	}
	if conn.trace.DNSStart != nil {
		conn.trace.DNSStart(httptrace.DNSStartInfo{Host: conn.host})
	}
	if conn.trace.DNSDone != nil {
		info := httptrace.DNSDoneInfo{Err: err}
		if err == nil {
			info.Addrs = []net.IPAddr{{IP: conn.getRemoteAddr().IP}}
		}
		conn.trace.DNSDone(info)
	}
}

// dial fires the hooks from GetConn to ConnectDone, and returns the result of run.
func (conn simulatedConn) dial(run func() error) error {
	conn.fireGetConn()
	conn.resolve(nil)
	if conn.trace.ConnectStart != nil {
		conn.trace.ConnectStart("tcp", conn.getRemoteAddr().String())
	}
	err := run()
	if conn.trace.ConnectDone != nil {
		conn.trace.ConnectDone("tcp", conn.getRemoteAddr().String(), err)
	}
	return err
}

func returnNil() error { return nil }

// handshake fires the TLS handshake hooks, and returns the result of run.
func (conn simulatedConn) handshake(run func() error) error {
	if conn.trace.TLSHandshakeStart != nil {
		conn.trace.TLSHandshakeStart()
	}
	err := run()
	if conn.trace.TLSHandshakeDone != nil {
		var state tls.ConnectionState
		if err == nil {
			state = *conn.getTLSState()
		}
		conn.trace.TLSHandshakeDone(state, err)
	}
	return err
}

func (conn simulatedConn) fireGotConn(closeConnection func(error)) {
	if conn.trace.GotConn != nil {
		conn.trace.GotConn(httptrace.GotConnInfo{Conn: &tracedConn{conn, closeConnection}})
	}
}

// open fires the hooks from GetConn to WroteHeaders. Closing the connection passed to GotConn
// calls closeConnection.
func (conn simulatedConn) open(closeConnection func(error)) {
	_ = conn.dial(returnNil)
	if conn.isTLS {
		_ = conn.handshake(returnNil)
	}
	conn.fireGotConn(closeConnection)
	if conn.trace.WroteHeaderField != nil {
		conn.trace.WroteHeaderField("Host", []string{cmp.Or(conn.req.Host, conn.req.URL.Host)})
		for name, values := range conn.req.Header {
			conn.trace.WroteHeaderField(name, values)
		}
	}
	if conn.trace.WroteHeaders != nil {
		conn.trace.WroteHeaders()
	}
}

func (conn simulatedConn) fireWroteRequest(err error) {
	if conn.trace.WroteRequest != nil {
		conn.trace.WroteRequest(httptrace.WroteRequestInfo{Err: err})
	}
}

func (conn simulatedConn) fireGotFirstByte() {
	if conn.trace.GotFirstResponseByte != nil {
		conn.trace.GotFirstResponseByte()
	}
}

// replaceTrace returns a copy of the request with trace instead of the caller's.
// httptrace.WithClientTrace alone would call both.
func (conn simulatedConn) replaceTrace(trace *httptrace.ClientTrace) *http.Request {
	return conn.req.WithContext(httptrace.WithClientTrace(untracedContext{conn.req.Context()}, trace))
}

type untracedContext struct{ context.Context }

func (c untracedContext) Value(key any) any {
	v := c.Context.Value(key)
	if _, isTrace := v.(*httptrace.ClientTrace); isTrace {
		return nil
	}
	return v
}

// tracedConn is the connection passed to GotConn. It transfers no data.
type tracedConn struct {
	simulated       simulatedConn
	closeConnection func(error)
}

func (c *tracedConn) LocalAddr() net.Addr            { return c.simulated.getLocalAddr() }
func (c *tracedConn) RemoteAddr() net.Addr           { return c.simulated.getRemoteAddr() }
func (*tracedConn) Read([]byte) (int, error)         { return 0, net.ErrClosed }
func (*tracedConn) Write([]byte) (int, error)        { return 0, net.ErrClosed }
func (*tracedConn) SetDeadline(time.Time) error      { return os.ErrNoDeadline }
func (*tracedConn) SetReadDeadline(time.Time) error  { return os.ErrNoDeadline }
func (*tracedConn) SetWriteDeadline(time.Time) error { return os.ErrNoDeadline }

func (c *tracedConn) Close() error {
	c.closeConnection(&net.OpError{Op: "read", Net: "tcp", Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: net.ErrClosed})
	return nil
}
