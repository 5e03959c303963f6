package cache

import (
	"maps"
	"net/http"
	"strings"
)

// buildConditionalHeader returns the precondition that revalidates e, or nil if e has no validator.
func (e *entry) buildConditionalHeader() http.Header {
	if e.code != http.StatusOK {
		return nil
	}
	if tag := e.header.Get("Etag"); tag != "" {
		return http.Header{"If-None-Match": {tag}}
	}
	// If Last-Modified equals Date, another change within that second would be undetectable.
	text := e.header.Get("Last-Modified")
	modified, err := http.ParseTime(text)
	if date, _ := http.ParseTime(e.header.Get("Date")); err == nil && date.After(modified) {
		return http.Header{"If-Modified-Since": {text}}
	}
	return nil
}

// isValidatedBy reports whether the validators of a 304 identify e (RFC 9111, section 4.3.4).
func (e *entry) isValidatedBy(notModified *http.Response) bool {
	if tag := notModified.Header.Get("Etag"); tag != "" {
		// The comparison is weak because a compressing proxy weakens the ETag of a 200 only.
		return strings.TrimPrefix(tag, "W/") == strings.TrimPrefix(e.header.Get("Etag"), "W/")
	}
	// If-Modified-Since also yields 304 for a file that was replaced by an older one.
	received, stored := notModified.Header.Get("Last-Modified"), e.header.Get("Last-Modified")
	return received == "" || stored == "" || received == stored
}

// newRevalidatedResponse returns the stored response, updated with the header of a 304 (section 3.2).
func (e *entry) newRevalidatedResponse(notModified *http.Response) *http.Response {
	resp := e.newFullResponse(notModified.Request)
	resp.TLS = notModified.TLS
	for _, name := range [...]string{"Age", "Date"} {
		delete(resp.Header, name)
	}
	updates := notModified.Header.Clone()
	// These fields describe the stored bytes, which a 304 does not replace.
	for _, name := range [...]string{"Content-Length", "Content-Encoding", "Content-Range", "Content-Digest", "Content-Md5"} {
		delete(updates, name)
	}
	maps.Copy(resp.Header, updates)
	return resp
}
