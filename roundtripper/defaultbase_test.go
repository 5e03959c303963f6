package roundtripper_test

import (
	"crypto/tls"
	"net/http"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/roundtripper"
)

// setDefaultTransport must not be called from a parallel test.
func setDefaultTransport(t *testing.T, rt http.RoundTripper) {
	original := http.DefaultTransport
	http.DefaultTransport = rt
	t.Cleanup(func() { http.DefaultTransport = original })
}

func cloneDefaultTransport(t *testing.T) *http.Transport {
	clone := http.DefaultTransport.(*http.Transport).Clone()
	setDefaultTransport(t, clone)
	t.Cleanup(clone.CloseIdleConnections)
	return clone
}

func TestDefaultBaseKeepsIdleConnectionsAndOwnTransportIsUnchanged(t *testing.T) {
	const batchSize = 32
	original := cloneDefaultTransport(t)
	for base, expected := range map[http.RoundTripper]int{nil: batchSize, original: 2*batchSize - http.DefaultMaxIdleConnsPerHost} {
		var arrived [2]sync.WaitGroup
		arrived[0].Add(batchSize)
		arrived[1].Add(batchSize)
		s := wiretest.HTTP1.StartServer(t, func(n int, _ http.ResponseWriter, _ *http.Request) {
			arrived[(n-1)/batchSize].Done()
			arrived[(n-1)/batchSize].Wait()
		})
		for range arrived {
			getConcurrently(t.Context(), newStack(t, base, newFastConfig()), s.URL, batchSize) // all clients share the pool
		}
		assert.Equal(t, expected, s.ConnectionCount())
		newStack(t, base, newFastConfig()).CloseIdleConnections()
	}
	assert.Zero(t, original.MaxIdleConnsPerHost)
}

func TestDefaultBaseFollowsLaterConfiguration(t *testing.T) {
	original, s := cloneDefaultTransport(t), wiretest.HTTP2.StartServer(t, func(int, http.ResponseWriter, *http.Request) {})
	rt := newStack(t, nil, newFastConfig())
	defer rt.CloseIdleConnections()
	require.ErrorAs(t, sendGET(t.Context(), rt, s.URL).err, new(*tls.CertificateVerificationError))

	original.TLSClientConfig.RootCAs = s.Base.TLSClientConfig.RootCAs
	r := sendGET(t.Context(), rt, s.URL)
	r.requireOK(t, "")
	assert.Equal(t, 2, r.resp.ProtoMajor)

	for _, name := range []string{"first", "second"} {
		proxy := wiretest.HTTP1.StartServer(t, func(_ int, w http.ResponseWriter, _ *http.Request) { wiretest.WriteAndFlush(w, name) })
		original.Proxy = http.ProxyURL(newRequest(t.Context(), http.MethodGet, proxy.URL, nil).URL)
		sendGET(t.Context(), rt, cleartextAPIURL).requireOK(t, name)
	}
}

func TestDefaultBaseFollowsAMock(t *testing.T) {
	rt := newStack(t, nil, newFastConfig())
	withProtocol := &http.Transport{}
	withProtocol.RegisterProtocol("http", newChaosTransport())
	for _, mock := range []http.RoundTripper{newChaosTransport(), withProtocol} {
		setDefaultTransport(t, mock)
		sendGET(t.Context(), rt, "http://127.0.0.1:0").requireOK(t, "ok")
	}
}

func TestStackCanBecomeTheDefaultTransport(t *testing.T) {
	for _, wrap := range []roundtripper.Layer{func(next http.RoundTripper) http.RoundTripper { return next }, thirdPartyLayer} {
		server := newChaosTransport(chaos.Status(http.StatusServiceUnavailable))
		setDefaultTransport(t, server)
		setDefaultTransport(t, wrap(newStack(t, nil, newFastConfig())))
		assert.Equal(t, http.StatusServiceUnavailable, sendGET(t.Context(), nil, apiURL).status)
		assert.Equal(t, 6, countRequests(server))
	}
}
