// Package propertytest_test checks holdfast's guarantees against random stacks, callers and faults.
package propertytest_test

import (
	"flag"
	"fmt"
	"runtime"
	"runtime/debug"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/goleak"
)

const defaultCalls = 8000

var (
	callCount = flag.Int("calls", defaultCalls, "calls that TestInvariants makes")
	firstSeed = flag.Uint64("seed", 1, "seed of its first scenario; each later scenario uses the next")
)

func TestMain(m *testing.M) {
	debug.SetGCPercent(400) // the tests allocate heavily but retain little
	goleak.VerifyTestMain(m)
}

func TestInvariants(t *testing.T) {
	const maxFailures = 10
	counts, failures := counters{}, 0
	for seed := *firstSeed; counts["calls"] < *callCount && failures < maxFailures; seed++ {
		s := runScenario(t, newScenario(seed))
		if len(s.violations) == 0 && seed%4 == 0 {
			counts.add(s.counts)
			s = checkPassThrough(t, seed)
		}
		counts.add(s.counts)
		if len(s.violations) > 0 {
			failures++
			t.Errorf("seed %d (to reproduce: -seed %d -calls 1 -count 100)\n%s", seed, seed, s.formatTrace())
		}
	}
	t.Log(counts)
	if *callCount < defaultCalls || t.Failed() {
		return
	}
	// Fail if the generator no longer covers a feature.
	for _, name := range requiredCounters {
		if counts[name] == 0 {
			t.Errorf("no scenario had %q", name)
		}
	}
}

var requiredCounters = []string{
	"complete bodies", "failed bodies", "not sent", "outcome unknown", "deduplicated", "redirects", "updates", "jobs done",
	"reconciled as found", "reconciled as absent", "full bulkheads", "RetryScheduled", "TimedOut", "Refused",
	"redirects to another origin", "5xx after the commit", "connections closed after the commit", "compared with a pass-through layer",
	"BreakerChanged", "HoldOffStarted", "RouteTaken", "Resumed", "requests to endpoints", "endpoint lists replaced",
}

// runScenario runs s in a new synctest bubble.
func runScenario(t *testing.T, s *scenario) *scenario {
	// A goroutine that spins, or waits for a mutex, stops the bubble's clock permanently.
	watchdog := time.AfterFunc(time.Minute, func() {
		debug.SetTraceback("all")
		panic(fmt.Sprintf("seed %d hung\n%s", s.seed, s.formatTrace()))
	})
	defer watchdog.Stop()
	func() {
		defer func() {
			if deadlock := recover(); deadlock != nil {
				s.reportViolation(nil, "goroutines never ended: %v\n%s", deadlock, getBubbleStacks())
			}
		}()
		synctest.Test(t, s.run)
	}()
	return s
}

func getBubbleStacks() string {
	all := make([]byte, 1<<20)
	var stacks []string
	for stack := range strings.SplitSeq(string(all[:runtime.Stack(all, true)]), "\n\n") {
		if strings.Contains(stack, "synctest bubble") {
			stacks = append(stacks, stack)
		}
	}
	return strings.Join(stacks, "\n\n")
}
