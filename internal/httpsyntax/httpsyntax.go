// Package httpsyntax holds the small pieces of HTTP that net/http does not export.
package httpsyntax

import (
	"strconv"
	"strings"
)

// IsToken reports whether s can be a header name (RFC 9110, section 5.6.2).
func IsToken(s string) bool {
	return s != "" && !strings.ContainsFunc(s, func(r rune) bool {
		return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r)
	})
}

// ContentRange is the part of a representation that a 206 carries.
type ContentRange struct {
	First, Last int64 // inclusive
	Total       int64 // -1 when the server does not know
}

// ParseContentRange reads a value such as "bytes 0-99/1000" (RFC 9110, section 14.4).
func ParseContentRange(value string) (ContentRange, bool) {
	unit, rest, _ := strings.Cut(value, " ")
	span, total, _ := strings.Cut(rest, "/")
	first, last, _ := strings.Cut(span, "-")
	r := ContentRange{parsePosition(first), parsePosition(last), parsePosition(total)}
	ok := strings.EqualFold(unit, "bytes") && len(unit) == len("bytes") &&
		r.First >= 0 && r.First <= r.Last && (total == "*" || r.Last < r.Total)
	return r, ok
}

// parsePosition reads unsigned digits, and returns -1 for anything else.
func parsePosition(digits string) int64 {
	n, err := strconv.ParseUint(digits, 10, 62)
	if err != nil {
		return -1
	}
	return int64(n)
}
