package roundtripper

import (
	"cmp"
	"net/http"

	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/internal/urlprefix"
)

// keySource is where a call's idempotency key came from.
type keySource uint8

const (
	keyFromCaller keySource = iota
	keyGenerated
	keyFromOtherOrigin // generated for another provider, so it proves nothing here
)

// isIdempotent reports that req is repeatable on any server, with any payload.
func (c *call) isIdempotent(req *http.Request) bool {
	return httpsyntax.IsIdempotent(req.Method) || c.options.Idempotent || c.isDeclaredIdempotent
}

// hasIdempotencyKey reports that req carries a key on which its server deduplicates.
func (c *call) hasIdempotencyKey(req *http.Request) bool {
	hasStandardKey := hasValue(req.Header, httpsyntax.KeyHeaders[0]) || hasValue(req.Header, httpsyntax.KeyHeaders[1])
	return hasStandardKey && c.keySource != keyFromOtherOrigin || c.keyHeader != "" && hasValue(req.Header, c.keyHeader)
}

func (c *call) hashIdempotencyKey(req *http.Request) uint64 {
	return httpsyntax.HashString(cmp.Or(getHeader(req.Header, c.keyHeader), getHeader(req.Header, httpsyntax.KeyHeaders[0]), getHeader(req.Header, httpsyntax.KeyHeaders[1])))
}

func (c *call) isRepeatable(req *http.Request) bool {
	return c.isIdempotent(req) || c.hasIdempotencyKey(req)
}

// keyHeaders is Retry.IdempotencyHeaders, indexed for look-up.
type keyHeaders struct{ byPrefix urlprefix.Map[string] }

func newKeyHeaders(valid map[string]string) (k keyHeaders) {
	for text, name := range valid {
		prefix, _ := urlprefix.Parse(text)
		k.byPrefix.Add(prefix, http.CanonicalHeaderKey(name))
	}
	return k
}

// ensureKey returns req with the key that it needs, and records in c which header holds it.
func (k *keyHeaders) ensureKey(c *call, req *http.Request) *http.Request {
	c.keyHeader = k.findHeader(req)
	if c.keyHeader == "" || httpsyntax.IsIdempotent(req.Method) {
		return req
	}
	req, isGenerated := ensureID(req, c.keyHeader)
	if isGenerated {
		c.keySource = max(c.keySource, keyGenerated)
	}
	return req
}

// findHeader returns the header for req, or else for the nearest earlier hop on its origin that has one.
func (k *keyHeaders) findHeader(req *http.Request) string {
	for hop := req; hop != nil; hop = getPreviousHop(hop) {
		if name, ok := k.byPrefix.Find(hop.URL); ok && urlprefix.OriginOf(hop.URL) == urlprefix.OriginOf(req.URL) {
			return name
		}
	}
	return ""
}
