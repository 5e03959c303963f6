package chaos

import (
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"
)

// Forever is a wait that ends only with the request's context or body's Close.
const Forever time.Duration = math.MaxInt64

// A Rule is a fault and the requests that get it: all of them, until a method
// narrows it. Each method returns a narrower copy, so a Rule can be shared.
// The zero Rule does nothing.
//
// The order of the methods does not matter. A request must first match (Method,
// Host, Path, If, Between). Those that match are counted (First, Nth, Every),
// and then sampled (Probability).
type Rule struct {
	fault      *fault
	children   []Rule
	isSequence bool // one child for each request, rather than all of them

	predicates      []func(*http.Request) bool
	windows         []window
	countFilters    []func(n int64) bool
	skipProbability float64 // one minus the probability, so that zero means always
}

type window struct{ from, to time.Duration }

// Pass forwards a request unchanged. It is a step for [Sequence].
func Pass() Rule { return Rule{} }

// Sequence gives the first request the first step, the second request the
// second, and so on. Requests after the last step pass.
func Sequence(steps ...Rule) Rule {
	return Rule{children: slices.Clone(steps), isSequence: true}
}

// All joins rules into one, to share a condition or a step of a [Sequence].
func All(rules ...Rule) Rule { return Rule{children: slices.Clone(rules)} }

// If narrows r to the requests that match accepts. It may be called
// concurrently, and must not change the request or read its body.
func (r Rule) If(match func(*http.Request) bool) Rule {
	must(match != nil, "If: match is nil")
	r.predicates = append(slices.Clip(r.predicates), match)
	return r
}

// Method narrows r to requests with one of these methods, in any case.
func (r Rule) Method(methods ...string) Rule {
	must(len(methods) > 0, "Method: no method is given")
	methods = slices.Clone(methods)
	return r.If(func(req *http.Request) bool {
		return slices.ContainsFunc(methods, func(m string) bool { return strings.EqualFold(m, getMethod(req)) })
	})
}

// Host narrows r to a host: "example.com" on any port, or "example.com:8443".
func (r Rule) Host(host string) Rule {
	must(host != "" && !strings.Contains(host, "/"), "Host: %q is not a host or a host:port", host)
	return r.If(func(req *http.Request) bool {
		if strings.EqualFold(host, req.URL.Host) {
			return true
		}
		name := req.URL.Hostname()
		return strings.EqualFold(host, name) ||
			len(host) > len(name) && strings.Contains(host, ":") &&
				(strings.EqualFold(host, "["+name+"]") || strings.EqualFold(host, getHostPort(req.URL)))
	})
}

// Path narrows r to a path and all below it: "/v1" matches "/v1" and
// "/v1/orders", but not "/v10".
func (r Rule) Path(prefix string) Rule {
	must(strings.HasPrefix(prefix, "/"), "Path: %q does not start with a slash", prefix)
	prefix = strings.TrimSuffix(prefix, "/")
	return r.If(func(req *http.Request) bool {
		rest, ok := strings.CutPrefix(req.URL.Path, prefix)
		return ok && (rest == "" || rest[0] == '/')
	})
}

// Between narrows r to requests that start at or after from, and before to.
// Both count from [New] or [Transport.SetRules]; to may be [Forever].
func (r Rule) Between(from, to time.Duration) Rule {
	must(0 <= from && from <= to, "Between: from is %v and to is %v; expected 0 <= from <= to", from, to)
	r.windows = append(slices.Clip(r.windows), window{from, to})
	return r
}

// First narrows r to the first n requests that match.
func (r Rule) First(n int) Rule {
	must(n >= 0, "First: %d is negative", n)
	return r.withCountFilter(func(i int64) bool { return i <= int64(n) })
}

// Nth narrows r to the nth request that matches, counting from 1.
func (r Rule) Nth(n int) Rule {
	must(n >= 1, "Nth: %d is below 1", n)
	return r.withCountFilter(func(i int64) bool { return i == int64(n) })
}

// Every narrows r to every nth request that matches.
func (r Rule) Every(n int) Rule {
	must(n >= 1, "Every: %d is below 1", n)
	return r.withCountFilter(func(i int64) bool { return i%int64(n) == 0 })
}

// Probability narrows r to the fraction p of requests, from 0 to 1, sampled with the
// transport's seed.
func (r Rule) Probability(p float64) Rule {
	must(0 <= p && p <= 1, "Probability: %v is not between 0 and 1", p)
	r.skipProbability = 1 - (1-r.skipProbability)*p
	return r
}

func (r Rule) withCountFilter(accept func(int64) bool) Rule {
	r.countFilters = append(slices.Clip(r.countFilters), accept)
	return r
}

// activeRule is a Rule with the counters of one transport.
type activeRule struct {
	rule              Rule
	children          []activeRule
	matched, nextStep atomic.Int64
}

func (active *activeRule) init(r Rule) {
	active.rule = r
	active.children = make([]activeRule, len(r.children))
	for i, child := range r.children {
		active.children[i].init(child)
	}
}

// selectFaults appends the faults for req. age is the time since the rules were set. Each child
// has its own seed, so its samples do not depend on which other rules applied.
func (active *activeRule) selectFaults(faults []seededFault, req *http.Request, age time.Duration, seed uint64) []seededFault {
	switch {
	case !active.matchRequest(req, age, seed):
	case active.rule.fault != nil:
		faults = append(faults, seededFault{active.rule.fault, deriveSeed(seed, 0)})
	case active.rule.isSequence:
		if i := active.nextStep.Add(1) - 1; i < int64(len(active.children)) {
			faults = active.children[i].selectFaults(faults, req, age, deriveSeed(seed, uint64(i)))
		}
	default:
		for i := range active.children {
			faults = active.children[i].selectFaults(faults, req, age, deriveSeed(seed, uint64(i)))
		}
	}
	return faults
}

func (active *activeRule) matchRequest(req *http.Request, age time.Duration, seed uint64) bool {
	r := &active.rule
	for _, w := range r.windows {
		if age < w.from || age >= w.to {
			return false
		}
	}
	for _, match := range r.predicates {
		if !match(req) {
			return false
		}
	}
	if len(r.countFilters) > 0 {
		n := active.matched.Add(1)
		for _, accept := range r.countFilters {
			if !accept(n) {
				return false
			}
		}
	}
	return float64(seed>>11)/(1<<53) >= r.skipProbability
}

func must(ok bool, format string, args ...any) {
	if !ok {
		panic("chaos: " + fmt.Sprintf(format, args...))
	}
}
