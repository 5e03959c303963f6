package chaos

import (
	"cmp"
	"errors"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/holdfast/holdfast/internal/nethttp"
)

// Transport is an http.RoundTripper that injects faults. It is safe for
// concurrent use, has no goroutine and needs no Close.
type Transport struct {
	passThrough
	base http.RoundTripper

	mu         sync.Mutex
	rules      *activeRule
	rulesSetAt time.Time // when the rules were set
	disabled   bool
	seeder     requestSeeder
	log        requestLog
}

// passThrough lets a fallback route to another provider use this package's transports.
type passThrough = nethttp.PassThrough

// New returns a Transport that applies rules to the requests for base, with a random
// seed. A nil base means http.DefaultTransport.
//
// Each rule checks each request. When several apply, their faults happen in the
// order that they would on the wire, and within one stage in the order given.
func New(base http.RoundTripper, rules ...Rule) *Transport {
	if base == nil {
		base = http.DefaultTransport
	}
	t := &Transport{base: base, seeder: requestSeeder{seed: rand.Uint64()}}
	t.passThrough = passThrough{Self: t, Next: base}
	t.SetRules(rules...)
	return t
}

// SetRules replaces the rules, and restarts their counts and their clock.
// Requests in flight keep the faults that they have.
func (t *Transport) SetRules(rules ...Rule) {
	active := new(activeRule)
	active.init(All(rules...))
	t.mu.Lock()
	defer t.mu.Unlock()
	t.rules, t.rulesSetAt = active, time.Now()
}

// SetEnabled enables or disables the rules. While they are disabled, requests
// pass and are logged, but no rule counts them.
func (t *Transport) SetEnabled(on bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.disabled = !on
}

// Seed returns the seed of every random choice. With the same seed and rules, the
// nth request with a given method, host name, path and query gets the same random
// choices, regardless of the order of other requests.
func (t *Transport) Seed() uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.seeder.seed
}

// SetSeed resets the random choices to seed. A request's port, headers and body do not affect
// them, and its count of identical requests restarts after 262,144 distinct ones.
func (t *Transport) SetSeed(seed uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.seeder = requestSeeder{seed: seed}
}

// CloseIdleConnections calls the base's method of that name, if it has one.
func (t *Transport) CloseIdleConnections() {
	if base, ok := t.base.(interface{ CloseIdleConnections() }); ok {
		base.CloseIdleConnections()
	}
}

// RoundTrip sends req to the base, through the faults that apply to it.
func (t *Transport) RoundTrip(req *http.Request) (resp *http.Response, err error) {
	if req.URL == nil {
		return nil, failRequest(req, errNoURL)
	}
	now := time.Now()
	identity := hashIdentity(req)

	t.mu.Lock()
	requestNumber := t.log.add(req, now)
	rules, age, disabled := t.rules, max(0, now.Sub(t.rulesSetAt)), t.disabled
	var seed uint64
	if !disabled {
		seed = t.seeder.nextSeed(identity)
	}
	t.mu.Unlock()

	var faults []seededFault
	if !disabled {
		faults = rules.selectFaults(nil, req, age, seed)
	}
	if len(faults) == 0 {
		resp, err = t.deliver(requestNumber, req)
	} else {
		resp, err = t.injectFaults(requestNumber, req, faults)
	}
	t.recordOutcome(requestNumber, resp, err)
	return resp, err
}

func (t *Transport) deliver(requestNumber int64, req *http.Request) (*http.Response, error) {
	t.recordDelivery(requestNumber)
	return t.base.RoundTrip(req)
}

func (t *Transport) injectFaults(requestNumber int64, req *http.Request, faults []seededFault) (*http.Response, error) {
	if err := validateRequest(req); err != nil {
		return nil, failRequest(req, err)
	}
	slices.SortStableFunc(faults, func(a, b seededFault) int { return cmp.Compare(a.stage, b.stage) })
	resp, err := nextTransport{t: t, requestNumber: requestNumber, faults: faults}.send(req)
	// A fault's copy may lack the caller's trace. A Request that the base substituted is kept.
	if resp != nil && resp.Request == nil {
		resp.Request = req
	}
	return resp, err
}

// A stage orders the faults of one request, from the caller to the base.
type stage int

const (
	stageBeforeConnect stage = iota
	stageResolve
	stageDial
	stageHandshake
	stageBodyEnd // outside the other body faults, so that it also delays a Cut
	stageBodyBytes
	stageResponseDelay
	stageRespond // instead of the base
	stageDeliver
)

// A fault is a middleware between the caller and the base.
type fault struct {
	name  string
	stage stage
	run   func(req *http.Request, next nextTransport) (*http.Response, error)
}

// A seededFault is a fault with the seed of its random choices for one request.
type seededFault struct {
	*fault
	seed uint64
}

func newRule(name string, faultStage stage, run func(*http.Request, nextTransport) (*http.Response, error)) Rule {
	return Rule{fault: &fault{name: name, stage: faultStage, run: run}}
}

// disableReuse makes the fault of r set Request.Close, so that a real connection ends with the
// exchange. Nothing later is reliable: net/http pools the connection of a bodyless response
// before returning it, and may drain a closed body even if the context was cancelled first.
func disableReuse(r Rule) Rule {
	return newRule(r.fault.name, r.fault.stage, func(req *http.Request, next nextTransport) (*http.Response, error) {
		out := *req
		out.Close = req.Close || req.Header.Get("Upgrade") == "" // an upgrade has its own Connection header
		return r.fault.run(&out, next)
	})
}

// nextTransport is the rest of one request's chain: the remaining faults, and then the base.
type nextTransport struct {
	t             *Transport
	requestNumber int64
	faults        []seededFault
	seed          uint64 // of the fault that is running
}

func (next nextTransport) send(req *http.Request) (*http.Response, error) {
	if len(next.faults) == 0 {
		resp, err := next.t.deliver(next.requestNumber, req)
		if resp == nil && err == nil {
			err = errors.New("chaos: the base returned neither a response nor an error")
		}
		if resp != nil && resp.Request == req {
			resp.Request = nil
		}
		if resp != nil && resp.Body == nil {
			resp.Body = http.NoBody // http.Client also accepts this from a stub
		}
		return resp, err
	}
	f := next.faults[0]
	next.faults, next.seed = next.faults[1:], f.seed
	next.t.recordFault(next.requestNumber, f.name)
	return f.run(req, next)
}
