// Package soak_test keeps a thousand calls in flight over real sockets, with
// faults, and checks that memory, goroutines and descriptors do not grow.
package soak_test

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

var duration = flag.Duration("duration", 2*time.Second, "how long the soak lasts; from a minute up, it also checks for growth")

const (
	callerCount = 1000
	sampleCount = 12
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestSoak(t *testing.T) {
	billing := new(billingServer)
	audioPath := filepath.Join(t.TempDir(), "audio")
	require.NoError(t, os.WriteFile(audioPath, payload, 0o600))
	cleartext, encrypted, mirror := startServer(t, billing, false), startServer(t, billing, true), startServer(t, billing, false)
	base := roundtripper.NewBase()
	base.Proxy, base.TLSClientConfig = nil, encrypted.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
	faults := chaos.New(base,
		chaos.Refuse().Probability(0.02),
		chaos.Upload.Cut(100).Probability(0.01),
		chaos.Download.Slice(1000, 9000, time.Millisecond).Probability(0.02),
	)
	cfg := policies.Config{
		Timeouts: policies.Timeouts{Attempt: 2 * time.Second, BodyIdle: time.Second},
		Bulkhead: policies.Bulkhead{MaxConcurrent: callerCount / 2},
	}
	transport, err := roundtripper.New(faults, cfg, roundtripper.WithFallback(cleartext.URL, roundtripper.Route{URL: mirror.URL, Mirror: true}))
	require.NoError(t, err)
	client := &http.Client{Transport: transport}
	before := measureUsage()

	// One context outlives every call, as a server's does, so leaks attached to it accumulate.
	ctx, stop := context.WithCancel(t.Context())
	var group sync.WaitGroup
	for i := range callerCount {
		c := &caller{t, client, billing, []string{cleartext.URL, encrypted.URL}[i%2], audioPath, i, rand.New(rand.NewPCG(uint64(i), 0))}
		group.Go(func() { c.runCalls(ctx) })
	}
	var samples []resourceUsage
	for range sampleCount {
		time.Sleep(*duration / sampleCount)
		require.NoError(t, transport.Update(cfg))
		if *duration >= time.Minute {
			samples = append(samples, measureUsage())
			t.Logf("%v, %s", samples[len(samples)-1], billing)
		}
	}
	// On a busy machine a short run can be spent entirely on handshakes.
	assert.Eventually(t, func() bool { return billing.successCount.Load() >= callerCount/2 }, time.Minute, 100*time.Millisecond)
	stop()
	group.Wait()

	assert.EventuallyWithT(t, func(c *assert.CollectT) {
		client.CloseIdleConnections()
		for _, row := range transport.Stats() {
			assert.Zero(c, row.InFlight+row.Queued, "calls left at %s", row.Origin)
		}
		now := measureUsage()
		const ownGoroutines = 2 // that run this function
		assert.LessOrEqual(c, now.goroutines, before.goroutines+ownGoroutines)
		assert.LessOrEqual(c, now.descriptors, before.descriptors)
	}, 30*time.Second, 100*time.Millisecond)
	t.Logf("before: %v\nafter: %v\n%s", before, measureUsage(), billing)
	assert.Empty(t, billing.listBilledTwice())
	if samples != nil {
		assertNoGrowth(t, samples)
		assert.Greater(t, billing.successCount.Load(), 2*billing.failureCount.Load(), "too many calls failed for the injected fault rate")
	}
}

// assertNoGrowth compares the last third of a run with the second, which comes after the pools have filled.
func assertNoGrowth(t *testing.T, samples []resourceUsage) {
	for name, getValue := range map[string]func(resourceUsage) int{
		"heap":        func(u resourceUsage) int { return u.heapKiB },
		"goroutines":  func(u resourceUsage) int { return u.goroutines },
		"descriptors": func(u resourceUsage) int { return u.descriptors },
	} {
		values := make([]int, len(samples))
		for i, u := range samples {
			values[i] = getValue(u)
		}
		steadyState, last := slices.Max(values[sampleCount/3:2*sampleCount/3]), slices.Min(values[2*sampleCount/3:])
		assert.LessOrEqual(t, last, steadyState+steadyState/20, "%s grew: %v", name, values)
	}
}

// resourceUsage is that of the whole process, servers included.
type resourceUsage struct{ heapKiB, goroutines, descriptors int }

func measureUsage() resourceUsage {
	runtime.GC()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	descriptors, _ := os.ReadDir("/proc/self/fd") // empty on systems other than Linux
	return resourceUsage{int(memory.HeapAlloc >> 10), runtime.NumGoroutine(), len(descriptors)}
}

func (u resourceUsage) String() string {
	return fmt.Sprintf("heap %.1f MiB, %d goroutines, %d descriptors", float64(u.heapKiB)/1024, u.goroutines, u.descriptors)
}
