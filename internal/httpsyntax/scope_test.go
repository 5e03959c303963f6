package httpsyntax

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestHashRouteReplacesOnlyIDs(t *testing.T) {
	for _, tc := range []struct {
		first, second string
		isSameRoute   bool
	}{
		{"/users/1/orders", "/users/23456/orders", true},
		{"/users/1", "/users/0b9fd1a2-6c1e-4f0a-9d53-7a1c2e3f4b5d", true},
		{"/customers/cus_NffrFeUfNV2Hib", "/customers/cus_9s6XKzkNRiz8i3", true},
		{"/files/abcdefghijklmnopqrstuvwxyz", "/files/a123", true},
		{"/users/1/orders", "/users/1/invoices", false},
		{"/v1/users", "/v2/users", false},
		{"/v1beta1/models", "/v1beta2/models", false},
		{"/users", "/users/1", false},
		{"/ab/c", "/a/bc", false},
	} {
		assert.Equal(t, tc.isSameRoute, HashRoute("GET", tc.first) == HashRoute("GET", tc.second), "%s and %s", tc.first, tc.second)
	}
}

func TestHashCredentialUsesOnlyCredentialHeaders(t *testing.T) {
	assert.Zero(t, HashCredential(http.Header{"Accept": {"text/plain"}, "Authorization": {}}))
	for _, name := range []string{"Authorization", "X-Api-Key", "api-key", "x-goog-api-key", "OpenAI-Project", "Stripe-Account"} {
		hashValue := func(value string) uint64 {
			header := http.Header{"Cf-Access-Client-Id": {"shared"}}
			header.Set(name, value)
			return HashCredential(header)
		}
		assert.NotEqual(t, hashValue("first"), hashValue("second"), name)
	}
}

func TestHashCredentialUsesTheKeyIDOfASignature(t *testing.T) {
	for _, format := range []string{
		"AWS4-HMAC-SHA256 Credential=%s/20270108/us-east-1/s3/aws4_request, SignedHeaders=host, Signature=%s",
		"AWS %s:%s",
		"SharedKey %s:%s",
		`Signature keyId="%s",signature="%s"`,
		`OAuth oauth_consumer_key="app", oauth_token="%s", oauth_signature="%s"`,
		`Digest username="%s", response="%s"`,
		`Hawk id="%s", mac="%s"`,
	} {
		hashSignature := func(keyID, signature string) uint64 {
			return HashCredential(http.Header{"Authorization": {fmt.Sprintf(format, keyID, signature)}})
		}
		assert.Equal(t, hashSignature("first", "a"), hashSignature("first", "b"), format)
		assert.NotEqual(t, hashSignature("first", "a"), hashSignature("second", "a"), format)
	}
}

func TestHashCredentialUsesAWholeBearerToken(t *testing.T) {
	assert.NotEqual(t,
		HashCredential(http.Header{"Authorization": {"Bearer id=1,first"}}),
		HashCredential(http.Header{"Authorization": {"Bearer id=1,second"}}))
}
