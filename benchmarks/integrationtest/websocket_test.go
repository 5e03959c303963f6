package integrationtest_test

import (
	"net/http"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func echoWebSocket(w http.ResponseWriter, r *http.Request) {
	conn, err := websocket.Accept(w, r, nil)
	if err != nil {
		return
	}
	defer conn.CloseNow() //nolint:errcheck // the client checks the close
	for err == nil {
		var message []byte
		if _, message, err = conn.Read(r.Context()); err == nil {
			err = conn.Write(r.Context(), websocket.MessageText, message)
		}
	}
}

func TestWebSocketsOutliveEveryTimeoutAndHoldNoPermit(t *testing.T) {
	t.Parallel()
	cfg := policies.Config{
		Timeouts: policies.Timeouts{Attempt: shortTimeout, BodyIdle: shortTimeout, Total: shortTimeout},
		Retry:    policies.Retry{BaseDelay: time.Millisecond, MaxAttempts: 2},
		Bulkhead: policies.Bulkhead{MaxConcurrent: 1, MaxQueue: policies.Off},
	}
	for name, connect := range map[string]func(*testing.T, http.Handler) (*http.Client, string){
		"direct": func(t *testing.T, server http.Handler) (*http.Client, string) {
			return newStackClient(t, nil, cfg), startServer(t, server).URL
		},
		"through a ReverseProxy": func(t *testing.T, server http.Handler) (*http.Client, string) {
			return newPlainClient(t), startReverseProxy(t, server, cfg)
		},
		"on a mirror": func(t *testing.T, server http.Handler) (*http.Client, string) {
			primary := startServer(t, newScriptedHandler(respondWith429)).URL
			return newStackClient(t, nil, cfg, roundtripper.WithFallback(primary, roundtripper.Route{URL: startServer(t, server).URL, Mirror: true})), primary
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			client, url := connect(t, newScriptedHandler(respondWith429, echoWebSocket))
			var sockets [2]*websocket.Conn
			for i := range sockets {
				var err error
				sockets[i], _, err = websocket.Dial(t.Context(), url, &websocket.DialOptions{HTTPClient: client})
				require.NoError(t, err)
				defer sockets[i].CloseNow() //nolint:errcheck // for a test that fails early
			}
			time.Sleep(shortTimeout * 3 / 2)

			for _, socket := range sockets {
				require.NoError(t, socket.Write(t.Context(), websocket.MessageText, []byte("hello")))
				_, echo, err := socket.Read(t.Context())
				require.NoError(t, err)
				assert.Equal(t, "hello", string(echo))
				assert.NoError(t, socket.Close(websocket.StatusNormalClosure, ""))
			}
		})
	}
}
