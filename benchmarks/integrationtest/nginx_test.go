package integrationtest_test

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/multipart"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func newProxyLocation(t *testing.T, handler http.Handler, directives string) string {
	return fmt.Sprintf("location / { %s proxy_pass %s; }", directives, startServer(t, handler).URL)
}

func getOriginStats(client *http.Client) roundtripper.OriginStats {
	return client.Transport.(*roundtripper.Transport).Stats()[0]
}

func TestNginxRateLimitIsHonoredAndEachOrderBilledOnce(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, protocol string) {
		billing := new(billingHandler)
		n := startNginx(t, protocol, "limit_req_zone $server_port zone=orders:1m rate=15r/s;",
			newProxyLocation(t, billing, "limit_req zone=orders burst=15 nodelay; limit_req_status 429; add_header Retry-After 1 always;"))
		client := newStackClient(t, n.newBase(), policies.Config{})

		var callers sync.WaitGroup
		for i := range 28 {
			callers.Go(func() {
				order := fmt.Sprint("order ", i)
				start := time.Now()
				resp, body, err := sendAndReadBody(client, newRequest(t, http.MethodPost, n.url, strings.NewReader(order)))
				if assert.NoError(t, err) {
					assert.Equal(t, protocol, resp.Proto)
					assert.Equal(t, order, string(body))
					assert.Equal(t, 1, billing.getBillCount(order))
					assert.GreaterOrEqual(t, time.Since(start), time.Duration(roundtripper.ReportOf(resp, nil).Attempts-1)*time.Second)
				}
			})
		}
		callers.Wait()
		assert.Positive(t, getOriginStats(client).Retries)
	})
}

func TestNginxBare503RetriesAGetButNotAPost(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, protocol string) {
		n := startNginx(t, protocol, "limit_req_zone $server_port zone=orders:1m rate=1r/m;", newProxyLocation(t, new(billingHandler), "limit_req zone=orders;"))
		client := newStackClient(t, n.newBase(), policies.Config{Retry: policies.Retry{BaseDelay: time.Millisecond}})
		_, _, err := sendAndReadBody(client, newRequest(t, http.MethodGet, n.url, nil))
		require.NoError(t, err)

		for method, attempts := range map[string]int{http.MethodGet: 6, http.MethodPost: 1} {
			resp, body, err := sendAndReadBody(client, newRequest(t, method, n.url, nil))
			require.NoError(t, err)
			assert.Equal(t, http.StatusServiceUnavailable, resp.StatusCode)
			assert.Contains(t, string(body), "</html>")
			assert.Equal(t, attempts, roundtripper.ReportOf(resp, nil).Attempts, method)
		}
	})
}

func TestNginx503AfterTheBackendCommittedIsNotRetried(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, protocol string) {
		backend := newScriptedHandler(abortResponse)
		n := startNginx(t, protocol, "", newProxyLocation(t, backend, "error_page 502 504 =503 @unavailable;")+
			"location @unavailable { add_header Retry-After 0 always; return 503; }")
		resp, _, err := sendAndReadBody(newStackClient(t, n.newBase(), policies.Config{}), newRequest(t, http.MethodPost, n.url, strings.NewReader("order")))
		require.NoError(t, err)
		assert.Equal(t, "503 0", fmt.Sprint(resp.StatusCode, " ", resp.Header.Get("Retry-After")))
		assert.True(t, roundtripper.OutcomeUnknown(resp, nil))
		assert.Equal(t, 1, backend.countRequests())
	})
}

// hashAudio responds with the SHA-256 of a form's file.
func hashAudio(w http.ResponseWriter, r *http.Request) {
	file, _, err := r.FormFile("audio")
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	defer file.Close()
	hash := sha256.New()
	_, _ = io.Copy(hash, file) // a short copy gives the wrong hash
	_, _ = w.Write(hash.Sum(nil))
}

func TestNginxUpload(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, protocol string) {
		audio, backend := newRandomBytes(3<<20), newScriptedHandler(respondWith429, hashAudio)
		n := startNginx(t, protocol, "", newProxyLocation(t, backend, "client_max_body_size 4m;")+"location /small { client_max_body_size 1k; }")
		require.NoError(t, os.WriteFile(n.getPath("audio.wav"), audio, 0o600))
		form, err := multipart.New(multipart.Field("model", "small"), multipart.File("audio", n.getPath("audio.wav")))
		require.NoError(t, err)
		client := newStackClient(t, n.newBase(), policies.Config{})

		t.Run("is resent completely after a 429", func(t *testing.T) {
			req, err := form.NewRequest(t.Context(), http.MethodPost, n.url)
			require.NoError(t, err)
			_, body, err := sendAndReadBody(client, req)
			require.NoError(t, err)
			expected := sha256.Sum256(audio)
			assert.Equal(t, expected[:], body)
			assert.Equal(t, 2, backend.countRequests())
		})
		t.Run("receives a 413 sent before the upload ends", func(t *testing.T) {
			req, err := form.NewRequest(t.Context(), http.MethodPost, n.url+"/small")
			require.NoError(t, err)
			resp, body, err := sendAndReadBody(client, req)
			require.NoError(t, err)
			assert.Equal(t, http.StatusRequestEntityTooLarge, resp.StatusCode)
			assert.Contains(t, string(body), "</html>")
			assert.False(t, roundtripper.OutcomeUnknown(resp, nil))
		})
	})
}

func TestNginxRestartUnderLoadLosesNoRepeatableCallAndBillsNothingTwice(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, protocol string) {
		billing := new(billingHandler)
		n := startNginx(t, protocol, "", newProxyLocation(t, billing, ""))
		// More attempts than the default, since a busy machine can be slow to start nginx.
		client := newStackClient(t, n.newBase(), policies.Config{Retry: policies.Retry{MaxAttempts: 10}})

		const callerCount, ordersPerCaller = 12, 30
		var done atomic.Int32
		var outcomes [callerCount][ordersPerCaller]error
		var group sync.WaitGroup
		defer group.Wait()
		loadStarted, restarted := make(chan struct{}), make(chan struct{})
		for caller := range callerCount {
			group.Go(func() {
				for i := range ordersPerCaller {
					if i == ordersPerCaller-1 {
						select {
						case <-restarted:
						case <-time.After(15 * time.Second):
						}
					}
					req := newRequest(t, http.MethodPost, n.url, strings.NewReader(fmt.Sprint(caller, "/", i)))
					if caller%2 == 0 {
						req.Header.Set("Idempotency-Key", fmt.Sprint(caller, "/", i))
					}
					_, _, outcomes[caller][i] = sendAndReadBody(client, req)
					if done.Add(1) == callerCount*ordersPerCaller/4 {
						close(loadStarted)
					}
				}
			})
		}
		<-loadStarted
		n.kill()
		n.start()
		close(restarted)
		group.Wait()

		for caller := range callerCount {
			for i, err := range outcomes[caller] {
				switch billCount := billing.getBillCount(fmt.Sprint(caller, "/", i)); {
				case err == nil:
					assert.Equal(t, 1, billCount)
				case policies.AsError(err) == nil: // the response was truncated after its headers
					assert.Equal(t, 1, billCount, err)
				default:
					assert.NotZero(t, caller%2, "a keyed order failed: %v", err)
					require.ErrorIs(t, err, policies.ErrOutcomeUnknown, "an order that was not sent is retried")
					assert.LessOrEqual(t, billCount, 1)
				}
			}
			assert.NoError(t, outcomes[caller][ordersPerCaller-1])
		}
	})
}
