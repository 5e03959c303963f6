package cache

import "net/http"

// Status is the source of a response.
type Status string

// The statuses.
const (
	// Miss is a response that the origin sent or validated for this call or a concurrent one.
	Miss Status = "miss"
	// Hit is a stored response within its lifetime.
	Hit Status = "hit"
	// Stale is a stored response that may be out of date. Its Age header gives its age.
	Stale Status = "stale"
)

// Members of the Cache-Status header (RFC 9211).
const (
	statusHit           = "holdfast; hit"
	statusStale         = "holdfast; hit; detail=stale"
	statusMiss          = "holdfast; fwd=miss"
	statusCollapsed     = "holdfast; fwd=miss; collapsed"
	statusNeedsIdentity = "holdfast; fwd=miss; detail=needs-identity"
	statusBypass        = "holdfast; fwd=bypass"
	statusOnlyIfCached  = "holdfast; detail=only-if-cached"
)

const statusHeader = "Cache-Status"

// StatusOf reads the cache's member of the Cache-Status header of resp. A response
// that was not served from memory, or a nil resp, is a Miss.
//
// The member is "holdfast; " and one of "hit", "hit; detail=stale", "fwd=miss", "fwd=miss; collapsed",
// "fwd=miss; detail=needs-identity", "fwd=bypass" and "detail=only-if-cached".
func StatusOf(resp *http.Response) Status {
	if resp == nil {
		return Miss
	}
	// Every response gets a member appended, so the last one is never the origin's.
	if members := resp.Header[statusHeader]; len(members) > 0 {
		switch members[len(members)-1] {
		case statusHit:
			return Hit
		case statusStale:
			return Stale
		}
	}
	return Miss
}

func addCacheStatus(resp *http.Response, member string) *http.Response {
	if resp.Header == nil {
		resp.Header = http.Header{}
	}
	resp.Header[statusHeader] = append(resp.Header[statusHeader], member)
	return resp
}
