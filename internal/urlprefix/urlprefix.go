// Package urlprefix compares URLs by origin and by whole path segments.
package urlprefix

import (
	"errors"
	"net/url"
	"strings"
)

// Origin is a scheme, host and port, in canonical form.
type Origin struct{ Scheme, Host string }

// OriginOf returns the origin of u, which may be nil.
func OriginOf(u *url.URL) Origin {
	if u == nil {
		return Origin{}
	}
	host := strings.ToLower(u.Host)
	switch u.Scheme {
	case "http":
		host = strings.TrimSuffix(host, ":80")
	case "https":
		host = strings.TrimSuffix(host, ":443")
	}
	return Origin{u.Scheme, host}
}

func (o Origin) String() string { return o.Scheme + "://" + o.Host }

// Prefix is an origin and the leading segments of a path.
type Prefix struct {
	Origin Origin
	Path   string // escaped, with no trailing slash
}

// ParseURL parses an absolute http or https URL. Its errors do not repeat the
// text, which may hold a secret.
func ParseURL(text string) (*url.URL, error) {
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" {
		return nil, errors.New("must be an absolute URL such as https://api.example.com/v1")
	}
	if u.Hostname() == "" {
		return nil, errors.New("has no host; it must be an absolute URL such as https://api.example.com/v1")
	}
	return u, nil
}

// Parse parses a prefix such as https://api.example.com/v1.
func Parse(text string) (Prefix, error) {
	u, err := ParseURL(text)
	if err != nil {
		return Prefix{}, err
	}
	if u.User != nil || u.RawQuery != "" || u.Fragment != "" {
		return Prefix{}, errors.New("must have no userinfo, query or fragment")
	}
	if strings.ContainsAny(text, "*{") {
		return Prefix{}, errors.New("must have no wildcard or placeholder: a prefix covers all paths under it")
	}
	return Prefix{OriginOf(u), strings.TrimRight(u.EscapedPath(), "/")}, nil
}

func (p Prefix) String() string { return p.Origin.String() + p.Path }

// Cut reports whether u is under p, and returns the escaped path that follows p.
func (p Prefix) Cut(u *url.URL) (rest string, ok bool) {
	if OriginOf(u) != p.Origin {
		return "", false
	}
	rest, ok = strings.CutPrefix(u.EscapedPath(), p.Path)
	return rest, ok && (rest == "" || rest[0] == '/') && !hasDotDotSegment(u.Path)
}

// Join reverses Cut. The result has the query and the fragment of other.
func (p Prefix) Join(rest string, other *url.URL) *url.URL {
	u := &url.URL{Scheme: p.Origin.Scheme, Host: p.Origin.Host, RawPath: p.Path + rest, RawQuery: other.RawQuery, Fragment: other.Fragment}
	u.Path, _ = url.PathUnescape(u.RawPath) // both halves are escaped paths
	return u
}

// hasDotDotSegment reports a ".." segment, which a server may resolve to outside the prefix.
func hasDotDotSegment(path string) bool {
	return strings.Contains(path, "/../") || strings.HasSuffix(path, "/..")
}

// Map finds the value of the longest prefix that a URL is under. The zero Map is empty.
type Map[V any] struct {
	values        map[Prefix]V
	maxPathLength int
}

// Add stores value under p.
func (m *Map[V]) Add(p Prefix, value V) {
	if m.values == nil {
		m.values = map[Prefix]V{}
	}
	m.values[p], m.maxPathLength = value, max(m.maxPathLength, len(p.Path))
}

// Get returns the value of exactly p.
func (m *Map[V]) Get(p Prefix) (value V, ok bool) {
	value, ok = m.values[p]
	return value, ok
}

// Find returns the value for u.
func (m *Map[V]) Find(u *url.URL) (value V, ok bool) {
	if m.values == nil || hasDotDotSegment(u.Path) {
		return value, false
	}
	origin, path := OriginOf(u), u.EscapedPath()
	for end := len(path); end >= 0 && !ok; end = strings.LastIndexByte(path[:end], '/') {
		if end <= m.maxPathLength {
			value, ok = m.values[Prefix{origin, path[:end]}]
		}
	}
	return value, ok
}
