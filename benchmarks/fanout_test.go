package benchmarks

import (
	"crypto/tls"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-retryablehttp"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// BenchmarkFanOut times batches of 32 calls over HTTP/1.1 and TLS. Each client has its default settings, but trusts the server.
func BenchmarkFanOut(b *testing.B) {
	const batchSize = 32
	for _, name := range []string{"bare", "holdfast", "retryablehttp"} {
		b.Run("lib="+name, func(b *testing.B) {
			s := wiretest.TLS.StartServer(b, func(_ int, w http.ResponseWriter, _ *http.Request) {
				time.Sleep(time.Millisecond) // so that the calls of a batch overlap
				_, _ = w.Write(payload)
			})
			client := newDefaultClient(b, name, &tls.Config{RootCAs: s.Base.TLSClientConfig.RootCAs})
			defer client.CloseIdleConnections()
			for b.Loop() {
				var batch sync.WaitGroup
				for range batchSize {
					batch.Go(func() {
						if _, err := sendAndDrain(client.Do, newRequest(b.Context(), http.MethodGet, s.URL, nil), make([]byte, 1024)); err != nil {
							b.Error(err)
						}
					})
				}
				batch.Wait()
			}
			b.ReportMetric(float64(s.ConnectionCount())/float64(b.N), "conns/op")
		})
	}
}

func newDefaultClient(b *testing.B, name string, tlsConfig *tls.Config) *http.Client {
	if name == "retryablehttp" {
		client := retryablehttp.NewClient()
		client.Logger, client.HTTPClient.Transport.(*http.Transport).TLSClientConfig = nil, tlsConfig
		b.Cleanup(client.HTTPClient.CloseIdleConnections)
		return client.StandardClient()
	}
	original := http.DefaultTransport.(*http.Transport)
	transport := original.Clone()
	transport.TLSClientConfig, http.DefaultTransport = tlsConfig, transport
	b.Cleanup(func() { http.DefaultTransport = original })
	if name == "bare" {
		return http.DefaultClient
	}
	client, err := roundtripper.Wrap(http.DefaultClient, policies.Default())
	require.NoError(b, err)
	return client
}
