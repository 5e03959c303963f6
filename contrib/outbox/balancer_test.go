package outbox_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/outbox"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// restartWithEndpoints gives r a new balancer, which loses every response and records the host of each delivery.
func restartWithEndpoints(t *testing.T, r *testOutbox, sentHosts *eventRecorder[string], hosts ...string) {
	var endpoints []roundtripper.Endpoint
	for _, host := range hosts {
		endpoints = append(endpoints, roundtripper.Endpoint{URL: "http://" + host})
	}
	transport, err := roundtripper.New(transportFunc(func(req *http.Request) (*http.Response, error) {
		sentHosts.add(req.URL.Host)
		_ = req.Body.Close()
		return dropResponse(req)
	}), policies.Config{Retry: policies.Retry{Disabled: true}}, roundtripper.WithLoadBalancer("http://primary.test", endpoints...))
	require.NoError(t, err)
	r.config.Transport = transport
	r.reopen()
}

func TestKeyedEntryStaysWithItsEndpointAcrossRestarts(t *testing.T) {
	runSynctest(t, "", func(t *testing.T) {
		var sentHosts eventRecorder[string]
		r := newTestOutbox(t, outbox.Config{}, respondOK)
		id := r.enqueue(newKeyedPost(t, "audio"))
		for range 10 {
			restartWithEndpoints(t, r, &sentHosts, "a.test", "b.test", "c.test")
			require.NoError(t, r.Retry(id))
			r.runFor(time.Millisecond)
		}
		hosts := sentHosts.snapshot()
		require.Len(t, hosts, 10)
		assert.Subset(t, hosts[:1], hosts)

		restartWithEndpoints(t, r, &sentHosts, "d.test")
		require.NoError(t, r.Retry(id))
		r.runFor(time.Minute)
		assert.Len(t, sentHosts.snapshot(), 10)
		assert.Equal(t, outbox.Parked, r.getEntry(id).State)

		require.NoError(t, r.Resend(id))
		r.runFor(time.Millisecond)
		assert.Equal(t, []string{"d.test"}, sentHosts.snapshot()[10:])
	})
}
