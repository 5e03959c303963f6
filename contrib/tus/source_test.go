package tus_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"hash/crc32"
	"io"
	"net/http"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/tus"
)

type readerAtFunc func([]byte, int64) (int, error)

func (f readerAtFunc) ReadAt(p []byte, offset int64) (int, error) { return f(p, offset) }

func copyWithChangeAt(index int) []byte {
	data := slices.Clone(content)
	data[index]++
	return data
}

// appendChecksum ends the first record of data, of 100 bytes, with its CRC.
func appendChecksum(data []byte, polynomial uint32) []byte {
	data = slices.Clone(data)
	binary.LittleEndian.PutUint32(data[100:], crc32.Checksum(data[:100], crc32.MakeTable(polynomial)))
	return data
}

func TestAnotherCallContinuesOnlyWithTheSameSource(t *testing.T) {
	for _, tc := range []struct {
		name                        string
		first, second               []byte
		firstVersion, secondVersion string
		headFault                   fault
		expectedErr                 error
	}{
		{name: "unchanged", first: content, second: content},
		{name: "same version", first: content, second: content, firstVersion: "a", secondVersion: "a"},
		{name: "expired", first: content, second: content, headFault: deleteUpload},
		{name: "another version", first: content, second: content, firstVersion: "a", secondVersion: "b", expectedErr: tus.ErrSourceChanged},
		{name: "change in the sent part", first: content, second: copyWithChangeAt(5), expectedErr: tus.ErrSourceChanged},
		{name: "change in the last byte", first: content, second: copyWithChangeAt(len(content) - 1), expectedErr: tus.ErrSourceChanged},
		{name: "record with a CRC-32", first: appendChecksum(content, crc32.IEEE), second: appendChecksum(copyWithChangeAt(5), crc32.IEEE), expectedErr: tus.ErrSourceChanged},
		{name: "record with a CRC-32C", first: appendChecksum(content, crc32.Castagnoli), second: appendChecksum(copyWithChangeAt(5), crc32.Castagnoli), expectedErr: tus.ErrSourceChanged},
		{name: "another size", first: content, second: content[:900*kib], firstVersion: "a", secondVersion: "a", expectedErr: tus.ErrSourceChanged},
		{name: "metadata removed", first: content, second: content, headFault: replaceHeader("Upload-Metadata", ""), expectedErr: tus.ErrProtocol},
	} {
		runInBubble(t, tc.name, func(t *testing.T) {
			server := &fakeServer{faults: faults{"PATCH": {nil, respondWith(401, "")}, "HEAD": {tc.headFault}}}
			client := server.start(t)
			uploadURL, err := uploadBytes(t, client, tc.first, tus.Options{ChunkSize: 300 * kib, SourceVersion: tc.firstVersion, Metadata: map[string]string{"a": "b"}})
			require.Error(t, err)

			_, err = uploadBytes(t, client, tc.second, tus.Options{UploadURL: uploadURL, SourceVersion: tc.secondVersion})
			if assert.ErrorIs(t, err, tc.expectedErr); tc.expectedErr != nil {
				assert.Len(t, server.getData(), 300*kib)
				return
			}
			server.assertComplete(t)
			assert.Len(t, server.getRequests("PATCH"), 3)
			assert.Equal(t, tc.headFault == nil, len(server.getRequests("POST")) == 1)
		})
	}
}

func TestChangeDuringTheUploadIsNeverSent(t *testing.T) {
	for name, tc := range map[string]struct {
		replacement io.ReaderAt
		expectedErr error
	}{
		"same size":  {bytes.NewReader(copyWithChangeAt(600 * kib)), tus.ErrSourceChanged},
		"last byte":  {bytes.NewReader(copyWithChangeAt(len(content) - 1)), tus.ErrSourceChanged},
		"truncated":  {bytes.NewReader(content[:600*kib]), tus.ErrSourceChanged},
		"read error": {readerAtFunc(func([]byte, int64) (int, error) { return 0, assert.AnError }), assert.AnError},
	} {
		runWithEachClient(t, name, nil, func(t *testing.T, server *fakeServer, client *http.Client) {
			var current io.ReaderAt = bytes.NewReader(content)
			source := readerAtFunc(func(p []byte, offset int64) (int, error) { return current.ReadAt(p, offset) })
			_, err := tus.Upload(t.Context(), client, endpoint, source, int64(len(content)), tus.Options{Progress: func(sent, _ int64) {
				if sent > 0 {
					current = tc.replacement
				}
			}})
			assert.ErrorIs(t, err, tc.expectedErr)
			assert.Empty(t, server.getRequests("HEAD"), "a source error is not retried")
			assert.True(t, bytes.HasPrefix(content[:len(content)-1], server.getData()))
		})
	}
}

func TestSourceVersionSkipsTheChecksumPass(t *testing.T) {
	for version, expectedPassCount := range map[string]int{"": 2, "v1": 1} {
		runInBubble(t, version, func(t *testing.T) {
			byteCount := 0
			source := readerAtFunc(func(p []byte, offset int64) (int, error) {
				byteCount += len(p)
				return copy(p, content[offset:]), nil
			})
			_, err := tus.Upload(t.Context(), new(fakeServer).start(t), endpoint, source, int64(len(content)), tus.Options{SourceVersion: version})
			require.NoError(t, err)
			assert.Equal(t, expectedPassCount*len(content), byteCount)
		})
	}
}

func TestCancellationEndsTheChecksumPass(t *testing.T) {
	runInBubble(t, "first block", func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		readCount := 0
		source := readerAtFunc(func(p []byte, _ int64) (int, error) {
			readCount++
			cancel()
			return len(p), nil
		})
		_, err := tus.Upload(ctx, new(fakeServer).start(t), endpoint, source, 1024*kib, tus.Options{})
		assert.ErrorIs(t, err, context.Canceled)
		assert.Equal(t, 1, readCount)
	})
}

func TestBodyIsUnreadableAfterUploadReturns(t *testing.T) {
	runInBubble(t, "early response", func(t *testing.T) {
		var body io.Reader
		base := new(fakeServer).start(t).Transport
		client := &http.Client{Transport: transportFunc(func(req *http.Request) (*http.Response, error) {
			if req.Method != http.MethodPatch {
				return base.RoundTrip(req)
			}
			body = req.Body
			return &http.Response{StatusCode: http.StatusUnauthorized, Header: http.Header{}, Body: http.NoBody}, nil
		})}
		_, err := uploadBytes(t, client, content, tus.Options{})
		require.Error(t, err)
		_, err = body.Read(make([]byte, 1))
		assert.Error(t, err)
	})
}
