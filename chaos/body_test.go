package chaos_test

import (
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
)

func TestSlowFaultsDelayAndPreserveTheBytes(t *testing.T) {
	const s = time.Second
	payload := strings.Repeat(text, 100)
	for _, d := range []chaos.Direction{chaos.Upload, chaos.Download} {
		for name, tt := range map[string]struct {
			rule     chaos.Rule
			expected time.Duration
		}{
			"latency":            {chaos.Latency(s), s},
			"slow connect":       {chaos.SlowConnect(s), s},
			"stall at the start": {d.Stall(0, s), s},
			"two stalls":         {chaos.All(d.Stall(1, s), d.Stall(999, s)), 2 * s},
			"stall past the end": {d.Stall(1000, s), 0},
			"throttle":           {d.Throttle(100), 10 * s},
			"slice":              {d.Slice(100, 100, s), 10 * s},
			"slow close":         {d.SlowClose(s), s},
		} {
			t.Run(d.String()+" "+name, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					start := time.Now()
					_, body, err := fetchBody(chaos.New(newHandlerTransport(echoBody), tt.rule), newRequest(t, http.MethodPut, apiURL, strings.NewReader(payload)))
					require.NoError(t, err)
					assert.Equal(t, payload, body)
					assert.Equal(t, tt.expected, time.Since(start))
				})
			})
		}
	}
}

func TestLatencyFollowsItsDistribution(t *testing.T) {
	for name, tt := range map[string]struct {
		rule            chaos.Rule
		p1, median, p99 float64 // seconds
	}{
		"jitter":    {chaos.Jitter(time.Second, 3*time.Second), 1, 2, 3},
		"long tail": {chaos.LongTail(time.Second, 10*time.Second), 0.1, 1, 10},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				rt := chaos.New(stub, tt.rule)
				rt.SetSeed(1)
				elapsed := make([]float64, 5000)
				for i := range elapsed {
					start := time.Now()
					getStatuses(t, rt, 1)
					elapsed[i] = time.Since(start).Seconds()
				}
				slices.Sort(elapsed)
				assert.InEpsilonSlice(t, []float64{tt.p1, tt.median, tt.p99}, []float64{elapsed[50], elapsed[2500], elapsed[4950]}, 0.15)
			})
		})
	}
}

func TestSliceSizesVaryWithinRange(t *testing.T) {
	rt := chaos.New(stub, chaos.Status(200, chaos.Body(strings.Repeat(text, 100))), chaos.Download.Slice(2, 4, 0))
	rt.SetSeed(1)
	resp, err := rt.RoundTrip(newRequest(t, http.MethodGet, apiURL, nil))
	require.NoError(t, err)
	defer resp.Body.Close()
	sizes := map[int]bool{}
	for range 100 {
		n, err := resp.Body.Read(make([]byte, 64))
		require.NoError(t, err)
		sizes[n] = true
	}
	assert.Equal(t, map[int]bool{2: true, 3: true, 4: true}, sizes)
}

func TestCutOffsetIsIndependentOfSourceReadSize(t *testing.T) {
	for _, wrapReader := range []func(io.Reader) io.Reader{iotest.OneByteReader, iotest.DataErrReader, iotest.HalfReader} {
		base := transportFunc(func(*http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(wrapReader(strings.NewReader(text)))}, nil
		})
		for n := range len(text) + 2 {
			_, body, err := fetchBody(chaos.New(base, chaos.Download.Cut(int64(n))), newRequest(t, http.MethodGet, apiURL, nil))
			assert.Equal(t, text[:min(n, len(text))], body)
			assert.Equal(t, n <= len(text), err != nil, "truncated at %d", n)
		}
	}
}

func TestCloseEndsAStalledRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		resp, err := chaos.New(newHandlerTransport(helloHandler), chaos.Download.Stall(0, chaos.Forever)).RoundTrip(newRequest(t, http.MethodGet, apiURL, nil))
		require.NoError(t, err)
		time.AfterFunc(time.Hour, func() { resp.Body.Close() })
		_, err = io.ReadAll(resp.Body)
		assert.ErrorContains(t, err, "closed response body")
	})
}

func TestEarlyResponseEndsAStalledUpload(t *testing.T) {
	for _, responseBody := range []string{"", "no"} {
		socket, url := newHTTPPeer(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, responseBody) })(t)
		body := &countingBody{Reader: zeroReader{}}
		req := newRequest(t, http.MethodPut, url, body)
		req.ContentLength = 1 << 20
		_, actual, err := fetchBody(chaos.New(socket, chaos.Upload.Stall(10, chaos.Forever)), req)
		require.NoError(t, err)
		assert.Equal(t, responseBody, actual)
		assert.Eventually(t, func() bool { return body.closes.Load() == 1 }, 10*time.Second, time.Millisecond)
		assert.EqualValues(t, 10, body.bytes.Load())
	}
}

func TestUploadFaultAppliesToGetBody(t *testing.T) {
	replayingTransport := transportFunc(func(req *http.Request) (*http.Response, error) {
		req.Body.Close()
		body, err := req.GetBody()
		return &http.Response{StatusCode: http.StatusOK, Body: body}, err
	})
	_, body, err := fetchBody(chaos.New(replayingTransport, chaos.Upload.Corrupt(0)), newRequest(t, http.MethodPut, apiURL, strings.NewReader("\x00\x00")))
	require.NoError(t, err)
	assert.Equal(t, "\xff\x00", body)
}

func TestUpgradedConnectionIsNotWrapped(t *testing.T) {
	tunnel := &countingBody{}
	base := transportFunc(func(*http.Request) (*http.Response, error) {
		return &http.Response{StatusCode: http.StatusSwitchingProtocols, Body: tunnel}, nil
	})
	resp, err := chaos.New(base, chaos.Download.Cut(0)).RoundTrip(newRequest(t, http.MethodGet, apiURL, nil))
	require.NoError(t, err)
	assert.Same(t, tunnel, resp.Body)
}
