package roundtripper

import (
	"maps"
	"net/http"
	"strings"
	"uuid"
)

// ensureID returns req with a value in a header, and reports whether it had none.
func ensureID(req *http.Request, canonicalName string) (out *http.Request, isGenerated bool) {
	if hasValue(req.Header, canonicalName) {
		return req, false
	}
	// A map literal does not canonicalize its keys, and a server would read a second value in place of the caller's.
	for name, values := range req.Header {
		if strings.EqualFold(name, canonicalName) && hasValue(req.Header, name) {
			out = withHeader(req, canonicalName, values[0])
			delete(out.Header, name)
			return out, false
		}
	}
	return withHeader(req, canonicalName, getOrCreateID(req, canonicalName)), true
}

// getOrCreateID returns the value that an earlier hop sent in a header, or else a
// random UUID. http.Client builds each hop from the caller's headers, which lack it.
func getOrCreateID(req *http.Request, name string) string {
	for hop := getPreviousHop(req); hop != nil; hop = getPreviousHop(hop) {
		if hasValue(hop.Header, name) {
			return hop.Header[name][0]
		}
	}
	return uuid.NewV4().String()
}

func getPreviousHop(req *http.Request) *http.Request {
	if req.Response == nil {
		return nil
	}
	return req.Response.Request
}

func isRedirect(resp *http.Response) bool {
	return resp.StatusCode/100 == 3 && resp.Header.Get("Location") != ""
}

// getHeader is Header.Get without the cost of canonicalizing the name.
func getHeader(header http.Header, canonicalName string) string {
	if values := header[canonicalName]; len(values) > 0 {
		return values[0]
	}
	return ""
}

func hasValue(header http.Header, canonicalName string) bool {
	return strings.TrimSpace(getHeader(header, canonicalName)) != ""
}

// withHeader returns a copy of req with one header set. Trailers stay shared, since they are set late.
func withHeader(req *http.Request, canonicalName, value string) *http.Request {
	out := *req
	out.Header = make(http.Header, len(req.Header)+1)
	maps.Copy(out.Header, req.Header)
	out.Header[canonicalName] = []string{value}
	return &out
}
