package roundtripper_test

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestCallsResumeWithin5sWhenTheRecoveredOriginIsSlow(t *testing.T) {
	const outage, interval = 10 * time.Second, 100 * time.Millisecond
	for faultName, fault := range map[string]chaos.Rule{"503": chaos.Status(503), "refused": chaos.Refuse()} {
		for pathName, pathCount := range map[string]int{"one path": 1, "unique paths": 1000} {
			runInBubble(t, faultName+", "+pathName, func(t *testing.T) {
				var events eventRecorder
				server := newChaosTransport(fault.Between(0, outage), chaos.Latency(25*time.Second).Between(outage, chaos.Forever))
				rt := newStack(t, server, policies.Default(), roundtripper.WithObserver(events.observe))
				results := sendAtRate(400, interval, func(index int) callResult {
					return sendGET(t.Context(), rt, fmt.Sprint(apiURL, "/items/", index%pathCount))
				})
				assert.NotEmpty(t, filterEvents[policies.BreakerChanged](&events), "the outage opens the breaker")
				results = results[(outage+5*time.Second)/interval:]
				assertAllSucceeded(t, results)
				assert.Equal(t, 25*time.Second, getMaxDuration(results))
			})
		}
	}
}

func TestQueuedUploadsSurviveRefusedConnections(t *testing.T) {
	for _, method := range []string{http.MethodPut, http.MethodPost} {
		for name, start := range map[string]time.Duration{"from the start": 0, "during the uploads": 2 * time.Second} {
			runInBubble(t, method+" "+name, func(t *testing.T) {
				server := newChaosTransport(chaos.Refuse().Between(start, start+500*time.Millisecond), chaos.Latency(time.Second))
				rt := newStack(t, server, policies.Upload())
				assertAllSucceeded(t, sendAtRate(100, 0, func(index int) callResult {
					return sendRequest(rt, newUpload(t.Context(), method, fmt.Sprint(apiURL, "/files/", index), 1<<10))
				}))
				assert.EqualValues(t, 100, server.Stats().Deliveries)
			})
		}
	}
}

func TestSingleCallOutlastsARestart(t *testing.T) {
	for _, outage := range []time.Duration{3 * time.Second, 5 * time.Second} {
		runInBubble(t, outage.String(), func(t *testing.T) {
			for range 20 { // the backoff has jitter
				rt := newStack(t, newChaosTransport(chaos.Status(503).Between(0, outage)), policies.Default())
				sendRequest(rt, newUpload(t.Context(), http.MethodPut, apiURL, 1<<10)).requireOK(t, "ok")
			}
		})
	}
}
