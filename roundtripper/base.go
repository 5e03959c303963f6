package roundtripper

import (
	"net"
	"net/http"
	"time"
)

const (
	maxIdleConns        = 2000
	maxIdleConnsPerHost = 500
	pingTimeout         = 15 * time.Second
)

// BaseOption changes what [NewBase] returns.
type BaseOption func(*http.Transport)

// HTTP1Only gives each call a connection of its own. For large uploads that is
// faster than HTTP/2, whose streams share one connection and one flow-control window.
func HTTP1Only() BaseOption {
	return func(t *http.Transport) { t.Protocols.SetHTTP2(false) }
}

// NewBase returns a transport tuned to sit under the stack. Unlike
// http.DefaultTransport it keeps 500 idle connections to a host,
// and pings an idle HTTP/2 connection to detect that it is dead.
func NewBase(opts ...BaseOption) *http.Transport {
	t := &http.Transport{
		Proxy: http.ProxyFromEnvironment,
		// A dial outlives the attempt that began it, so it needs limits of its own.
		DialContext:           (&net.Dialer{Timeout: 10 * time.Second, KeepAlive: 15 * time.Second}).DialContext,
		TLSHandshakeTimeout:   10 * time.Second,
		ExpectContinueTimeout: time.Second,
		MaxIdleConns:          maxIdleConns,
		MaxIdleConnsPerHost:   maxIdleConnsPerHost,
		// Under the minute after which many load balancers silently drop a connection.
		IdleConnTimeout: 50 * time.Second,
		Protocols:       new(http.Protocols),
		HTTP2:           &http.HTTP2Config{SendPingTimeout: pingTimeout, PingTimeout: pingTimeout},
	}
	t.Protocols.SetHTTP1(true)
	t.Protocols.SetHTTP2(true)
	for _, opt := range opts {
		opt(t)
	}
	return t
}
