package benchmarks

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/internal/state"
)

// BenchmarkPick times the load balancer's part of a call. Unless all endpoints are healthy, only two are.
func BenchmarkPick(b *testing.B) {
	for _, others := range []string{"healthy", "ejected", "throttled"} {
		for _, count := range []int{3, 1000} {
			b.Run(fmt.Sprintf("others=%s/endpoints=%d", others, count), func(b *testing.B) {
				var balancer state.Balancer[int]
				backends := make([]*state.Backend[int], count)
				for i := range backends {
					backends[i] = &state.Backend[int]{ID: fmt.Sprint(i), Value: i}
				}
				balancer.Replace(backends)
				for _, backend := range backends[2:] {
					switch others {
					case "ejected":
						for range 3 {
							balancer.RecordFailure(backend)
							balancer.RecordSuccess(backends[0])
						}
						require.True(b, balancer.IsEjected(backend))
					case "throttled":
						balancer.RecordThrottle(backend, time.Hour)
					}
				}
				for b.Loop() {
					backend := balancer.Pick(nil, true).Backend
					if backend.Release(); others == "healthy" || backend.Value < 2 { // a probe fails
						balancer.RecordLatency(backend, time.Millisecond, false)
						balancer.RecordSuccess(backend)
					}
				}
			})
		}
	}
}
