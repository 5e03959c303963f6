package cache

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"math"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"sync"
)

// contextLookups are the context values that the layers under the cache read to send a request. A
// value, or its absence, may select a credential or a backend, so the response varies on these as it
// does on headers.
type contextLookups []contextLookup

type contextLookup struct {
	key   any
	value key // zero for nil, or opaqueDigest
}

// opaqueDigest represents a value that cannot be compared. It matches nothing, including itself.
var opaqueDigest = key{1}

// A request that exceeds these limits is opaque.
const (
	maxLookups    = 32
	maxValueBytes = 64 << 10
)

func (lookups contextLookups) isOpaque() bool {
	return slices.ContainsFunc(lookups, func(l contextLookup) bool { return l.value == opaqueDigest })
}

// matches reports whether every lookup has the same result in ctx.
func (lookups contextLookups) matches(ctx context.Context) bool {
	return !slices.ContainsFunc(lookups, func(l contextLookup) bool { return l.value == opaqueDigest || l.value != hashValue(ctx.Value(l.key)) })
}

// repeatLookups returns the same lookups with their results in ctx.
func (lookups contextLookups) repeatLookups(ctx context.Context) contextLookups {
	repeated := slices.Clone(lookups)
	for i := range repeated {
		repeated[i].value = hashValue(ctx.Value(repeated[i].key))
	}
	return repeated
}

// computeVariantKey returns the store key of a variant that depends on lookups. It only stops users from
// replacing each other's entries; matches controls access.
func (lookups contextLookups) computeVariantKey(variant key) key {
	for _, l := range lookups {
		if l.value != (key{}) {
			variant = sha256.Sum256(append(variant[:], l.value[:]...))
		}
	}
	return variant
}

func hashValue(value any) key {
	if value == nil {
		return key{}
	}
	v := reflect.ValueOf(value)
	text, isComparable := appendValue(appendText(nil, v.Type().String()), v)
	if !isComparable {
		return opaqueDigest
	}
	return sha256.Sum256(text)
}

// appendValue serializes v. It follows no pointer, whose target may be modified concurrently, and
// calls no String method, which may redact.
func appendValue(to []byte, v reflect.Value) (_ []byte, isComparable bool) {
	count, item := v.Len, v.Index
	switch kind := v.Kind(); {
	case kind == reflect.String:
		return appendText(to, v.String()), true
	case kind == reflect.Bool && v.Bool():
		return append(to, 1), true
	case v.CanInt():
		return binary.AppendVarint(to, v.Int()), true
	case v.CanUint():
		return binary.AppendUvarint(to, v.Uint()), true
	case v.CanFloat():
		return binary.AppendUvarint(to, math.Float64bits(v.Float())), true
	case kind == reflect.Struct:
		count, item = v.NumField, v.Field
	case kind != reflect.Slice && kind != reflect.Array:
		return append(to, 0), v.IsZero()
	}
	to = binary.AppendUvarint(to, uint64(count()))
	for i := range count() {
		if len(to) > maxValueBytes {
			return nil, false
		}
		if to, isComparable = appendValue(to, item(i)); !isComparable {
			return nil, false
		}
	}
	return to, true
}

// lookupRecorder is a context that records its Value calls.
type lookupRecorder struct {
	context.Context
	mu      sync.Mutex
	lookups contextLookups
}

func (r *lookupRecorder) Value(name any) any {
	value := r.Context.Value(name)
	if name == nil || isInfrastructureKey(name) {
		return value
	}
	lookup := contextLookup{name, hashValue(value)}
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case len(r.lookups) >= maxLookups || !reflect.ValueOf(name).Comparable():
		r.lookups = contextLookups{{opaqueDigest, opaqueDigest}}
	case !slices.Contains(r.lookups, lookup):
		r.lookups = append(r.lookups, lookup)
	}
	return value
}

// newObserverContext returns ctx without recording. A value that an observer reads does not affect the
// request.
func (r *lookupRecorder) newObserverContext(ctx context.Context) context.Context {
	return observerContext{ctx, r.Context}
}

// observerContext reads the caller's values without passing through the lookupRecorder.
type observerContext struct {
	context.Context
	caller context.Context
}

func (u observerContext) Value(name any) any {
	if name != nil && !isInfrastructureKey(name) {
		if value := u.caller.Value(name); value != nil {
			return value
		}
	}
	return u.Context.Value(name)
}

// getLookups returns the recorded lookups, except those of a string that was sent as the request ID. If
// that string is also a credential, the key then does not cover it, and the response is not stored.
func (r *lookupRecorder) getLookups(sent []headerField, sentURL *url.URL) contextLookups {
	r.mu.Lock()
	lookups := slices.Clone(r.lookups)
	r.mu.Unlock()
	return slices.DeleteFunc(lookups, func(lookup contextLookup) bool {
		value := r.Context.Value(lookup.key)
		v := reflect.ValueOf(value)
		if v.Kind() != reflect.String || hashValue(value) != lookup.value || strings.Contains(sentURL.String(), v.String()) {
			return false
		}
		return slices.Contains(sent, headerField{"X-Request-Id", v.String()}) || slices.Contains(sent, headerField{"Traceparent", v.String()})
	})
}

// serializeValues returns the values of lookups, except those that have changed since they were read.
func (r *lookupRecorder) serializeValues(lookups contextLookups) (text []byte) {
	for _, lookup := range lookups {
		if value := r.Context.Value(lookup.key); value != nil && hashValue(value) == lookup.value {
			text, _ = appendValue(text, reflect.ValueOf(value))
		}
	}
	return text
}

// isInfrastructureKey reports whether name is a context key of tracing or of holdfast, which
// identifies no user.
func isInfrastructureKey(name any) bool {
	const holdfast = "github.com/holdfast/holdfast/"
	path := reflect.TypeOf(name).PkgPath()
	switch path {
	case "net/http/httptrace", "internal/nettrace", "runtime/pprof", "runtime/trace",
		holdfast + "roundtripper", holdfast + "contrib/otel",
		"go.opentelemetry.io/otel/trace", "go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp":
		return true
	}
	return strings.HasPrefix(path, holdfast+"internal/")
}
