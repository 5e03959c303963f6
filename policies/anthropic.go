package policies

import (
	"encoding/json"
	"net/http"
	"strings"

	"github.com/holdfast/holdfast/internal/bodyio"
)

// Anthropic is for the Anthropic API, at any base URL. A 429 for a spend limit is
// not retried. The API has no idempotency key, so a message is resent only after a
// 429 or the API's own 529, and a request that creates a resource only after a 429.
func Anthropic() Config {
	cfg := Default()
	cfg.Retry.Classify = classifyAnthropic
	cfg.Retry.IsUnprocessed = isAnthropicOverloaded
	cfg.Retry.ResendIncompleteUploads = true
	cfg.Retry.IsIdempotent = isAnthropicIdempotent
	return cfg
}

func isAnthropicIdempotent(req *http.Request) bool {
	return strings.HasSuffix(req.URL.Path, "/v1/messages/count_tokens")
}

func classifyAnthropic(resp *http.Response, err error) Class {
	switch {
	case err != nil:
	case resp.StatusCode == http.StatusConflict: // anthropic-sdk-go retries it too
		return Throttled
	case resp.StatusCode == http.StatusTooManyRequests:
		if _, code := readAnthropicError(resp); strings.HasSuffix(code, "_spend_limit_reached") {
			return Permanent
		}
	}
	return Classify(resp, err)
}

// isAnthropicOverloaded accepts one path only: a batch may exist after a 529.
func isAnthropicOverloaded(resp *http.Response) bool {
	const statusOverloaded = 529
	if resp.StatusCode != statusOverloaded || resp.Request == nil || !strings.HasSuffix(resp.Request.URL.Path, "/v1/messages") {
		return false
	}
	errorType, _ := readAnthropicError(resp)
	return errorType == "overloaded_error"
}

func readAnthropicError(resp *http.Response) (errorType, code string) {
	var body struct {
		Error struct {
			Type    string
			Details struct {
				ErrorCode string `json:"error_code"`
			}
		}
	}
	_ = json.Unmarshal(bodyio.Peek(resp), &body) // outside this module, call roundtripper.PeekBody
	return body.Error.Type, body.Error.Details.ErrorCode
}
