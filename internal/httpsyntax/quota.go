package httpsyntax

import (
	"net/http"
	"strings"
	"time"
)

// Quota is the state of one server-side limit, as a response announces it.
type Quota struct {
	// Name is the same for this limit in every response.
	Name string
	Kind QuotaKind
	// Limit is zero if it is not announced, and Remaining negative.
	Limit, Remaining float64
	// Reset is the time until the whole limit is available again.
	Reset time.Duration
	// IsRelative is whether Reset was given as a duration, and not as a time.
	IsRelative bool
}

// QuotaKind is how a quota is spent and refilled.
type QuotaKind uint8

// A bucket refills continuously. A call takes one unit of a RequestBucket, and an unknown number of a TokenBucket.
const (
	FixedWindow QuotaKind = iota
	RequestBucket
	TokenBucket
)

// A quota beyond these limits is ignored.
const (
	maxQuotaSize      = 1e15
	maxQuotaReset     = 31 * 24 * time.Hour
	maxQuotasPerField = 4
)

// quotaFields are header names in quotaDialects, and otherwise their values.
type quotaFields struct {
	kind                    QuotaKind
	limit, remaining, reset string
}

var quotaDialects = [...]quotaFields{
	{FixedWindow, "X-Ratelimit-Limit", "X-Ratelimit-Remaining", "X-Ratelimit-Reset"},
	{FixedWindow, "X-Rate-Limit-Limit", "X-Rate-Limit-Remaining", "X-Rate-Limit-Reset"},
	{FixedWindow, "Ratelimit-Limit", "Ratelimit-Remaining", "Ratelimit-Reset"},
	{RequestBucket, "X-Ratelimit-Limit-Requests", "X-Ratelimit-Remaining-Requests", "X-Ratelimit-Reset-Requests"},
	{TokenBucket, "X-Ratelimit-Limit-Tokens", "X-Ratelimit-Remaining-Tokens", "X-Ratelimit-Reset-Tokens"},
	newAnthropicDialect(RequestBucket, "Requests"),
	newAnthropicDialect(TokenBucket, "Tokens"),
	newAnthropicDialect(TokenBucket, "Input-Tokens"),
	newAnthropicDialect(TokenBucket, "Output-Tokens"),
}

func newAnthropicDialect(kind QuotaKind, unit string) quotaFields {
	prefix := "Anthropic-Ratelimit-" + unit
	return quotaFields{kind, prefix + "-Limit", prefix + "-Remaining", prefix + "-Reset"}
}

// MayHaveQuota is a quick test that is true of any header in which ListQuotas finds one.
func MayHaveQuota(header http.Header) bool {
	for name := range header {
		if strings.HasPrefix(name, "X-Rate") || strings.HasPrefix(name, "Rate") || strings.HasPrefix(name, "Anthropic-Rate") {
			return true
		}
	}
	return false
}

// ListQuotas returns the well-formed quotas that header announces. It is inlined, so up to four stay on the caller's stack.
func ListQuotas(header http.Header, now time.Time) []Quota {
	return appendQuotas(make([]Quota, 0, 4), header, now)
}

func appendQuotas(quotas []Quota, header http.Header, now time.Time) []Quota {
	server := serverClock{header, now}
	for i := range quotaDialects {
		names := &quotaDialects[i]
		if reset := getValue(header, names.reset); reset != "" {
			values := quotaFields{names.kind, getValue(header, names.limit), getValue(header, names.remaining), reset}
			if q, ok := values.parse(names.reset, &server); ok {
				quotas = append(quotas, q)
			}
		}
	}
	// Draft 7 of the IETF field is one dictionary. Later drafts are a list of named quotas with parameters.
	field, quotaSeparator, parameterSeparator := strings.Join(header["Ratelimit"], ","), ";", ","
	if strings.Contains(field, ";") {
		quotaSeparator, parameterSeparator = ",", ";"
	}
	for count := 0; field != "" && count < maxQuotasPerField; count++ {
		var member, name string
		if member, field, _ = strings.Cut(field, quotaSeparator); parameterSeparator == ";" {
			name, _, _ = strings.Cut(member, parameterSeparator)
		}
		if q, ok := parseParameters(member, parameterSeparator).parse(strings.TrimSpace(name), &server); ok {
			quotas = append(quotas, q)
		}
	}
	return quotas
}

func parseParameters(member, separator string) (values quotaFields) {
	for parameter := range strings.SplitSeq(member, separator) {
		switch name, value, _ := strings.Cut(strings.TrimSpace(parameter), "="); name {
		case "limit":
			values.limit = value
		case "remaining", "r", "a":
			values.remaining = value
		case "reset", "t", "w":
			values.reset = value
		}
	}
	return values
}

func (values quotaFields) parse(name string, server *serverClock) (q Quota, ok bool) {
	if values.reset == "" {
		return q, false
	}
	q = Quota{Name: name, Kind: values.kind, Remaining: -1}
	if q.Reset, q.IsRelative, ok = server.parseTimeUntil(values.reset); !ok {
		reset, err := time.ParseDuration(values.reset)
		q.Reset, q.IsRelative, ok = reset, true, err == nil
	}
	if remaining, isNumber := parseNumber(values.remaining); isNumber {
		q.Remaining = remaining
	}
	limit, _, _ := strings.Cut(values.limit, ",") // early IETF drafts append their policies
	q.Limit, _ = parseNumber(limit)
	return q, ok && q.Reset >= 0 && q.Reset <= maxQuotaReset && max(q.Limit, q.Remaining) <= maxQuotaSize && (q.Limit == 0 || q.Remaining <= q.Limit)
}

// findExhaustedQuota returns the time until every exhausted window has reset. A 429 implies that one without a count is.
func findExhaustedQuota(resp *http.Response, now time.Time) (wait time.Duration, isFound bool) {
	for _, q := range ListQuotas(resp.Header, now) {
		if q.Kind == FixedWindow && (q.Remaining == 0 || q.Remaining < 0 && resp.StatusCode == http.StatusTooManyRequests) {
			wait, isFound = max(wait, q.Reset), true
		}
	}
	return wait, isFound
}
