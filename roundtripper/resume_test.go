package roundtripper_test

import (
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/bodydeadline"
	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

const alphabet = "abcdefghijklmnopqrstuvwxyz"

// newFileHandler serves the alphabet with ranges, under headers given as name and value.
func newFileHandler(headers ...string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for i := 0; i < len(headers); i += 2 {
			w.Header().Set(headers[i], headers[i+1])
		}
		modified, _ := http.ParseTime(w.Header().Get("Last-Modified"))
		http.ServeContent(w, r, "file.txt", modified, strings.NewReader(alphabet))
	})
}

var etagFileHandler = newFileHandler("ETag", `"v1"`)

func TestResumeContinuesADownload(t *testing.T) {
	for name, rule := range map[string]chaos.Rule{
		"one truncation":                chaos.Download.Cut(10).First(1),
		"a truncation after every byte": chaos.Download.Cut(1),
		"a stall":                       chaos.Download.Stall(10, chaos.Forever).First(1),
		"a failed resume":               chaos.Sequence(chaos.Download.Cut(10), chaos.Refuse(), chaos.Status(502)),
		"a short 206":                   chaos.Sequence(chaos.Download.Cut(10), respondPartial(`"v1"`, "10-11/26", "kl")),
		"an unknown total":              chaos.Sequence(chaos.Download.Cut(10), respondPartial(`"v1"`, "10-25/*", alphabet[10:])),
		"a 206 that overruns":           chaos.Sequence(chaos.Download.Cut(10), respondPartial(`"v1"`, "10-11/26", "klXXX")),
	} {
		runInBubble(t, name, func(t *testing.T) {
			server := func() http.RoundTripper { return chaos.New(chaos.Handler(etagFileHandler), rule) }
			var events eventRecorder
			rt := newStack(t, server(), policies.Config{Bulkhead: singlePermitBulkhead, Breaker: policies.Breaker{Failures: 4, Grace: policies.Off}}, roundtripper.WithObserver(events.observe))
			sendGET(t.Context(), rt, apiURL).requireOK(t, alphabet)
			assert.NotEmpty(t, filterEvents[policies.Resumed](&events))
			assert.Zero(t, rt.Stats()[0].InFlight)
			sendGET(t.Context(), roundtripper.Chain(server(), roundtripper.Resume(policies.Resume{}), bodydeadline.Idle(time.Second)), apiURL).requireOK(t, alphabet)
		})
	}
}

// respondPartial sends a 206 of unknown length.
func respondPartial(etag, byteRange, body string) chaos.Rule {
	return chaos.Respond(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("ETag", etag)
		w.Header().Set("Content-Range", "bytes "+byteRange)
		w.WriteHeader(http.StatusPartialContent)
		wiretest.WriteAndFlush(w, body)
	}))
}

func TestResumeNeverJoinsDifferentRepresentations(t *testing.T) {
	rest := strings.ToUpper(alphabet[10:])
	for name, second := range map[string]chaos.Rule{
		"the file was replaced":   chaos.Respond(newFileHandler("ETag", `"v2"`)),
		"If-Range is ignored":     respondPartial(`"v2"`, "10-25/26", rest),
		"no validator":            respondPartial("", "10-25/26", rest),
		"another offset":          respondPartial(`"v1"`, "9-24/26", rest),
		"another size":            respondPartial(`"v1"`, "10-25/27", rest),
		"past the end":            respondPartial(`"v1"`, "10-30/*", rest),
		"a malformed range":       respondPartial(`"v1"`, "10-", rest),
		"another encoding":        chaos.Status(206, chaos.Body(rest), chaos.Header("ETag", `"v1"`), chaos.Header("Content-Range", "bytes 10-25/26"), chaos.Header("Content-Encoding", "br")),
		"the server stays down":   chaos.Refuse(),
		"resumes return no bytes": chaos.Download.Cut(0),
		"the range is rejected":   chaos.Status(416),
	} {
		runInBubble(t, name, func(t *testing.T) {
			hasRange := func(req *http.Request) bool { return req.Header.Get("Range") != "" }
			server := chaos.New(chaos.Handler(etagFileHandler), chaos.Download.Cut(10).First(1), second.If(hasRange))
			rt := newStack(t, server, policies.Config{})
			r := sendGET(t.Context(), rt, apiURL)
			assert.Equal(t, io.ErrUnexpectedEOF, r.readErr)
			assert.Equal(t, alphabet[:10], r.body)
			assert.LessOrEqual(t, countRequests(server), 1+6)
			assert.Zero(t, rt.Stats()[0].InFlight)
		})
	}
}

func TestResumeRequiresAGETWithAStrongValidator(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		now, earlier := time.Now().UTC().Format(http.TimeFormat), time.Now().Add(-time.Second).UTC().Format(http.TimeFormat)
		plain := newRequest(t.Context(), "GET", apiURL, nil)
		for name, tc := range map[string]struct {
			file      http.Handler
			req       *http.Request
			isResumed bool
		}{
			"an old date":                         {newFileHandler("Last-Modified", earlier, "Date", now), plain, true},
			"a recent date":                       {newFileHandler("Last-Modified", now, "Date", now), plain, false},
			"a recent ETag":                       {newFileHandler("ETag", `"v1"`, "Last-Modified", now, "Date", now), plain, true},
			"a recent ETag derived from the date": {newFileHandler("ETag", fmt.Sprintf(`"%x-1a"`, time.Now().Unix()), "Last-Modified", now, "Date", now), plain, false},
			"a weak ETag":                         {newFileHandler("ETag", `W/"v1"`, "Last-Modified", earlier, "Date", now), plain, false},
			"no validator":                        {newFileHandler(), plain, false},
			"a POST":                              {etagFileHandler, newPOST(t.Context(), apiURL), false},
			"the user's Range":                    {etagFileHandler, newRequest(t.Context(), "GET", apiURL, nil, "Range", "bytes=0-"), true},
			"WithoutRetry":                        {etagFileHandler, plain.WithContext(roundtripper.WithoutRetry(t.Context())), false},
		} {
			server := chaos.New(chaos.Handler(tc.file), chaos.Download.Cut(10).First(1))
			r := sendRequest(newStack(t, server, policies.Config{}), tc.req)
			assert.Equal(t, tc.isResumed, r.readErr == nil, name)
			assert.Equal(t, tc.isResumed, countRequests(server) == 2, name)
		}
	})
}

func TestResumeOnLoopback(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(n int, w http.ResponseWriter, r *http.Request) {
			w.Header().Set("ETag", `"v1"`)
			switch {
			case r.URL.Path == "/gzip":
				w.Header().Set("Content-Encoding", "gzip")
				gzipWriter := gzip.NewWriter(w)
				fmt.Fprint(gzipWriter, alphabet)
				_ = gzipWriter.Flush()
				wiretest.WriteAndFlush(w, "")
			case n > 1:
				etagFileHandler.ServeHTTP(w, r)
				return
			default:
				wiretest.WriteAndFlush(w, alphabet[:10])
			}
			wiretest.AbortResponse()
		})
		rt := newStack(t, s.Base, newFastConfig())
		sendGET(t.Context(), rt, s.URL).requireOK(t, alphabet)
		require.Error(t, sendGET(t.Context(), rt, s.URL+"/gzip").readErr)
		assert.Equal(t, 3, s.RequestCount(), "a decompressed body has no valid Range offset")
	})
}

type sliceError []string

func (e sliceError) Error() string { return strings.Join(e, ", ") }

func TestResumeEndsWithTheCall(t *testing.T) {
	server := func() http.RoundTripper {
		return chaos.New(chaos.Handler(etagFileHandler), chaos.Sequence(chaos.Download.Cut(10), chaos.Hang()))
	}
	runInBubble(t, "Close", func(t *testing.T) {
		resp := openResponse(t.Context(), t, newStack(t, server(), policies.Config{}), apiURL)
		time.AfterFunc(time.Second, func() { resp.Body.Close() })
		start := time.Now()
		_, err := io.ReadAll(resp.Body)
		require.Error(t, err)
		assert.Equal(t, time.Second, time.Since(start))
	})
	runInBubble(t, "cancel", func(t *testing.T) {
		require.ErrorIs(t, sendGET(newCancelingContext(t, time.Second), newStack(t, server(), policies.Config{}), apiURL).readErr, context.Canceled)
	})
	runInBubble(t, "a cause that == cannot compare", func(t *testing.T) {
		ctx, cancel := context.WithCancelCause(t.Context())
		time.AfterFunc(time.Second, func() { cancel(wrappedError{sliceError{"shutdown"}}) })
		stalled := chaos.New(chaos.Handler(etagFileHandler), chaos.Download.Stall(10, chaos.Forever))
		require.ErrorIs(t, sendGET(ctx, newStack(t, stalled, policies.Config{}), apiURL).readErr, context.Canceled)
	})
	runInBubble(t, "Total", func(t *testing.T) {
		r := sendGET(t.Context(), newStack(t, server(), policies.Config{Timeouts: policies.Timeouts{Total: time.Second}}), apiURL)
		require.ErrorIs(t, r.readErr, io.ErrUnexpectedEOF)
		requireTimeout(t, r.readErr, policies.ErrTotalTimeout)
		assert.Equal(t, time.Second, r.duration)
	})
}

func TestResumeWithOtherLayers(t *testing.T) {
	runInBubble(t, "it does not bypass MinRate", func(t *testing.T) {
		server := chaos.New(chaos.Handler(etagFileHandler), chaos.Download.Throttle(1))
		cfg := policies.Config{Timeouts: policies.Timeouts{BodyIdle: 2 * time.Second, MinRate: 100}}
		require.ErrorIs(t, sendGET(t.Context(), newStack(t, server, cfg), apiURL).readErr, bodydeadline.ErrTooSlow)
		assert.Equal(t, 4, countRequests(server))
	})
	runInBubble(t, "ReadWhole does not discard the ranges of a short remainder", func(t *testing.T) {
		rt := newStack(t, chaos.New(chaos.Handler(etagFileHandler), chaos.Download.Cut(5)), policies.Config{}, roundtripper.WithAttemptLayers(roundtripper.ReadWhole(15)))
		sendGET(t.Context(), rt, apiURL).requireOK(t, alphabet)
	})
}
