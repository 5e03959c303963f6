// Package tus is a client for the tus 1.0 resumable upload protocol and its
// creation extension. An upload survives disconnects, outages and restarts of
// the process, and never mixes bytes from two versions of its source.
package tus

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

var (
	// ErrSourceChanged means that the source differs from the content that the upload
	// was created for. Call [Upload] without Options.UploadURL to send the new content.
	ErrSourceChanged = errors.New("the source has changed")
	// ErrProtocol means that a response violates the protocol, as with an impossible Upload-Offset.
	ErrProtocol = errors.New("invalid response")
)

// Upload creates an upload at endpoint, or continues Options.UploadURL, and sends the
// first size bytes of source. It returns the upload's URL if there is one, even on
// error. That URL may grant access to the upload, so error text omits it.
//
// Upload first reads source once to compute checksums, and then sends only blocks
// that still match them. It waits for a ReadAt in progress, and starts none after it returns.
//
// A nil client is [http.DefaultClient]. One from roundtripper.Wrap keeps its timeouts, and
// any other gets those of [policies.Upload]; roundtripper.WithTimeouts on ctx overrides
// both. The client's own retries and fallback routes are not used. A rejected request
// gives a *roundtripper.StatusError.
func Upload(ctx context.Context, client *http.Client, endpoint string, source io.ReaderAt, size int64, opts Options) (uploadURL string, err error) {
	u := &upload{url: opts.UploadURL, isResumed: opts.UploadURL != ""}
	if err := u.prepare(ctx, client, endpoint, source, size, opts); err != nil {
		return u.url, fmt.Errorf("tus: %w", err)
	}
	if err = u.run(ctx); err == nil {
		return u.url, nil
	}
	if u.mayBeComplete { // policies.Error hides the ErrNotSent of a later request
		err = &policies.Error{Origin: u.client.origin.String(), Attempts: 1, Err: fmt.Errorf("the upload may be complete: %w", err)}
	}
	return u.url, fmt.Errorf("tus: stopped at offset %d of %d: %w", u.offset, size, err)
}

// upload is the state of one call of Upload.
type upload struct {
	opts     Options
	endpoint string
	client   *originClient
	source   *verifiedSource

	url           string
	isResumed     bool  // url is Options.UploadURL
	offset        int64 // the server's last Upload-Offset
	maxOffset     int64 // the highest valid Upload-Offset, given the bytes sent to url
	mayBeComplete bool  // the request that would complete the upload has an unknown outcome
	// mayCompleteLater outlasts a HEAD, since a proxy may still deliver that request. A successful PATCH makes its offset stale.
	mayCompleteLater bool

	failureCount       int   // failed PATCH requests since progressOffset
	progressOffset     int64 // the offset at which failureCount was last reset
	previousChunkStart int64
	recreationCount    int
}

// prepare validates the arguments of Upload, and computes the checksums of source.
func (u *upload) prepare(ctx context.Context, client *http.Client, endpoint string, source io.ReaderAt, size int64, opts Options) error {
	endpointURL, err := urlprefix.ParseURL(endpoint)
	switch {
	case err != nil:
		return fmt.Errorf("endpoint %w", err)
	case source == nil:
		return errors.New("source is nil")
	case size < 0:
		return fmt.Errorf("size is %d; it must not be negative", size)
	}
	if u.opts, err = opts.validate(); err != nil {
		return err
	}
	u.client = newOriginClient(client, endpointURL, opts)
	endpointURL.User = nil // a relative Location would inherit it
	u.endpoint = endpointURL.String()
	u.source, err = newVerifiedSource(ctx, source, size, opts.SourceVersion)
	return err
}
