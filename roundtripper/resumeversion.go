package roundtripper

import (
	"fmt"
	"net/http"
	"strings"
	"time"
)

// version identifies the bytes of a representation. It copies the headers, which the caller may change.
type version struct{ etag, modified, encoding, date string }

func getVersion(header http.Header) version {
	return version{getHeader(header, "Etag"), getHeader(header, "Last-Modified"), getHeader(header, "Content-Encoding"), getHeader(header, "Date")}
}

// getStrongValidator returns the value for If-Range, if there is one (RFC 9110, sections 13.1.5 and 8.8.2.2).
func (v *version) getStrongValidator() (string, bool) {
	modified, modifiedErr := http.ParseTime(v.modified)
	sent, sentErr := http.ParseTime(v.date)
	// Within the second of its date, a file can change and keep that date.
	isOldEnough := modifiedErr == nil && sentErr == nil && sent.Sub(modified) >= time.Second
	if v.etag == "" {
		return v.modified, isOldEnough
	}
	return v.etag, isOldEnough || !v.isTagDerivedFromDate()
}

// isTagDerivedFromDate reports nginx's ETag, which is only the date and the size.
func (v *version) isTagDerivedFromDate() bool {
	modified, err := http.ParseTime(v.modified)
	return err == nil && strings.HasPrefix(v.etag, fmt.Sprintf(`"%x-`, modified.Unix()))
}

// hasUniqueTag reports an ETag as long as a 128-bit hash in base64. A counter or a date can recur at another path.
func (v *version) hasUniqueTag() bool {
	const minLength = len(`""`) + 22
	return len(v.etag) >= minLength && !v.isTagDerivedFromDate()
}

// matchesPartial reports whether a 206 is of this version. After If-Range, it may omit Last-Modified and Content-Encoding
// (RFC 9110, section 15.3.7). Some servers give every encoding one ETag, so only the size shows which one was omitted.
func (v *version) matchesPartial(partial version, hasSameSize bool) bool {
	return v.etag == partial.etag &&
		(v.etag != "" || v.modified == partial.modified || partial.modified == "") &&
		(v.encoding == partial.encoding || partial.encoding == "" && hasSameSize)
}
