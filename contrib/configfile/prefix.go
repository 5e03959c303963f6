package configfile

import (
	"regexp"
	"strings"
)

var (
	// placeholders matches {id}, ${VAR}, {{ .Var }}, $(VAR), $VAR, <id>, /:id and /[id]. It excludes
	// what literal URLs contain: OData's $batch, a custom method's m:predict and an IPv6 host.
	placeholders = regexp.MustCompile(`\$?\{+[^{}]*\}*|\$\(\w+\)|\$[A-Z_][A-Z0-9_]*\b|<[^<>]*>|/:[A-Za-z_]\w*(?:/|$)|/\[\w+\]`)
	userinfo     = regexp.MustCompile(`//[^/]*@`) // may be a secret
	secondURL    = regexp.MustCompile(`\S[\s,;]+https?://`)
)

// findPlaceholder returns the first unexpanded variable or route parameter in text, or "".
func findPlaceholder(text string) string { return strings.Trim(placeholders.FindString(text), "/") }

// checkLiteralPrefix returns why key, though it may parse as a URL, would match no request, or "".
func checkLiteralPrefix(key string) string {
	if end := strings.IndexAny(key, "?#"); end >= 0 {
		key = key[:end] // validation rejects the rest without quoting it
	}
	switch placeholder := findPlaceholder(userinfo.ReplaceAllString(key, "//")); {
	case strings.Contains(key, "*"):
		return "has a key with *; a prefix takes no wildcard, and covers every path under it"
	case placeholder != "":
		return "has a key with the placeholder " + quoteTruncated(placeholder) + "; a prefix is matched literally, so write the value or end the prefix before it"
	case secondURL.MatchString(key):
		return "has a key with several URLs; write one key for each"
	case strings.Contains(key+"/", "/../"):
		return `has a key with a ".." segment; write the resolved path`
	}
	return ""
}
