package integrationtest_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"golang.org/x/oauth2"

	"github.com/holdfast/holdfast/policies"
)

// After keepalive_requests streams nginx sends GOAWAY, and processes no later
// stream. Plain net/http resends those until they succeed, so the stack must not fail them.
func TestNginxGoAwayFailsNoConcurrentPost(t *testing.T) {
	t.Parallel()
	// More orders would only add to the time spent in net/http's exponential backoff.
	const callerCount, ordersPerCaller = 40, 2
	for name, tc := range map[string]struct {
		perConnection                  int
		hasKey, isStreamed, usesOAuth2 bool
	}{
		"from memory":               {perConnection: 10},
		"from a stream":             {perConnection: 10, isStreamed: true},
		"with a key":                {perConnection: 10, hasKey: true},
		"through another transport": {perConnection: 10, usesOAuth2: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			billing := new(billingHandler)
			n := startNginx(t, http2, fmt.Sprintf("keepalive_requests %d;", tc.perConnection), newProxyLocation(t, billing, ""))
			var base http.RoundTripper = n.newBase()
			if tc.usesOAuth2 {
				base = &oauth2.Transport{Source: oauth2.StaticTokenSource(&oauth2.Token{AccessToken: "test-token"}), Base: base}
			}
			client := newStackClient(t, base, policies.Config{})

			var group sync.WaitGroup
			for caller := range callerCount {
				group.Go(func() {
					for i := range ordersPerCaller {
						order := fmt.Sprint(caller, "/", i)
						req := newRequest(t, http.MethodPost, n.url, strings.NewReader(order))
						if tc.hasKey {
							req.Header.Set("Idempotency-Key", order)
						}
						if tc.isStreamed {
							req.GetBody = func() (io.ReadCloser, error) { return newPipeBody(order), nil }
							req.Body = newPipeBody(order)
						}
						_, body, err := sendAndReadBody(client, req)
						assert.NoError(t, err)
						assert.Equal(t, order, string(body))
						assert.Equal(t, 1, billing.getBillCount(order))
					}
				})
			}
			group.Wait()
		})
	}
}

// newPipeBody is a body that cannot be read after Close, and that leaks a goroutine without it.
func newPipeBody(text string) io.ReadCloser {
	body, source := io.Pipe()
	go func() {
		_, err := io.WriteString(source, text)
		source.CloseWithError(err)
	}()
	return body
}
