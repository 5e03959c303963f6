//go:build !race

package integrationtest_test

import "time"

// shortTimeout is a timeout that tests let expire, and that no healthy exchange on a busy machine reaches.
const shortTimeout = 750 * time.Millisecond
