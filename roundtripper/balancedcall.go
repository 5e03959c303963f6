package roundtripper

import (
	"cmp"
	"context"
	"net/http"
	"slices"

	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/internal/state"
	"github.com/holdfast/holdfast/internal/urlprefix"
)

// attemptedBackends are those that have failed or rejected one call, in order.
type attemptedBackends []state.Attempted[target]

// pinnedBackendKey holds the backend of an earlier request in the context of one that concerns its result.
type pinnedBackendKey struct{}

// pinBackend returns ctx if b is nil.
func pinBackend(ctx context.Context, b *backend) context.Context {
	if b == nil {
		return ctx
	}
	return context.WithValue(ctx, pinnedBackendKey{}, b)
}

// findBalancer gives the call the balancer of req, if it has one, and the backend that it must use.
func (t *Transport) findBalancer(c *call, req *http.Request) {
	c.balancer, _ = t.balancers.Find(req.URL)
	c.backend, _ = req.Context().Value(pinnedBackendKey{}).(*backend)
	isRequired := c.backend != nil
	if req.Response != nil {
		c.backend, isRequired = cmp.Or(c.backend, getOutcome(req.Response).backend), isRequired || isResultFetch(req) || !httpsyntax.IsIdempotent(req.Method)
	}
	switch b := c.backend; {
	case b == nil:
	case c.balancer == b.Value.balancer && isRequired:
	case c.balancer != b.Value.balancer && urlprefix.OriginOf(req.URL) == b.Value.prefix.Origin && slices.Contains(t.options.balancers, b.Value.balancer):
		c.balancer = b.Value.balancer // the endpoint has pointed to a path outside the service
	default:
		c.backend = nil
	}
}

// hasBalancer reports whether the call's stack balances a service on origin.
func (c *call) hasBalancer(origin urlprefix.Origin) bool {
	return c.service != nil && slices.ContainsFunc(c.service.transport.options.balancers, func(b *balancer) bool { return b.service.Origin == origin })
}

// maxSkipCount bounds the endpoints whose breaker or limits one attempt passes over, before it waits for one.
const maxSkipCount = 3

// sendBalanced makes an attempt on the endpoint that the balancer picks.
func (r *retryLoop) sendBalanced(req *http.Request) outcome {
	owner := r.pinKeyOwner()
	if owner != nil {
		defer owner.Unpin()
	}
	for skipCount := 0; ; skipCount++ {
		var choice state.Choice[target]
		if owner != nil {
			choice = owner.Value.claim(r.pickBackend)
		} else {
			choice = r.pickBackend()
		}
		c := r.call
		c.hasOtherBackend = choice.HasAlternative && skipCount < maxSkipCount
		o := r.sendToBackend(&c, choice.Backend, req)
		if owner != nil {
			r.recordKeyOwner(owner, &o)
		}
		// An attempt layer that resends can end in a rejection after it has sent the request.
		if !c.hasOtherBackend || !o.isRejectedLocally() || o.history != c.history {
			return o
		}
		r.attempted = append(r.attempted, state.Attempted[target]{Backend: choice.Backend})
		var err error
		if o.isDeferred = false; r.call.checkDone(req) != nil || !r.body.Reserve() {
			return o
		} else if req, err = r.body.Next(); err != nil {
			return o
		}
	}
}

func (r *retryLoop) pickBackend() state.Choice[target] {
	c := &r.call
	pinned := r.getPinnedBackend()
	if pinned == nil && c.isResuming && len(r.attempted) == 0 {
		pinned = c.history.lastBackend // another may have another validator
	}
	if pinned == nil || pinned.Value.balancer != c.balancer {
		return c.balancer.Pick(r.attempted, c.isIdempotent(r.req))
	}
	pinned.Acquire()
	return state.Choice[target]{Backend: pinned}
}

// getPinnedBackend returns the only backend that may receive the call, or nil if any may.
func (r *retryLoop) getPinnedBackend() *backend {
	c := &r.call
	switch last := c.history.lastBackend; {
	case c.backend != nil, c.isIdempotent(r.req):
		return c.backend
	case c.history.maybeProcessedCount > 0 && last != nil && last.Value.balancer == c.balancer:
		return last
	}
	if affinity := c.options.Affinity; affinity != nil {
		if b := c.balancer.findBackend(affinity.EndpointID); b != nil {
			return b
		}
	}
	if c.keyHash != 0 {
		return c.balancer.getKeyOwner(c.keyHash).Value.backend.Load()
	}
	return nil
}

func (r *retryLoop) sendToBackend(c *call, b *backend, req *http.Request) outcome {
	held := permits{backend: b}
	defer held.cancel() // after a panic
	if err := r.awaitRetryAfter(b); err != nil {
		o := c.reject(req, err)
		o.backend = b
		return o
	}
	if affinity := c.options.Affinity; affinity != nil && !c.isIdempotent(req) {
		if err := affinity.BeforeSend(b.ID); err != nil {
			return c.failUnsent(req, err)
		}
	}
	out := b.Value.newRequest(req)
	c.balancer, c.backend, c.serviceEndpoint, c.endpoint = nil, b, c.endpoint, c.service.tables.endpoints.getForBackend(b)
	if len(b.Value.header) > 0 {
		c.scopes.Credential = httpsyntax.HashCredential(out.Header)
	}
	o := c.sendAttempt(r.layer.next, out)
	defer closeOnPanic(nil, o.resp)
	if o.backend = b; o.resp != nil {
		b.Value.restoreResponse(o.resp, out, req)
	}
	if o.isCredentialRejected() && o.resp.StatusCode == http.StatusUnauthorized && o.delivery == maybeProcessed && o.resp.Request == req {
		o.delivery, o.history.maybeProcessedCount = rejected, o.history.maybeProcessedCount-1 // RFC 9110, section 15.5.2
	}
	if o.history.maybeProcessedCount > c.history.maybeProcessedCount {
		// The history holds one endpoint, so a resend could not return to that of a balancer further down.
		hasInnerBackend := o.history.lastBackend != c.history.lastBackend
		o.history.lastBackend, o.history.keySpent = b, o.history.keySpent || hasInnerBackend
	}
	c.recordBackendResult(req, &o, &held)
	return o
}
