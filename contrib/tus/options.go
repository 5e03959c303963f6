package tus

import (
	"cmp"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/holdfast/holdfast/internal/urlprefix"
)

// Options configures [Upload]. A zero field means its default.
type Options struct {
	// UploadURL is an upload to continue, from OnCreate or an earlier call.
	// If the server no longer has it, a new one is created. Some servers remove
	// a completed upload, so after policies.ErrOutcomeUnknown check for its result first.
	UploadURL string
	// OnCreate receives the URL of each new upload before any content is sent, so
	// that it can be stored for another process. An error ends the call.
	OnCreate func(uploadURL string) error
	// Progress receives the bytes that the server holds or the transport has read. sent
	// can decrease after a failure. Calls never overlap, and end before Upload returns.
	Progress func(sent, total int64)

	// Metadata is sent as Upload-Metadata, along with the source's fingerprint
	// under the key "holdfast-fingerprint".
	Metadata map[string]string
	// Header is added to requests to the endpoint's origin, and to no others.
	Header http.Header
	// OtherOrigins sends the requests that a Location or a redirect leads to on another
	// origin, and must add no credentials. The default is the client's transport if that is
	// an *http.Transport without a client certificate. With any other transport, or from
	// https to http, such a request is rejected.
	OtherOrigins http.RoundTripper

	// ChunkSize is the body size of each PATCH but the last, for servers and proxies that limit
	// it. By default one PATCH has all the content; after a failure, sizes double from 16 KiB.
	ChunkSize int64
	// SourceVersion, such as an ETag, identifies content that cannot change during the call.
	// It replaces the checksums, so the source is read only once and is not verified.
	SourceVersion string

	// MaxAttempts limits consecutive failures to create or query the upload, and failed PATCH
	// requests while the offset advances by less than 256 KiB, or a smaller ChunkSize. Default 10.
	MaxAttempts int
	// BaseDelay is the first backoff. It doubles up to 30s, with ±50% jitter. Default 250ms.
	BaseDelay time.Duration
}

// validate returns o with its defaults applied.
func (o Options) validate() (Options, error) {
	if o.ChunkSize < 0 || o.MaxAttempts < 0 || o.BaseDelay < 0 {
		return o, fmt.Errorf("Options.ChunkSize (%d), MaxAttempts (%d) and BaseDelay (%v) must not be negative", o.ChunkSize, o.MaxAttempts, o.BaseDelay)
	}
	if _, err := urlprefix.ParseURL(o.UploadURL); err != nil && o.UploadURL != "" {
		return o, fmt.Errorf("Options.UploadURL %w", err)
	}
	for key := range o.Metadata {
		if key == "" || key == fingerprintKey || strings.ContainsFunc(key, func(r rune) bool { return r <= ' ' || r > '~' || r == ',' }) {
			return o, fmt.Errorf("Options.Metadata key %q must be printable ASCII without spaces or commas, and not %q", key, fingerprintKey)
		}
	}
	o.MaxAttempts = cmp.Or(o.MaxAttempts, 10)
	o.BaseDelay = cmp.Or(o.BaseDelay, 250*time.Millisecond)
	if o.Progress == nil {
		o.Progress = func(int64, int64) {}
	}
	return o, nil
}
