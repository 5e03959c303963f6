package tus_test

import (
	"bytes"
	"io"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/tus"
	"github.com/holdfast/holdfast/internal/wiretest"
)

func TestUploadSurvivesDisconnectsOnEachProtocol(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, protocol wiretest.Protocol) {
		server := &fakeServer{faults: faults{"POST": {dropResponse}, "PATCH": {disconnectAfter(1000), dropResponse, disconnectAfter(100 * kib)}}}
		listener := protocol.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) { server.ServeHTTP(w, r) })
		_, err := tus.Upload(t.Context(), listener.Client(), listener.URL+"/files/", bytes.NewReader(content), int64(len(content)), tus.Options{BaseDelay: time.Millisecond})
		require.NoError(t, err)
		server.assertComplete(t)
	})
}

func TestChunksHaveChunkSizeAndShareOneConnection(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, protocol wiretest.Protocol) {
		server := new(fakeServer)
		listener := protocol.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) { server.ServeHTTP(w, r) })
		var progress, sizes []int64
		_, err := tus.Upload(t.Context(), listener.Client(), listener.URL+"/files/", bytes.NewReader(content), int64(len(content)), tus.Options{
			ChunkSize: 400_000,
			Progress:  func(sent, _ int64) { progress = append(progress, sent) },
		})
		require.NoError(t, err)
		server.assertComplete(t)
		for _, req := range server.getRequests("PATCH") {
			sizes = append(sizes, req.ContentLength)
		}
		assert.Equal(t, []int64{400_000, 400_000, 248_593}, sizes)
		assert.Equal(t, 1, listener.ConnectionCount())
		assert.True(t, slices.IsSorted(progress))
		assert.Equal(t, []int64{0, int64(len(content))}, []int64{progress[0], progress[len(progress)-1]})
	})
}

func TestMetadataIsEncoded(t *testing.T) {
	runWithEachClient(t, "metadata", nil, func(t *testing.T, server *fakeServer, client *http.Client) {
		_, err := uploadBytes(t, client, []byte("abc"), tus.Options{Metadata: map[string]string{"filename": "a, b.txt", "empty": ""}})
		require.NoError(t, err)
		// The fingerprint must stay the same across releases, or stored uploads cannot be continued.
		assert.Equal(t, "holdfast-fingerprint NmM0YzQ5NDg0Yjc0MjBhNDc3OTRhZTVmMWZmZGI0MmI0MmMwYmFjNmZhNGMzMmJmMzhiNDkyYTRjNGQwYTFiZQ==,empty,filename YSwgYi50eHQ=", server.getRequests("POST")[0].Header.Get("Upload-Metadata"))
	})
}

func TestOnCreateErrorPreventsTheTransfer(t *testing.T) {
	runWithEachClient(t, "error", nil, func(t *testing.T, server *fakeServer, client *http.Client) {
		uploadURL, err := uploadBytes(t, client, content, tus.Options{OnCreate: func(string) error { return assert.AnError }})
		assert.ErrorIs(t, err, assert.AnError)
		assert.Equal(t, endpoint+secret+"1", uploadURL)
		assert.Empty(t, server.getRequests("PATCH"))
	})
}

func TestInvalidArgumentsSendNothing(t *testing.T) {
	source := bytes.NewReader(content[:10])
	for expectedText, tc := range map[string]struct {
		endpoint string
		source   io.ReaderAt
		size     int64
		opts     tus.Options
	}{
		"tus: endpoint":          {"/files/", source, 10, tus.Options{}},
		"source is nil":          {endpoint, nil, 10, tus.Options{}},
		"size is -1":             {endpoint, source, -1, tus.Options{}},
		"no byte at offset 10":   {endpoint, source, 1 << 62, tus.Options{}},
		"ChunkSize (-1)":         {endpoint, source, 10, tus.Options{ChunkSize: -1}},
		"MaxAttempts (-1)":       {endpoint, source, 10, tus.Options{MaxAttempts: -1}},
		"BaseDelay (-1s)":        {endpoint, source, 10, tus.Options{BaseDelay: -time.Second}},
		"Options.UploadURL":      {endpoint, source, 10, tus.Options{UploadURL: secret}},
		`key "a b"`:              {endpoint, source, 10, tus.Options{Metadata: map[string]string{"a b": ""}}},
		`key "holdfast-fingerpr`: {endpoint, source, 10, tus.Options{Metadata: map[string]string{"holdfast-fingerprint": ""}}},
	} {
		runInBubble(t, expectedText, func(t *testing.T) {
			server := new(fakeServer)
			_, err := tus.Upload(t.Context(), server.start(t), tc.endpoint, tc.source, tc.size, tc.opts)
			require.ErrorContains(t, err, expectedText)
			assert.NotContains(t, err.Error(), secret)
			assert.Empty(t, server.requests)
		})
	}
}
