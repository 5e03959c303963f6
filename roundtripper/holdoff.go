package roundtripper

import (
	"errors"
	"net/http"
	"strconv"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/internal/state"
	"github.com/holdfast/holdfast/policies"
)

// HoldOff returns a layer that makes calls pause together. When 5 of the last 20
// attempts with one origin and credential were [policies.Throttled] with a wait, such as 429
// with Retry-After, all such calls wait for the shortest time requested. They then resume newest first,
// at a rate that rises until it is no limit; each such 429 lowers it, and 5 in a row
// start another pause. If a lower rate only lowers the rate of successes, the layer is
// bypassed for a while, unless nearly all attempts receive such a 429. Up to 5,000
// calls wait; one that cannot is rejected with [policies.ErrRateLimited].
//
// It also delays calls that would exceed a quota that response headers announce.
func HoldOff(p policies.HoldOff) Layer {
	p = mustValidate(policies.Config{HoldOff: p}).HoldOff
	return newLayer(func(next sender) sender {
		return &admissionLayer{holdOff: newHoldOff(p, new(throttleTable)), next: next}
	})
}

type throttleTable struct {
	// entries exist only for keys that have been throttled.
	entries state.Table[throttleKey, state.Throttle]
	// counters serve all other keys, by hash. Keys that share one seem to be throttled
	// less often than they are, but only in the attempts sent before their first 429.
	counters [256]state.AttemptCounter
	quotas   quotaTable
}

func (t *throttleTable) getCounter(key throttleKey) *state.AttemptCounter {
	return &t.counters[key%throttleKey(len(t.counters))]
}

// throttleKey is a hash of an origin and a credential, or of the result of HoldOff.Key, so that no secret is retained.
type throttleKey uint64

type holdOffAdmitter struct {
	policy                   policies.HoldOff
	errTimeout, errQueueFull *policies.LimitError
	throttles                *throttleTable
}

type throttlePermit struct {
	throttle  *state.Entry[state.Throttle] // nil if the key had none yet
	admission state.Admission
	quota     quotaPermit
}

func newHoldOff(p policies.HoldOff, throttles *throttleTable) *holdOffAdmitter {
	if p.Disabled {
		return nil
	}
	newError := func(field, value string) *policies.LimitError {
		return withScope(newLimit(policies.ErrRateLimited, field, value), policies.ScopeCredential, p.Key)
	}
	return &holdOffAdmitter{
		p, newError("HoldOff.MaxWait", formatMaxWait(p.MaxWait)), newError("calls waiting in HoldOff", strconv.Itoa(state.MaxWaiters)), throttles,
	}
}

// acquire waits for the announced quotas and then for any pause. permit.quota must be released, after an error too.
func (h *holdOffAdmitter) acquire(c *call, req *http.Request, permit *throttlePermit) (hasWaited bool, err error) {
	if h == nil {
		return false, nil
	}
	if !h.throttles.quotas.pacers.IsEmpty() {
		if hasWaited, err = h.waitForQuota(c, req, &permit.quota); err != nil {
			return hasWaited, err
		}
	}
	key := h.getKey(c, req)
	// Numbered before the look-up, so that a Throttle created in between continues from it.
	permit.admission = h.throttles.getCounter(key).Next()
	if permit.throttle = h.throttles.entries.Find(key); permit.throttle != nil {
		err = h.waitForPause(c, req, permit)
	}
	return hasWaited || permit.admission.Waited, err
}

func (h *holdOffAdmitter) waitForPause(c *call, req *http.Request, permit *throttlePermit) (err error) {
	throttle := &permit.throttle.Value
	var isAdmitted bool
	if permit.admission, isAdmitted = throttle.TryAdmit(); isAdmitted {
		return nil
	}
	trackWaiter(c.endpoint, req, 1)
	defer trackWaiter(c.endpoint, req, -1)
	switch permit.admission, err = throttle.Enter(req.Context(), clock.Now().Add(c.getQueueTimeout(req, h.policy.MaxWait))); {
	case err == nil:
		return nil
	case errors.Is(err, state.ErrQueueFull):
		return h.errQueueFull
	}
	return h.errTimeout
}

func (h *holdOffAdmitter) recordHeaders(c *call, req *http.Request, o *outcome, permit *throttlePermit) {
	if h == nil || o.resp == nil {
		return
	}
	isThrottled := o.classify(c.rules) == policies.Throttled
	if httpsyntax.MayHaveQuota(o.resp.Header) {
		h.recordQuotas(c, req, o.resp, isThrottled, &permit.quota)
	}
	if permit.quota.release(); !isThrottled {
		return
	}
	if c.applyHint(req, o); o.retryAfter < 0 {
		return
	}
	if permit.throttle == nil {
		key := h.getKey(c, req)
		permit.throttle = h.throttles.entries.Add(key, h.throttles.getCounter(key).TransferTo)
	}
	pause, isPacing := permit.throttle.Value.RecordRejection(permit.admission, min(o.retryAfter, h.policy.MaxPause))
	if o.isHeldOff = o.isHeldOff || isPacing; pause != nil {
		permit.throttle.MarkUsedUntil(clock.Now().Add(*pause))
		emit(c, req, policies.HoldOffStarted{Call: c.describeCall(req), Pause: *pause})
	}
}

func (h *holdOffAdmitter) getKey(c *call, req *http.Request) throttleKey {
	if h.policy.Key != nil {
		return throttleKey(httpsyntax.HashString(h.policy.Key(req)))
	}
	if c.loadScopes(req); c.endpoint != nil {
		return throttleKey(c.endpoint.Value.keyHash + c.scopes.Credential)
	}
	return throttleKey(getStateKey(req, nil).hash() + c.scopes.Credential)
}
