package chaos_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/bodydeadline"
	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

const (
	text         = "0123456789"
	shortTimeout = 40 * time.Millisecond
)

// faultPair is an injected fault and the same fault on a socket.
type faultPair struct {
	name       string
	rule       chaos.Rule
	socketPeer peer

	hasLargeUpload         bool              // the upload exceeds the socket buffers
	lastEventBeforeTimeout string            // the last event of a fault that only a timeout ends
	timeouts               policies.Timeouts // that timeout
	// hasVaryingError marks a fault that net/http reports as whichever of its reader and
	// writer fails first: a reset, a broken pipe or a closed connection.
	hasVaryingError bool
}

func serveText(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	w.Header().Set("Content-Length", strconv.Itoa(len(text)))
	_, _ = io.WriteString(w, text)
}

// servePrefixThen reads the request, sends the first n bytes of the response, and calls next.
func servePrefixThen(n int, next http.HandlerFunc) peer {
	return newHTTPPeer(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if n > 0 {
			w.Header().Set("Content-Length", strconv.Itoa(len(text)))
			_, _ = io.WriteString(w, text[:n])
			w.(http.Flusher).Flush()
		}
		next(w, r)
	})
}

func listFaultPairs() []faultPair {
	abortResponse := func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }
	blockUntilCanceled := func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }
	resetConnection := func(w http.ResponseWriter, _ *http.Request) { _ = resetOnClose(w).Close() }
	writeRemainder := func(s string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, s) }
	}
	respondUnavailable := func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Retry-After", "120")
		w.WriteHeader(http.StatusServiceUnavailable)
		_, _ = io.WriteString(w, "busy")
	}
	resetAfter := func(n int64) func(*testing.T, *net.TCPConn) {
		return func(_ *testing.T, c *net.TCPConn) {
			_, _ = io.CopyN(io.Discard, c, n)
			_ = c.SetLinger(0)
		}
	}
	neverRead := func(t *testing.T, _ *net.TCPConn) { <-t.Context().Done() }

	return []faultPair{
		{name: "none", rule: chaos.Pass(), socketPeer: newHTTPPeer(serveText)},
		{name: "refused", rule: chaos.Refuse(), socketPeer: newClosedPortPeer},
		{name: "dial timeout", rule: chaos.DialTimeout(shortTimeout), socketPeer: newPendingDialPeer(shortTimeout)},
		{name: "dial hangs", rule: chaos.DialTimeout(chaos.Forever), socketPeer: newPendingDialPeer(0), lastEventBeforeTimeout: "ConnectStart", timeouts: policies.Timeouts{Connect: shortTimeout}},
		{name: "no such host", rule: chaos.NoSuchHost(), socketPeer: newDNSPeer(nameError)},
		{name: "DNS failure", rule: chaos.DNSFailure(), socketPeer: newDNSPeer(serverFailure)},
		{name: "bad certificate", rule: chaos.BadCertificate(), socketPeer: newTLSPeer(serveText, false)},
		{name: "reset handshake", rule: chaos.ResetHandshake(), socketPeer: newTCPPeer("https", resetAfter(1))},
		{name: "slow connect", rule: chaos.SlowConnect(time.Millisecond), socketPeer: newHTTPPeer(serveText)},
		{name: "status", rule: chaos.Status(503, chaos.RetryAfter(2*time.Minute), chaos.Body("busy")), socketPeer: servePrefixThen(0, respondUnavailable)},
		{name: "hang", rule: chaos.Hang(), socketPeer: servePrefixThen(0, blockUntilCanceled), lastEventBeforeTimeout: "WroteRequest", timeouts: policies.Timeouts{Attempt: shortTimeout}},
		{name: "drop", rule: chaos.Drop(), socketPeer: servePrefixThen(0, abortResponse)},
		{name: "reset", rule: chaos.Reset(), socketPeer: servePrefixThen(0, resetConnection)},
		{name: "lost response", rule: chaos.LoseReply(), socketPeer: servePrefixThen(0, abortResponse)},
		{name: "latency", rule: chaos.Latency(time.Millisecond), socketPeer: newHTTPPeer(serveText)},
		{name: "unbounded latency", rule: chaos.Latency(chaos.Forever), socketPeer: servePrefixThen(0, blockUntilCanceled), lastEventBeforeTimeout: "WroteRequest", timeouts: policies.Timeouts{Attempt: shortTimeout}},
		{name: "duplicate", rule: chaos.Duplicate(), socketPeer: newHTTPPeer(serveText)},
		{name: "download cut", rule: chaos.Download.Cut(4), socketPeer: servePrefixThen(4, abortResponse)},
		{name: "download reset", rule: chaos.Download.Reset(4), socketPeer: servePrefixThen(4, resetConnection)},
		{name: "download stall", rule: chaos.Download.Stall(4, chaos.Forever), socketPeer: servePrefixThen(4, blockUntilCanceled), lastEventBeforeTimeout: "read " + text[:4], timeouts: policies.Timeouts{BodyIdle: shortTimeout}},
		{name: "download corrupt", rule: chaos.Download.Corrupt(4), socketPeer: servePrefixThen(4, writeRemainder("\xcb"+text[5:]))},
		{name: "download slow", rule: chaos.All(chaos.Download.Slice(1, 4, 0), chaos.Download.Throttle(1e4), chaos.Download.SlowClose(time.Millisecond)), socketPeer: servePrefixThen(4, writeRemainder(text[4:]))},
		{name: "upload cut", rule: chaos.Upload.Cut(1000), socketPeer: newTCPPeer("http", resetAfter(1000)), hasLargeUpload: true, hasVaryingError: true},
		{name: "upload stall", rule: chaos.Upload.Stall(1000, chaos.Forever), socketPeer: newTCPPeer("http", neverRead), hasLargeUpload: true, lastEventBeforeTimeout: "WroteHeaders", timeouts: policies.Timeouts{BodyIdle: shortTimeout}},
	}
}

// compareWithSocket requires equal observe results on the socket and under the
// injected fault, over a Handler and over a healthy socket.
func compareWithSocket[T any](t *testing.T, observe func(*testing.T, faultPair, http.RoundTripper, string) T) {
	for _, pair := range listFaultPairs() {
		t.Run(pair.name, func(t *testing.T) {
			t.Parallel()
			socket, url := pair.socketPeer(t)
			expected := observe(t, pair, socket, url)
			t.Logf("%+v", expected)
			assert.Equal(t, expected, observe(t, pair, chaos.New(chaos.Handler(http.HandlerFunc(serveText)), pair.rule), url), "over a Handler")

			base, healthyURL := newHTTPPeer(serveText)(t)
			if strings.HasPrefix(url, "http://127.") { // the other faults never reach the base
				url = healthyURL
			}
			assert.Equal(t, expected, observe(t, pair, chaos.New(base, pair.rule), url), "over a socket")
		})
	}
}

func (pair faultPair) newUploadBody() *countingBody {
	if pair.hasLargeUpload {
		return &countingBody{Reader: io.LimitReader(zeroReader{}, 256<<20)}
	}
	return &countingBody{Reader: strings.NewReader(text)}
}

func TestInjectedFaultsMatchSocketFaults(t *testing.T) {
	type observation struct {
		Hooks, SendError, ReadError    []string
		Status, RetryAfter, Type, Body string
		Length                         int64
	}
	compareWithSocket(t, func(t *testing.T, pair faultPair, rt http.RoundTripper, url string) (s observation) {
		ctx, cancel := context.WithCancelCause(t.Context())
		defer cancel(nil)
		trace := traceRecorder{onEvent: func(event string) {
			if event == pair.lastEventBeforeTimeout {
				time.AfterFunc(shortTimeout, func() { cancel(errCancelled) })
			}
		}}
		body := pair.newUploadBody()
		resp, err := rt.RoundTrip(newRequest(t, http.MethodPost, url, body).WithContext(trace.attachTo(ctx)))
		s.SendError = describeError(err)
		if pair.hasVaryingError {
			s.SendError = []string{strconv.FormatBool(findError[*net.OpError](err) != nil && !findError[*net.OpError](err).Timeout())}
		}
		if err == nil {
			defer resp.Body.Close()
			s.Status, s.Length = resp.Status, resp.ContentLength
			s.RetryAfter, s.Type = resp.Header.Get("Retry-After"), resp.Header.Get("Content-Type")
			for p := make([]byte, 64); err == nil; {
				var n int
				n, err = resp.Body.Read(p)
				s.Body += string(p[:n])
				trace.onEvent("read " + s.Body)
			}
			s.ReadError = describeError(err)
		}
		// The hooks of an abandoned dial or upload fire after RoundTrip has returned.
		s.Hooks = trace.listEvents("WroteRequest failed")
		if pair.lastEventBeforeTimeout != "" {
			s.Hooks = trace.listEvents("WroteRequest failed", "ConnectDone failed")
		}
		assert.Eventually(t, func() bool { return body.closes.Load() > 0 }, 10*time.Second, time.Millisecond, "the request body is closed")
		return s
	})
}

func TestHoldfastClassifiesInjectedAndSocketFaultsEqually(t *testing.T) {
	type classification struct {
		Class    policies.Class
		Unknown  bool
		Attempts int
		Matches  []error
	}
	compareWithSocket(t, func(t *testing.T, pair faultPair, base http.RoundTripper, url string) (v classification) {
		countingTransport := transportFunc(func(req *http.Request) (*http.Response, error) {
			v.Attempts++
			return base.RoundTrip(req)
		})
		stack, err := roundtripper.New(countingTransport, policies.Config{
			Timeouts: pair.timeouts,
			Retry:    policies.Retry{MaxAttempts: 2, BaseDelay: time.Millisecond},
		})
		require.NoError(t, err)
		var body io.Reader
		if pair.hasLargeUpload {
			body = pair.newUploadBody()
		}
		resp, _, err := fetchBody(stack, newRequest(t, http.MethodPost, url, body))
		if err != nil {
			resp = nil
		}
		v.Class, v.Unknown = policies.Classify(resp, err), roundtripper.OutcomeUnknown(resp, err)
		for _, target := range []error{
			policies.ErrNotSent, policies.ErrOutcomeUnknown, policies.ErrConnectTimeout, policies.ErrAttemptTimeout, bodydeadline.ErrIdle,
		} {
			if errors.Is(err, target) {
				v.Matches = append(v.Matches, target)
			}
		}
		return v
	})
}
