package cache_test

import (
	"context"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestCompositionWithOtherLayers(t *testing.T) {
	newRetryLayer := func() roundtripper.Layer { return roundtripper.Retry(policies.Retry{}) }

	runSynctest(t, "observer lookups are not keyed", func(t *testing.T) {
		type idKey struct{}
		var logged int
		f := newFixture(ttlConfig, respondVersion(), newRetryLayer())
		rt := roundtripper.Observe(func(ctx context.Context, _ policies.Event) { logged = ctx.Value(idKey{}).(int) })(f)
		fetch(rt, withContext(context.WithValue(t.Context(), idKey{}, 1)))
		assert.Equal(t, "hit v1", fetch(rt, withContext(context.WithValue(t.Context(), idKey{}, 2))).formatSummary())
		assert.Equal(t, 2, logged, "a hit has a CallEnded event too")
	})

	runSynctest(t, "a timeout under the cache outlives the first caller's deadline", func(t *testing.T) {
		f := newFixture(ttlConfig, blockUntilCanceled, func(next http.RoundTripper) http.RoundTripper {
			return transportFunc(func(req *http.Request) (*http.Response, error) {
				ctx, cancel := context.WithTimeout(req.Context(), 2*time.Second)
				defer cancel()
				return next.RoundTrip(req.WithContext(ctx))
			})
		})
		startFetch(f, withTimeout(t, time.Second))
		assert.Equal(t, 2*time.Second, f.get(withTimeout(t, 10*time.Second)).elapsed)
	})

	runSynctest(t, "a backoff beyond the deadline is skipped", func(t *testing.T) {
		f := newFixture(ttlConfig, respondStatus(429, "Retry-After", "20"), newRetryLayer())
		assert.Zero(t, f.get(withTimeout(t, 2*time.Second)).elapsed)
	})

	runSynctest(t, "a deferred write keeps the stale entry", func(t *testing.T) {
		f := newFixture(ttlConfig, respondInSequence(respondVersion(), abortResponse), roundtripper.Fallback(targetURL, roundtripper.Route{
			Respond: func(req *http.Request) (*http.Response, error) {
				if req.Method == http.MethodGet {
					return nil, http.ErrNotSupported
				}
				return &http.Response{StatusCode: http.StatusAccepted}, nil
			},
		}))
		f.get()
		f.get(withMethod("POST"))
		assert.Equal(t, "stale v1", f.get().formatSummary())
	})

	runSynctest(t, "Reconcile bypasses a stored 404", func(t *testing.T) {
		f := newFixture(ttlConfig, respondInSequence(respondStatus(404), abortResponse, respondVersion()))
		f.get(withURL("/jobs/1"))
		var reconciled string
		fetch(roundtripper.Retry(policies.Retry{Reconcile: func(ctx context.Context, _ *http.Request) (*http.Response, error) {
			reconciled = f.get(withURL("/jobs/1"), withContext(ctx)).formatSummary()
			return nil, http.ErrNotSupported
		}})(f), withMethod("POST"))
		assert.Equal(t, "miss v3", reconciled)
	})
}
