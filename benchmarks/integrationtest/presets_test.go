package integrationtest_test

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/internal/wiretest"
	"github.com/holdfast/holdfast/roundtripper"
)

// mockAPI bills each call that it processes, unless it has already processed its idempotency key.
type mockAPI struct {
	mu            sync.Mutex
	start         time.Time
	requestCounts map[string]int // by call ID
	billCounts    map[string]int // by call ID
	processedKeys map[string]bool
	windowUsage   map[time.Duration]int // by the start of a quota window
	bucketFullAt  time.Time
}

// mockExchange is one request to a mockAPI.
type mockExchange struct {
	http.ResponseWriter
	api         *mockAPI
	callID, key string
	attempt     int
}

type mockBehavior func(*mockExchange)

var callIDPattern = regexp.MustCompile(`call-\d+`)

func (api *mockAPI) newExchange(w http.ResponseWriter, r *http.Request) *mockExchange {
	body, _ := io.ReadAll(r.Body) // the in-memory network does not fail
	callID := string(callIDPattern.Find(body))
	w.Header().Set("Content-Type", "application/json")
	api.mu.Lock()
	defer api.mu.Unlock()
	api.requestCounts[callID]++
	return &mockExchange{w, api, callID, r.Header.Get("Idempotency-Key"), api.requestCounts[callID]}
}

func (x *mockExchange) billCall() {
	x.api.mu.Lock()
	defer x.api.mu.Unlock()
	if x.key == "" || !x.api.processedKeys[x.key] {
		x.api.billCounts[x.callID]++
	}
	x.api.processedKeys[x.key] = true
}

func (x *mockExchange) flushText(text string) {
	_, _ = io.WriteString(x, text)
	x.ResponseWriter.(http.Flusher).Flush()
}

func completeCall(x *mockExchange) {
	x.billCall()
	_, _ = io.WriteString(x, "{}")
}

func completeAfter90s(x *mockExchange) {
	time.Sleep(90 * time.Second)
	completeCall(x)
}

func streamWith90sSilence(event string) mockBehavior {
	return func(x *mockExchange) {
		x.billCall()
		x.Header().Set("Content-Type", "text/event-stream")
		x.flushText(event)
		time.Sleep(90 * time.Second)
		x.flushText(event)
	}
}

func truncateResponse(x *mockExchange) {
	x.billCall()
	x.flushText(`{"id": `)
	panic(http.ErrAbortHandler)
}

func respondWithError(status int, body string) mockBehavior {
	return func(x *mockExchange) {
		x.WriteHeader(status)
		_, _ = io.WriteString(x, body)
	}
}

func billBefore(failure mockBehavior) mockBehavior {
	return func(x *mockExchange) {
		x.billCall()
		failure(x)
	}
}

func failFirstAttempt(failure mockBehavior) mockBehavior {
	return func(x *mockExchange) {
		if x.attempt == 1 {
			failure(x)
		} else {
			completeCall(x)
		}
	}
}

func enforceSecondaryLimit(x *mockExchange) {
	if time.Since(x.api.start) >= time.Minute {
		completeCall(x)
		return
	}
	respondWithError(403, `{"documentation_url": "https://docs.github.com/rest/using-the-rest-api/rate-limits-for-the-rest-api#about-secondary-rate-limits"}`)(x)
}

// quotaState is a quota after one request. retryAfter is zero if the request was admitted.
type quotaState struct {
	limit, remaining int
	reset            time.Time
	retryAfter       time.Duration
}

type quotaAlgorithm func(*mockAPI) quotaState

func newFixedWindow(limit int, window time.Duration) quotaAlgorithm {
	return func(api *mockAPI) quotaState {
		windowStart := time.Since(api.start).Truncate(window)
		api.windowUsage[windowStart]++
		quota := quotaState{limit: limit, remaining: limit - api.windowUsage[windowStart], reset: api.start.Add(windowStart + window)}
		if quota.remaining < 0 {
			quota.remaining, quota.retryAfter = 0, time.Until(quota.reset)
		}
		return quota
	}
}

func newTokenBucket(limit int, refillTime time.Duration) quotaAlgorithm {
	interval := refillTime / time.Duration(limit)
	return func(api *mockAPI) quotaState {
		timeUntilFull := max(time.Until(api.bucketFullAt), 0) + interval
		if timeUntilFull > refillTime {
			return quotaState{limit: limit, reset: api.bucketFullAt, retryAfter: timeUntilFull - refillTime}
		}
		api.bucketFullAt = time.Now().Add(timeUntilFull)
		return quotaState{limit: limit, remaining: int((refillTime - timeUntilFull) / interval), reset: api.bucketFullAt}
	}
}

func enforceQuota(consume quotaAlgorithm, setHeaders func(http.Header, quotaState), reject mockBehavior) mockBehavior {
	return func(x *mockExchange) {
		x.api.mu.Lock()
		quota := consume(x.api)
		x.api.mu.Unlock()
		setHeaders(x.Header(), quota)
		if quota.retryAfter > 0 {
			reject(x)
			return
		}
		time.Sleep(100 * time.Millisecond)
		completeCall(x)
	}
}

func formatRoundedUp(wait, unit time.Duration) string {
	return strconv.FormatInt(int64((wait+unit-1)/unit), 10)
}

func setOpenAIQuota(header http.Header, quota quotaState) {
	header.Set("X-Ratelimit-Limit-Requests", strconv.Itoa(quota.limit))
	header.Set("X-Ratelimit-Remaining-Requests", strconv.Itoa(quota.remaining))
	header.Set("X-Ratelimit-Reset-Requests", time.Until(quota.reset).String())
	if quota.retryAfter > 0 {
		header.Set("Retry-After-Ms", formatRoundedUp(quota.retryAfter, time.Millisecond))
	}
}

func setAnthropicQuota(header http.Header, quota quotaState) {
	header.Set("Anthropic-Ratelimit-Requests-Limit", strconv.Itoa(quota.limit))
	header.Set("Anthropic-Ratelimit-Requests-Remaining", strconv.Itoa(quota.remaining))
	header.Set("Anthropic-Ratelimit-Requests-Reset", quota.reset.UTC().Format(time.RFC3339))
	if quota.retryAfter > 0 {
		header.Set("Retry-After", formatRoundedUp(quota.retryAfter, time.Second))
	}
}

func setGitHubQuota(header http.Header, quota quotaState) {
	header.Set("X-Ratelimit-Limit", strconv.Itoa(quota.limit))
	header.Set("X-Ratelimit-Remaining", strconv.Itoa(quota.remaining))
	header.Set("X-Ratelimit-Reset", strconv.FormatInt(quota.reset.Unix(), 10))
	header.Set("X-Ratelimit-Resource", "core")
}

func setNoQuota(http.Header, quotaState) {}

type presetScenario struct {
	name      string
	operation sdkOperation
	behavior  mockBehavior
	callCount int
	// These apply to the holdfast run.
	expectedCompleted, maxRequests int
}

type scenarioResult struct{ completedCount, requestCount, duplicateCount int }

// runScenario runs the calls on 50 workers, in simulated time.
func runScenario(t *testing.T, s presetScenario, usesHoldfast bool) (result scenarioResult) {
	synctest.Test(t, func(t *testing.T) {
		api := &mockAPI{
			start: time.Now(), requestCounts: map[string]int{}, billCounts: map[string]int{},
			processedKeys: map[string]bool{}, windowUsage: map[time.Duration]int{},
		}
		server := httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { s.behavior(api.newExchange(w, r)) }))
		server.TLS = wiretest.NewFastTLSConfig(t)
		client := server.Client()
		client.Transport.(*http.Transport).MaxIdleConnsPerHost = 50
		if usesHoldfast {
			var err error
			client, err = roundtripper.Wrap(client, s.operation.preset())
			require.NoError(t, err)
		}
		call := s.operation.newCall(t, client, usesHoldfast)
		var startedCount, completedCount atomic.Int64
		var workers sync.WaitGroup
		var logFirstError sync.Once
		for range 50 {
			workers.Go(func() {
				for index := startedCount.Add(1); index <= int64(s.callCount); index = startedCount.Add(1) {
					ctx, cancel := context.WithTimeout(t.Context(), 5*time.Minute)
					ctx, getReport := roundtripper.WithReport(ctx)
					callID := fmt.Sprint("call-", index)
					if err := call(ctx, callID); err == nil {
						completedCount.Add(1)
					} else {
						api.mu.Lock()
						assert.False(t, usesHoldfast && api.billCounts[callID] > 0 && !getReport().OutcomeUnknown, "%s was billed, but its report does not say that it may have been", callID)
						api.mu.Unlock()
						logFirstError.Do(func() { t.Logf("first error (usesHoldfast=%v): %v", usesHoldfast, err) })
					}
					cancel()
				}
			})
		}
		workers.Wait()
		synctest.Wait() // unused connections finish their handshakes before the server closes
		api.mu.Lock()
		defer api.mu.Unlock()
		require.NotContains(t, api.requestCounts, "", "a request had no call ID")
		result.completedCount = int(completedCount.Load())
		for callID, count := range api.requestCounts {
			result.requestCount += count
			result.duplicateCount += max(api.billCounts[callID]-1, 0)
		}
	})
	return result
}

var presetsFullSize = flag.Bool("presets.full", false, "make 1,000 calls in each quota scenario, and compare with the SDK's own retries")

func TestPresetsUnderRealSDKs(t *testing.T) {
	quotaCallCount := 300 // exceeds each quota
	if *presetsFullSize {
		quotaCallCount = 1000
	}
	var (
		rateLimit  = respondWithError(429, `{"error": {"type": "rate_limit_error", "code": "rate_limit"}}`)
		overloaded = respondWithError(529, `{"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}`)
		apiError   = respondWithError(500, `{"error": {"type": "api_error"}}`)
		proxyError = respondWithError(503, "upstream connection closed")
	)
	for _, s := range []presetScenario{
		{"90s completion", openAICompletion, completeAfter90s, 10, 10, 10},
		{"90s completion", anthropicMessage, completeAfter90s, 10, 10, 10},
		{"silent stream", openAIStream, streamWith90sSilence("data: {}\n\n"), 10, 10, 10},
		{"silent stream", anthropicStream, streamWith90sSilence("event: content_block_delta\ndata: {\"type\": \"content_block_delta\"}\n\n"), 10, 10, 10},
		{"exhausted credit", openAICompletion, respondWithError(429, `{"error": {"type": "insufficient_quota", "code": "insufficient_quota"}}`), 10, 0, 10},
		{"exhausted credit", anthropicMessage, respondWithError(429, `{"error": {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}}`), 10, 0, 10},
		{"overload", openAICompletion, failFirstAttempt(respondWithError(503, `{"error": {"code": "server_is_overloaded"}}`)), 10, 10, 20},
		{"overload", anthropicMessage, failFirstAttempt(overloaded), 10, 10, 20},
		{"529 on batch creation", anthropicBatch, failFirstAttempt(billBefore(overloaded)), 10, 0, 10},
		{"proxy 503 after billing", openAICompletion, failFirstAttempt(billBefore(proxyError)), 10, 0, 10},
		{"proxy 503 after billing", anthropicMessage, failFirstAttempt(billBefore(proxyError)), 10, 0, 10},
		{"proxy 503 after billing", stripeCharge, failFirstAttempt(billBefore(proxyError)), 10, 10, 20},
		{"secondary rate limit", gitHubIssue, enforceSecondaryLimit, 10, 10, 20},
		{"truncated response", stripeCharge, failFirstAttempt(truncateResponse), 10, 10, 20},
		{"key in use", stripeCharge, failFirstAttempt(respondWithError(409, `{"error": {"type": "idempotency_error", "code": "idempotency_key_in_use"}}`)), 10, 10, 20},
		{"token bucket", openAICompletion, enforceQuota(newTokenBucket(200, time.Minute), setOpenAIQuota, rateLimit), quotaCallCount, quotaCallCount, quotaCallCount * 21 / 20},
		{"fixed window", openAICompletion, enforceQuota(newFixedWindow(200, time.Minute), setOpenAIQuota, rateLimit), quotaCallCount, quotaCallCount, quotaCallCount * 21 / 20},
		{"token bucket", anthropicMessage, enforceQuota(newTokenBucket(200, time.Minute), setAnthropicQuota, rateLimit), quotaCallCount, quotaCallCount, quotaCallCount * 21 / 20},
		{"fixed window", anthropicMessage, enforceQuota(newFixedWindow(200, time.Minute), setAnthropicQuota, rateLimit), quotaCallCount, quotaCallCount, quotaCallCount * 21 / 20},
		{"fixed window", gitHubIssue, enforceQuota(newFixedWindow(200, time.Minute), setGitHubQuota, respondWithError(403, `{"message": "API rate limit exceeded"}`)), quotaCallCount, quotaCallCount, quotaCallCount * 21 / 20},
		{"fixed window", stripeCharge, enforceQuota(newFixedWindow(25, time.Second), setNoQuota, rateLimit), quotaCallCount, quotaCallCount, quotaCallCount * 3 / 2},
	} {
		t.Run(s.name+"/"+s.operation.name, func(t *testing.T) {
			actual := runScenario(t, s, true)
			if *presetsFullSize || s.callCount != quotaCallCount { // holdfast must complete every call of a quota scenario anyway
				baseline := runScenario(t, s, false)
				t.Logf("SDK retries: %+v; holdfast: %+v", baseline, actual)
				assert.GreaterOrEqual(t, actual.completedCount, baseline.completedCount-baseline.duplicateCount)
			}
			assert.Equal(t, s.expectedCompleted, actual.completedCount)
			assert.Zero(t, actual.duplicateCount)
			assert.LessOrEqual(t, actual.requestCount, s.maxRequests)
			assert.GreaterOrEqual(t, actual.requestCount, s.callCount)
		})
	}
	// The client cannot distinguish this 500 from one that follows billing.
	for _, operation := range []sdkOperation{openAICompletion, anthropicMessage} {
		t.Run("unbilled 500/"+operation.name, func(t *testing.T) {
			s := presetScenario{operation: operation, behavior: failFirstAttempt(apiError), callCount: 10}
			assert.Equal(t, scenarioResult{completedCount: 10, requestCount: 20}, runScenario(t, s, false))
			assert.Equal(t, scenarioResult{requestCount: 10}, runScenario(t, s, true))
		})
	}
}
