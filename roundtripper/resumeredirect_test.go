package roundtripper_test

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// signedURLServer redirects to URLs that are each valid for one response of 10 bytes.
type signedURLServer struct {
	firstURL, laterURL string // without the signature
	etag               string
	signature          atomic.Int32
}

func (s *signedURLServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	switch signature := r.URL.Query().Get("signature"); {
	case r.URL.Path == "/latest":
		http.Redirect(w, r, "/download", http.StatusSeeOther)
	case r.URL.Path == "/download" && s.signature.Load() == 0:
		http.Redirect(w, r, fmt.Sprint(s.firstURL, "?signature=", s.signature.Add(1)), http.StatusFound)
	case r.URL.Path == "/download":
		http.Redirect(w, r, fmt.Sprint(cmp.Or(s.laterURL, s.firstURL), "?signature=", s.signature.Add(1)), http.StatusFound)
	case signature != fmt.Sprint(s.signature.Load()):
		w.WriteHeader(http.StatusForbidden)
	default:
		s.signature.Add(1)
		newFileHandler("ETag", cmp.Or(s.etag, `"v1"`)).ServeHTTP(&truncatingWriter{w, 10}, r)
	}
}

func TestResumeRenewsASignedURLOnLoopback(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		server := &signedURLServer{firstURL: "/blob"}
		s := p.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) { server.ServeHTTP(w, r) })
		rt := newStack(t, s.Base, policies.Config{Bulkhead: singlePermitBulkhead})
		sendGET(t.Context(), rt, s.URL+"/latest").requireOK(t, alphabet)
		assert.Equal(t, 3+2*4, s.RequestCount())
		assert.Zero(t, rt.Stats()[0].InFlight)
	})
}

func TestResumeRenewsASignedURL(t *testing.T) {
	const blob = "https://cdn.test/blob"
	addToken := func(next http.RoundTripper) http.RoundTripper {
		return transportFunc(func(req *http.Request) (*http.Response, error) {
			if req = req.Clone(req.Context()); req.URL.Host == "api.test" {
				req.Header.Set("X-Token", "SECRET")
			}
			return next.RoundTrip(req)
		})
	}
	allowFirstURL := func(err error) func(*http.Request, []*http.Request) error {
		return func(req *http.Request, _ []*http.Request) error {
			if req.URL.Path == "/other" {
				return err
			}
			return nil
		}
	}
	hash := `"` + strings.Repeat("5f", 16) + `"`
	for name, tc := range map[string]struct {
		method, laterURL, etag string
		checkRedirect          func(*http.Request, []*http.Request) error
		isRejected             bool // before the new URL is requested
		isTruncated            bool
	}{
		"the same path":               {},
		"after a POST":                {method: "POST"},
		"another path with a hash":    {laterURL: "https://cdn.test/other", etag: hash},
		"another path with a counter": {laterURL: "https://cdn.test/other", isTruncated: true},
		"another origin":              {laterURL: "https://other.test/blob", isRejected: true},
		"another scheme":              {laterURL: "http://cdn.test/blob", isRejected: true},
		"CheckRedirect rejects it":    {laterURL: "https://cdn.test/other", etag: hash, checkRedirect: allowFirstURL(errors.New("denied")), isRejected: true},
		"CheckRedirect stops at it":   {laterURL: "https://cdn.test/other", etag: hash, checkRedirect: allowFirstURL(http.ErrUseLastResponse), isRejected: true},
		"CheckRedirect copies headers": {checkRedirect: func(req *http.Request, via []*http.Request) error {
			req.Header["X-Token"] = via[0].Header["X-Token"]
			return nil
		}},
	} {
		for layerName, withLayers := range map[string]func(...roundtripper.Layer) roundtripper.Option{"call": roundtripper.WithCallLayers, "attempt": roundtripper.WithAttemptLayers} {
			runInBubble(t, name+"/"+layerName, func(t *testing.T) {
				var sent requestRecorder
				base := sent.wrap(chaos.Handler(&signedURLServer{firstURL: blob, laterURL: tc.laterURL, etag: tc.etag}))
				client, err := roundtripper.Wrap(&http.Client{Transport: base, CheckRedirect: tc.checkRedirect}, policies.Default(), withLayers(addToken))
				require.NoError(t, err)
				resp, err := client.Do(newRequest(t.Context(), cmp.Or(tc.method, "GET"), apiURL+"/latest", nil, "Authorization", "SECRET", "Cookie", "id=SECRET"))
				require.NoError(t, err)
				defer resp.Body.Close()

				body, err := io.ReadAll(resp.Body)
				if tc.isRejected || tc.isTruncated {
					require.ErrorIs(t, err, io.ErrUnexpectedEOF)
					assert.Equal(t, alphabet[:10], string(body))
				} else {
					require.NoError(t, err)
					assert.Equal(t, alphabet, string(body))
				}
				for i, req := range sent.requests {
					assert.True(t, i == 0 || req.Method == http.MethodGet, "the POST is sent once")
					assert.False(t, tc.isRejected && strings.HasPrefix(req.URL.String(), tc.laterURL))
					if req.URL.Host == "api.test" {
						assert.Equal(t, "SECRET SECRET", req.Header.Get("Authorization")+" "+req.Header.Get("X-Token"))
					} else {
						assert.NotContains(t, fmt.Sprint(req.Header), "SECRET")
					}
				}
			})
		}
	}
}

func TestResumeRenewsASignedURLOnItsFallbackRoute(t *testing.T) {
	runInBubble(t, "another provider", func(t *testing.T) {
		var sent requestRecorder
		base := sent.wrap(chaos.New(chaos.Handler(&signedURLServer{firstURL: "https://cdn.test/blob"}), chaos.Refuse().Host("api.test")))
		route := roundtripper.Route{URL: backupURL, Rewrite: func(out, _ *http.Request) error { out.Header.Set("X-Api-Key", "backup"); return nil }}
		rt := newStack(t, base, policies.Default(), roundtripper.WithFallback(apiURL, route))
		sendRequest(rt, newRequest(t.Context(), "GET", apiURL+"/download", nil, "X-Api-Key", "primary")).requireOK(t, alphabet)
		for _, req := range sent.requests {
			assert.Equal(t, map[string]string{"api.test": "primary", "backup.test": "backup"}[req.URL.Host], req.Header.Get("X-Api-Key"))
		}
	})
}
