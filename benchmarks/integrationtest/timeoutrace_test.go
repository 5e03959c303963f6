//go:build race

package integrationtest_test

import "time"

// shortTimeout is longer under the race detector, which can delay a goroutine by a second on a busy machine.
const shortTimeout = 3 * time.Second
