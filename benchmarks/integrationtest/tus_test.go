package integrationtest_test

import (
	"context"
	"flag"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"runtime/metrics"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"github.com/holdfast/holdfast/contrib/tus"
	"github.com/holdfast/holdfast/policies"
)

var tusFullSize = flag.Bool("tus.full", false, "upload 2 GiB in TestTusSurvives20Disconnects, and check memory; run that test alone")

func TestTusSurvives20Disconnects(t *testing.T) {
	const expectedDisconnectCount = 20
	size, socketBufferSize, baseDelay := int64(64<<20), 48<<10, time.Millisecond
	if *tusFullSize {
		size, socketBufferSize, baseDelay = 2<<30, 0, 0
	}
	file := createRandomFile(t, size)
	expectedHash := computeFileHash(t, file.Name())
	for name, isWrapped := range map[string]bool{"bare": false, "Upload preset": true} {
		t.Run(name, func(t *testing.T) {
			var disconnectCount atomic.Int64
			server := startTusServer(t, tusConnConfig{socketBufferSize: socketBufferSize, afterRead: func(receivedBytes int64) error {
				count := disconnectCount.Load()
				if count < expectedDisconnectCount && receivedBytes > (count+1)*size/(expectedDisconnectCount+1) && disconnectCount.CompareAndSwap(count, count+1) {
					return io.ErrUnexpectedEOF
				}
				return nil
			}})
			client := server.client
			if isWrapped {
				client = newStackClient(t, client.Transport, policies.Upload())
			}

			debug.FreeOSMemory()
			start, peakMemory := time.Now(), uint64(0)
			uploadURL, err := tus.Upload(t.Context(), client, server.endpoint, file, size, tus.Options{
				BaseDelay: baseDelay,
				Progress:  func(int64, int64) { peakMemory = max(peakMemory, getRuntimeMemory()) },
			})
			require.NoError(t, err)

			sentRatio := float64(server.sentBytes.Load()) / float64(size)
			t.Logf("%v; sent %.3f times the size; peak memory of client and server %.1f MB", time.Since(start).Round(time.Millisecond), sentRatio, float64(peakMemory)/1e6)
			assert.Equal(t, expectedHash, computeFileHash(t, server.getStoredPath(uploadURL)))
			assert.EqualValues(t, expectedDisconnectCount, disconnectCount.Load())
			assert.LessOrEqual(t, sentRatio, 1.1)
			if *tusFullSize {
				assert.Less(t, peakMemory, uint64(30e6))
			}
		})
	}
}

// getRuntimeMemory returns the bytes that the Go runtime holds from the operating system.
func getRuntimeMemory() uint64 {
	samples := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	metrics.Read(samples)
	return samples[0].Value.Uint64() - samples[1].Value.Uint64()
}

func TestTusContinuesInAnotherCall(t *testing.T) {
	t.Parallel()
	const size = 1 << 20
	for name, tc := range map[string]struct {
		change      func(source *os.File, storedPath string) error
		isRecreated bool
		expectedErr error
	}{
		"unchanged": {change: func(*os.File, string) error { return nil }},
		"expired":   {change: func(_ *os.File, storedPath string) error { return os.Remove(storedPath + ".info") }, isRecreated: true},
		"changed source": {expectedErr: tus.ErrSourceChanged, change: func(source *os.File, _ string) error {
			_, err := source.WriteAt([]byte("changed"), 0)
			return err
		}},
	} {
		t.Run(name, func(t *testing.T) {
			server, file := startTusServer(t, tusConnConfig{}), createRandomFile(t, size)
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			firstURL, err := tus.Upload(ctx, server.client, server.endpoint, file, size, tus.Options{
				ChunkSize: size / 8,
				Metadata:  map[string]string{"filename": "a, b.txt", "empty": ""},
				Progress: func(sent, _ int64) {
					if sent > size/2 {
						cancel()
					}
				},
			})
			require.ErrorIs(t, err, context.Canceled)
			require.NoError(t, tc.change(file, server.getStoredPath(firstURL)))

			secondURL, err := tus.Upload(t.Context(), server.client, server.endpoint, file, size, tus.Options{UploadURL: firstURL})
			require.ErrorIs(t, err, tc.expectedErr)
			assert.Equal(t, tc.isRecreated, secondURL != firstURL)
			if err == nil {
				assert.Equal(t, computeFileHash(t, file.Name()), computeFileHash(t, server.getStoredPath(secondURL)))
			}
		})
	}
}

func TestTusUploadsAnEmptyFile(t *testing.T) {
	t.Parallel()
	server := startTusServer(t, tusConnConfig{})
	uploadURL, err := tus.Upload(t.Context(), nil, server.endpoint, strings.NewReader(""), 0, tus.Options{})
	require.NoError(t, err)
	assert.FileExists(t, server.getStoredPath(uploadURL))
}

func TestTusReportsAFailureAfterTheLastByte(t *testing.T) {
	t.Parallel()
	server := startTusServer(t, tusConnConfig{})
	server.failsToFinish.Store(true)
	_, err := tus.Upload(t.Context(), server.client, server.endpoint, strings.NewReader("abc"), 3, tus.Options{BaseDelay: time.Millisecond})
	assert.ErrorIs(t, err, policies.ErrOutcomeUnknown)
	assert.ErrorContains(t, err, "status 500")
}

func TestTusExampleContinuesAfterAKill(t *testing.T) {
	t.Parallel()
	const size = 16 << 20
	program := filepath.Join(t.TempDir(), "tus.exe")
	output, err := exec.Command("go", "build", "-ldflags=-s -w", "-o", program, "github.com/holdfast/holdfast/contrib/examples/tus").CombinedOutput()
	require.NoError(t, err, "%s", output)

	ctx, kill := context.WithCancel(t.Context())
	defer kill()
	exited := make(chan struct{})
	server := startTusServer(t, tusConnConfig{socketBufferSize: 64 << 10, afterRead: func(receivedBytes int64) error {
		if receivedBytes > size/2 {
			kill()
			<-exited
		}
		return nil
	}})
	file := createRandomFile(t, size)
	err = exec.CommandContext(ctx, program, server.endpoint, file.Name()).Run()
	close(exited)
	require.Error(t, err)
	storedURL, err := os.ReadFile(file.Name() + ".tus")
	require.NoError(t, err)

	output, err = exec.CommandContext(t.Context(), program, server.endpoint, file.Name()).CombinedOutput()
	require.NoError(t, err, "%s", output)
	assert.Contains(t, string(output), "100% of 16.8 MB\n"+string(storedURL))
	assert.Less(t, server.receivedBytes.Load(), int64(size*14/10))
	assert.Equal(t, computeFileHash(t, file.Name()), computeFileHash(t, server.getStoredPath(string(storedURL))))
	assert.NoFileExists(t, file.Name()+".tus")
}

// BenchmarkTusSpeed alternates a PUT of a file with uploads of it, and reports their speeds relative to the PUT's.
func BenchmarkTusSpeed(b *testing.B) {
	const size = 256 << 20
	file := createRandomFile(b, size)
	for _, tc := range []struct {
		name       string
		connConfig tusConnConfig
	}{{"1Gbps", tusConnConfig{afterRead: newBandwidthLimit(125e6)}}, {"loopback", tusConnConfig{}}} {
		b.Run(tc.name, func(b *testing.B) {
			server := startTusServer(b, tc.connConfig)
			client := &http.Client{Transport: new(http.Transport)} // server.client would prevent sendfile
			defer client.CloseIdleConnections()
			measureUpload := func(opts tus.Options) time.Duration {
				start := time.Now()
				uploadURL, err := tus.Upload(b.Context(), client, server.endpoint, file, size, opts)
				duration := time.Since(start)
				require.NoError(b, err)
				require.NoError(b, os.Remove(server.getStoredPath(uploadURL)))
				return duration
			}
			var putSpeeds, defaultShares, versionShares []float64
			for b.Loop() {
				putTime := measureRawPut(b, client, server, file.Name(), size).Seconds()
				putSpeeds = append(putSpeeds, size/1e6/putTime)
				defaultShares = append(defaultShares, putTime/measureUpload(tus.Options{}).Seconds())
				versionShares = append(versionShares, putTime/measureUpload(tus.Options{SourceVersion: "1"}).Seconds())
			}
			for unit, samples := range map[string][]float64{"PUT-MB/s": putSpeeds, "default/PUT": defaultShares, "SourceVersion/PUT": versionShares} {
				slices.Sort(samples)
				b.ReportMetric(samples[len(samples)/2], unit)
			}
		})
	}
}

func measureRawPut(b *testing.B, client *http.Client, server *tusServer, path string, size int64) time.Duration {
	body, err := os.Open(path)
	require.NoError(b, err)
	req, err := http.NewRequestWithContext(b.Context(), http.MethodPut, server.endpoint+"raw", body)
	require.NoError(b, err)
	req.ContentLength = size
	start := time.Now()
	resp, _, err := sendAndReadBody(client, req)
	duration := time.Since(start)
	require.NoError(b, err)
	require.Equal(b, http.StatusOK, resp.StatusCode)
	require.NoError(b, os.Remove(server.getStoredPath("raw")))
	return duration
}

// newBandwidthLimit returns an afterRead hook. Its burst is 10ms, so idle time is not credited.
func newBandwidthLimit(bytesPerSecond float64) func(int64) error {
	limiter := rate.NewLimiter(rate.Limit(bytesPerSecond), int(bytesPerSecond/100))
	var previous atomic.Int64
	return func(receivedBytes int64) error {
		return limiter.WaitN(context.Background(), int(max(0, receivedBytes-previous.Swap(receivedBytes))))
	}
}
