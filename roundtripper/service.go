package roundtripper

import (
	"errors"
	"net/http"
	"reflect"

	"github.com/holdfast/holdfast/internal/exchange"
	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

// serviceSet is one Config, ready for use. It is immutable; Update builds another.
type serviceSet struct {
	version  uint64
	byName   map[string]*service // by prefix; "" is root
	byPrefix urlprefix.Map[*service]
	root     *service
}

// service is the configuration, the layers and the state for the requests under one prefix.
type service struct {
	transport *Transport
	set       *serviceSet
	prefix    string
	config    policies.Config
	tables    *stateTables
	retry     *retryLayer

	callSender     sender // from TotalTimeout down
	resume         *resumeLayer
	bulkheadSender sender // from Bulkhead down
}

// stateTables outlive Update.
type stateTables struct {
	endpoints    endpointTable
	throttles    throttleTable
	rateLimiters rateLimiterTable
}

func (t *Transport) newServiceSet(cfg policies.Config, previous *serviceSet) *serviceSet {
	set := &serviceSet{version: previous.version + 1, byName: map[string]*service{}}
	keysByMap := map[uintptr]keyHeaders{} // an index for each prefix that inherits the map would take quadratic memory
	add := func(name string, cfg policies.Config) *service {
		s := &service{transport: t, set: set, prefix: name, config: cfg.WithDefaults()}
		if old := previous.byName[name]; old != nil {
			s.tables = old.tables
		} else {
			s.tables = &stateTables{endpoints: endpointTable{sharedTimer: new(exchange.SharedTimer)}}
		}
		headers := cfg.Retry.IdempotencyHeaders
		identity := reflect.ValueOf(headers).Pointer()
		if _, isIndexed := keysByMap[identity]; !isIndexed {
			keysByMap[identity] = newKeyHeaders(headers)
		}
		s.buildLayers(keysByMap[identity])
		set.byName[name] = s
		return s
	}
	set.root = add("", cfg)
	for text, override := range cfg.Prefixes {
		prefix, _ := urlprefix.Parse(text) // cfg is valid
		if override.Retry.IdempotencyHeaders == nil {
			override.Retry.IdempotencyHeaders = cfg.Retry.IdempotencyHeaders
		}
		set.byPrefix.Add(prefix, add(prefix.String(), override))
	}
	return set
}

// buildLayers builds the standard stack, innermost layer first.
func (s *service) buildLayers(keys keyHeaders) {
	cfg, t, version, endpoints := s.config, s.transport, s.set.version, &s.tables.endpoints

	timeout := newAttemptTimeout(cfg.Timeouts, endpoints, t.base, t.options.clientTimeout)
	bulkhead := newBulkhead(cfg.Bulkhead, version, endpoints)
	rateLimit := newRateLimit(cfg.RateLimit, version, &s.tables.rateLimiters)
	s.bulkheadSender = &admissionLayer{bulkhead: bulkhead, sendRateLimit: rateLimit, next: timeout, isContinuation: true}
	admission := &admissionLayer{
		breaker: newBreaker(cfg.Breaker, version, endpoints, &t.forced), holdOff: newHoldOff(cfg.HoldOff, &s.tables.throttles),
		rateLimit: rateLimit, bulkhead: bulkhead, sendRateLimit: rateLimit, next: timeout,
	}
	if t.attemptLayers != nil {
		admission.bulkhead, admission.sendRateLimit, admission.next = nil, nil, t.attemptLayers
	}
	s.retry = newRetry(cfg.Retry, keys, endpoints, admission)
	s.resume = &resumeLayer{cfg.Resume, s.retry}
	s.callSender = newTotalTimeout(cfg.Timeouts.Total, t.fallback)
}

func (set *serviceSet) find(req *http.Request) *service {
	if s, ok := set.byPrefix.Find(req.URL); ok {
		return s
	}
	return set.root
}

// serviceResolver gives a call the service that it keeps to its end.
type serviceResolver struct{ transport *Transport }

func (r serviceResolver) send(c call, req *http.Request) (o outcome) {
	r.sendInPlace(&c, req, &o)
	return o
}

func (r serviceResolver) sendInPlace(c *call, req *http.Request, o *outcome) {
	s := r.transport.services.Load().find(req)
	if c.service, c.rules = s, &s.retry.rules; len(r.transport.options.fallbacks) > 0 {
		req = s.retry.prepareWrite(c, req) // above Fallback, so that all routes share the result
	}
	if c.recorder != nil {
		c.recorder.setPrefix(s.prefix)
	}
	// Passing the call through a layer that does nothing would cost a copy of it and of the outcome.
	if len(r.transport.options.fallbacks) == 0 && s.config.Timeouts.Total < 0 && c.options.Timeouts.Total == 0 {
		c.sendOnRoute(req, o)
	} else {
		*o = s.callSender.send(*c, req)
	}
	s.countUnknownOutcome(req, o)
}

// endpointResolver looks up the state that the layers of one route share.
type endpointResolver struct{}

func (endpointResolver) send(c call, req *http.Request) (o outcome) {
	c.sendOnRoute(req, &o)
	return o
}

// sendOnRoute runs the standard stack from Resume down.
func (c *call) sendOnRoute(req *http.Request, o *outcome) {
	if c.route != nil {
		// A mirror without a prefix of its own is the same service.
		if s := c.service.set.find(req); s != s.set.root || !c.route.Mirror {
			c.service, c.usesPrimaryRules = s, c.usesPrimaryRules && s == s.set.root
		}
	}
	c.endpoint = c.service.tables.endpoints.get(nil, req, nil)
	c.setScopes(req)
	if t := c.service.transport; len(t.options.balancers) > 0 {
		t.findBalancer(c, req)
	}
	c.service.retry.sendInPlace(c, req, o)
	c.service.resume.makeResumable(c, req, o)
}

// bulkheadResolver is where a call returns from the attempt layers.
type bulkheadResolver struct{ transport *Transport }

func (r bulkheadResolver) send(c call, req *http.Request) outcome {
	if c.service != nil && c.service.transport == r.transport {
		return c.service.bulkheadSender.send(c, req)
	}
	if r.transport.options.isCrossOriginRoute(req) && c.route == nil {
		return c.failUnsent(req, errors.New("a layer in WithAttemptLayers dropped the request's context, without which the primary's credentials could reach another provider"))
	}
	return r.transport.services.Load().find(req).bulkheadSender.send(c, req)
}
