package integrationtest_test

import (
	"fmt"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestRollingRestartLosesNoGETAndDuplicatesNoPOST(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, protocol string) {
		const service, callerCount, maxCallCount = "https://service.test", 8, 20_000
		var replicas []*nginx
		var endpoints []roundtripper.Endpoint
		var billingHandlers [3]billingHandler // each deduplicates separately
		for i := range billingHandlers {
			upstream := startServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				billingHandlers[i].ServeHTTP(w, r)
				time.Sleep(10 * time.Millisecond) // a restart then loses the responses to processed requests
			}))
			replicas = append(replicas, startNginx(t, protocol, "", "location / { proxy_pass "+upstream.URL+"; }"))
			endpoints = append(endpoints, roundtripper.Endpoint{URL: replicas[i].url})
		}
		client := newStackClient(t, replicas[0].newBase(), policies.Default(), roundtripper.WithLoadBalancer(service, endpoints...))

		var callers sync.WaitGroup
		var isDone atomic.Bool
		var callCount, failedPOSTCount atomic.Int32
		var orders sync.Map // whether each succeeded
		stopCallers := func() {
			isDone.Store(true)
			callers.Wait()
		}
		defer stopCallers()
		for range callerCount {
			callers.Go(func() {
				for n := callCount.Add(1); !isDone.Load() && n < maxCallCount; n = callCount.Add(1) {
					if n%2 == 0 {
						if resp, _, err := sendAndReadBody(client, newRequest(t, http.MethodGet, service, nil)); assert.NoError(t, err) {
							assert.Equal(t, http.StatusOK, resp.StatusCode)
						}
						continue
					}
					order := fmt.Sprint("order-", n)
					req := newRequest(t, http.MethodPost, service, strings.NewReader(order))
					if n%4 == 1 {
						req.Header.Set("Idempotency-Key", order)
					}
					resp, _, err := sendAndReadBody(client, req)
					isSuccess := err == nil && resp.StatusCode == http.StatusOK
					if orders.Store(order, isSuccess); !isSuccess {
						failedPOSTCount.Add(1)
						assert.True(t, roundtripper.OutcomeUnknown(resp, err), "a POST that was not processed is resent: %v", err)
					}
				}
			})
		}
		for i, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGQUIT, syscall.SIGTERM} {
			time.Sleep(300 * time.Millisecond)
			require.NoError(t, replicas[i].process.Process.Signal(signal))
			time.Sleep(300 * time.Millisecond)
			replicas[i].kill()
			replicas[i].start()
		}
		time.Sleep(300 * time.Millisecond)
		stopCallers()

		for key, isSuccess := range orders.Range {
			order := key.(string)
			processedCount := billingHandlers[0].getBillCount(order) + billingHandlers[1].getBillCount(order) + billingHandlers[2].getBillCount(order)
			assert.True(t, processedCount == 1 || processedCount == 0 && !isSuccess.(bool), "%s was processed %d times", order, processedCount)
		}
		t.Logf("%d calls; %d POSTs had an unknown outcome", callCount.Load()-callerCount, failedPOSTCount.Load())
	})
}
