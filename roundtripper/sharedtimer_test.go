package roundtripper_test

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestCallsThatShareATimerKeepTheirOwnTimeouts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := newStack(t, newChaosTransport(chaos.Hang().Path("/hang"), chaos.Latency(70*time.Millisecond)), policies.Config{
			Retry: policies.Retry{Disabled: true}, Breaker: policies.Breaker{Disabled: true},
		})
		var wg sync.WaitGroup
		for i := range 100 {
			wg.Go(func() { sendGET(t.Context(), rt, apiURL).requireOK(t, "ok") })
			wg.Go(func() {
				timeout := time.Duration(1+(i*7+20)%30) * 100 * time.Millisecond
				r := sendGET(roundtripper.WithTimeouts(t.Context(), policies.Timeouts{Attempt: timeout}), rt, apiURL+"/hang")
				assert.ErrorIs(t, r.err, policies.ErrAttemptTimeout)
				assert.Equal(t, timeout, r.duration)
			})
			time.Sleep(30 * time.Millisecond)
		}
		wg.Wait()
	})
}

func TestCancelingASharedContextEndsItsCallsImmediately(t *testing.T) {
	for _, delay := range []time.Duration{0, 500 * time.Millisecond, 5 * time.Second} {
		runInBubble(t, delay.String(), func(t *testing.T) {
			rt := newStack(t, newChaosTransport(), policies.Config{})
			ctx, cancel := context.WithCancel(t.Context())
			for range 5 {
				defer openResponse(ctx, t, rt, apiURL).Body.Close()
			}
			defer openResponse(t.Context(), t, rt, apiURL).Body.Close()
			time.Sleep(delay)
			cancel()
			synctest.Wait()
			assert.Equal(t, 1, rt.Stats()[0].InFlight)
		})
	}
}

// customContext is a custom context, so context.AfterFunc needs a goroutine for it.
type customContext struct {
	context.Context
	done chan struct{}
}

func (c customContext) Done() <-chan struct{} { return c.done }

func TestCustomContextLeaksNoGoroutine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // which fails if a goroutine is left
		rt, ctx := newStack(t, newChaosTransport(), policies.Config{}), customContext{context.Background(), make(chan struct{})}
		for range 3 {
			sendGET(ctx, rt, apiURL).requireOK(t, "ok")
		}
	})
}
