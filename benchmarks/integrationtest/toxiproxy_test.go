package integrationtest_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	toxiproxy "github.com/Shopify/toxiproxy/v2"
	"github.com/rs/zerolog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/bodydeadline"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// startToxiproxy serves handler behind Toxiproxy, with one toxic on the responses, and returns its URL.
func startToxiproxy(t *testing.T, handler http.Handler, kind, attributes string) string {
	api := toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop())
	proxy := toxiproxy.NewProxy(api, "peer", "127.0.0.1:0", startServer(t, handler).Listener.Addr().String())
	require.NoError(t, proxy.Start())
	t.Cleanup(proxy.Stop)
	_, err := proxy.Toxics.AddToxicJson(strings.NewReader(fmt.Sprintf(`{"name": "toxic", "type": %q, "attributes": {%s}}`, kind, attributes)))
	require.NoError(t, err)
	return "http://" + proxy.Listen
}

// newFileHandler serves data with a strong validator and ranges.
func newFileHandler(data []byte) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Etag", `"v1"`)
		http.ServeContent(w, r, "", time.Unix(1e9, 0), bytes.NewReader(data))
	}
}

func TestToxiproxyDownloadIsComplete(t *testing.T) {
	t.Parallel()
	data := newRandomBytes(200_000)
	for kind, attributes := range map[string]string{
		"latency":    `"latency": 30, "jitter": 20`,
		"bandwidth":  `"rate": 200`, // 1s in total, which exceeds BodyIdle
		"slicer":     `"average_size": 2000, "size_variation": 1500, "delay": 100`,
		"slow_close": `"delay": 100`,
		"limit_data": `"bytes": 30000`,
	} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			url := startToxiproxy(t, newFileHandler(data), kind, attributes)
			client := newStackClient(t, nil, policies.Config{Timeouts: policies.Timeouts{BodyIdle: shortTimeout}})
			_, actual, err := sendAndReadBody(client, newRequest(t, http.MethodGet, url, nil))
			require.NoError(t, err)
			assert.True(t, bytes.Equal(data, actual))
		})
	}
}

func TestToxiproxyLostResponseBillsAnOrderAtMostOnce(t *testing.T) {
	t.Parallel()
	for name, toxic := range map[string]struct {
		kind, attributes string
		cause            error
	}{
		"silence":           {"timeout", `"timeout": 0`, policies.ErrAttemptTimeout},
		"close":             {"timeout", `"timeout": 100`, policies.ErrOutcomeUnknown},
		"reset":             {"reset_peer", `"timeout": 0`, policies.ErrOutcomeUnknown},
		"truncated headers": {"limit_data", `"bytes": 20`, policies.ErrOutcomeUnknown},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			billing := new(billingHandler)
			url := startToxiproxy(t, billing, toxic.kind, toxic.attributes)
			client := newStackClient(t, nil, policies.Config{Timeouts: policies.Timeouts{Attempt: shortTimeout}})

			_, _, err := sendAndReadBody(client, newRequest(t, http.MethodPost, url, strings.NewReader("order")))

			require.ErrorIs(t, err, toxic.cause)
			assert.True(t, roundtripper.OutcomeUnknown(nil, err))
			assert.Equal(t, 1, roundtripper.ReportOf(nil, err).Attempts)
			assert.LessOrEqual(t, billing.getBillCount("order"), 1)
		})
	}
}

func TestToxiproxyBodyThatCannotBeResumedIsAnError(t *testing.T) {
	t.Parallel()
	noValidator := newTextHandler(string(newRandomBytes(100_000)))
	for kind, toxic := range map[string]struct {
		attributes string
		expected   error
	}{
		"limit_data": {`"bytes": 30000`, io.ErrUnexpectedEOF},
		"bandwidth":  {`"rate": 5`, bodydeadline.ErrTooSlow},
	} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			url := startToxiproxy(t, noValidator, kind, toxic.attributes)
			client := newStackClient(t, nil, policies.Config{Timeouts: policies.Timeouts{BodyIdle: shortTimeout, MinRate: 10_000}})
			_, _, err := sendAndReadBody(client, newRequest(t, http.MethodGet, url, nil))
			assert.ErrorIs(t, err, toxic.expected)
		})
	}
}
