package roundtripper_test

import (
	"fmt"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/policies"
)

func TestRateLimitHoldsForMoreOriginsThanTheTableSize(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const originCount = 20_000
		var sentCount int
		server := transportFunc(func(*http.Request) (*http.Response, error) {
			sentCount++
			return &http.Response{StatusCode: http.StatusOK, Body: http.NoBody}, nil
		})
		rt := newStack(t, server, policies.Config{RateLimit: policies.RateLimit{PerSecond: 0.1, MaxWait: time.Millisecond}})
		for range 2 {
			for index := range originCount {
				sendGET(t.Context(), rt, fmt.Sprintf("https://host%d.test", index))
			}
			assert.Equal(t, originCount, sentCount)
			time.Sleep(4 * time.Second)
		}
	})
}
