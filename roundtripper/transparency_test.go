package roundtripper_test

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/cookiejar"
	"net/http/httptrace"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/multipart"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// newLayers returns each standalone layer and the standard stack, with BodyIdle set to idleTimeout. Fallback applies to primary.
func newLayers(t *testing.T, primary string, idleTimeout time.Duration) map[string]roundtripper.Layer {
	timeouts := policies.Timeouts{BodyIdle: idleTimeout}
	return map[string]roundtripper.Layer{
		"stack": func(base http.RoundTripper) http.RoundTripper {
			return newStack(t, base, policies.Config{Timeouts: timeouts})
		},
		"TotalTimeout":   roundtripper.TotalTimeout(time.Minute),
		"Fallback":       roundtripper.Fallback(primary, roundtripper.Route{URL: primary}),
		"Resume":         roundtripper.Resume(policies.Resume{}),
		"Retry":          roundtripper.Retry(policies.Retry{}),
		"Breaker":        roundtripper.Breaker(policies.Breaker{}),
		"HoldOff":        roundtripper.HoldOff(policies.HoldOff{}),
		"RateLimit":      roundtripper.RateLimit(policies.RateLimit{PerSecond: 1e6}),
		"Bulkhead":       roundtripper.Bulkhead(policies.Bulkhead{}),
		"AttemptTimeout": roundtripper.AttemptTimeout(timeouts),
		"Failsafe":       roundtripper.Failsafe(),
		"ReadWhole":      roundtripper.ReadWhole(1 << 10),
		"Observe":        roundtripper.Observe(func(context.Context, policies.Event) {}),
		"RequestID":      roundtripper.RequestID(""),
	}
}

func TestRequestIsUnchangedAndTheSameResponseIsReturned(t *testing.T) {
	for name, layer := range newLayers(t, apiURL, 0) {
		sent := &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader("ok"))}
		rt := layer(transportFunc(func(req *http.Request) (*http.Response, error) {
			sent.Request = req
			return sent, req.Body.Close()
		}))
		body := newNonReplayableBody("x")
		req := newRequest(t.Context(), "POST", apiURL, body, "A", "b")
		before := req.Clone(req.Context())

		r := sendRequest(rt, req)
		r.requireOK(t, "ok")
		assert.Same(t, sent, r.resp, name)
		assert.Equal(t, before, req, name)
		assert.NoError(t, r.resp.Request.Context().Err(), name)
		assert.EqualValues(t, 1, body.closeCount.Load(), name)
	}
}

func TestRequestBodyIsClosedOnceOnEveryPath(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, rule := range []chaos.Rule{chaos.Refuse(), chaos.Status(503), chaos.Hang()} {
			for name, layer := range newLayers(t, apiURL, 0) {
				for _, timeout := range []time.Duration{0, time.Minute} {
					body := newNonReplayableBody("x")
					sendRequest(layer(newChaosTransport(rule)), newRequest(newTimeoutContext(t, timeout), "PUT", apiURL, body))
					synctest.Wait()
					assert.EqualValues(t, 1, body.closeCount.Load(), name)
				}
			}
		}
		for _, cfg := range []policies.Config{
			{Bulkhead: singlePermitBulkhead}, {RateLimit: policies.RateLimit{PerSecond: 0.001}}, {Breaker: policies.Breaker{Failures: 1, OpenFor: time.Hour, Key: policies.Overall}},
		} {
			rt := newStack(t, newChaosTransport(chaos.Status(501, chaos.Body("x"))), cfg)
			openResponse(t.Context(), t, rt, apiURL)
			body := newNonReplayableBody("x")
			assertNotSent(t, sendRequest(rt, newRequest(t.Context(), "PUT", apiURL, body)).err)
			assert.EqualValues(t, 1, body.closeCount.Load())
		}
	})
}

func TestTrailersRedirectsAndConnectionReuse(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) {
			switch wiretest.DrainBody(r); r.URL.Path {
			case "/moved":
				http.Redirect(w, r, "/", http.StatusTemporaryRedirect)
			case "/":
				wiretest.WriteAndFlush(w, r.Trailer.Get("Sum"))
				w.Header().Set(http.TrailerPrefix+"Undeclared", "late")
			}
		})
		// net/http discards a connection whose upload has not ended 50ms after the response, as on a busy machine.
		const maxDiscarded = 3
		for name, layer := range newLayers(t, s.URL, 0) {
			rt := layer(s.Base)
			trailer := http.Header{"Sum": nil}
			req := newRequest(t.Context(), "POST", s.URL, io.MultiReader(strings.NewReader("x"), readerFunc(func([]byte) (int, error) {
				trailer.Set("Sum", "42")
				return 0, io.EOF
			})))
			req.Trailer = trailer
			r := sendRequest(rt, req)
			r.requireOK(t, "42")
			assert.Equal(t, "late", r.resp.Trailer.Get("Undeclared"), name)

			r = sendRequest(rt, newUpload(t.Context(), "POST", s.URL+"/moved", 100_000))
			r.requireOK(t, "")
			assert.Equal(t, "/", r.resp.Request.URL.Path, name)
			sendGET(t.Context(), rt, s.URL+"/empty").requireOK(t, "")
		}
		assert.LessOrEqual(t, s.ConnectionCount(), 1+maxDiscarded)
	})
}

func TestCallersTraceStillFires(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(int, http.ResponseWriter, *http.Request) {})
		var dials, conns atomic.Int32
		ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{
			ConnectStart: func(string, string) { dials.Add(1) },
			GotConn:      func(httptrace.GotConnInfo) { conns.Add(1) },
		})
		rt := newStack(t, s.Base, newFastConfig())
		for range 5 {
			sendGET(ctx, rt, s.URL).requireOK(t, "")
		}
		assert.Equal(t, [2]int32{1, 5}, [2]int32{dials.Load(), conns.Load()})
	})
}

func TestSmallBodyIsWrittenWithItsHeaders(t *testing.T) {
	req := newRequest(t.Context(), "POST", apiURL, bytes.NewReader([]byte("x")))
	sendRequest(newStack(t, transportFunc(func(out *http.Request) (*http.Response, error) {
		assert.Equal(t, req.Body, out.Body, "net/http knows this type, and skips a flush for it")
		return &http.Response{StatusCode: http.StatusOK}, nil
	}), policies.Config{}), req).requireOK(t, "")
}

func TestTunnelIsWritableAndHasNoTimer(t *testing.T) {
	t.Parallel()
	s := wiretest.HTTP1.StartServer(t, func(_ int, w http.ResponseWriter, _ *http.Request) {
		conn, buffered, err := http.NewResponseController(w).Hijack()
		if assert.NoError(t, err) {
			_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
			all, _ := io.ReadAll(buffered)
			_, _ = conn.Write(all)
			_ = conn.Close()
		}
	})
	type tunnel interface {
		io.ReadWriteCloser
		CloseWrite() error
	}
	var tunnels []tunnel
	for name, layer := range newLayers(t, s.URL, 50*time.Millisecond) {
		resp, err := layer(s.Base).RoundTrip(newRequest(t.Context(), "GET", s.URL, nil, "Connection", "Upgrade", "Upgrade", "echo"))
		require.NoError(t, err)
		require.Implements(t, (*tunnel)(nil), resp.Body, name)
		tunnels = append(tunnels, resp.Body.(tunnel))
	}
	time.Sleep(500 * time.Millisecond)
	for _, conn := range tunnels {
		_, err := io.WriteString(conn, "ping\n")
		require.NoError(t, err)
		require.NoError(t, conn.CloseWrite())
		line, _ := bufio.NewReader(conn).ReadString('\n')
		assert.Equal(t, "ping\n", line)
		require.NoError(t, conn.Close())
	}
}

type idleCloser struct {
	http.RoundTripper
	closeCount int
}

func (c *idleCloser) CloseIdleConnections() { c.closeCount++ }

func TestCloseIdleConnectionsReachesEveryBase(t *testing.T) {
	for name, layer := range newLayers(t, apiURL, 0) {
		base := new(idleCloser)
		(&http.Client{Transport: roundtripper.Chain(base, thirdPartyLayer, layer, thirdPartyLayer)}).CloseIdleConnections()
		assert.Equal(t, 1, base.closeCount, name)
	}
	base, route := new(idleCloser), new(idleCloser)
	client, err := roundtripper.Wrap(&http.Client{Transport: base}, policies.Config{},
		roundtripper.WithCallLayers(thirdPartyLayer), roundtripper.WithFallback(apiURL, roundtripper.Route{URL: backupURL, Transport: route}))
	require.NoError(t, err)
	client.CloseIdleConnections()
	assert.Equal(t, [2]int{1, 1}, [2]int{base.closeCount, route.closeCount})
}

func TestMisbehavingTransportOrRequestIsAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for name, layer := range newLayers(t, apiURL, 0) {
			rt := layer(transportFunc(func(*http.Request) (*http.Response, error) { return nil, nil }))
			_, err := rt.RoundTrip(newRequest(t.Context(), "GET", apiURL, nil))
			require.ErrorContains(t, err, "no response", name)
			_, err = rt.RoundTrip(new(http.Request))
			require.ErrorContains(t, err, "no URL", name)
		}
	})
}

func TestSmallReadsReturnAvailableBytes(t *testing.T) {
	t.Parallel()
	line := strings.Repeat("x", 100)
	s := wiretest.HTTP1.StartServer(t, func(_ int, w http.ResponseWriter, _ *http.Request) {
		conn, _, err := http.NewResponseController(w).Hijack()
		if assert.NoError(t, err) {
			fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1000\r\n%s\n", line)
			_, _ = io.Copy(io.Discard, conn)
			_ = conn.Close()
		}
	})
	resp := openResponse(newTimeoutContext(t, 10*time.Second), t, newStack(t, s.Base, policies.Config{}), s.URL)
	defer resp.Body.Close()
	var actual string
	_, err := fmt.Fscanln(resp.Body, &actual)
	require.NoError(t, err)
	assert.Equal(t, line, actual)
}

func TestUnreadResponseToAnUploadKeepsTheConnection(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(_ int, w http.ResponseWriter, r *http.Request) {
			wiretest.DrainBody(r)
			fmt.Fprint(w, "accepted")
		})
		s.Base.MaxConnsPerHost = 1 // the next request waits while net/http drains the body
		rt := newStack(t, s.Base, policies.Config{})
		for range 10 {
			form, err := multipart.New(multipart.Field("model", "small"))
			require.NoError(t, err)
			req, err := form.NewRequest(t.Context(), "POST", s.URL)
			require.NoError(t, err)
			resp, err := rt.RoundTrip(req)
			require.NoError(t, err)
			resp.Body.Close()
		}
		assert.LessOrEqual(t, s.ConnectionCount(), 3, "net/http drains for only 50ms, which a busy machine can exceed")
	})
}

func TestResponseRequestHasTheCallersContextAndGetBody(t *testing.T) {
	wiretest.ForEachProtocol(t, func(t *testing.T, p wiretest.Protocol) {
		s := p.StartServer(t, func(_ int, w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "ok") })
		for _, base := range []http.RoundTripper{s.Base, s.Base, addToken("token")(s.Base), thirdPartyLayer(s.Base)} {
			ctx, cancel := context.WithCancel(t.Context())
			r := sendRequest(newStack(t, base, policies.Config{}), newUpload(ctx, "POST", s.URL, 10))
			r.requireOK(t, "ok")
			require.NoError(t, r.resp.Request.Context().Err())
			body, err := r.resp.Request.GetBody()
			require.NoError(t, err)
			size, err := io.Copy(io.Discard, body)
			require.NoError(t, err)
			assert.EqualValues(t, 10, size)
			cancel()
			assert.Error(t, r.resp.Request.Context().Err())
		}
	})
}

func TestRetrySendsTheCookiesOfTheRetriedResponse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var sent requestRecorder
		server := newChaosTransport(chaos.Sequence(
			chaos.Status(503, chaos.Header("Set-Cookie", "node=b")), chaos.Status(503, chaos.Header("Set-Cookie", "old=; Max-Age=0")),
		))
		jar, err := cookiejar.New(nil)
		require.NoError(t, err)
		client, err := roundtripper.Wrap(&http.Client{Transport: sent.wrap(server), Jar: jar}, policies.Config{})
		require.NoError(t, err)
		req := newRequest(t.Context(), "PUT", apiURL, strings.NewReader("x"), "Cookie", "own=1")
		jar.SetCookies(req.URL, []*http.Cookie{{Name: "node", Value: "a"}, {Name: "old", Value: "1"}})

		resp, err := client.Do(req)
		require.NoError(t, err)
		resp.Body.Close()
		assert.Equal(t, []string{"own=1; node=a; old=1", "own=1; old=1; node=b", "own=1; node=b"}, sent.getHeaderValues("Cookie"))
		assert.Equal(t, "[node=b]", fmt.Sprint(jar.Cookies(req.URL)))
	})
}
