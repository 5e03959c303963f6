package nethttp

import (
	"net"
	"net/http"
	"reflect"
)

// PassThrough marks a transport of this module that adds no credentials. It is meant to be embedded.
type PassThrough struct {
	// Self is the marked transport. A type that embeds Self inherits the method and not the mark.
	Self http.RoundTripper
	// Next is the transport under Self, or nil if Self opens no connection.
	Next http.RoundTripper
}

func (p *PassThrough) getPassThrough() *PassThrough { return p }

// MayAddCredentials is false only for a transport that is known to add none.
func MayAddCredentials(transport http.RoundTripper) bool {
	switch t := transport.(type) {
	case *http.Transport:
		config := t.Clone().TLSClientConfig // the first use of t writes this field
		return config != nil && (len(config.Certificates) > 0 || config.GetClientCertificate != nil)
	case interface{ getPassThrough() *PassThrough }:
		mark := t.getPassThrough()
		return mark.Self != transport || mark.Next != nil && MayAddCredentials(mark.Next)
	}
	return true
}

// TracesDials reports whether every dial of transport is known to fire httptrace's hooks.
func TracesDials(transport http.RoundTripper) bool {
	t, ok := transport.(*http.Transport)
	return ok && t.Dial == nil && t.DialTLS == nil && t.DialTLSContext == nil && //nolint:staticcheck // deprecated, but programs may set them
		(t.DialContext == nil || reflect.ValueOf(t.DialContext).Pointer() == reflect.ValueOf(new(net.Dialer).DialContext).Pointer())
}
