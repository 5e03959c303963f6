package httpsyntax

import (
	"net/http"
	"strings"
)

// GitHub names its quotas, and selects one by the first segment of the path.
const gitHubEnterprisePath = "/api/v3"

// GetQuotaResource returns the name of a quota that several routes share, or "".
func GetQuotaResource(header http.Header) string { return getValue(header, "X-Ratelimit-Resource") }

// GetQuotaSegment returns the segment of path that selects such a quota.
func GetQuotaSegment(path string) string {
	segment, _, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(path, gitHubEnterprisePath), "/"), "/")
	return segment
}

// IsQuotaStatusPath reports the path that describes the quotas, and uses none of them.
func IsQuotaStatusPath(path string) bool {
	return strings.TrimPrefix(path, gitHubEnterprisePath) == "/rate_limit"
}
