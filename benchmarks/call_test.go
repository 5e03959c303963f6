package benchmarks

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// caller makes calls as a service does: each has its own deadline and a credential.
type caller struct {
	send      sendFunc
	templates []*http.Request // one for each origin
	index     int
	buffer    []byte
}

func newTemplates(method string, originCount int) []*http.Request {
	templates := make([]*http.Request, originCount)
	for i := range templates {
		var body io.Reader
		if method == http.MethodPost {
			body = bytes.NewReader(payload)
		}
		templates[i] = newRequest(context.Background(), method, fmt.Sprintf("https://api%d.example.com/v1/users/12345/orders?limit=10", i), body)
		templates[i].Header.Set("Authorization", "Bearer sk-0123456789abcdef0123456789abcdef0123456789abcdef")
		templates[i].Header.Set("Accept", "application/json")
	}
	return templates
}

func (c *caller) sendCall() error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	c.index++
	req := c.templates[c.index%len(c.templates)].WithContext(ctx)
	if req.GetBody != nil {
		req.Body, _ = req.GetBody()
	}
	_, err := sendAndDrain(c.send, req, c.buffer)
	return err
}

// BenchmarkCall is the primary benchmark: the complete default stack, on a transport that uses the context and the trace.
func BenchmarkCall(b *testing.B) {
	for _, method := range []string{http.MethodGet, http.MethodPost} {
		for _, originCount := range []int{1, 10_000} {
			templates := newTemplates(method, originCount)
			for _, callerCount := range []int{1, max(runtime.GOMAXPROCS(0), 2)} {
				b.Run(fmt.Sprintf("method=%s/origins=%d/callers=%d", method, originCount, callerCount), func(b *testing.B) {
					compareLibraries(b, stackLibraries, newCallWorkload(templates, callerCount))
				})
			}
		}
	}
}

func newCallWorkload(templates []*http.Request, callerCount int) workload {
	return func(tb testing.TB, lib library) func(int) {
		send, callers := lib.newSender(tb, tracingStub), make([]*caller, callerCount)
		for i := range callers {
			callers[i] = &caller{send, templates, i * len(templates) / callerCount, make([]byte, 4096)}
		}
		run := func(count int) {
			runConcurrently(tb, callerCount, count, func(callerIndex int) error { return callers[callerIndex].sendCall() })
		}
		run(len(templates)) // creates the state of each origin
		return run
	}
}

func TestCallAddsAtMostTenAllocations(t *testing.T) {
	for _, method := range []string{http.MethodGet, http.MethodPost} {
		countAllocations := func(lib library) float64 {
			c := caller{lib.newSender(t, tracingStub), newTemplates(method, 1), 0, make([]byte, 4096)}
			return testing.AllocsPerRun(200, func() { require.NoError(t, c.sendCall()) })
		}
		assert.LessOrEqual(t, countAllocations(defaultStack)-countAllocations(bare), 10.0, method)
	}
}
