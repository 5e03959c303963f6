package cache_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/contrib/cache"
)

// newStubTransport responds immediately, with newly allocated headers.
func newStubTransport(body []byte, headers, headerBytes int) http.RoundTripper {
	return transportFunc(func(req *http.Request) (*http.Response, error) {
		header := make(http.Header, headers)
		for i := range headers {
			header[fmt.Sprint("X-Header-", i)] = []string{strings.Repeat("x", headerBytes)}
		}
		return &http.Response{
			StatusCode: http.StatusOK, Header: header, Request: req,
			ContentLength: int64(len(body)), Body: io.NopCloser(bytes.NewReader(body)),
		}, nil
	})
}

func measureHeapBytes() int {
	runtime.GC()
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestMemoryStaysWithinMaxBytes(t *testing.T) {
	// Timers of other tests release heap memory at arbitrary times, so measure in a new process.
	const childVariable = "HOLDFAST_MEMORY_TEST"
	if os.Getenv(childVariable) == "" {
		t.Setenv(childVariable, "1")
		output, err := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$", "-test.v").CombinedOutput()
		assert.NoError(t, err, "%s", output)
		assert.Contains(t, string(output), "of MaxBytes")
		return
	}
	const maxBytes = 1 << 20
	for name, tc := range map[string]struct{ calls, body, headers, headerBytes, key int }{
		"tiny entries":  {3000, 1, 1, 1, 1},
		"large bodies":  {100, 33 << 10, 1, 1, 1},
		"many headers":  {300, 1, 120, 20, 1},
		"large headers": {200, 1, 2, 9 << 10, 1},
		"large keys":    {1000, 1, 1, 1, 4 << 10},
	} {
		before := measureHeapBytes()
		rt := cache.New(cache.Config{TTL: time.Minute, MaxBytes: maxBytes})(newStubTransport(make([]byte, tc.body), tc.headers, tc.headerBytes))
		for i := range tc.calls {
			longKey := strings.Repeat("k", tc.key)
			fetch(rt, withURL(fmt.Sprint("/", i, longKey)), withHeader("Cookie", longKey))
		}
		heapBytes := measureHeapBytes() - before
		runtime.KeepAlive(rt)
		t.Logf("%s: %d%% of MaxBytes", name, 100*heapBytes/maxBytes)
		assert.Less(t, heapBytes, maxBytes*105/100, name)
		assert.Greater(t, heapBytes, maxBytes/3, name)
		assert.Less(t, measureHeapBytes()-before, maxBytes/10, "%s: memory is freed with the layer", name)
	}
}

func TestScanDoesNotEvictFrequentEntries(t *testing.T) {
	rt, hits := cache.New(cache.Config{TTL: time.Minute, MaxBytes: 256 << 10})(newStubTransport(make([]byte, 1000), 1, 1)), 0
	for i := range 2000 {
		fetch(rt, withURL(fmt.Sprint("/once/", i)))
		if cache.StatusOf(fetch(rt, withURL(fmt.Sprint("/popular/", i%40))).Response) == cache.Hit {
			hits++
		}
	}
	assert.Greater(t, hits, 1700)
}
