package roundtripper

import (
	"net/http"
	"slices"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/urlprefix"
)

// downloadHop is one GET of a redirect chain, as Resume received it. Sending it again uses
// the same route, configuration and layers, and the headers that http.Client chose for its origin.
type downloadHop struct {
	layer *resumeLayer
	call  call
	req   *http.Request
}

// sendRange requests a range from h, or through the redirects that led to h if its URL has
// expired. It also returns the hop that responded.
func (h *downloadHop) sendRange(request rangeRequest) (outcome, downloadHop) {
	o := h.layer.next.send(h.call, request.applyTo(h.req))
	if o.resp == nil || !mayBeExpired(o.resp.StatusCode) {
		return o, *h
	}
	hops := h.listHops()
	var via []*http.Request
	for i := 0; len(hops) > 1; i++ {
		bodyio.CloseResponse(o.resp)
		hop := hops[i]
		hop.call.prepareResume()
		hop.call.total = h.call.total
		via = append(via, request.applyTo(hop.req))
		o = hop.layer.next.send(hop.call, via[i])
		if i+1 == len(hops) || o.resp == nil || !hops[i+1].followRedirect(o.resp, via) {
			return o, hop
		}
	}
	return o, *h
}

// mayBeExpired reports a status with which storage services and CDNs reject an expired signature.
func mayBeExpired(status int) bool {
	return slices.Contains([]int{http.StatusBadRequest, http.StatusUnauthorized, http.StatusForbidden, http.StatusNotFound, http.StatusGone}, status)
}

// listHops returns the consecutive GETs that end with h, oldest first. A POST that preceded them is never included.
func (h *downloadHop) listHops() []downloadHop {
	hops := []downloadHop{*h}
	for hop := h; hop.req.Response != nil; {
		if hop = getOutcome(hop.req.Response).redirectedHop; hop == nil {
			break
		}
		hops = append(hops, *hop)
	}
	slices.Reverse(hops)
	return hops
}

// followRedirect points h at the Location of resp, if that is on the origin that h already had. Only for that
// origin is it known that the caller's client, which may not be the one from Wrap, allows the redirect and the headers.
func (h *downloadHop) followRedirect(resp *http.Response, via []*http.Request) bool {
	previous := via[len(via)-1]
	target, err := previous.URL.Parse(resp.Header.Get("Location"))
	if err != nil || !isFollowedRedirect(resp) || urlprefix.OriginOf(target) != urlprefix.OriginOf(h.req.URL) {
		return false
	}
	h.req = new(*h.req)
	h.req.URL = target
	if h.call.service == nil {
		return true
	}
	client := h.call.service.transport.options.client
	if client == nil || client.CheckRedirect == nil {
		return true
	}
	// Its changes are discarded: it may copy headers from via, which has those that layers added for another origin.
	proposed := h.req.Clone(previous.Context())
	proposed.Response = resp
	return client.CheckRedirect(proposed, via) == nil
}
