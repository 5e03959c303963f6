package cache

import (
	"errors"
	"strconv"
	"strings"
	"time"
)

// directives is a Cache-Control header, of a request or of a response.
type directives struct {
	noStore, noCache, private, public, mustRevalidate, onlyIfCached bool

	maxAge, sharedMaxAge, minFresh, staleWhileRevalidate, staleIfError time.Duration
}

// unspecified represents an absent directive. It exceeds every duration that parseSeconds returns.
const unspecified = 1 << 62

var noDirectives = directives{
	maxAge: unspecified, sharedMaxAge: unspecified, minFresh: unspecified,
	staleWhileRevalidate: unspecified, staleIfError: unspecified,
}

// parse adds the lines of a header. Where directives repeat or conflict, the strictest wins.
func (d *directives) parse(lines []string) {
	for _, line := range lines {
		start, quoted := 0, false
		for i := 0; i < len(line); i++ {
			switch c := line[i]; {
			case c == '\\' && quoted:
				i++
			case c == '"':
				quoted = !quoted
			case c == ',' && !quoted:
				d.add(line[start:i])
				start = i + 1
			}
		}
		d.add(line[start:])
		// An unterminated quoted string could conceal no-store.
		d.noStore = d.noStore || quoted
	}
}

// parsePragma adds the lines of a Pragma header, whose only directive is no-cache.
func (d *directives) parsePragma(lines []string) {
	var pragma directives
	pragma.parse(lines)
	d.noCache = d.noCache || pragma.noCache
}

func (d *directives) add(directive string) {
	name, argument, _ := strings.Cut(directive, "=")
	setMinimum := func(limit *time.Duration) { *limit = min(*limit, parseSeconds(argument)) }
	switch strings.ToLower(strings.TrimSpace(name)) {
	case "no-store":
		d.noStore = true
	case "no-cache": // with field names too, as RFC 9111 allows; likewise private
		d.noCache = true
	case "private":
		d.private = true
	case "public":
		d.public = true
	case "must-revalidate", "proxy-revalidate":
		d.mustRevalidate = true
	case "only-if-cached":
		d.onlyIfCached = true
	case "s-maxage": // implies proxy-revalidate (section 5.2.2.10)
		d.mustRevalidate = true
		setMinimum(&d.sharedMaxAge)
	case "max-age":
		setMinimum(&d.maxAge)
	case "min-fresh":
		setMinimum(&d.minFresh)
	case "stale-while-revalidate":
		setMinimum(&d.staleWhileRevalidate)
	case "stale-if-error":
		setMinimum(&d.staleIfError)
	}
}

// rejectsStale reports whether a request limits the age of its response.
func (d *directives) rejectsStale() bool {
	return d.noCache || d.maxAge != unspecified || d.minFresh != unspecified
}

// parseSeconds parses delta-seconds. An invalid value is 0, and an overflow is 2^31-1 seconds (section
// 1.2.2).
func parseSeconds(text string) time.Duration {
	n, err := strconv.ParseUint(strings.Trim(text, " \t\""), 10, 31)
	if errors.Is(err, strconv.ErrSyntax) {
		return 0
	}
	return time.Duration(n) * time.Second
}
