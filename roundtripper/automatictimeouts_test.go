package roundtripper_test

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// newOptionalTimeoutContext has no deadline if timeout is zero.
func newOptionalTimeoutContext(t *testing.T, timeout time.Duration) context.Context {
	if timeout == 0 {
		return t.Context()
	}
	return newTimeoutContext(t, timeout)
}

func TestAutomaticAttemptTimeout(t *testing.T) {
	const historyURL, second, minute = apiURL + "/items/1", time.Second, time.Minute
	for name, tc := range map[string]struct {
		method, path     string
		isNonReplayable  bool
		history, timeout time.Duration
		// expected holds the durations of the first attempts against a server that hangs.
		expected []time.Duration
	}{
		"POST waits for the deadline":                              {method: "POST", history: second, timeout: 20 * minute, expected: []time.Duration{20 * minute}},
		"POST without a deadline waits 10m":                        {method: "POST", history: second, expected: []time.Duration{10 * minute}},
		"PUT without GetBody waits for the deadline":               {method: "PUT", isNonReplayable: true, history: second, timeout: 5 * minute, expected: []time.Duration{5 * minute}},
		"GET without history waits for the deadline":               {method: "GET", timeout: 5 * minute, expected: []time.Duration{5 * minute}},
		"GET ignores the history of another route":                 {method: "GET", path: "/reports/2", history: second, timeout: 5 * minute, expected: []time.Duration{5 * minute}},
		"GET on a fast route gets 30s":                             {method: "GET", history: second, timeout: 5 * minute, expected: []time.Duration{30 * second, 2 * minute}},
		"GET on a slow route gets 10 times the peak":               {method: "GET", history: 8 * second, timeout: 5 * minute, expected: []time.Duration{80 * second}},
		"GET without a deadline gets 4 times the previous timeout": {method: "GET", expected: []time.Duration{30 * second, 2 * minute, 8 * minute}},
	} {
		runInBubble(t, name, func(t *testing.T) {
			var events eventRecorder
			server := newChaosTransport(chaos.Latency(tc.history))
			rt := newStack(t, server, policies.Default(), roundtripper.WithObserver(events.observe))
			if tc.history > 0 {
				sendGET(t.Context(), rt, historyURL).requireOK(t, "ok")
				events.events = nil
			}
			server.SetRules(chaos.Hang())
			var body io.Reader
			if tc.isNonReplayable {
				body = newNonReplayableBody("payload")
			}
			url := apiURL + "/items/2"
			if tc.path != "" {
				url = apiURL + tc.path
			}
			require.Error(t, sendRequest(rt, newRequest(newOptionalTimeoutContext(t, tc.timeout), tc.method, url, body)).err)

			attempts := filterEvents[policies.AttemptEnded](&events)
			require.GreaterOrEqual(t, len(attempts), len(tc.expected))
			for index, expected := range tc.expected {
				assert.InDelta(t, expected.Seconds(), attempts[index].Duration.Seconds(), 0.1, "attempt %d", index+1)
			}
		})
	}
}

func TestTotalAndClientTimeoutAreTheCallersDeadline(t *testing.T) {
	const timeout = 20 * time.Minute
	for name, tc := range map[string]struct{ total, clientTimeout time.Duration }{"Timeouts.Total": {total: timeout}, "Client.Timeout": {clientTimeout: timeout}} {
		for _, method := range []string{http.MethodGet, http.MethodPost} {
			runInBubble(t, name+" "+method, func(t *testing.T) {
				server := newChaosTransport(chaos.Latency(15 * time.Minute))
				client, err := roundtripper.Wrap(&http.Client{Transport: server, Timeout: tc.clientTimeout}, policies.Config{Timeouts: policies.Timeouts{Total: tc.total}})
				require.NoError(t, err)
				sendRequest(client.Transport, newRequest(t.Context(), method, apiURL, nil)).requireOK(t, "ok")
				assert.Equal(t, 1, countRequests(server))
			})
		}
	}
}

// newSendBufferTransport is net/http's transport to a server that reads 10 KiB a second from a 512 KiB send buffer.
func newSendBufferTransport(storedCount *atomic.Int32) *http.Transport {
	const chunkSize, chunkCount = 1 << 10, 512
	serve := func(conn net.Conn) {
		defer conn.Close() //nolint:errcheck // a pipe
		req, err := http.ReadRequest(bufio.NewReader(conn))
		if err != nil {
			return
		}
		sendBuffer := make(chan struct{}, chunkCount)
		go func() {
			defer close(sendBuffer)
			for range req.ContentLength / chunkSize {
				if _, err := io.CopyN(io.Discard, req.Body, chunkSize); err != nil {
					return
				}
				sendBuffer <- struct{}{}
			}
		}()
		var receivedSize int64
		for range sendBuffer {
			time.Sleep(100 * time.Millisecond)
			receivedSize += chunkSize
		}
		if receivedSize > 0 && receivedSize == req.ContentLength {
			storedCount.Add(1)
		}
		_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
	}
	return &http.Transport{DisableKeepAlives: true, DialContext: func(context.Context, string, string) (net.Conn, error) {
		clientConn, serverConn := net.Pipe()
		go serve(serverConn)
		return clientConn, nil
	}}
}

func TestUploadDoesNotTimeOutWhileTheSendBufferDrains(t *testing.T) {
	for _, method := range []string{http.MethodPut, http.MethodPost} {
		for name, timeout := range map[string]time.Duration{"without a deadline": 0, "with a deadline": 5 * time.Minute} {
			runInBubble(t, method+" "+name, func(t *testing.T) {
				defer time.Sleep(time.Minute) // lets the server drain an abandoned upload
				var storedCount atomic.Int32
				rt := newStack(t, newSendBufferTransport(&storedCount), policies.Default())
				sendGET(t.Context(), rt, "http://api.test").requireOK(t, "ok") // a fast history gives the shortest timeout
				sendRequest(rt, newUpload(newOptionalTimeoutContext(t, timeout), method, "http://api.test", 1<<20)).requireOK(t, "ok")
				assert.EqualValues(t, 1, storedCount.Load())
			})
		}
	}
}

// newSlowBodyTransport sends byteCount bytes, interval apart. An empty contentLength makes the body a stream.
func newSlowBodyTransport(contentLength string, byteCount int, interval time.Duration) http.RoundTripper {
	return chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if contentLength != "" {
			w.Header().Set("Content-Length", contentLength)
		}
		for range byteCount {
			wiretest.WriteAndFlush(w, "a")
			select {
			case <-time.After(interval):
			case <-r.Context().Done():
				return
			}
		}
	}))
}

func TestAutomaticBodyIdleEndsASlowBodyOfDeclaredLength(t *testing.T) {
	for _, interval := range []time.Duration{2 * time.Second, 59 * time.Second, time.Minute, time.Hour} {
		runInBubble(t, interval.String(), func(t *testing.T) {
			r := sendGET(t.Context(), newStack(t, newSlowBodyTransport("2000", 2000, interval), policies.Default()), apiURL)
			var timeout net.Error
			require.ErrorAs(t, r.readErr, &timeout)
			assert.True(t, timeout.Timeout())
			assert.GreaterOrEqual(t, r.duration, time.Minute)
			assert.LessOrEqual(t, r.duration, 2*time.Minute)
		})
	}
}

func TestAutomaticBodyIdleAllowsAStreamFiveMinutes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sendGET(t.Context(), newStack(t, newSlowBodyTransport("", 3, 299*time.Second), policies.Default()), apiURL).requireOK(t, strings.Repeat("a", 3))

		r := sendGET(t.Context(), newStack(t, newSlowBodyTransport("", 3, time.Hour), policies.Default()), apiURL)
		require.ErrorContains(t, r.readErr, "Timeouts.BodyIdle")
		assert.Equal(t, 5*time.Minute, r.duration)
	})
}
