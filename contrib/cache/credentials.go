package cache

import (
	"bytes"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
)

// maxSentFields limits the distinct header fields recorded for one flight.
const maxSentFields = 1024

type headerField struct{ name, value string }

// splitField returns a header in a form that is equal for HTTP/1.1 and HTTP/2, which sends each cookie
// as its own field.
func splitField(name string, values []string) (fields []headerField) {
	if name = http.CanonicalHeaderKey(name); name == "Cookie" {
		values = strings.Split(strings.Join(values, ";"), ";")
	}
	for _, value := range values {
		if value = strings.TrimSpace(value); value != "" {
			fields = append(fields, headerField{name, value})
		}
	}
	return fields
}

// sentFields records the header fields that the transports under the cache sent, over all attempts.
// It is safe for concurrent use.
type sentFields struct {
	mu     sync.Mutex
	fields []headerField
}

func (s *sentFields) record(name string, values []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, field := range splitField(name, values) {
		if len(s.fields) < maxSentFields && !slices.Contains(s.fields, field) {
			s.fields = append(s.fields, field)
		}
	}
}

func (s *sentFields) snapshot() []headerField {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clip(s.fields)
}

// inspectSentRequest sets lookups and needsIdentity from the request that was sent. resp is nil after an
// error. It uses both httptrace and resp.Request, since a transport may support only one of them.
func (f *flight) inspectSentRequest(resp *http.Response) {
	if f.request.identity != "" {
		return
	}
	req, sent := f.request.req, f.request.req
	if resp != nil && resp.Request != nil && resp.Request.URL != nil {
		sent = resp.Request
		for name, values := range sent.Header {
			f.sent.record(name, values)
		}
	}
	fields := f.sent.snapshot()
	f.lookups = f.recorder.getLookups(fields, sent.URL)
	keyed := newKeyedValues(req, f.recorder.serializeValues(f.lookups))
	f.needsIdentity = f.usedClientCertificate(resp) || f.lookups.isOpaque() || len(fields) == maxSentFields ||
		sent.Response != req.Response || // the transport followed a redirect
		!keyed.coversURL(sent.URL) ||
		slices.ContainsFunc(fields, func(field headerField) bool {
			return f.headerRoles.mayBeCredential(field.name) && !keyed.coversField(field)
		})
}

// mayBeCredential is true by default, because any header name can carry a credential.
func (r headerRoles) mayBeCredential(name string) bool {
	switch name {
	case "Host", "User-Agent", "Accept", "Accept-Encoding", "Connection", "Content-Length", "Content-Type", "Te":
		return false
	}
	return r[name] == roleKeyed && !strings.HasPrefix(name, ":")
}

// usedClientCertificate reports whether the connection of resp may be authenticated. A resumed TLS
// session does not report its certificate, so the transport's earlier handshakes decide.
func (t *transport) usedClientCertificate(resp *http.Response) bool {
	if resp == nil || resp.TLS == nil {
		return false
	}
	if len(resp.TLS.LocalCertificate) > 0 {
		t.hasClientCertificate.Store(true)
		return true
	}
	return resp.TLS.DidResume && t.hasClientCertificate.Load()
}

// keyedValues is what the cache key covers: the caller's request and the context values that were read.
type keyedValues struct {
	url     *url.URL
	fields  []headerField
	context []byte // as serialized by appendValue
}

func newKeyedValues(req *http.Request, context []byte) keyedValues {
	keyed := keyedValues{url: req.URL, context: context}
	for name, values := range req.Header {
		keyed.fields = append(keyed.fields, splitField(name, values)...)
	}
	return keyed
}

// isContextString reports whether text is an entire string of a context value.
func (k keyedValues) isContextString(text string) bool {
	return bytes.Contains(k.context, appendText(nil, text))
}

func (k keyedValues) coversField(field headerField) bool {
	_, token, hasScheme := strings.Cut(field.value, " ")
	return slices.Contains(k.fields, field) || k.isContextString(field.value) ||
		field.name == "Authorization" && hasScheme && k.isContextString(token)
}

// coversURL ignores the host, which a load balancer rewrites.
func (k keyedValues) coversURL(sent *url.URL) bool {
	if strings.TrimPrefix(sent.Path, "/") != strings.TrimPrefix(k.url.Path, "/") {
		return false
	}
	if sent.RawQuery == k.url.RawQuery {
		return true
	}
	sentQuery, err := url.ParseQuery(sent.RawQuery)
	keyedQuery := k.url.Query()
	for name, values := range sentQuery {
		for _, value := range values {
			if !slices.Contains(keyedQuery[name], value) && !k.isContextString(value) {
				return false
			}
		}
	}
	return err == nil
}
