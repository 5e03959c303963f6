package bodydeadline_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/bodydeadline"
	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/internal/wiretest"
)

// newDelayedReader returns a byte after each interval, and then EOF.
func newDelayedReader(t *testing.T, intervals ...time.Duration) io.ReadCloser {
	pr, pw := io.Pipe()
	go func() {
		for _, interval := range intervals {
			select {
			case <-time.After(interval):
				_, _ = pw.Write([]byte("x"))
			case <-t.Context().Done():
			}
		}
		_ = pw.Close()
	}()
	return pr
}

func TestReaderTimeouts(t *testing.T) {
	const s = time.Second
	for name, tc := range map[string]struct {
		intervals       []time.Duration
		minRate         int
		expected        error
		expectedElapsed time.Duration
	}{
		"steady":          {[]time.Duration{9 * s, 9 * s, 9 * s}, 0, nil, 27 * s},
		"stalled":         {[]time.Duration{9 * s, time.Hour}, 0, bodydeadline.ErrIdle, 19 * s},
		"low throughput":  {[]time.Duration{9 * s, 9 * s, 9 * s}, 1, bodydeadline.ErrTooSlow, 18 * s},
		"fast on average": {append(make([]time.Duration, 30), 9*s, 9*s), 1, nil, 18 * s},
		"fast at first":   {append(make([]time.Duration, 30), 9*s, 9*s, 9*s, 9*s, 9*s), 1, bodydeadline.ErrTooSlow, 36 * s},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				startedAt, body := time.Now(), bodydeadline.NewMinRateReader(newDelayedReader(t, tc.intervals...), tc.minRate, 10*s)
				_, err := io.ReadAll(body)
				require.ErrorIs(t, err, tc.expected)
				assert.Equal(t, tc.expected != nil, os.IsTimeout(err) && errors.Is(err, bodydeadline.ErrIdle))
				assert.Equal(t, tc.expectedElapsed, time.Since(startedAt))
				require.NoError(t, body.Close())
			})
		})
	}
}

func TestSlowConsumerCausesNoTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		body := bodydeadline.NewMinRateReader(io.NopCloser(strings.NewReader("abc")), 1000, time.Second)
		for range 3 {
			time.Sleep(time.Hour)
			_, err := body.Read(make([]byte, 1))
			require.NoError(t, err)
		}
	})
}

func TestReaderImplementsReaderContract(t *testing.T) {
	content := bytes.Repeat([]byte("0123456789"), 2000)
	require.NoError(t, iotest.TestReader(bodydeadline.NewReader(io.NopCloser(bytes.NewReader(content)), time.Minute), content))
	synctest.Test(t, func(t *testing.T) {
		body := bodydeadline.NewReader(newDelayedReader(t, time.Hour), time.Minute)
		time.AfterFunc(time.Second, func() { body.Close() })
		_, err := io.ReadAll(body)
		require.ErrorIs(t, err, http.ErrBodyReadAfterClose)
	})
	assert.Panics(t, func() { bodydeadline.Idle(0) })
	assert.Panics(t, func() { bodydeadline.MinRate(-1, time.Second) })
}

func TestLayerDetectsUploadAndDownloadStalls(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		release := make(chan struct{})
		defer close(release)
		s := p.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodGet {
				wiretest.WriteAndFlush(w, "start")
			}
			<-release
		})
		client := &http.Client{Transport: bodydeadline.Idle(200 * time.Millisecond)(s.Base)}
		resp, err := client.Get(s.URL)
		require.NoError(t, err)
		_, err = io.ReadAll(resp.Body)
		require.ErrorIs(t, err, bodydeadline.ErrIdle)

		_, err = client.Post(s.URL, "", bytes.NewReader(make([]byte, 64<<20)))
		require.ErrorIs(t, err, bodydeadline.ErrIdle)
		assert.True(t, os.IsTimeout(err))
	})
}

func TestLayerTimesOnlyBodyTransfers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sendPost := func(rule chaos.Rule) error {
			server := chaos.New(chaos.Handler(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { wiretest.DrainBody(r) })), rule)
			client := &http.Client{Transport: bodydeadline.MinRate(100_000, 10*time.Second)(server)}
			_, err := client.Post("https://api.test", "", bytes.NewReader(make([]byte, 4<<20)))
			return err
		}
		require.NoError(t, sendPost(chaos.Latency(time.Hour)))
		require.NoError(t, sendPost(chaos.SlowConnect(time.Hour)))
		require.NoError(t, sendPost(chaos.Upload.Throttle(200_000)))
		require.ErrorIs(t, sendPost(chaos.Upload.Throttle(50_000)), bodydeadline.ErrTooSlow)
	})
}

func Example() {
	blockedReader, _ := io.Pipe()
	body := bodydeadline.NewReader(blockedReader, 10*time.Millisecond)
	defer body.Close()

	_, err := io.ReadAll(body)
	fmt.Println(errors.Is(err, bodydeadline.ErrIdle), err)
	// Output: true bodydeadline: the body stalled: no bytes for 10ms
}

func ExampleIdle() {
	stallingTransport := chaos.New(nil, chaos.Status(200, chaos.Body("never all of it")), chaos.Download.Stall(5, chaos.Forever))
	client := &http.Client{Transport: bodydeadline.Idle(100 * time.Millisecond)(stallingTransport)}

	resp, err := client.Get("https://api.example.com")
	if err != nil {
		panic(err)
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	fmt.Printf("%s: %v\n", body, err)
	// Output: never: bodydeadline: the body stalled: no bytes for 100ms
}

func TestSmallReadsReturnEveryByteBeforeError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		content, readErr := bytes.Repeat([]byte("0123456789"), 1000), errors.New("truncated")
		source := iotest.DataErrReader(io.MultiReader(bytes.NewReader(content), iotest.ErrReader(readErr)))
		body := bodydeadline.NewReader(io.NopCloser(source), time.Second)
		defer body.Close()
		var actual []byte
		var err error
		for i := 0; err == nil; i++ {
			buf := make([]byte, 1+i%3*4+i%101/100*5000)
			var n int
			n, err = body.Read(buf)
			actual = append(actual, buf[:n]...)
			time.Sleep(time.Minute)
		}
		assert.Equal(t, content, actual)
		assert.Equal(t, readErr, err)
	})
}
