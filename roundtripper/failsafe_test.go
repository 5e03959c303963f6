package roundtripper_test

import (
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/failsafe-go/failsafe-go/circuitbreaker"
	"github.com/failsafe-go/failsafe-go/failsafehttp"
	"github.com/failsafe-go/failsafe-go/fallback"
	"github.com/failsafe-go/failsafe-go/hedgepolicy"
	"github.com/failsafe-go/failsafe-go/retrypolicy"
	"github.com/failsafe-go/failsafe-go/timeout"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestFailsafe(t *testing.T) {
	retry := failsafehttp.NewRetryPolicyBuilder().WithDelay(time.Second).Build()
	timeoutPolicy := timeout.New[*http.Response](time.Second)
	busy := chaos.Status(503, chaos.Body("busy"))

	runInBubble(t, "replays the body and closes retried responses", func(t *testing.T) {
		rt := roundtripper.Chain(newChaosTransport(busy.First(2)), roundtripper.Failsafe(retry), roundtripper.Bulkhead(singlePermitBulkhead))
		r := sendRequest(rt, newUpload(t.Context(), "PUT", apiURL, 100_000))
		r.requireOK(t, "ok")
		assert.Equal(t, 3, r.getReport().Attempts)
	})
	runInBubble(t, "returns the complete last response", func(t *testing.T) {
		assert.Equal(t, "busy", sendGET(t.Context(), roundtripper.Failsafe(retry)(newChaosTransport(busy)), apiURL).body)
		err := sendGET(t.Context(), roundtripper.Failsafe(retry)(newChaosTransport(chaos.Reset())), apiURL).err
		require.ErrorIs(t, err, retrypolicy.ErrExceeded)
		assertOutcomeUnknown(t, err)
	})
	runInBubble(t, "never sends twice", func(t *testing.T) {
		server := newChaosTransport(chaos.Sequence(chaos.Refuse(), chaos.LoseReply(), busy, chaos.Reset()))
		rt := roundtripper.Failsafe(retry)(server)
		r := sendRequest(rt, newPOST(t.Context(), apiURL))
		assertOutcomeUnknown(t, r.err)
		require.NotErrorIs(t, r.err, context.Canceled)
		assert.Equal(t, roundtripper.Report{Attempts: 2, Declined: policies.NotRepeatable}, r.getReport())
		assert.Equal(t, "busy", sendRequest(rt, newPOST(t.Context(), apiURL)).body)
		assert.Equal(t, policies.BodyNotReplayable, sendRequest(rt, newRequest(t.Context(), "PUT", apiURL, newNonReplayableBody("x"))).getReport().Declined)
		assert.Equal(t, 4, countRequests(server))
	})
	runInBubble(t, "a retry that is not safe is declined before its delay", func(t *testing.T) {
		breaker := circuitbreaker.NewBuilder[*http.Response]().WithFailureThreshold(2).Build()
		r := sendRequest(roundtripper.Failsafe(retry, breaker)(newChaosTransport(chaos.Reset())), newPOST(t.Context(), apiURL))
		assert.Equal(t, roundtripper.Report{Attempts: 1, Declined: policies.NotRepeatable}, r.getReport())
		assert.Zero(t, r.duration)
		assert.False(t, breaker.IsOpen(), "one send is one failure")

		respond := fallback.NewWithResult(&http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader("local"))})
		sendRequest(roundtripper.Failsafe(respond, retry)(newChaosTransport(chaos.Reset())), newPOST(t.Context(), apiURL)).requireOK(t, "local")
	})
	runInBubble(t, "sends no hedge", func(t *testing.T) {
		server := newChaosTransport(chaos.Latency(time.Second))
		sendGET(t.Context(), roundtripper.Failsafe(hedgepolicy.NewWithDelay[*http.Response](time.Millisecond))(server), apiURL).requireOK(t, "ok")
		assert.Equal(t, 1, countRequests(server))
	})
	runInBubble(t, "a timeout applies to the headers and not to the body", func(t *testing.T) {
		rt := roundtripper.Failsafe(timeoutPolicy)(newChaosTransport(chaos.Sequence(chaos.Hang(), chaos.Download.Stall(1, time.Minute))))
		r := sendGET(t.Context(), rt, apiURL)
		requireTimeout(t, r.err, timeout.ErrExceeded)
		assert.Equal(t, time.Second, r.duration)
		sendGET(t.Context(), rt, apiURL).requireOK(t, "ok")
		sendGET(t.Context(), roundtripper.Failsafe(retry, timeoutPolicy)(newChaosTransport(chaos.Hang().First(1))), apiURL).requireOK(t, "ok")
	})
	runInBubble(t, "a rejected request is not sent", func(t *testing.T) {
		breaker := circuitbreaker.NewWithDefaults[*http.Response]()
		breaker.Open()
		body := newNonReplayableBody("x")
		err := sendRequest(roundtripper.Failsafe(breaker)(newChaosTransport()), newRequest(t.Context(), "POST", apiURL, body)).err
		require.ErrorIs(t, err, circuitbreaker.ErrOpen)
		assertNotSent(t, err)
		assert.EqualValues(t, 1, body.closeCount.Load())
	})
	runInBubble(t, "a fallback responds", func(t *testing.T) {
		respond := fallback.NewWithResult(&http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(newNonReplayableBody("local"))})
		sendGET(t.Context(), roundtripper.Failsafe(respond)(newChaosTransport(chaos.Reset())), apiURL).requireOK(t, "local")
	})
	runInBubble(t, "its waits end with the call", func(t *testing.T) {
		rt := roundtripper.Chain(newChaosTransport(chaos.Reset()), roundtripper.TotalTimeout(time.Second/2), roundtripper.Failsafe(retry))
		r := sendGET(t.Context(), rt, apiURL)
		requireTimeout(t, r.err, policies.ErrTotalTimeout)
		assert.Equal(t, time.Second/2, r.duration)
		require.ErrorIs(t, sendGET(newCancelingContext(t, time.Millisecond), rt, apiURL).err, context.Canceled)
	})
}

func TestFailsafeReleasesTheContextOfATunnelOnClose(t *testing.T) {
	var sentContext context.Context
	conn, _ := net.Pipe()
	resp := openResponse(t.Context(), t, roundtripper.Failsafe()(transportFunc(func(req *http.Request) (*http.Response, error) {
		sentContext = req.Context()
		return &http.Response{StatusCode: http.StatusSwitchingProtocols, Body: conn}, nil
	})), apiURL)
	require.NoError(t, sentContext.Err())
	require.Implements(t, (*io.Writer)(nil), resp.Body)
	require.NoError(t, resp.Body.Close())
	assert.Error(t, sentContext.Err())
}

func TestRejectionByAFailsafePolicyIsNotSent(t *testing.T) {
	breaker := circuitbreaker.NewWithDefaults[*http.Response]()
	breaker.Open()
	err := sendRequest(roundtripper.Failsafe(breaker)(newChaosTransport()), newPOST(t.Context(), apiURL)).err
	require.ErrorIs(t, err, circuitbreaker.ErrOpen)
	assertNotSent(t, err)
}

func TestFailsafeReportsAnOuterTimeoutAsOneFailureOfThePeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := roundtripper.Chain(newChaosTransport(chaos.Hang()),
			roundtripper.AttemptTimeout(policies.Timeouts{Attempt: time.Second}),
			roundtripper.Breaker(policies.Breaker{Failures: 1, OpenFor: time.Hour, Grace: policies.Off}),
			roundtripper.Failsafe(failsafehttp.NewRetryPolicyBuilder().Build()))
		err := sendGET(t.Context(), rt, apiURL).err
		requireTimeout(t, err, policies.ErrAttemptTimeout)
		assert.Equal(t, 1, strings.Count(err.Error(), "Timeouts.Attempt"))
		assert.ErrorIs(t, sendGET(t.Context(), rt, apiURL).err, policies.ErrBreakerOpen)
	})
}
