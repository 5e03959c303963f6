package roundtripper_test

import (
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
)

func TestAttemptsWithoutQuotaHeadersSpendNoQuota(t *testing.T) {
	for name, fault := range map[string]chaos.Rule{"proxy error": chaos.Status(502), "refused connection": chaos.Refuse()} {
		runInBubble(t, name, func(t *testing.T) {
			server := &windowServer{usedCounts: map[string]int{}}
			base := chaos.New(server)
			rt := newStack(t, base, policies.Default())
			sendGET(t.Context(), rt, apiURL+"/repos").requireOK(t, "")

			base.SetRules(fault.First(3))
			r := sendGET(t.Context(), rt, apiURL+"/repos")
			r.requireOK(t, "")
			assert.Less(t, r.duration, 5*time.Second)
			for _, r := range getConcurrently(t.Context(), rt, apiURL+"/repos", 3) {
				r.requireOK(t, "")
			}
			assert.Zero(t, server.rejectionCount)
		})
	}
}

// bucketServer has a bucket that refills in a minute, with OpenAI's headers. Request i costs costs[i%len(costs)]. It is not safe for concurrent use.
type bucketServer struct {
	unit                         string
	limit                        int
	costs                        []int
	fullAt                       time.Time
	successCount, rejectionCount int
}

func (s *bucketServer) RoundTrip(req *http.Request) (*http.Response, error) {
	resp := &http.Response{StatusCode: http.StatusOK, Header: http.Header{}, Body: http.NoBody, Request: req}
	unitTime, reset := time.Minute/time.Duration(s.limit), max(time.Until(s.fullAt), 0)
	if next := reset + unitTime*time.Duration(s.costs[s.successCount%len(s.costs)]); next <= time.Minute {
		reset, s.fullAt, s.successCount = next, time.Now().Add(next), s.successCount+1
	} else {
		resp.StatusCode, s.rejectionCount = http.StatusTooManyRequests, s.rejectionCount+1
		resp.Header.Set("Retry-After", fmt.Sprint((next - time.Minute).Seconds()))
	}
	resp.Header.Set("X-Ratelimit-Limit-"+s.unit, fmt.Sprint(s.limit))
	resp.Header.Set("X-Ratelimit-Remaining-"+s.unit, fmt.Sprint(int((time.Minute-reset)/unitTime)))
	resp.Header.Set("X-Ratelimit-Reset-"+s.unit, reset.String())
	return resp, nil
}

func TestCallsThatFitInABucketAreNotDelayed(t *testing.T) {
	for name, server := range map[string]*bucketServer{
		"3 requests":            {unit: "Requests", limit: 3, costs: []int{1, 1, 1}},
		"large prompts":         {unit: "Tokens", limit: 30000, costs: []int{7000, 7000, 7000, 7000}},
		"small after one large": {unit: "Tokens", limit: 30000, costs: []int{100, 100, 25000, 100}},
	} {
		runInBubble(t, name, func(t *testing.T) {
			rt := newStack(t, server, policies.Default())
			for range server.costs {
				assert.Zero(t, sendRequest(rt, newPOST(t.Context(), apiURL)).duration)
			}
		})
	}
}

func TestSequentialCallsOverABucketAreRarelyRejected(t *testing.T) {
	for _, server := range []*bucketServer{
		{unit: "Requests", limit: 3, costs: []int{1}},
		{unit: "Tokens", limit: 30000, costs: []int{200, 1800, 900, 1500, 400}},
	} {
		synctest.Test(t, func(t *testing.T) {
			rt := newStack(t, server, policies.Default())
			for range 200 {
				sendRequest(rt, newPOST(t.Context(), apiURL)).requireOK(t, "")
			}
			assert.LessOrEqual(t, server.rejectionCount, 2, server.unit)
		})
	}
}
