package roundtripper

import (
	"net/http"
	"slices"
	"strings"

	"github.com/holdfast/holdfast/internal/httpsyntax"
)

var portableHeaders = []string{
	"Cache-Control", "Range", "User-Agent", "X-Request-Id", "Traceparent", "Tracestate", httpsyntax.KeyHeaders[0], httpsyntax.KeyHeaders[1],
}

// isPortableHeader reports a header that is known to hold no credential.
func isPortableHeader(name string) bool {
	return isContentHeader(name) || strings.HasPrefix(name, "Accept") || slices.Contains(portableHeaders, name)
}

func isCredentialHeader(name string) bool {
	return name == "Cookie" || name == "Proxy-Authorization" || httpsyntax.IdentifiesAccount(name)
}

func isContentHeader(name string) bool { return strings.HasPrefix(name, "Content-") }

// copyHeaders copies the headers whose canonical name satisfies include.
func copyHeaders(to, from http.Header, include func(canonicalName string) bool) {
	for name, values := range from {
		if include(http.CanonicalHeaderKey(name)) {
			to[name] = slices.Clone(values)
		}
	}
}

// filterHeaders returns a copy of req for another provider, with only the portable headers and keyHeader.
func filterHeaders(req *http.Request, keyHeader string) *http.Request {
	out := *req
	out.Header, out.Trailer = http.Header{}, nil
	copyHeaders(out.Header, req.Header, func(name string) bool { return name == keyHeader || isPortableHeader(name) })
	return &out
}

// restoreCredentials undoes what a third-party layer did to original, wherever it could have put a credential.
func restoreCredentials(changed, original *http.Request) *http.Request {
	out := filterHeaders(changed, "")
	copyHeaders(out.Header, original.Header, func(name string) bool { return !isPortableHeader(name) })
	out.URL, out.Trailer = changed.URL.Clone(), original.Trailer
	out.URL.User, out.URL.RawQuery = original.URL.User, original.URL.RawQuery
	return out
}
