package roundtripper

import (
	"cmp"
	"net/http"
	"sync"
	"sync/atomic"

	"github.com/holdfast/holdfast/internal/nethttp"
)

// defaultBase is the base of a client that has no transport. Like such a client, it
// reads http.DefaultTransport for each request, since mocking libraries replace that.
type defaultBase struct {
	initial http.RoundTripper
}

func (b *defaultBase) RoundTrip(req *http.Request) (*http.Response, error) {
	return resolveBase(b).RoundTrip(req)
}

func (b *defaultBase) CloseIdleConnections() { closeIdle(resolveBase(b)) }

// isCalling reports a request that b has sent, and that is back because http.DefaultTransport now wraps b's own stack.
func (b *defaultBase) isCalling(req *http.Request) bool {
	if _, isPlain := http.DefaultTransport.(*http.Transport); isPlain {
		return false
	}
	a, ok := req.Context().Value(attemptKey{}).(*attempt)
	return ok && a.adapter.transport == http.RoundTripper(b)
}

// resolveBase returns the transport that rt stands for now.
func resolveBase(rt http.RoundTripper) http.RoundTripper {
	b, isDefault := rt.(*defaultBase)
	if !isDefault {
		return rt
	}
	switch current := http.DefaultTransport.(type) {
	case *http.Transport:
		return sharedPool.getCopy(current)
	case *Transport, *senderAdapter:
		if initial, ok := b.initial.(*http.Transport); ok {
			return sharedPool.getCopy(initial) // two stacks would multiply their retries
		}
		return b.initial
	default:
		return current
	}
}

// sharedPool serves every client, so that a program that wraps one for each call has one pool, as it had before.
var sharedPool transportCopier

// transportCopier keeps a tuned copy of a transport, and replaces it when the settings of that change.
type transportCopier struct {
	mu     sync.Mutex
	latest atomic.Pointer[transportCopy]
}

type transportCopy struct {
	original, tuned *http.Transport
	settings        nethttp.Settings
}

func (c *transportCopy) isCopyOf(original *http.Transport) bool {
	return c != nil && c.original == original && c.settings == nethttp.GetSettings(original)
}

func (c *transportCopier) getCopy(original *http.Transport) *http.Transport {
	if latest := c.latest.Load(); latest.isCopyOf(original) {
		return latest.tuned
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.latest.Load().isCopyOf(original) {
		tuned := newTunedCopy(original) // the first Clone completes the settings
		if old := c.latest.Swap(&transportCopy{original, tuned, nethttp.GetSettings(original)}); old != nil && old.original == original {
			old.tuned.CloseIdleConnections()
		}
	}
	return c.latest.Load().tuned
}

// newTunedCopy changes only the settings that the program has left at net/http's defaults.
func newTunedCopy(original *http.Transport) *http.Transport {
	const defaultMaxIdleConns = 100
	tuned := original.Clone()
	if nethttp.HasRegisteredProtocols(original) {
		return original // Clone drops them
	}
	if tuned.MaxIdleConns == defaultMaxIdleConns {
		tuned.MaxIdleConns = maxIdleConns
	}
	tuned.MaxIdleConnsPerHost, tuned.HTTP2 = cmp.Or(tuned.MaxIdleConnsPerHost, maxIdleConnsPerHost), cmp.Or(tuned.HTTP2, new(http.HTTP2Config))
	tuned.HTTP2.SendPingTimeout = cmp.Or(tuned.HTTP2.SendPingTimeout, pingTimeout)
	tuned.CloseIdleConnections()                     // the first use writes to the TLS configuration, which must not yet be shared
	tuned.TLSClientConfig = original.TLSClientConfig // programs edit it in place
	return tuned
}
