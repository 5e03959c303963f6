package roundtripper_test

import (
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func newKeyedRetry() policies.Retry {
	return policies.Retry{IdempotencyHeaders: map[string]string{apiURL: "Idempotency-Key"}}
}

func TestNestedBalancersSendAKeyToOneEndpoint(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var recorder requestRecorder
		replicas := newStack(t, recorder.wrap(newChaosTransport(chaos.LoseReply())), policies.Config{Retry: policies.Retry{Disabled: true}},
			roundtripper.WithLoadBalancer(apiURL, roundtripper.Endpoint{URL: "https://a.test"}, roundtripper.Endpoint{URL: "https://b.test"}))
		rt := newStack(t, thirdPartyLayer(replicas), policies.Config{Retry: newKeyedRetry()},
			roundtripper.WithLoadBalancer(apiURL, roundtripper.Endpoint{URL: apiURL, Header: http.Header{"X-Api-Key": {"1"}}}))

		assertOutcomeUnknown(t, sendRequest(rt, newPOST(t.Context(), apiURL)).err)
		for _, req := range recorder.requests {
			assert.Equal(t, recorder.requests[0].URL.Host, req.URL.Host)
		}
	})
}

func TestNestedFallbacksReturnToThePrimary(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		primary, backup := newChaosTransport(chaos.Status(429, chaos.RetryAfter(2*time.Second)).First(1)), newChaosTransport(chaos.Refuse())
		mirror := roundtripper.Route{URL: backupURL, Mirror: true, Transport: backup}
		rt := roundtripper.Fallback(apiURL, mirror)(newStack(t, primary, policies.Default(), roundtripper.WithFallback(apiURL, mirror)))
		sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
	})
}

func TestOuterStackRetriesATimeoutThatInterruptsAnInnerBackoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		inner := newStack(t, newChaosTransport(chaos.Reset().First(1)), policies.Config{Retry: policies.Retry{BaseDelay: 5 * time.Second}})
		rt := newStack(t, thirdPartyLayer(inner), policies.Config{Timeouts: policies.Timeouts{Attempt: time.Second}})
		sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
	})
}

func TestErrorHoldsTheKeyOfAnOuterRetryLayer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var recorder requestRecorder
		inner := newStack(t, recorder.wrap(newChaosTransport(chaos.LoseReply())), policies.Default())
		err := sendRequest(roundtripper.Retry(newKeyedRetry())(inner), newPOST(t.Context(), apiURL)).err
		assert.Equal(t, recorder.getHeaderValues("Idempotency-Key")[0], policies.AsError(err).IdempotencyKey)
	})
}
