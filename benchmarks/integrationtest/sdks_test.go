package integrationtest_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"testing"

	"github.com/anthropics/anthropic-sdk-go/v2"
	anthropicoption "github.com/anthropics/anthropic-sdk-go/v2/option"
	"github.com/google/go-github/v93/github"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
	"github.com/stretchr/testify/require"
	"github.com/stripe/stripe-go/v87"

	"github.com/holdfast/holdfast/policies"
)

// mockURL has a path, as a gateway's does. The in-memory server receives requests for any host.
const (
	mockOrigin = "https://gateway.test" // stripe-go rejects a base URL with a path
	mockURL    = mockOrigin + "/provider"
)

// sdkCall makes one billable call, whose request body contains callID.
type sdkCall func(ctx context.Context, callID string) error

// sdkOperation is one method of a real SDK.
type sdkOperation struct {
	name   string
	preset func() policies.Config
	// newCall configures the SDK as docs/providers.md does, or else with its own retries.
	newCall func(t *testing.T, client *http.Client, usesHoldfast bool) sdkCall
}

var (
	openAICompletion = sdkOperation{"openai-go", policies.OpenAI, newOpenAICall(false)}
	openAIStream     = sdkOperation{"openai-go", policies.OpenAI, newOpenAICall(true)}
	anthropicMessage = sdkOperation{"anthropic-sdk-go", policies.Anthropic, newAnthropicCall(createMessage)}
	anthropicStream  = sdkOperation{"anthropic-sdk-go", policies.Anthropic, newAnthropicCall(streamMessage)}
	anthropicBatch   = sdkOperation{"anthropic-sdk-go", policies.Anthropic, newAnthropicCall(createBatch)}
	gitHubIssue      = sdkOperation{"go-github", policies.GitHub, newGitHubCall}
	stripeCharge     = sdkOperation{"stripe-go", policies.Stripe, newStripeCall}
)

func newOpenAICall(isStream bool) func(*testing.T, *http.Client, bool) sdkCall {
	return func(_ *testing.T, client *http.Client, usesHoldfast bool) sdkCall {
		opts := []option.RequestOption{option.WithHTTPClient(client), option.WithBaseURL(mockURL + "/v1"), option.WithAPIKey("test-key")}
		if usesHoldfast {
			opts = append(opts, option.WithMaxRetries(0))
		}
		sdk := openai.NewClient(opts...)
		return func(ctx context.Context, callID string) error {
			params := openai.ChatCompletionNewParams{Model: "small", Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage(callID)}}
			if isStream {
				return readTwoEvents(sdk.Chat.Completions.NewStreaming(ctx, params))
			}
			_, err := sdk.Chat.Completions.New(ctx, params)
			return err
		}
	}
}

func newAnthropicCall(send func(context.Context, *anthropic.Client, anthropic.MessageNewParams) error) func(*testing.T, *http.Client, bool) sdkCall {
	return func(_ *testing.T, client *http.Client, usesHoldfast bool) sdkCall {
		opts := []anthropicoption.RequestOption{anthropicoption.WithHTTPClient(client), anthropicoption.WithBaseURL(mockURL), anthropicoption.WithAPIKey("test-key")}
		if usesHoldfast {
			opts = append(opts, anthropicoption.WithMaxRetries(0))
		}
		sdk := anthropic.NewClient(opts...)
		return func(ctx context.Context, callID string) error {
			messages := []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock(callID))}
			return send(ctx, &sdk, anthropic.MessageNewParams{Model: "small", MaxTokens: 100, Messages: messages})
		}
	}
}

func createMessage(ctx context.Context, sdk *anthropic.Client, params anthropic.MessageNewParams) error {
	_, err := sdk.Messages.New(ctx, params)
	return err
}

func streamMessage(ctx context.Context, sdk *anthropic.Client, params anthropic.MessageNewParams) error {
	return readTwoEvents(sdk.Messages.NewStreaming(ctx, params))
}

func createBatch(ctx context.Context, sdk *anthropic.Client, params anthropic.MessageNewParams) error {
	_, err := sdk.Messages.Batches.New(ctx, anthropic.MessageBatchNewParams{Requests: []anthropic.MessageBatchNewParamsRequest{{
		CustomID: "first", Params: anthropic.MessageBatchNewParamsRequestParams{Model: params.Model, MaxTokens: params.MaxTokens, Messages: params.Messages},
	}}})
	return err
}

type eventStream interface {
	io.Closer
	Next() bool
	Err() error
}

func readTwoEvents(stream eventStream) error {
	defer stream.Close()
	eventCount := 0
	for stream.Next() {
		eventCount++
	}
	if eventCount != 2 {
		return errors.Join(io.ErrUnexpectedEOF, stream.Err())
	}
	return stream.Err()
}

func newGitHubCall(t *testing.T, client *http.Client, usesHoldfast bool) sdkCall {
	opts := []github.ClientOptionsFunc{github.WithHTTPClient(client), github.WithURLs(new(mockURL+"/"), nil), github.WithAuthToken("test-token")}
	if usesHoldfast {
		opts = append(opts, github.WithDisableRateLimitCheck())
	}
	sdk, err := github.NewClient(opts...)
	require.NoError(t, err)
	return func(ctx context.Context, callID string) error {
		if !usesHoldfast { // go-github's only retry is opt-in
			ctx = context.WithValue(ctx, github.SleepUntilPrimaryRateLimitResetWhenRateLimited, true)
		}
		_, _, err := sdk.Issues.Create(ctx, "owner", "repo", github.CreateIssueRequest{Title: callID})
		return err
	}
}

func newStripeCall(_ *testing.T, client *http.Client, usesHoldfast bool) sdkCall {
	backend := &stripe.BackendConfig{HTTPClient: client, URL: new(mockOrigin), LeveledLogger: &stripe.LeveledLogger{Level: stripe.LevelNull}}
	if usesHoldfast {
		backend.MaxNetworkRetries = new(int64(0))
	}
	sdk := stripe.NewClient("sk_test_key", stripe.WithBackends(stripe.NewBackendsWithConfig(backend)))
	return func(ctx context.Context, callID string) error {
		_, err := sdk.V1Charges.Create(ctx, &stripe.ChargeCreateParams{Amount: new(int64(100)), Currency: new("usd"), Description: &callID})
		return err
	}
}
