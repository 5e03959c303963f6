package roundtripper_test

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
)

func TestLongPollsAreNotHeldAsAStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt, server := newStackWithHistory(t, "/queues/0")
		server.SetRules(chaos.Latency(25 * time.Second))
		assertAllSucceeded(t, sendAtRate(1000, 10*time.Millisecond, func(index int) callResult {
			return getWithTimeout(rt, fmt.Sprint(apiURL, "/queues/", index), 30*time.Second)
		}))
	})
}

func TestRouteWithFastHistoryLearnsOfLongPolls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt, server := newStackWithHistory(t, "/key")
		server.SetRules(chaos.Latency(50 * time.Second))
		assert.Error(t, getWithTimeout(rt, apiURL+"/key?wait", time.Minute).err)
		for range 30 {
			getWithTimeout(rt, apiURL+"/key?wait", time.Minute).requireOK(t, "ok")
		}
	})
}

func TestSlowRouteWithoutHistoryOpensNoBreaker(t *testing.T) {
	for _, interval := range []time.Duration{0, 100 * time.Millisecond} {
		runInBubble(t, fmt.Sprint("interval ", interval), func(t *testing.T) {
			rt := newStack(t, newChaosTransport(chaos.Latency(45*time.Second)), policies.Default())
			assertAllSucceeded(t, sendAtRate(1200, interval, func(index int) callResult {
				return sendGET(t.Context(), rt, fmt.Sprint(apiURL, "/reports/", index))
			}))
		})
	}
}

func TestHungRouteWithoutHistoryOpensTheBreakerOnTheSecondTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Hang()), policies.Default())
		rejectedCount := 0
		for _, r := range getConcurrently(t.Context(), rt, apiURL, 50) {
			if r.getReport().Declined == policies.AttemptRefused && r.duration < 3*time.Minute {
				rejectedCount++
			}
		}
		assert.Positive(t, rejectedCount)
	})
}
