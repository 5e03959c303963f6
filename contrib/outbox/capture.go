package outbox

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/roundtripper"
)

// captureRequest returns the record for req, without its body or credentials.
func (c *Config) captureRequest(req *http.Request) (*record, error) {
	switch u := req.URL; {
	case u == nil || u.Hostname() == "" || u.Opaque != "" || u.Scheme != "http" && u.Scheme != "https":
		return nil, errors.New("its URL is not an absolute http or https URL")
	case !utf8.ValidString(u.RawQuery + req.Host):
		return nil, errors.New("its query or Host is not UTF-8")
	case len(req.Trailer) > 0:
		return nil, errors.New("it has trailers")
	}
	target := req.URL.Clone()
	target.Fragment, target.RawFragment = "", ""
	c.redactURL(target)
	if err := c.validateQuery(target.RawQuery); err != nil {
		return nil, err
	}
	call := roundtripper.CallInfoFrom(req.Context())
	keyHeaders := slices.Concat([]string{call.KeyHeader}, c.KeyHeaders, httpsyntax.KeyHeaders[:])
	header, err := c.captureRequestHeader(req.Header, keyHeaders)
	if err != nil {
		return nil, err
	}

	r := &record{State: Pending, Created: time.Now(), Method: cmp.Or(req.Method, http.MethodGet), URL: target.String(), Header: header}
	if req.Host != req.URL.Host {
		r.Host = req.Host
	}
	for _, name := range keyHeaders {
		if strings.TrimSpace(http.Header(header).Get(name)) == "" {
			delete(header, name) // net/http treats even an empty key as permission to resend
		} else {
			r.KeyHeader = cmp.Or(r.KeyHeader, name)
		}
	}
	r.Idempotent = call.Idempotent || httpsyntax.IsIdempotent(r.Method)
	if call.OutcomeUnknown {
		r.UnknownSince, r.KeySpent = r.Created, call.KeySpent
	}
	if header.exceedsLimits(len(r.URL) + len(r.Host)) {
		return nil, errHeaderTooLarge
	}
	if _, err := http.NewRequest(r.Method, r.URL, nil); err != nil {
		return nil, errors.New("its method or URL is not valid")
	}
	return r, nil
}

// validateQuery rejects a parameter that Config.Query does not list.
func (c *Config) validateQuery(rawQuery string) error {
	for pair := range strings.SplitSeq(rawQuery, "&") {
		if name := parseParameterName(pair); pair != "" && !slices.Contains(c.Query, name) {
			description := fmt.Sprintf("the parameter %q", name)
			if !strings.Contains(pair, "=") {
				description = "a parameter without a value" // its name may be a token
			}
			return fmt.Errorf("its query has %s, which neither Config.Query nor Config.SecretQuery lists", description)
		}
	}
	return nil
}

func parseParameterName(pair string) string {
	escaped, _, _ := strings.Cut(pair, "=")
	name, _ := url.QueryUnescape(escaped)
	return name
}

// redactURL removes the userinfo and the Config.SecretQuery parameters from u, and reports whether it had any.
func (c *Config) redactURL(u *url.URL) bool {
	pairs := slices.DeleteFunc(strings.Split(u.RawQuery, "&"), func(pair string) bool {
		return slices.Contains(c.SecretQuery, parseParameterName(pair))
	})
	query := strings.Join(pairs, "&")
	hadSecret := u.User != nil || query != u.RawQuery
	u.User, u.RawQuery = nil, query
	return hadSecret
}

// embeddedURL matches a URL reference with a query or userinfo, bare or delimited as in a Link header.
var embeddedURL = regexp.MustCompile(`[^\s<>"]*[?@][^\s<>"]*`)

// redactEmbeddedURLs redacts a response header value, which may echo credentials that Transport added to the URL.
func (c *Config) redactEmbeddedURLs(value string) string {
	return embeddedURL.ReplaceAllStringFunc(value, func(text string) string {
		if u, err := url.Parse(text); err == nil && c.redactURL(u) {
			return u.String()
		}
		return text
	})
}
