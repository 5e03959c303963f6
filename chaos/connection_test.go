package chaos_test

import (
	"compress/gzip"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
)

func TestDisconnectFaultsCloseARealConnection(t *testing.T) {
	const requestCount = 20
	for name, tt := range map[string]struct {
		rule         chaos.Rule
		responseBody string
		isGzip       bool
		isUnread     bool
		isReused     bool
	}{
		"cut":                    {rule: chaos.Download.Cut(4), responseBody: text},
		"cut at the first byte":  {rule: chaos.Download.Cut(0), responseBody: text},
		"cut, closed unread":     {rule: chaos.Download.Cut(4), responseBody: text, isUnread: true},
		"reset":                  {rule: chaos.Download.Reset(4), responseBody: text},
		"stall, closed unread":   {rule: chaos.Download.Stall(4, chaos.Forever), responseBody: text, isUnread: true},
		"upload cut":             {rule: chaos.Upload.Cut(4), responseBody: text},
		"lost response":          {rule: chaos.LoseReply(), responseBody: text},
		"lost response, no body": {rule: chaos.LoseReply()},
		"stall that ends":        {rule: chaos.Download.Stall(4, time.Millisecond), responseBody: text, isReused: true},
		"cut of a gzip body":     {rule: chaos.Download.Cut(4), responseBody: text, isGzip: true},
	} {
		t.Run(name, func(t *testing.T) {
			var openedCount, closedCount atomic.Int64
			server := newUnloggedServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				_, _ = io.Copy(io.Discard, r.Body)
				if !tt.isGzip {
					_, _ = io.WriteString(w, tt.responseBody)
					return
				}
				w.Header().Set("Content-Encoding", "gzip")
				compressor := gzip.NewWriter(w)
				_, _ = io.WriteString(compressor, tt.responseBody)
				_ = compressor.Close()
			}))
			server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
				switch state {
				case http.StateNew:
					openedCount.Add(1)
				case http.StateClosed:
					closedCount.Add(1)
				}
			}
			server.Start()
			rt := chaos.New(server.Client().Transport, tt.rule)
			for range requestCount {
				if resp, err := rt.RoundTrip(newRequest(t, http.MethodPost, server.URL, strings.NewReader(text))); err == nil {
					if !tt.isUnread {
						_, _ = io.Copy(io.Discard, resp.Body)
					}
					require.NoError(t, resp.Body.Close())
				}
			}
			if tt.isReused {
				assert.EqualValues(t, 1, openedCount.Load())
				return
			}
			assert.Eventually(t, func() bool { return closedCount.Load() == requestCount }, 10*time.Second, time.Millisecond)
		})
	}
}
