package roundtripper_test

import (
	"flag"
	"runtime/debug"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	// The parallel tests mostly wait for real timers, so more can run than there are cores.
	if err := flag.Set("test.parallel", "12"); err != nil {
		panic(err)
	}
	debug.SetGCPercent(400) // the tests allocate heavily but retain little
	goleak.VerifyTestMain(m)
}
