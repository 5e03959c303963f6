package roundtripper_test

import (
	"errors"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestRouteWhenIsSeparateFromRetries(t *testing.T) {
	runInBubble(t, "skips a route after a local rejection", func(t *testing.T) {
		when := func(_ *http.Response, err error) bool { return !errors.Is(err, policies.ErrBulkheadFull) }
		cfg := policies.Config{Bulkhead: policies.Bulkhead{MaxConcurrent: 1, MaxQueue: policies.Off}}
		rt := newStack(t, newChaosTransport(), cfg, roundtripper.WithFallback(apiURL, route{URL: backupURL, When: when}))
		defer openResponse(t.Context(), t, rt, apiURL).Body.Close()
		assert.ErrorIs(t, sendRequest(rt, newPOST(t.Context(), apiURL)).err, policies.ErrBulkheadFull)
	})
	for status, expectedRoute := range map[int]int{402: 2, 404: 0, 501: 0} {
		runInBubble(t, http.StatusText(status), func(t *testing.T) {
			when := func(resp *http.Response, _ error) bool { return resp.StatusCode != http.StatusNotFound }
			rt := newStack(t, newChaosTransport(chaos.Status(status).Host("api.test")), policies.Default(),
				roundtripper.WithFallback(apiURL, route{URL: "https://other.test"}, route{URL: backupURL, When: when}))
			assert.Equal(t, expectedRoute, sendRequest(rt, newPOST(t.Context(), apiURL)).getReport().Route)
		})
	}
}

func TestKeepHeadersPassesOnlyTheNamedHeaders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var requests requestRecorder
		rt := newStack(t, newChaosTransport(chaos.Status(500)), policies.Config{Retry: policies.Retry{Disabled: true}},
			roundtripper.WithFallback(apiURL, route{URL: backupURL, KeepHeaders: []string{"anthropic-version"}, Transport: requests.wrap(newChaosTransport())}))
		sendRequest(rt, newRequest(t.Context(), http.MethodGet, apiURL, nil, "Anthropic-Version", "1", "X-Api-Key", "secret")).requireOK(t, "ok")
		assert.Equal(t, []string{"1"}, requests.getHeaderValues("Anthropic-Version"))
		assert.Equal(t, []string{""}, requests.getHeaderValues("X-Api-Key"))
	})
	_, err := roundtripper.New(newChaosTransport(), policies.Default(), roundtripper.WithFallback(apiURL, route{URL: backupURL, KeepHeaders: []string{"x-api-key"}}))
	assert.ErrorContains(t, err, "KeepHeaders")
}

func TestFirstByteRetriesASilentBody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := newChaosTransport(chaos.Download.Stall(0, time.Hour))
		rt := newStack(t, server, policies.Config{Timeouts: policies.Timeouts{FirstByte: 5 * time.Second}})
		err := sendRequest(rt, newPOST(t.Context(), apiURL)).err
		assertOutcomeUnknown(t, err)
		assert.ErrorContains(t, err, "Timeouts.FirstByte = 5s")

		time.AfterFunc(time.Second, func() { server.SetRules(chaos.Download.Stall(1, 30*time.Second)) })
		r := sendGET(t.Context(), rt, apiURL)
		r.requireOK(t, "ok")
		assert.Equal(t, 2, r.getReport().Attempts)
		assert.Zero(t, rt.Stats()[0].InFlight)
	})
}
