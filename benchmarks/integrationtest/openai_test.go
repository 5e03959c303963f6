package integrationtest_test

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/bodydeadline"
	"github.com/holdfast/holdfast/multipart"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func newOpenAI(client *http.Client, url string) *openai.Client {
	sdk := openai.NewClient(option.WithHTTPClient(client), option.WithBaseURL(url+"/v1"), option.WithAPIKey("test-key"), option.WithMaxRetries(0))
	return &sdk
}

// serveTranscription responds with the SHA-256 of the file as its text.
func serveTranscription(w http.ResponseWriter, r *http.Request) {
	file, _, err := r.FormFile("file")
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	defer file.Close()
	audio, _ := io.ReadAll(file) // a short read gives the wrong hash
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintf(w, `{"text": "%x"}`, sha256.Sum256(audio))
}

func TestOpenAITranscription(t *testing.T) {
	t.Parallel()
	audio := newRandomBytes(1 << 20)
	expected := fmt.Sprintf("%x", sha256.Sum256(audio))
	uploadAudio := func(t *testing.T, client *http.Client, url string) (string, error) {
		result, err := newOpenAI(client, url).Audio.Transcriptions.New(t.Context(), openai.AudioTranscriptionNewParams{
			Model: "small", File: openai.File(bytes.NewReader(audio), "talk.wav", "audio/wav"),
		})
		if err != nil {
			return "", err
		}
		return result.Text, nil
	}

	t.Run("is resent when rejected", func(t *testing.T) {
		actual, err := uploadAudio(t, newStackClient(t, nil, policies.Config{}), startServer(t, newScriptedHandler(respondWith429, serveTranscription)).URL)
		require.NoError(t, err)
		assert.Equal(t, expected, actual)
	})
	t.Run("is not resent when its response is lost", func(t *testing.T) {
		server := newScriptedHandler(abortResponse, serveTranscription)
		_, err := uploadAudio(t, newStackClient(t, nil, policies.Config{}), startServer(t, server).URL)
		require.ErrorIs(t, err, policies.ErrOutcomeUnknown)
		assert.Equal(t, 1, server.countRequests())
	})
	t.Run("is resent under one key where the server deduplicates", func(t *testing.T) {
		server := newScriptedHandler(abortResponse, serveTranscription)
		url := startServer(t, server).URL
		actual, err := uploadAudio(t, newStackClient(t, nil, policies.Config{Retry: policies.Retry{IdempotencyHeaders: map[string]string{url: "Idempotency-Key"}}}), url)
		require.NoError(t, err)
		assert.Equal(t, expected, actual)
		keys := server.getHeaderValues("Idempotency-Key")
		assert.NotEmpty(t, keys[0])
		assert.Equal(t, []string{keys[0], keys[0]}, keys)
	})
	t.Run("reaches a backup without the primary's key", func(t *testing.T) {
		primary, backup := startServer(t, newScriptedHandler(respondWith429)).URL, newScriptedHandler(serveTranscription)
		fallback := roundtripper.WithFallback(primary+"/v1", roundtripper.Route{URL: startServer(t, backup).URL + "/api"})
		actual, err := uploadAudio(t, newStackClient(t, nil, policies.Config{Retry: policies.Retry{MaxAttempts: 2}}, fallback), primary)
		require.NoError(t, err)
		assert.Equal(t, expected, actual)
		assert.Equal(t, []string{""}, backup.getHeaderValues("Authorization"))
	})
}

var openAIUploadMB = flag.Int64("openai-upload-mb", 16, "size of the file that is uploaded through openai-go")

// withForm is the option that docs/uploads.md shows.
func withForm(form *multipart.Body) option.RequestOption {
	return option.WithMiddleware(func(req *http.Request, next option.MiddlewareNext) (_ *http.Response, err error) {
		if req.Body, err = form.Open(); err != nil {
			return nil, err
		}
		req.GetBody, req.ContentLength = form.Open, form.Len()
		req.Header.Set("Content-Type", form.ContentType())
		return next(req)
	})
}

// serveStreamedTranscription is serveTranscription in constant memory, for a form whose first part is the file.
func serveStreamedTranscription(w http.ResponseWriter, r *http.Request) {
	hash := sha256.New()
	if form, err := r.MultipartReader(); err == nil {
		if part, err := form.NextPart(); err == nil {
			_, _ = io.Copy(hash, part) // any failure gives the wrong hash
		}
	}
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintf(w, `{"text": "%x"}`, hash.Sum(nil))
}

// This test is not parallel, because it measures the allocations of the whole process.
func TestOpenAIUploadsAMultipartBodyInConstantMemory(t *testing.T) {
	size, path, hash := *openAIUploadMB*1e6, filepath.Join(t.TempDir(), "meeting.wav"), sha256.New()
	audio, err := os.Create(path)
	require.NoError(t, err)
	_, err = io.Copy(io.MultiWriter(audio, hash), newRandomReader(1, size))
	require.NoError(t, errors.Join(err, audio.Close()))

	measureAllocatedBytes := func(params openai.AudioTranscriptionNewParams, opts ...option.RequestOption) int64 {
		interrupt := func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.CopyN(io.Discard, r.Body, 1<<10)
			panic(http.ErrAbortHandler)
		}
		server := newScriptedHandler(interrupt, respondWith429, serveStreamedTranscription)
		sdk := newOpenAI(newStackClient(t, nil, policies.OpenAI()), startServer(t, server).URL)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		result, err := sdk.Audio.Transcriptions.New(t.Context(), params, opts...)
		runtime.ReadMemStats(&after)

		require.NoError(t, err)
		assert.Equal(t, fmt.Sprintf("%x", hash.Sum(nil)), result.Text)
		assert.Equal(t, []string{"Bearer test-key", "Bearer test-key", "Bearer test-key"}, server.getHeaderValues("Authorization"))
		assert.NotContains(t, server.getHeaderValues("Content-Length"), "")
		return int64(after.TotalAlloc - before.TotalAlloc)
	}

	form, err := multipart.New(multipart.File("file", path), multipart.Field("model", "small"))
	require.NoError(t, err)
	streamedBytes := measureAllocatedBytes(openai.AudioTranscriptionNewParams{}, withForm(form))
	assert.Less(t, streamedBytes, int64(4e6))

	audio, err = os.Open(path)
	require.NoError(t, err)
	defer audio.Close() //nolint:errcheck // only read
	bufferedBytes := measureAllocatedBytes(openai.AudioTranscriptionNewParams{File: audio, Model: "small"})
	assert.Greater(t, bufferedBytes, size, "openai-go no longer buffers the file, so docs/uploads.md is outdated")
	t.Logf("allocated %.1f MB with a multipart.Body, and %.1f MB with the SDK's own form", float64(streamedBytes)/1e6, float64(bufferedBytes)/1e6)
}

func TestOpenAIEventStream(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		finishStream http.HandlerFunc
		expected     error
	}{
		"ends":         {newTextHandler("data: [DONE]\n\n"), nil},
		"is truncated": {abortResponse, io.ErrUnexpectedEOF},
		"stalls":       {func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }, bodydeadline.ErrIdle},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			words, received := []string{"one", "two", "three"}, make(chan struct{}, 3)
			server := newScriptedHandler(respondWith429, func(w http.ResponseWriter, r *http.Request) {
				_, _ = io.Copy(io.Discard, r.Body)
				w.Header().Set("Content-Type", "text/event-stream")
				for _, word := range words {
					fmt.Fprintf(w, "data: {\"choices\": [{\"delta\": {\"content\": %q}}]}\n\n", word)
					w.(http.Flusher).Flush()
					select { // each word must arrive before the next is sent
					case <-received:
					case <-r.Context().Done():
					}
				}
				tc.finishStream(w, r)
			})
			client := newStackClient(t, nil, policies.Config{Timeouts: policies.Timeouts{BodyIdle: shortTimeout}})
			stream := newOpenAI(client, startServer(t, server).URL).Chat.Completions.NewStreaming(t.Context(), openai.ChatCompletionNewParams{
				Model: "small", Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage("count")},
			})
			defer stream.Close() //nolint:errcheck // only read

			var actual []string
			for stream.Next() {
				actual = append(actual, stream.Current().Choices[0].Delta.Content)
				received <- struct{}{}
			}
			assert.Equal(t, words, actual)
			assert.Equal(t, 2, server.countRequests())
			assert.ErrorIs(t, stream.Err(), tc.expected)
		})
	}
}
