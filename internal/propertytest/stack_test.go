package propertytest_test

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/failsafe-go/failsafe-go"
	"github.com/failsafe-go/failsafe-go/bulkhead"
	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/hedgepolicy"
	"github.com/failsafe-go/failsafe-go/retrypolicy"
	"github.com/failsafe-go/failsafe-go/timeout"

	"github.com/holdfast/holdfast/bodydeadline"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// stackInfo holds the properties of the drawn layers that the checks use.
type stackInfo struct {
	standard     *roundtripper.Transport // nil for a chain
	applyUpdates func()                  // changes the stack while calls are in flight

	hasTimeouts       bool // every phase has a timeout, so a fault may last forever
	ignoresRetryAfter bool // a layer resends without regard to Retry-After
	hidesErrorTypes   bool // a layer hides the types of errors
	hasRouteTransport bool // a route bypasses the layers under Fallback
	hasPooledRoutes   bool // the bulkhead is over Fallback, so routes use the primary's permits
	isPrefixed        bool
	isBalanced        bool
	total             time.Duration // the longest Timeouts.Total applied, or zero

	bulkhead policies.Bulkhead // the active one, with its defaults
	// permits bounds the calls in flight, by prefix. A changed limit adds to the old one.
	permits map[bool]int
}

const (
	unlimited  = math.MaxInt / 8
	prefixPath = "/v1/audio"
)

func (s *scenario) drawStack() {
	s.stack.applyUpdates, s.stack.permits = func() {}, map[bool]int{}
	if s.random.drawOneIn(2) {
		s.client = &http.Client{Transport: s.drawStandard()}
	} else {
		s.client = &http.Client{Transport: s.drawChain()}
	}
}

func (s *scenario) drawStandard() http.RoundTripper {
	random, stack := s.random, &s.stack
	stack.hasTimeouts, stack.isPrefixed = true, random.drawOneIn(4)
	var opts []roundtripper.Option
	if random.drawOneIn(2) || s.isOrderScenario {
		opts = append(opts, roundtripper.WithFallback(primaryURL, s.drawRoutes()...))
	}
	if stack.isBalanced = random.drawOneIn(3); stack.isBalanced {
		opts = append(opts, roundtripper.WithLoadBalancer(primaryURL, s.drawEndpoints(random)...))
	}
	if !random.drawOneIn(3) {
		opts = append(opts, roundtripper.WithObserver(s.observe))
	}
	callLayers, attemptLayers := s.drawExtras("call layer"), s.drawExtras("attempt layer")
	if s.passThrough != nil && s.passThrough.drawOneIn(3) {
		callLayers = s.insertPassThrough(callLayers, len(callLayers), "call layer")
	} else {
		attemptLayers = s.insertPassThrough(attemptLayers, len(attemptLayers), "attempt layer")
	}
	opts = append(opts, roundtripper.WithCallLayers(callLayers...), roundtripper.WithAttemptLayers(attemptLayers...))

	configs := []policies.Config{s.drawServiceConfigs()}
	for range drawChoice(random, 0, 0, 1, 3) {
		next, last := s.drawServiceConfigs(), configs[len(configs)-1]
		if random.drawOneIn(2) {
			next.Bulkhead = last.Bulkhead
		}
		configs = append(configs, next)
	}
	s.applyConfig(configs[0], nil)
	base := s.newBase()
	if s.mayAddCredentials {
		base = roundtripper.Chain(base, s.drawThirdParty("under the stack", drawChoice(random, 0, 0, 1))...)
	}
	var err error
	if stack.standard, err = roundtripper.New(base, configs[0], opts...); err != nil {
		panic(err)
	}
	updateRandom := random.fork()
	replacements := random.fork()
	stack.applyUpdates = func() {
		if stack.isBalanced {
			go s.replaceEndpoints(replacements)
		}
		for i, cfg := range configs[1:] {
			time.Sleep(updateRandom.drawDelay())
			s.applyConfig(cfg, &configs[i])
			if err := stack.standard.Update(cfg); err != nil {
				s.reportViolation(nil, "Update: %v", err)
			}
			s.incrementCounter("updates")
		}
	}
	return stack.standard
}

func (s *scenario) drawServiceConfigs() policies.Config {
	cfg := s.drawConfig()
	if s.stack.isPrefixed {
		cfg.Prefixes = map[string]policies.Config{"http://" + primaryHost + prefixPath: s.drawConfig()}
	}
	return cfg
}

// applyConfig widens the checks' bounds for cfg, which follows old.
func (s *scenario) applyConfig(cfg policies.Config, old *policies.Config) {
	s.logSetup("config %s", formatSetting(cfg))
	s.mu.Lock()
	defer s.mu.Unlock()
	stack := &s.stack
	stack.bulkhead = cfg.WithDefaults().Bulkhead
	if old == nil || !reflect.DeepEqual(old.Bulkhead, cfg.Bulkhead) {
		stack.permits[false] += getPermitCount(cfg.Bulkhead)
	}
	for _, serviceConfig := range cfg.Prefixes {
		stack.permits[true] += getPermitCount(serviceConfig.Bulkhead)
	}
	if stack.total = 0; old == nil && !stack.isPrefixed {
		stack.total = cfg.Timeouts.Total
	}
}

func getPermitCount(p policies.Bulkhead) int {
	if p.Disabled || p.MaxConcurrent == 0 { // no scenario has enough calls to reach the automatic limit
		return unlimited
	}
	return p.MaxConcurrent
}

// drawExtras draws layers that users add to the standard stack.
func (s *scenario) drawExtras(position string) []roundtripper.Layer {
	layers := s.drawThirdParty(position, drawChoice(s.random, 0, 0, 0, 1, 2))
	if s.random.drawOneIn(5) {
		layers = append(layers, s.drawLayer(drawChoice(s.random, "ReadWhole", "ReadWhole", "Failsafe", "RequestID"), policies.Config{}, position))
	}
	return layers
}

// drawChain puts layers in any order, with third-party layers between them.
func (s *scenario) drawChain() http.RoundTripper {
	random, stack := s.random, &s.stack
	stack.permits[false], stack.bulkhead = unlimited, policies.Bulkhead{Disabled: true}
	names := []string{
		"TotalTimeout", "Fallback", "Resume", "Retry", "Retry", "Breaker", "HoldOff", "RateLimit", "Bulkhead",
		"AttemptTimeout", "AttemptTimeout", "Failsafe", "ReadWhole", "Idle", "Observe", "Observe",
	}
	random.source.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
	names = names[:random.drawInt(1, 10)]
	for _, required := range []string{"Fallback", "Retry"} {
		if (s.isOrderScenario || s.reusesConnections) && !slices.Contains(names, required) {
			names = slices.Insert(names, random.drawInt(0, len(names)), required)
		}
	}
	var layers []roundtripper.Layer
	// Third-party layers under the last layer of package roundtripper are part of the base.
	lastIndex, baseIndex := -1, 0
	for i, name := range names {
		if name != "Idle" {
			lastIndex = i
		}
	}
	for i, name := range names {
		if i == lastIndex {
			baseIndex = len(layers)
		}
		layers = append(layers, s.drawLayer(name, s.drawConfig(), "layer"))
		if i < lastIndex || s.mayAddCredentials {
			layers = append(layers, s.drawThirdParty("layer", drawChoice(random, 0, 0, 1))...)
		}
	}
	if s.mayAddCredentials {
		baseIndex = len(layers)
	}
	return roundtripper.Chain(s.newBase(), s.insertPassThrough(layers, baseIndex, "layer")...)
}

func (s *scenario) drawLayer(name string, cfg policies.Config, position string) roundtripper.Layer {
	random, stack := s.random, &s.stack
	var setting any
	defer func() { s.logSetup("%s %s %s", position, name, formatSetting(setting)) }()
	switch name {
	case "TotalTimeout":
		setting = cfg.Timeouts.Total
		return roundtripper.TotalTimeout(cfg.Timeouts.Total)
	case "Fallback":
		stack.hasPooledRoutes = !stack.bulkhead.Disabled
		return roundtripper.Fallback(primaryURL, s.drawRoutes()...)
	case "Resume":
		setting = cfg.Resume
		return roundtripper.Resume(cfg.Resume)
	case "Retry":
		setting = cfg.Retry
		return roundtripper.Retry(cfg.Retry)
	case "Breaker":
		setting = cfg.Breaker
		return roundtripper.Breaker(cfg.Breaker)
	case "HoldOff":
		setting = cfg.HoldOff
		return roundtripper.HoldOff(cfg.HoldOff)
	case "RateLimit":
		setting = cfg.RateLimit
		return roundtripper.RateLimit(cfg.RateLimit)
	case "Bulkhead":
		setting, stack.bulkhead, stack.permits[false] = cfg.Bulkhead, cfg.WithDefaults().Bulkhead, getPermitCount(cfg.Bulkhead)
		return roundtripper.Bulkhead(cfg.Bulkhead)
	case "AttemptTimeout":
		setting = cfg.Timeouts
		stack.hasTimeouts = stack.hasTimeouts || !stack.hasRouteTransport
		return roundtripper.AttemptTimeout(cfg.Timeouts)
	case "Failsafe":
		list, names := s.drawPolicies()
		setting, stack.ignoresRetryAfter = names, true
		return roundtripper.Failsafe(list...)
	case "ReadWhole":
		limit := drawChoice[int64](random, 100, 64<<10, 1<<20)
		setting = limit
		return roundtripper.ReadWhole(limit)
	case "Idle":
		return bodydeadline.Idle(2 * time.Second)
	case "RequestID":
		return roundtripper.RequestID("X-Trace")
	}
	return roundtripper.Observe(s.observe)
}

func (s *scenario) drawPolicies() (list []failsafe.Policy[*http.Response], names []string) {
	isFailure := func(resp *http.Response, err error) bool {
		return err != nil || resp == nil || resp.StatusCode >= http.StatusTooManyRequests
	}
	for range s.random.drawInt(1, 3) {
		name := drawChoice(s.random, "retry", "retry", "timeout", "hedge", "breaker", "bulkhead")
		if s.isFaultFree {
			name = "retry"
		}
		if name == "retry" && slices.Contains(names, "hedge") {
			continue // failsafe-go's retry policy has a data race under its hedge policy
		}
		var policy failsafe.Policy[*http.Response]
		switch name {
		case "retry":
			policy = retrypolicy.NewBuilder[*http.Response]().HandleIf(isFailure).WithDelay(s.random.drawDelay()).Build()
		case "timeout":
			policy = timeout.New[*http.Response](drawChoice(s.random, 100*ms, 2*time.Second))
		case "hedge":
			policy = hedgepolicy.NewWithDelay[*http.Response](100 * ms)
		case "breaker":
			policy = circuitbreaker.NewBuilder[*http.Response]().HandleIf(isFailure).WithFailureThreshold(4).WithDelay(time.Second).Build()
		case "bulkhead":
			policy = bulkhead.NewBuilder[*http.Response](4).WithMaxWaitTime(time.Second).Build()
		}
		list, names = append(list, policy), append(names, name)
	}
	return list, names
}

func (s *scenario) observe(_ context.Context, event policies.Event) {
	s.mu.Lock()
	s.counts[reflect.TypeOf(event).Name()]++
	switch event.(type) {
	case policies.AttemptStarted:
		s.pendingAttemptCount++
	case policies.AttemptEnded:
		s.pendingAttemptCount--
	}
	s.mu.Unlock()
	if _, changed := event.(policies.BreakerChanged); changed && s.stack.standard != nil {
		s.stack.standard.Stats() // must not deadlock
	}
}

// formatSetting prints a setting without its zero fields.
func formatSetting(setting any) string {
	v := reflect.ValueOf(setting)
	switch v.Kind() {
	case reflect.Invalid:
		return ""
	case reflect.Func, reflect.Pointer:
		return "set"
	case reflect.Struct:
		var fields []string
		for i := range v.NumField() {
			if v.Type().Field(i).IsExported() && !v.Field(i).IsZero() {
				fields = append(fields, v.Type().Field(i).Name+":"+formatSetting(v.Field(i).Interface()))
			}
		}
		return "{" + strings.Join(fields, " ") + "}"
	case reflect.Map:
		var entries []string
		for key, value := range v.Seq2() {
			entries = append(entries, key.String()+"="+formatSetting(value.Interface()))
		}
		return fmt.Sprint(entries)
	}
	return fmt.Sprint(setting)
}
