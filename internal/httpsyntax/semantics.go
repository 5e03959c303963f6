package httpsyntax

import (
	"net/http"
	"slices"
	"strings"
)

// KeyHeaders mark a request as repeatable on any server, as they do for net/http.
var KeyHeaders = [...]string{"Idempotency-Key", "X-Idempotency-Key"}

// IsSafe reports a method that only reads (RFC 9110, section 9.2.1). The empty one is GET.
func IsSafe(method string) bool {
	switch method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, "QUERY":
		return true
	}
	return false
}

// IsIdempotent reports a method that acts once however often it is sent (section 9.2.2).
func IsIdempotent(method string) bool {
	return IsSafe(method) || method == http.MethodPut || method == http.MethodDelete
}

// IsStream reports a media type whose body may never end.
func IsStream(mediaType string) bool {
	mediaType = strings.ToLower(mediaType)
	return strings.HasPrefix(mediaType, "text/event-stream") || strings.HasPrefix(mediaType, "multipart/x-mixed-replace")
}

// recordMediaTypes are prefixes. Each type is used both for files and for streams.
var recordMediaTypes = []string{
	"application/x-ndjson", "application/ndjson", "application/jsonl", "application/x-jsonl", "application/json-seq",
	"application/stream+json", "application/grpc", "application/connect+", "application/vnd.amazon.eventstream",
}

// IsStreamResponse is IsStream, and also reports a sequence of records with no declared length.
func IsStreamResponse(resp *http.Response) bool {
	mediaType := strings.ToLower(resp.Header.Get("Content-Type"))
	return IsStream(mediaType) ||
		resp.ContentLength < 0 && slices.ContainsFunc(recordMediaTypes, func(prefix string) bool { return strings.HasPrefix(mediaType, prefix) })
}
