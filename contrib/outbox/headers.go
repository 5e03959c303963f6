package outbox

import (
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/holdfast/holdfast/internal/httpsyntax"
)

// Limits on the stored URL and headers of one request or response.
const (
	maxHeaderBytes  = 64 << 10
	maxHeaderValues = 1000
)

var errHeaderTooLarge = fmt.Errorf("its URL and stored headers exceed %d bytes or %d values", maxHeaderBytes, maxHeaderValues)

// All names are in canonical form.
var (
	// credentialHeaders are never stored.
	credentialHeaders = []string{"Authorization", "Proxy-Authorization", "Cookie", "Set-Cookie"}
	// apiKeyHeaders are stored only if Config.Headers lists them.
	apiKeyHeaders = []string{
		"Api-Key", "Cf-Access-Client-Id", "Cf-Access-Client-Secret", "Ocp-Apim-Subscription-Key",
		"X-Amz-Security-Token", "X-Api-Key", "X-Goog-Api-Key",
	}
	// accountHeaders select the account that a credential applies to. They are not secret.
	accountHeaders = []string{"Openai-Organization", "Openai-Project", "Stripe-Account", "Stripe-Context", "X-Goog-User-Project"}
	// standardHeaders are request headers that are known not to be secret.
	standardHeaders = []string{
		"Accept", "Accept-Charset", "Accept-Encoding", "Accept-Language", "Cache-Control", "Connection", "Expect", "Prefer", "Range", "User-Agent",
		"Content-Digest", "Content-Disposition", "Content-Encoding", "Content-Language", "Content-Length", "Content-Md5", "Content-Range", "Content-Type",
		"Etag", "If-Match", "If-Modified-Since", "If-None-Match", "If-Range", "If-Unmodified-Since", "Last-Modified",
		"Baggage", "Traceparent", "Tracestate", "X-Correlation-Id", "X-Request-Id",
		"Anthropic-Beta", "Anthropic-Version", "Openai-Beta", "Stripe-Version", "X-Github-Api-Version",
		"X-Stripe-Client-Telemetry", "X-Stripe-Client-User-Agent",
	}
)

// sdkMetadataPrefix starts the headers in which the OpenAI and Anthropic SDKs describe their runtime.
const sdkMetadataPrefix = "X-Stainless-"

func (c *Config) isSecretHeader(name string) bool {
	return slices.Contains(credentialHeaders, name) || slices.Contains(c.SecretHeaders, name) ||
		slices.Contains(apiKeyHeaders, name) && !slices.Contains(c.Headers, name)
}

func (c *Config) isAllowedHeader(name string) bool {
	return slices.Contains(c.Headers, name) || slices.Contains(standardHeaders, name) ||
		slices.Contains(accountHeaders, name) || strings.HasPrefix(name, sdkMetadataPrefix)
}

// copyWithoutSecrets returns header with canonical names and no credentials.
func (c *Config) copyWithoutSecrets(header http.Header) storedHeader {
	stored := storedHeader{}
	for _, name := range slices.Sorted(maps.Keys(header)) {
		if canonical := http.CanonicalHeaderKey(name); len(header[name]) > 0 && !c.isSecretHeader(canonical) {
			stored[canonical] = append(stored[canonical], header[name]...)
		}
	}
	return stored
}

// captureRequestHeader rejects an unlisted header: storing it could leak a
// credential, and dropping it could change the meaning of the request.
func (c *Config) captureRequestHeader(header http.Header, keyHeaders []string) (storedHeader, error) {
	stored := c.copyWithoutSecrets(header)
	var unlisted []string
	for _, name := range slices.Sorted(maps.Keys(stored)) {
		if !httpsyntax.IsToken(name) || slices.ContainsFunc(stored[name], hasControlCharacter) {
			return nil, fmt.Errorf("its header %q has an invalid name or value", name) // net/http would fail every delivery
		}
		if !c.isAllowedHeader(name) && !slices.Contains(keyHeaders, name) {
			unlisted = append(unlisted, name)
		}
	}
	if len(unlisted) > 0 {
		return nil, fmt.Errorf("it has headers that neither Config.Headers nor Config.SecretHeaders lists: %s", strings.Join(unlisted, ", "))
	}
	return stored, nil
}

func hasControlCharacter(value string) bool {
	return strings.ContainsFunc(value, func(r rune) bool { return r < ' ' && r != '\t' || r == 0x7f })
}

// captureResponseHeader keeps everything but credentials, since any header may carry the result.
func (c *Config) captureResponseHeader(header http.Header) (storedHeader, error) {
	stored := c.copyWithoutSecrets(header)
	if stored.exceedsLimits(0) {
		return nil, errHeaderTooLarge
	}
	for _, values := range stored {
		for i, value := range values {
			values[i] = c.redactEmbeddedURLs(value)
		}
	}
	return stored, nil
}

func (h storedHeader) exceedsLimits(urlSize int) bool {
	size, valueCount := urlSize, 0
	for name, values := range h {
		for _, value := range values {
			size, valueCount = size+len(name)+len(value), valueCount+1
		}
	}
	return size > maxHeaderBytes || valueCount > maxHeaderValues
}

func (h storedHeader) clone() http.Header {
	if h == nil {
		return http.Header{}
	}
	return http.Header(h).Clone()
}
