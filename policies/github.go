package policies

import (
	"encoding/json"
	"net/http"
	"strings"
	"time"

	"github.com/holdfast/holdfast/internal/bodyio"
)

// GitHub is for the GitHub REST API, at any base URL. A request of any method is resent
// after a primary or secondary rate limit. A call waits for the hourly quota to
// reset, unless its deadline is earlier.
func GitHub() Config {
	const maxQuotaWait = time.Hour + time.Minute // the reset time is rounded
	cfg := Default()
	cfg.Retry.MaxRetryAfter = maxQuotaWait
	cfg.HoldOff.MaxWait = maxQuotaWait
	cfg.HoldOff.MaxPause = time.Minute
	cfg.Retry.IsUnprocessed = isGitHubRateLimit
	cfg.Retry.Classify = classifyGitHub
	cfg.Retry.Hint = getGitHubWait
	return cfg
}

func classifyGitHub(resp *http.Response, err error) Class {
	if err == nil && isGitHubRateLimit(resp) {
		return Throttled
	}
	return Classify(resp, err)
}

// getGitHubWait returns the minute that GitHub requires when no header gives the wait.
func getGitHubWait(resp *http.Response, _ []byte) (time.Duration, bool) {
	return time.Minute, resp.Header.Get("Retry-After") == "" && !isGitHubQuotaExhausted(resp) && isGitHubRateLimit(resp)
}

func isGitHubQuotaExhausted(resp *http.Response) bool {
	return resp.Header.Get("X-Ratelimit-Remaining") == "0"
}

// isGitHubRateLimit distinguishes a rate limit from a 403 that denies permission.
func isGitHubRateLimit(resp *http.Response) bool {
	if resp.StatusCode != http.StatusForbidden {
		return resp.StatusCode == http.StatusTooManyRequests
	}
	if isGitHubQuotaExhausted(resp) {
		return true
	}
	var body struct {
		Message string
		URL     string `json:"documentation_url"`
	}
	_ = json.Unmarshal(bodyio.Peek(resp), &body) // outside this module, call roundtripper.PeekBody
	return strings.HasSuffix(body.URL, "secondary-rate-limits") || strings.HasSuffix(body.URL, "#abuse-rate-limits") ||
		strings.Contains(body.Message, "secondary rate limit")
}
