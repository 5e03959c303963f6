package roundtripper_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/failsafe-go/failsafe-go/failsafehttp"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// printResponse prints the outcome of a call.
func printResponse(resp *http.Response, err error) {
	if err != nil {
		fmt.Println(errors.Unwrap(err))
		return
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil {
		fmt.Println(err)
		return
	}
	fmt.Println(resp.StatusCode, string(body))
}

func ExampleWrap() {
	// newChaosTransport simulates the network: two failures, and then "ok".
	existing := &http.Client{Transport: newChaosTransport(chaos.Status(503).First(2))}

	client, err := roundtripper.Wrap(existing, policies.Default())
	if err != nil {
		panic(err)
	}
	printResponse(client.Get("https://api.example.com/v1/models"))
	// Output: 200 ok
}

func ExampleChain() {
	client := &http.Client{Transport: roundtripper.Chain(newChaosTransport(chaos.Refuse().First(1)),
		roundtripper.TotalTimeout(time.Minute),
		roundtripper.Retry(policies.Retry{}),
		roundtripper.AttemptTimeout(policies.Timeouts{}),
	)}
	printResponse(client.Get("https://api.example.com"))
	// Output: 200 ok
}

func ExampleOutcomeUnknown() {
	client, _ := roundtripper.Wrap(&http.Client{Transport: newChaosTransport(chaos.LoseReply())}, policies.Default())

	resp, err := client.Post("https://api.example.com/charges", "text/plain", strings.NewReader("$5"))
	fmt.Println(roundtripper.OutcomeUnknown(resp, err))
	fmt.Println(roundtripper.ReportOf(resp, err).Declined)
	// Output:
	// true
	// the server may have processed the request, which has no idempotency key (Retry.IdempotencyHeaders)
}

func ExampleCheckStatus() {
	client := &http.Client{Transport: newChaosTransport(chaos.Status(402, chaos.Body("out of credit")))}
	resp, _ := client.Get("https://api.example.com")

	var status *roundtripper.StatusError
	if err := roundtripper.CheckStatus(resp); errors.As(err, &status) {
		fmt.Println(status.StatusCode, string(status.Body))
	}
	// Output: 402 out of credit
}

func ExampleRetry() {
	retry := roundtripper.Retry(policies.Retry{
		// This server deduplicates, so a POST gets a key and can be sent again.
		IdempotencyHeaders: map[string]string{"https://api.example.com": "Idempotency-Key"},
	})
	client := &http.Client{Transport: retry(newChaosTransport(chaos.LoseReply().First(1)))}
	printResponse(client.Post("https://api.example.com/charges", "text/plain", strings.NewReader("$5")))
	// Output: 200 ok
}

// This server sends 503 with its own header only before it starts the work.
func ExampleRetry_isUnprocessed() {
	retry := roundtripper.Retry(policies.Retry{BaseDelay: time.Millisecond, IsUnprocessed: func(resp *http.Response) bool {
		return resp.StatusCode == http.StatusServiceUnavailable && resp.Header.Get("X-Load-Shed") != ""
	}})
	client := &http.Client{Transport: retry(newChaosTransport(chaos.Status(503, chaos.Header("X-Load-Shed", "1")).First(1)))}
	resp, err := client.Post("https://api.example.com/orders", "text/plain", strings.NewReader("order"))
	if err != nil {
		panic(err)
	}
	defer resp.Body.Close()
	fmt.Println(resp.StatusCode, "after", roundtripper.ReportOf(resp, nil).Attempts, "attempts")
	// Output: 200 after 2 attempts
}

func ExampleRetry_reconcile() {
	lookups := &http.Client{Transport: newChaosTransport(chaos.Status(200, chaos.Body("job 7")))}
	retry := roundtripper.Retry(policies.Retry{
		Reconcile: func(ctx context.Context, sent *http.Request) (*http.Response, error) {
			url := "https://api.example.com/jobs/by-request/" + sent.Header.Get("X-Request-Id")
			req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
			if err != nil {
				return nil, err
			}
			resp, err := lookups.Do(req)
			if err != nil {
				return nil, err
			}
			if resp.StatusCode == http.StatusNotFound {
				resp.Body.Close()
				return nil, policies.ErrAbsent
			}
			return resp, roundtripper.CheckStatus(resp)
		},
	})
	client := &http.Client{Transport: roundtripper.Chain(newChaosTransport(chaos.LoseReply()), roundtripper.RequestID(""), retry)}
	printResponse(client.Post("https://api.example.com/jobs", "text/plain", strings.NewReader("work")))
	// Output: 200 job 7
}

func ExampleTotalTimeout() {
	client := &http.Client{Transport: roundtripper.TotalTimeout(200 * time.Millisecond)(newChaosTransport(chaos.Hang()))}
	_, err := client.Get("https://api.example.com")
	fmt.Println(errors.Is(err, policies.ErrTotalTimeout))
	// Output: true
}

func ExampleAttemptTimeout() {
	timeoutLayer := roundtripper.AttemptTimeout(policies.Timeouts{BodyIdle: 100 * time.Millisecond})
	client := &http.Client{Transport: timeoutLayer(newChaosTransport(chaos.Download.Stall(1, chaos.Forever)))}
	printResponse(client.Get("https://api.example.com"))
	// Output: holdfast: https://api.example.com: the body stalled (Timeouts.BodyIdle = 100ms); 1 attempt, outcome unknown
}

func ExampleBreaker() {
	breaker := roundtripper.Breaker(policies.Breaker{Failures: 1, OpenFor: time.Minute})
	client := &http.Client{Transport: breaker(newChaosTransport(chaos.Status(500, chaos.Body("oops"))))}
	printResponse(client.Get("https://api.example.com"))
	printResponse(client.Get("https://api.example.com"))
	// Output:
	// 500 oops
	// holdfast: https://api.example.com: breaker open for this origin (Breaker.Failures = 1); 0 attempts, not sent
}

func ExampleBulkhead() {
	client := &http.Client{Transport: roundtripper.Bulkhead(policies.Bulkhead{MaxConcurrent: 1, MaxQueue: policies.Off})(newChaosTransport())}
	unread, _ := client.Get("https://api.example.com")
	_, err := client.Get("https://api.example.com")
	fmt.Println(errors.Is(err, policies.ErrBulkheadFull))

	unread.Body.Close()
	printResponse(client.Get("https://api.example.com"))
	// Output:
	// true
	// 200 ok
}

func ExampleHoldOff() {
	holdOff := roundtripper.HoldOff(policies.HoldOff{MaxWait: time.Second})
	client := &http.Client{Transport: holdOff(newChaosTransport(chaos.Status(429, chaos.RetryAfter(time.Minute))))}
	for range 5 {
		resp, _ := client.Get("https://api.example.com")
		resp.Body.Close()
	}
	printResponse(client.Get("https://api.example.com"))
	// Output: holdfast: https://api.example.com: rate limited for this credential (HoldOff.MaxWait = 1s); 0 attempts, not sent
}

func ExampleRateLimit() {
	client := &http.Client{Transport: roundtripper.RateLimit(policies.RateLimit{PerSecond: 0.01, MaxWait: time.Second})(newChaosTransport())}
	printResponse(client.Get("https://api.example.com"))
	_, err := client.Get("https://api.example.com")
	fmt.Println(errors.Is(err, policies.ErrRateLimited))
	// Output:
	// 200 ok
	// true
}

func ExampleResume() {
	// etagFileHandler serves a file with an ETag. Every response is truncated after ten bytes.
	network := chaos.New(chaos.Handler(etagFileHandler), chaos.Download.Cut(10))
	client := &http.Client{Transport: roundtripper.Resume(policies.Resume{})(network)}
	printResponse(client.Get("https://files.example.com/alphabet"))
	// Output: 200 abcdefghijklmnopqrstuvwxyz
}

func ExampleReadWhole() {
	client, _ := roundtripper.Wrap(&http.Client{Transport: newChaosTransport(chaos.Download.Cut(1).First(1))}, policies.Default(),
		roundtripper.WithAttemptLayers(roundtripper.ReadWhole(1<<20)))
	printResponse(client.Get("https://api.example.com"))
	// Output: 200 ok
}

func ExampleFailsafe() {
	retry := failsafehttp.NewRetryPolicyBuilder().Build()
	client := &http.Client{Transport: roundtripper.Failsafe(retry)(newChaosTransport(chaos.Status(503).First(1)))}
	printResponse(client.Get("https://api.example.com"))
	// Output: 200 ok
}

func ExampleRequestID() {
	var sent requestRecorder
	client, _ := roundtripper.Wrap(&http.Client{Transport: sent.wrap(newChaosTransport(chaos.Status(503).First(1)))}, policies.Default(),
		roundtripper.WithCallLayers(roundtripper.RequestID("")))
	printResponse(client.Get("https://api.example.com"))

	ids := sent.getHeaderValues("X-Request-Id")
	fmt.Println(len(ids[0]), ids[0] == ids[1])
	// Output:
	// 200 ok
	// 36 true
}

func ExampleObserve() {
	observe := roundtripper.Observe(func(_ context.Context, event policies.Event) {
		if ended, ok := event.(policies.AttemptEnded); ok {
			fmt.Println("attempt", ended.Attempt, "returned", ended.Status)
		}
	})
	client := &http.Client{Transport: roundtripper.Chain(newChaosTransport(chaos.Status(502).First(1)), observe, roundtripper.Retry(policies.Retry{}))}
	printResponse(client.Get("https://api.example.com"))
	// Output:
	// attempt 1 returned 502
	// attempt 2 returned 200
	// 200 ok
}

func ExampleLogTo() {
	logger := slog.New(slog.NewTextHandler(os.Stdout, &slog.HandlerOptions{
		Level: slog.LevelWarn,
		ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
			if a.Key == slog.TimeKey {
				return slog.Attr{}
			}
			return a
		},
	}))
	client, _ := roundtripper.Wrap(&http.Client{Transport: newChaosTransport(chaos.NoSuchHost())}, policies.Default(),
		roundtripper.WithObserver(roundtripper.LogTo(logger)))
	_, _ = client.Get("https://api.example.com/?key=secret")
	// Output: level=WARN msg="holdfast: not retrying" method=GET origin=https://api.example.com attempt=1 reason="the failure would only repeat (Retry.Classify)"
}

func ExampleTransport_Stats() {
	transport, _ := roundtripper.New(newChaosTransport(chaos.Status(503).First(1)), policies.Default())
	resp, err := (&http.Client{Transport: transport}).Get("https://api.example.com")
	if err != nil {
		panic(err)
	}
	defer resp.Body.Close()

	for _, row := range transport.Stats() {
		fmt.Println(row.Origin, row.Breaker, "in flight:", row.InFlight, "retries:", row.Retries)
	}
	// Output: https://api.example.com closed in flight: 1 retries: 1
}
