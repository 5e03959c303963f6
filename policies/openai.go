package policies

import (
	"encoding/json"
	"net/http"
	"slices"
	"strings"

	"github.com/holdfast/holdfast/internal/bodyio"
)

// OpenAI is for the OpenAI API, at any base URL. A 429 for exhausted credit is not
// retried. The API has no idempotency key, so a completion is resent only after
// a 429 or the API's own overload error.
func OpenAI() Config {
	cfg := Default()
	cfg.Retry.Classify = classifyOpenAI
	cfg.Retry.IsUnprocessed = isOpenAIOverloaded
	cfg.Retry.ResendIncompleteUploads = true
	cfg.Retry.IsIdempotent = isOpenAIIdempotent
	return cfg
}

// isOpenAIIdempotent accepts the endpoints that neither create nor bill anything.
func isOpenAIIdempotent(req *http.Request) bool {
	return strings.HasSuffix(req.URL.Path, "/responses/input_tokens") || strings.HasSuffix(req.URL.Path, "/moderations")
}

var openAIBillingCodes = []string{
	"insufficient_quota", "credit_balance_exhausted", "billing_not_active", "api_key_spend_limit_exceeded",
	"project_spend_limit_exceeded", "organization_spend_limit_exceeded", "organization_usage_limit_exceeded",
}

func classifyOpenAI(resp *http.Response, err error) Class {
	switch {
	case err != nil:
	case resp.StatusCode == http.StatusConflict: // openai-go retries it too
		return Throttled
	case resp.StatusCode == http.StatusTooManyRequests && hasOpenAIErrorCode(resp, openAIBillingCodes...):
		return Permanent
	}
	return Classify(resp, err)
}

// isOpenAIOverloaded requires the error code, which a proxy's 503 lacks, and an endpoint that only runs a model.
func isOpenAIOverloaded(resp *http.Response) bool {
	if resp.StatusCode != http.StatusServiceUnavailable || resp.Request == nil {
		return false
	}
	path := resp.Request.URL.Path
	return (strings.HasSuffix(path, "/completions") || strings.HasSuffix(path, "/responses") || strings.HasSuffix(path, "/embeddings")) &&
		hasOpenAIErrorCode(resp, "server_is_overloaded")
}

func hasOpenAIErrorCode(resp *http.Response, codes ...string) bool {
	var body struct{ Error struct{ Type, Code string } }
	_ = json.Unmarshal(bodyio.Peek(resp), &body) // outside this module, call roundtripper.PeekBody
	return slices.Contains(codes, body.Error.Code) || slices.Contains(codes, body.Error.Type)
}
