package httpsyntax

import (
	"hash/maphash"
	"net/http"
	"strings"
)

var hashSeed = maphash.MakeSeed()

// HashString hashes a value that must not be retained, such as a secret.
func HashString(text string) uint64 { return maphash.String(hashSeed, text) }

// HashCredential identifies the account that header authenticates. It is zero if there is none.
func HashCredential(header http.Header) (hash uint64) {
	for name, values := range header {
		if len(values) == 0 {
			continue
		}
		if name == "Authorization" {
			hash += HashString(getKeyID(values[0]))
		} else if IdentifiesAccount(name) {
			hash += HashString(values[0])
		}
	}
	return hash
}

// IdentifiesAccount reports a header that HashCredential reads.
func IdentifiesAccount(canonicalName string) bool {
	switch canonicalName {
	case "Authorization", "X-Api-Key", "Api-Key", "X-Goog-Api-Key", "X-Goog-User-Project", "Ocp-Apim-Subscription-Key",
		"Openai-Organization", "Openai-Project", "Stripe-Account", "Stripe-Context", "Cf-Access-Client-Id", "X-Amz-Security-Token":
		return true
	}
	return false
}

// getKeyID returns the part of an Authorization value that stays the same when each request is signed.
func getKeyID(value string) string {
	if strings.HasPrefix(value, "Bearer ") || strings.HasPrefix(value, "Basic ") {
		return value
	}
	scheme, parameters, _ := strings.Cut(value, " ")
	switch scheme {
	case "AWS", "SharedKey", "SharedKeyLite":
		keyID, _, _ := strings.Cut(parameters, ":")
		return keyID
	}
	for _, name := range [...]string{"Credential=", "keyId=", "oauth_token=", "oauth_consumer_key=", "username=", "id="} {
		if _, rest, found := strings.Cut(parameters, name); found {
			return rest[:strings.IndexAny(rest+",", ",/&")]
		}
	}
	return value
}

// HashRoute hashes method, and path with its ID-like segments replaced.
func HashRoute(method, path string) uint64 {
	const prime = 1099511628211 // of FNV-1a
	var hash uint64
	if method != http.MethodGet { // which the empty method also means
		for i := range len(method) {
			hash = hash<<7 ^ uint64(method[i])
		}
	}
	for start := 0; start <= len(path); {
		hash = (hash ^ '/') * prime
		end, digitCount, withSegment := start, 0, hash
		for ; end < len(path) && path[end] != '/'; end++ {
			if withSegment = (withSegment ^ uint64(path[end])) * prime; path[end]-'0' <= 9 {
				digitCount++
			}
		}
		if !isID(end-start, digitCount) {
			hash = withSegment
		}
		start = end + 1
	}
	return hash
}

// isID is true of numbers, UUIDs and opaque tokens, and false of words and versions such as v1beta2.
func isID(length, digitCount int) bool {
	return digitCount == length || digitCount >= 3 || digitCount > 0 && length >= 12 || length >= 24
}
