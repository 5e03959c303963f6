package roundtripper_test

import (
	"io"
	"net/http"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// largeUploadSize exceeds the kernel's buffers, so the client sees an early interruption before its final byte.
const largeUploadSize = 24 << 20

func interruptAfter(size int64) http.HandlerFunc {
	return func(_ http.ResponseWriter, r *http.Request) {
		_, _ = io.CopyN(io.Discard, r.Body, size)
		wiretest.AbortResponse()
	}
}

func TestIncompleteUploadIsResentOnlyWithTheOption(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		for name, test := range map[string]struct {
			failFirst                    http.HandlerFunc
			isEnabled, isChunked, isSafe bool
		}{
			"interrupted":          {failFirst: interruptAfter(1 << 10), isEnabled: true, isSafe: true},
			"interrupted, chunked": {failFirst: interruptAfter(1 << 10), isEnabled: true, isChunked: true, isSafe: true},
			"early 502":            {failFirst: func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusBadGateway) }, isEnabled: true, isSafe: true},
			"without the option":   {failFirst: interruptAfter(1 << 10)},
			"response lost":        {failFirst: interruptAfter(largeUploadSize), isEnabled: true},
			"502 after the body": {failFirst: func(w http.ResponseWriter, r *http.Request) {
				wiretest.DrainBody(r)
				w.WriteHeader(http.StatusBadGateway)
			}, isEnabled: true},
		} {
			s := p.StartServer(t, func(n int, w http.ResponseWriter, r *http.Request) {
				if n == 1 {
					test.failFirst(w, r)
				} else {
					assert.EqualValues(t, largeUploadSize, wiretest.DrainBody(r), name)
				}
			})
			cfg, req := newFastConfig(), newUpload(t.Context(), http.MethodPost, s.URL, largeUploadSize)
			if cfg.Retry.ResendIncompleteUploads = test.isEnabled; test.isChunked {
				req.ContentLength = -1
			}
			r := sendRequest(newStack(t, s.Base, cfg), req)
			assert.Equal(t, test.isSafe, r.status == http.StatusOK, name)
			assert.Equal(t, test.isSafe, s.RequestCount() == 2, name)
			assert.Equal(t, !test.isSafe, r.isOutcomeUnknown(), name)
		}
	})
}

func TestUploadThatWasReportedIncompleteNeverCompletes(t *testing.T) {
	var abandoned io.Reader
	base := transportFunc(func(req *http.Request) (*http.Response, error) {
		abandoned = req.Body
		return &http.Response{StatusCode: http.StatusBadGateway, Body: io.NopCloser(zeroReader), Request: req}, nil
	})
	cfg := policies.Config{Retry: policies.Retry{MaxAttempts: 1, ResendIncompleteUploads: true}}
	resp, err := newStack(t, base, cfg).RoundTrip(newUpload(t.Context(), http.MethodPost, apiURL, 100))
	require.NoError(t, err)
	defer resp.Body.Close()
	require.False(t, roundtripper.OutcomeUnknown(resp, err))
	size, err := io.Copy(io.Discard, abandoned)
	assert.Error(t, err)
	assert.Less(t, size, int64(100))
}

func TestIncompleteUploadFallsBackButTheRuleStaysWithThePrimary(t *testing.T) {
	serve := func() *wiretest.Server {
		return wiretest.HTTP1.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) { interruptAfter(1)(w, r) })
	}
	primary, other, cfg := serve(), serve(), newFastConfig()
	cfg.Retry.ResendIncompleteUploads, cfg.Retry.MaxAttempts = true, 2
	rt := newStack(t, primary.Base, cfg, roundtripper.WithFallback(primary.URL, roundtripper.Route{URL: other.URL}))
	assertOutcomeUnknown(t, sendRequest(rt, newUpload(t.Context(), http.MethodPost, primary.URL, largeUploadSize)).err)
	assert.Equal(t, []int{2, 1}, []int{primary.RequestCount(), other.RequestCount()})
}

func TestUploadProgressDoesNotOpenTheBreaker(t *testing.T) {
	for readSize, expected := range map[int64]policies.BreakerState{1 << 10: policies.BreakerOpen, 2 << 20: policies.BreakerClosed} {
		var sendCount atomic.Int32
		base := transportFunc(func(req *http.Request) (*http.Response, error) {
			defer req.Body.Close()
			sendCount.Add(1)
			_, _ = io.CopyN(io.Discard, req.Body, readSize)
			return nil, io.ErrUnexpectedEOF
		})
		cfg := newFastConfig()
		cfg.Breaker.Failures, cfg.Retry.MaxAttempts = 3, 3
		rt := newStack(t, base, cfg)
		require.Error(t, sendRequest(rt, newUpload(t.Context(), http.MethodPut, apiURL, largeUploadSize)).err)
		assert.Equal(t, expected, rt.Stats()[0].Breaker)
		assert.EqualValues(t, 3, sendCount.Load(), "each attempt starts from zero, so each counts")
	}
}
