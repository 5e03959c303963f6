package roundtripper_test

import (
	"maps"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/internal/wiretest"
)

// truncatingWriter aborts the response after byteCount bytes of its body.
type truncatingWriter struct {
	http.ResponseWriter
	byteCount int
}

func (w *truncatingWriter) Write(p []byte) (int, error) {
	if len(p) > w.byteCount {
		wiretest.WriteAndFlush(w.ResponseWriter, string(p[:w.byteCount]))
		wiretest.AbortResponse()
	}
	w.byteCount -= len(p)
	return w.ResponseWriter.Write(p)
}

func TestResumeStaysWithinTheCallersRange(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/ignores-the-end" && r.Header.Get("If-Range") != "" {
				first, _, _ := strings.Cut(r.Header.Get("Range"), "-")
				r.Header.Set("Range", first+"-")
				etagFileHandler.ServeHTTP(w, r)
				return
			}
			etagFileHandler.ServeHTTP(&truncatingWriter{w, 4}, r)
		})
		rt := newStack(t, s.Base, newFastConfig())
		for _, path := range []string{"/", "/ignores-the-end"} {
			for byteRange, expected := range map[string]string{"5-19": alphabet[5:20], "5-": alphabet[5:], "-9": alphabet[17:], "20-99": alphabet[20:]} {
				r := sendRequest(rt, newRequest(t.Context(), "GET", s.URL+path, nil, "Range", "bytes="+byteRange))
				require.NoError(t, r.readErr, byteRange)
				assert.Equal(t, expected, r.body, byteRange)
			}
		}
		sendRequest(rt, newRequest(t.Context(), "GET", s.URL, nil, "Range", "bytes=5-19", "If-Range", `"v0"`)).requireOK(t, alphabet)
		assert.Error(t, sendRequest(rt, newRequest(t.Context(), "GET", s.URL, nil, "Range", "bytes=0-5,10-15")).readErr, "multipart/byteranges")
	})
}

func TestResumeSendsARangeWithBothEnds(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) {
			switch byteRange := r.Header.Get("Range"); {
			case strings.HasSuffix(byteRange, "-"):
				w.WriteHeader(http.StatusRequestedRangeNotSatisfiable)
			case byteRange == "" && r.URL.Path == "/unknown-size":
				w.Header().Set("ETag", `"v1"`)
				wiretest.WriteAndFlush(w, alphabet[:10])
				wiretest.AbortResponse()
			default:
				etagFileHandler.ServeHTTP(&truncatingWriter{w, 10}, r)
			}
		})
		rt := newStack(t, s.Base, newFastConfig())
		sendGET(t.Context(), rt, s.URL).requireOK(t, alphabet)
		assert.Equal(t, 3, s.RequestCount())
		sendGET(t.Context(), rt, s.URL+"/unknown-size").requireOK(t, alphabet)
	})
}

func TestResumeJoinsA206ThatOmitsRepresentationHeaders(t *testing.T) {
	const date = "Mon, 01 Jan 2024 00:00:00 GMT"
	sizedHeader, datedHeader := http.Header{"Content-Length": {"26"}, "Etag": {`"v1"`}, "Content-Encoding": {"br"}}, http.Header{"Last-Modified": {date}}
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		for name, tc := range map[string]struct {
			first, second http.Header
			isJoined      bool
		}{
			"no Last-Modified":                     {datedHeader, nil, true},
			"no Content-Encoding":                  {sizedHeader, http.Header{"Etag": {`"v1"`}}, true},
			"another Last-Modified":                {datedHeader, http.Header{"Last-Modified": {"Tue, 02 Jan 2024 00:00:00 GMT"}}, false},
			"no ETag":                              {sizedHeader, nil, false},
			"no Content-Encoding and unknown size": {http.Header{"Etag": {`"v1"`}, "Content-Encoding": {"br"}}, http.Header{"Etag": {`"v1"`}}, false},
		} {
			s := p.StartServer(t, func(n int, w http.ResponseWriter, _ *http.Request) {
				if n == 1 {
					maps.Copy(w.Header(), tc.first)
					wiretest.WriteAndFlush(w, alphabet[:10])
					wiretest.AbortResponse()
				}
				maps.Copy(w.Header(), tc.second)
				w.Header().Set("Content-Range", "bytes 10-25/26")
				w.WriteHeader(http.StatusPartialContent)
				wiretest.WriteAndFlush(w, alphabet[10:])
			})
			r := sendGET(t.Context(), newStack(t, s.Base, newFastConfig()), s.URL)
			assert.Equal(t, tc.isJoined, r.readErr == nil, name)
			assert.Equal(t, tc.isJoined, r.body == alphabet, name)
		}
	})
}
