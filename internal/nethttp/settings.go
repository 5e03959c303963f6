package nethttp

import (
	"crypto/tls"
	"net/http"
	"reflect"
	"time"
	"unsafe"
)

// Settings is a comparable summary of a transport's configuration.
type Settings struct {
	functions [8]unsafe.Pointer
	durations [4]time.Duration
	sizes     [8]int
	flags     [4]bool
	tlsConfig *tls.Config
	http2     *http.HTTP2Config
	protocols *http.Protocols
}

// GetSettings returns a value that changes when a field of t does.
func GetSettings(t *http.Transport) Settings {
	return Settings{
		functions: [...]unsafe.Pointer{
			getIdentity(&t.Proxy), getIdentity(&t.OnProxyConnectResponse), getIdentity(&t.GetProxyConnectHeader), getIdentity(&t.ProxyConnectHeader),
			getIdentity(&t.DialContext), getIdentity(&t.DialTLSContext),
			getIdentity(&t.Dial), getIdentity(&t.DialTLS), //nolint:staticcheck // deprecated, but programs may set them
		},
		durations: [...]time.Duration{t.TLSHandshakeTimeout, t.IdleConnTimeout, t.ResponseHeaderTimeout, t.ExpectContinueTimeout},
		sizes: [...]int{
			t.MaxIdleConns, t.MaxIdleConnsPerHost, t.MaxConnsPerHost, int(t.MaxResponseHeaderBytes),
			t.WriteBufferSize, t.ReadBufferSize, len(t.ProxyConnectHeader), len(t.TLSNextProto),
		},
		flags:     [...]bool{t.DisableKeepAlives, t.DisableCompression, t.ForceAttemptHTTP2, t.TLSNextProto == nil},
		tlsConfig: t.TLSClientConfig, http2: t.HTTP2, protocols: t.Protocols,
	}
}

// getIdentity returns the pointer that a function or a map is. Package reflect gives all closures of one literal the same.
func getIdentity[T any](value *T) unsafe.Pointer { return *(*unsafe.Pointer)(unsafe.Pointer(value)) }

// HasRegisteredProtocols reports whether a program has called RegisterProtocol on t, which must have been used or cloned.
func HasRegisteredProtocols(t *http.Transport) bool {
	protocols := reflect.ValueOf(t).Elem().FieldByName("altProto").Field(0).Elem()
	if protocols.IsValid() {
		for _, transport := range protocols.Seq2() {
			if transport.Elem().Type().PkgPath() != "net/http" || transport.Elem().Type().Name() != "http2RoundTripper" {
				return true
			}
		}
	}
	return false
}
