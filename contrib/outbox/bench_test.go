package outbox_test

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/outbox"
)

var largeBodyMiB = flag.Int64("outbox.mib", 16, "the size in MiB of the body that must be delivered in constant memory")

func TestLargeBodyIsDeliveredInConstantMemory(t *testing.T) {
	size := *largeBodyMiB << 20
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		sum := crc32.NewIEEE()
		n, _ := io.Copy(sum, req.Body)
		fmt.Fprint(w, n, sum.Sum32())
	}))
	defer server.Close()
	r, sum := newTestOutbox(t, outbox.Config{Transport: server.Client().Transport}), crc32.NewIEEE()
	body := io.TeeReader(io.LimitReader(rand.NewChaCha8([32]byte{}), size), sum)

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	r.enqueue(newRequest(t, http.MethodPost, server.URL, body))
	stop := r.start()
	for r.Usage().Entries > 0 && len(r.failures.snapshot()) == 0 {
		time.Sleep(5 * time.Millisecond)
	}
	stop()
	runtime.ReadMemStats(&after)

	assert.Equal(t, []string{fmt.Sprint(size, sum.Sum32())}, r.handled.snapshot())
	allocated := after.TotalAlloc - before.TotalAlloc
	assert.Less(t, allocated, uint64(2<<20))
	t.Logf("%d MiB stored and delivered with %d KiB allocated", *largeBodyMiB, allocated>>10)
}

// runConcurrently calls work n times, distributed over goroutines.
func runConcurrently(b *testing.B, n, goroutines int, operation func(i int) error) {
	var next atomic.Int64
	var wg sync.WaitGroup
	for range goroutines {
		wg.Go(func() {
			for i := int(next.Add(1)); i <= n; i = int(next.Add(1)) {
				if err := operation(i); err != nil {
					b.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
}

func newEnqueueFunc(b *testing.B, box *outbox.Outbox, body []byte) func(int) error {
	return func(i int) error {
		_, err := box.Enqueue(newRequest(b, http.MethodPost, jobsURL+"/"+strconv.Itoa(i), bytes.NewReader(body), "Content-Type", "audio/wav"))
		return err
	}
}

// BenchmarkEnqueue compares Enqueue with writing the body to a new file and syncing only that.
func BenchmarkEnqueue(b *testing.B) {
	for _, tc := range []struct{ kib, writers int }{{1, 1}, {1, 32}, {1024, 1}, {32 << 10, 1}} {
		body, name := make([]byte, tc.kib<<10), fmt.Sprintf("%dKiB/writers=%d/", tc.kib, tc.writers)
		measure := func(b *testing.B, operation func(int) error) {
			b.SetBytes(int64(len(body)))
			b.ReportAllocs()
			b.ResetTimer()
			runConcurrently(b, b.N, tc.writers, operation)
			b.StopTimer()
		}
		b.Run(name+"bare", func(b *testing.B) {
			dir := b.TempDir()
			measure(b, func(i int) error {
				file, err := os.Create(filepath.Join(dir, strconv.Itoa(i)))
				if err != nil {
					return err
				}
				_, err = file.Write(body)
				return errors.Join(err, file.Sync(), file.Close())
			})
		})
		b.Run(name+"outbox", func(b *testing.B) {
			box, err := outbox.Open(b.TempDir(), outbox.Config{MaxEntries: b.N})
			require.NoError(b, err)
			measure(b, newEnqueueFunc(b, box, body))
			require.NoError(b, box.Close())
		})
	}
}

// BenchmarkDrain shows whether an entry costs more in a longer backlog. Run it with -benchtime 1x.
func BenchmarkDrain(b *testing.B) {
	for _, entries := range []int{10_000, 100_000} {
		b.Run(strconv.Itoa(entries), func(b *testing.B) {
			var openDuration time.Duration
			for b.Loop() {
				b.StopTimer()
				ctx, stop := context.WithCancel(b.Context())
				var handled atomic.Int64
				dir, cfg := b.TempDir(), outbox.Config{
					Concurrency: 32,
					Transport: transportFunc(func(req *http.Request) (*http.Response, error) {
						readAll(b, req.Body)
						return respondOK(req)
					}),
					Handle: func(context.Context, outbox.Entry, *http.Response) error {
						if handled.Add(1) == int64(entries) {
							stop()
						}
						return nil
					},
				}
				box := must(outbox.Open(dir, cfg))
				runConcurrently(b, entries, 64, newEnqueueFunc(b, box, make([]byte, 1<<10)))
				require.NoError(b, box.Close())
				startTime := time.Now()
				box = must(outbox.Open(dir, cfg))
				openDuration += time.Since(startTime)

				b.StartTimer()
				require.NoError(b, box.Run(ctx))
				stop()
				require.Zero(b, box.Usage())
				require.NoError(b, box.Close())
			}
			b.ReportMetric(float64(b.Elapsed().Microseconds())/float64(b.N*entries), "µs/entry")
			b.ReportMetric(float64(openDuration.Milliseconds())/float64(b.N), "ms/open")
		})
	}
}
