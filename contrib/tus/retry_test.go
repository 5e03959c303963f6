package tus_test

import (
	"bytes"
	"context"
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/bodydeadline"
	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/contrib/tus"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestUploadRecoversFromTransientFaults(t *testing.T) {
	conflict := respondWith(409, "")
	for _, tc := range []struct {
		name              string
		faults            faults
		opts              tus.Options
		expectedPostCount int
		minDuration       time.Duration
	}{
		{name: "no fault", expectedPostCount: 1},
		{name: "lost creation response", faults: faults{"POST": {dropResponse}}, expectedPostCount: 2},
		{name: "lost last response", faults: faults{"PATCH": {dropResponse}}, opts: tus.Options{MaxAttempts: 1}, expectedPostCount: 1},
		{name: "disconnects with progress", faults: faults{"PATCH": repeatFault(99, disconnectAfter(300*kib))}, opts: tus.Options{MaxAttempts: 1}, expectedPostCount: 1},
		{name: "small advances that add up", faults: faults{"PATCH": repeatFault(99, disconnectAfter(40*kib))}, expectedPostCount: 1},
		{name: "partial acceptance", faults: faults{"PATCH": {acceptOnly(10)}}, expectedPostCount: 1},
		{name: "409", faults: faults{"PATCH": {conflict}}, expectedPostCount: 1},
		{name: "423", faults: faults{"PATCH": {respondWith(423, "", "Retry-After", "20")}, "HEAD": {respondWith(423, "", "Retry-After", "20")}}, expectedPostCount: 1, minDuration: 40 * time.Second},
		{name: "429", faults: faults{"POST": {respondWith(429, "", "Retry-After", "120")}}, expectedPostCount: 2, minDuration: 2 * time.Minute},
		{name: "503", faults: faults{"PATCH": {respondWith(503, "", "Retry-After", "60")}}, expectedPostCount: 1, minDuration: time.Minute},
		{name: "outage", faults: faults{"PATCH": {conflict}, "HEAD": repeatFault(9, respondWith(502, ""))}, expectedPostCount: 1, minDuration: 45 * time.Second},
		{name: "interrupted in tusd", faults: faults{"PATCH": {respondWith(400, "ERR_UPLOAD_INTERRUPTED: x"), respondWith(400, "ERR_UNEXPECTED_EOF: x")}}, expectedPostCount: 1},
		{name: "no response", faults: faults{"POST": {neverRespond}, "PATCH": {neverRespond}, "HEAD": {neverRespond}}, expectedPostCount: 2, minDuration: 270 * time.Second},
		{name: "expired", faults: faults{"PATCH": {deleteUpload}}, opts: tus.Options{MaxAttempts: 1}, expectedPostCount: 2},
		{name: "410", faults: faults{"PATCH": {conflict}, "HEAD": {respondWith(410, "")}}, expectedPostCount: 2},
		{name: "403 to HEAD", faults: faults{"PATCH": {conflict}, "HEAD": {respondWith(403, "")}}, expectedPostCount: 2},
		{name: "403 with Retry-After", faults: faults{"PATCH": {conflict}, "HEAD": {respondWith(403, "", "Retry-After", "1")}}, expectedPostCount: 1},
		{name: "decreased offset", faults: faults{"PATCH": {nil, nil, truncateUpload}}, opts: tus.Options{ChunkSize: 300 * kib}, expectedPostCount: 1},
		{name: "307", faults: faults{"PATCH": {respondWith(307, "", "Location", secret+"1?node=2")}}, opts: tus.Options{MaxAttempts: 1}, expectedPostCount: 1},
	} {
		runWithEachClient(t, tc.name, tc.faults, func(t *testing.T, server *fakeServer, client *http.Client) {
			start, opts, lastCreatedURL := time.Now(), tc.opts, ""
			opts.OnCreate = func(uploadURL string) error { lastCreatedURL = uploadURL; return nil }
			uploadURL, err := uploadBytes(t, client, content, opts)
			require.NoError(t, err)
			server.assertComplete(t)
			assert.Equal(t, lastCreatedURL, uploadURL)
			assert.Len(t, server.getRequests("POST"), tc.expectedPostCount)
			assert.GreaterOrEqual(t, time.Since(start), tc.minDuration)
		})
	}
}

func TestUploadStopsOnUnrecoverableFaults(t *testing.T) {
	conflict := []fault{respondWith(409, "")}
	for _, tc := range []struct {
		name               string
		faults             faults
		expectedText       string
		expectedErr        error
		expectedPatchCount int
	}{
		{"401", faults{"POST": {respondWith(401, "")}}, "POST: holdfast: http://tus.test: status 401", nil, 0},
		{"404 to POST", faults{"POST": {respondWith(404, "")}}, "status 404", nil, 0},
		{"302 to POST", faults{"POST": {respondWith(302, "", "Location", "/login")}}, "status 302", nil, 0},
		{"creation outage", faults{"POST": repeatFault(10, respondWith(503, ""))}, "Options.MaxAttempts = 10", nil, 0},
		{"no Location", faults{"POST": {respondWith(201, "")}}, "no valid Location", tus.ErrProtocol, 0},
		{"Location with another scheme", faults{"POST": {replaceHeader("Location", "ftp://tus.test/"+secret)}}, "no valid Location", tus.ErrProtocol, 0},
		{"malformed redirect", faults{"PATCH": {respondWith(307, "", "Location", "/%zz"+secret)}}, "status 307", nil, 1},
		{"redirect loop", faults{"PATCH": repeatFault(99, respondWith(307, "", "Location", secret))}, "10 redirects", nil, 11},
		{"400", faults{"PATCH": {respondWith(400, "ERR_UPLOAD_STOPPED "+secret)}}, "status 400", nil, 1},
		{"413", faults{"PATCH": {respondWith(413, "")}}, "Options.ChunkSize", nil, 1},
		{"X-Should-Retry", faults{"PATCH": {respondWith(500, "", "X-Should-Retry", "false")}}, "status 500", nil, 1},
		{"long Retry-After", faults{"PATCH": {respondWith(503, "", "Retry-After", "301")}}, "limit of 5m0s", nil, 1},
		{"disconnects with little progress", faults{"PATCH": repeatFault(99, disconnectAfter(100))}, "offset 1000 of 1048593: too little progress", nil, 10},
		{"204 with little progress", faults{"PATCH": repeatFault(99, acceptOnly(1))}, "Options.MaxAttempts = 10", nil, 10},
		{"repeated data loss", faults{"PATCH": repeatFault(99, disconnectAfter(10*kib)), "HEAD": repeatFault(99, truncateUpload)}, "too little progress", nil, 10},
		{"repeated expiry", faults{"PATCH": repeatFault(99, deleteUpload)}, "recreated 3 times", nil, 4},
		{"removed after a lost last response", faults{"PATCH": {dropResponse}, "HEAD": {deleteUpload}}, "may be complete", policies.ErrOutcomeUnknown, 1},
		{"removed after a 408 to the last byte", faults{"PATCH": {readAndRespondWith(408)}, "HEAD": {deleteUpload}}, "may be complete", policies.ErrOutcomeUnknown, 1},
		{"completed by a proxy after the next HEAD", faults{"PATCH": {readAndRespondWith(504), deleteUpload}}, "may be complete", policies.ErrOutcomeUnknown, 2},
		{"offset beyond size", faults{"PATCH": {replaceHeader("Upload-Offset", "9999999")}}, "Upload-Offset is 9999999", tus.ErrProtocol, 1},
		{"negative offset", faults{"PATCH": conflict, "HEAD": {replaceHeader("Upload-Offset", "-1")}}, "Upload-Offset is -1", tus.ErrProtocol, 1},
		{"malformed offset", faults{"PATCH": {replaceHeader("Upload-Offset", secret)}}, "not an integer", tus.ErrProtocol, 1},
		{"another length", faults{"PATCH": conflict, "HEAD": {replaceHeader("Upload-Length", "5")}}, "Upload-Length is 5", tus.ErrProtocol, 1},
		{"deferred length", faults{"PATCH": conflict, "HEAD": {respondWith(200, "", "Upload-Offset", "0", "Upload-Defer-Length", "1")}}, "deferred", tus.ErrProtocol, 1},
	} {
		runWithEachClient(t, tc.name, tc.faults, func(t *testing.T, server *fakeServer, client *http.Client) {
			uploadURL, err := uploadBytes(t, client, content, tus.Options{})
			assert.ErrorContains(t, err, tc.expectedText)
			if tc.expectedErr != nil {
				assert.ErrorIs(t, err, tc.expectedErr)
			}
			assert.Len(t, server.getRequests("PATCH"), tc.expectedPatchCount)
			assert.Equal(t, tc.expectedPatchCount > 0, uploadURL != "")
		})
	}
}

func TestRepeatedLossOfAcknowledgedChunksEnds(t *testing.T) {
	runWithEachClient(t, "every third PATCH", faults{"PATCH": slices.Repeat([]fault{nil, nil, truncateUpload}, 20)}, func(t *testing.T, server *fakeServer, client *http.Client) {
		_, err := uploadBytes(t, client, content, tus.Options{ChunkSize: 256 * kib, MaxAttempts: 3})
		assert.ErrorContains(t, err, "too little progress")
		assert.Len(t, server.getRequests("PATCH"), 9)
	})
}

func TestOffsetBeyondTheSentBytesIsRejected(t *testing.T) {
	claimComplete := replaceHeader("Upload-Offset", "1048593")
	for name, serverFaults := range map[string]faults{"PATCH": {"PATCH": {claimComplete}}, "HEAD": {"PATCH": {dropResponse}, "HEAD": {claimComplete}}} {
		runWithEachClient(t, name, serverFaults, func(t *testing.T, _ *fakeServer, client *http.Client) {
			_, err := uploadBytes(t, client, content, tus.Options{ChunkSize: 1000})
			assert.ErrorIs(t, err, tus.ErrProtocol)
		})
	}
}

func TestEmptyUploadIsCreatedAtMostOnce(t *testing.T) {
	for name, tc := range map[string]struct {
		fault             fault
		expectedErr       error
		expectedPostCount int
	}{
		"no fault":      {nil, nil, 1},
		"429":           {respondWith(429, ""), nil, 2},
		"502":           {respondWith(502, ""), policies.ErrOutcomeUnknown, 1},
		"lost response": {dropResponse, policies.ErrOutcomeUnknown, 1},
	} {
		runWithEachClient(t, name, faults{"POST": {tc.fault}}, func(t *testing.T, server *fakeServer, client *http.Client) {
			_, err := uploadBytes(t, client, nil, tus.Options{})
			assert.ErrorIs(t, err, tc.expectedErr)
			assert.Len(t, server.getRequests("POST"), tc.expectedPostCount)
			assert.Empty(t, server.getRequests("PATCH"))
		})
	}
}

func TestOutageAfterLostLastResponseIsAnUnknownOutcome(t *testing.T) {
	runInBubble(t, "refused", func(t *testing.T) {
		rule := chaos.Sequence(chaos.Pass(), chaos.LoseReply(), chaos.Refuse(), chaos.Refuse())
		_, err := uploadBytes(t, &http.Client{Transport: chaos.New(chaos.Handler(new(fakeServer)), rule)}, content, tus.Options{MaxAttempts: 2})
		assert.ErrorIs(t, err, policies.ErrOutcomeUnknown)
		assert.NotErrorIs(t, err, policies.ErrNotSent)
	})
}

func TestStalledBodyTimesOut(t *testing.T) {
	for expected, timeouts := range map[time.Duration]policies.Timeouts{30 * time.Second: {}, 5 * time.Second: {BodyIdle: 5 * time.Second}} {
		runInBubble(t, expected.String(), func(t *testing.T) {
			client := &http.Client{Transport: chaos.New(chaos.Handler(new(fakeServer)), chaos.Sequence(chaos.Pass(), chaos.Upload.Stall(10, chaos.Forever)))}
			start, ctx := time.Now(), roundtripper.WithTimeouts(t.Context(), timeouts)
			_, err := tus.Upload(ctx, client, endpoint, bytes.NewReader(content), int64(len(content)), tus.Options{MaxAttempts: 1})
			assert.ErrorIs(t, err, bodydeadline.ErrIdle)
			assert.InDelta(t, expected.Seconds(), time.Since(start).Seconds(), 1)
		})
	}
}

func TestDisconnectsWithProgressKeepTheBreakerClosed(t *testing.T) {
	data := bytes.Repeat(content, 9)
	runWithEachClient(t, "disconnects", faults{"PATCH": repeatFault(999, disconnectAfter(260*kib))}, func(t *testing.T, _ *fakeServer, client *http.Client) {
		start := time.Now()
		_, err := uploadBytes(t, client, data, tus.Options{MaxAttempts: 1, BaseDelay: time.Millisecond})
		require.NoError(t, err)
		assert.Less(t, time.Since(start), 100*time.Millisecond)
	})
}

func TestDisconnectsWithProgressInLargeChunksKeepTheBreakerClosed(t *testing.T) {
	data := bytes.Repeat(content, 9)
	runWithEachClient(t, "disconnects", faults{"PATCH": repeatFault(999, disconnectAfter(260*kib))}, func(t *testing.T, _ *fakeServer, client *http.Client) {
		start := time.Now()
		_, err := uploadBytes(t, client, data, tus.Options{ChunkSize: 4096 * kib, BaseDelay: time.Millisecond})
		require.NoError(t, err)
		assert.Less(t, time.Since(start), 100*time.Millisecond)
	})
}

func TestUploadContinuesAfterBreakerCloses(t *testing.T) {
	runInBubble(t, "disconnects without progress", func(t *testing.T) {
		server := &fakeServer{faults: faults{"PATCH": append([]fault{disconnectAfter(260 * kib)}, repeatFault(3, disconnectAfter(0))...)}}
		config := policies.Config{Breaker: policies.Breaker{Failures: 3, Grace: policies.Off, OpenFor: 10 * time.Second, MaxOpenFor: 10 * time.Second}}
		start := time.Now()
		_, err := uploadBytes(t, wrapClient(t, server.start(t), config), content, tus.Options{})
		assert.NoError(t, err)
		assert.Greater(t, time.Since(start), 8*time.Second, "the breaker opened")
	})
}

func TestUploadWaitsForABulkheadPermit(t *testing.T) {
	for name, isHidden := range map[string]bool{"without a timeout": false, "under a third-party layer": true} {
		runInBubble(t, name, func(t *testing.T) {
			config, opts := policies.Upload(), tus.Options{MaxAttempts: 1}
			config.Bulkhead.MaxConcurrent = 1
			client := wrapClient(t, &http.Client{Transport: chaos.New(chaos.Handler(new(fakeServer)), chaos.Upload.Throttle(8*kib))}, config)
			if isHidden {
				client.Transport = transportFunc(client.Transport.RoundTrip)
			}
			var group sync.WaitGroup
			for range 2 {
				group.Go(func() {
					_, err := uploadBytes(t, client, content, opts)
					assert.NoError(t, err)
				})
			}
			group.Wait()
		})
	}
}

func TestStalledBodyIsResumed(t *testing.T) {
	runInBubble(t, "bare client", func(t *testing.T) {
		server := new(fakeServer)
		client := &http.Client{Transport: chaos.New(chaos.Handler(server), chaos.Sequence(chaos.Pass(), chaos.Upload.Stall(10, chaos.Forever), chaos.Pass()))}
		_, err := uploadBytes(t, client, content, tus.Options{})
		require.NoError(t, err)
		server.assertComplete(t)
	})
}

func TestClientTimeoutLimitsEachRequest(t *testing.T) {
	for name, isWrapped := range map[string]bool{"bare": false, "wrapped": true} {
		runInBubble(t, name, func(t *testing.T) {
			server := &fakeServer{faults: faults{"PATCH": {neverRespond}, "HEAD": {neverRespond}}}
			client, start := server.start(t), time.Now()
			if client.Timeout = 5 * time.Second; isWrapped {
				client = wrapClient(t, client, policies.Default())
			}
			_, err := uploadBytes(t, client, content, tus.Options{})
			assert.NoError(t, err)
			assert.InDelta(t, 10, time.Since(start).Seconds(), 1)
		})
	}
}

func TestContextEndsTheUpload(t *testing.T) {
	for name, patchFault := range map[string]fault{"request": neverRespond, "backoff": respondWith(503, "", "Retry-After", "60")} {
		runWithEachClient(t, "cancel in "+name, faults{"PATCH": {patchFault}}, func(t *testing.T, _ *fakeServer, client *http.Client) {
			ctx, cancel := context.WithCancel(t.Context())
			start := time.Now()
			time.AfterFunc(time.Second, cancel)
			uploadURL, err := tus.Upload(ctx, client, endpoint, bytes.NewReader(content), 10, tus.Options{})
			assert.ErrorIs(t, err, context.Canceled)
			assert.NotEmpty(t, uploadURL)
			assert.Equal(t, time.Second, time.Since(start))
		})
		runWithEachClient(t, "deadline in "+name, faults{"PATCH": {patchFault}}, func(t *testing.T, _ *fakeServer, client *http.Client) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			_, err := tus.Upload(ctx, client, endpoint, bytes.NewReader(content), 10, tus.Options{})
			assert.ErrorIs(t, err, context.DeadlineExceeded)
			assert.Equal(t, name == "backoff", ctx.Err() == nil, "a backoff that cannot end before the deadline is not started")
		})
	}
}
