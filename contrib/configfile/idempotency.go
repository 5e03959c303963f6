package configfile

import (
	"maps"
	"slices"
	"strings"
	"unicode"

	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

// decodeIdempotencyHeaders adds to the headers that retry inherited. Off must always remove
// them or fail: a remaining header makes every POST retryable.
func (d *decoder) decodeIdempotencyHeaders(retry *policies.Retry, name string, e entry) {
	inherited := retry.IdempotencyHeaders
	if inherited == nil {
		inherited = d.topHeaders
	}
	headers := map[string]string{} // a nil map would inherit the top level's headers
	retry.IdempotencyHeaders, d.ownsHeaders = headers, true
	if isHeaderOff(e.value.Value) || !d.countSettings(len(inherited), e.line) {
		return
	}
	keyByPrefix := map[urlprefix.Prefix]string{}
	for key, header := range inherited {
		headers[key], keyByPrefix[parseValidPrefix(key)] = header, key
	}
	var removed []entry
	for _, server := range d.listURLEntries(e, name) {
		delete(headers, keyByPrefix[parseValidPrefix(server.key)])
		switch {
		case !d.hasValue(name, server):
		case isHeaderOff(server.value.Value):
			removed = append(removed, server)
		case d.isHeaderName(name, server):
			headers[server.key] = strings.TrimSpace(server.value.Value)
		}
	}
	var remaining urlprefix.Map[string]
	for key := range headers {
		remaining.Add(parseValidPrefix(key), key)
	}
	for _, server := range removed {
		u, _ := urlprefix.ParseURL(server.key)
		if parentPrefix, covered := remaining.Find(u); covered {
			d.addError(server.line, name, "cannot be off for a part of "+parentPrefix+"; list the parts that deduplicate instead")
		}
	}
}

// mergeTopHeaders adds the top level's headers to those of a prefix's preset, because the
// stack does so only for a nil map. For one URL prefix in both, the top level's applies.
func (d *decoder) mergeTopHeaders(presetHeaders map[string]string, line int) {
	if presetHeaders == nil || !d.countSettings(len(d.topHeaders), line) {
		return
	}
	for _, key := range slices.Collect(maps.Keys(presetHeaders)) {
		for topKey := range d.topHeaders {
			if parseValidPrefix(topKey) == parseValidPrefix(key) {
				delete(presetHeaders, key)
			}
		}
	}
	maps.Copy(presetHeaders, d.topHeaders)
}

func (d *decoder) isHeaderName(name string, server entry) bool {
	if placeholder := findPlaceholder(server.value.Value); placeholder != "" {
		d.addError(server.line, name, "has the placeholder "+quoteTruncated(placeholder)+"; variables are not expanded")
		return false
	}
	if _, isBoolean := parseBoolean(server.value.Value); isBoolean || !strings.ContainsFunc(server.value.Value, unicode.IsLetter) {
		d.addError(server.line, name, "needs the name of a header, such as Idempotency-Key")
		return false
	}
	singleHeader := map[string]string{server.key: strings.TrimSpace(server.value.Value)}
	problems := listFieldErrors(policies.Config{Retry: policies.Retry{IdempotencyHeaders: singleHeader}})
	for _, invalid := range problems {
		invalid.Prefix = d.prefix
		d.addFieldError(server.line, invalid)
	}
	return len(problems) == 0
}

func isHeaderOff(value string) bool {
	isTrue, isBoolean := parseBoolean(value)
	return isBoolean && !isTrue || slices.Contains([]string{"none", "nil", "disable", "disabled"}, strings.ToLower(strings.TrimSpace(value)))
}

func parseValidPrefix(valid string) urlprefix.Prefix {
	prefix, _ := urlprefix.Parse(valid)
	return prefix
}
