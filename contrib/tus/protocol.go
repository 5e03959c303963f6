package tus

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

// fingerprintKey is the Upload-Metadata key that identifies an upload's content to another process.
const fingerprintKey = "holdfast-fingerprint"

// create sends the POST. It is safe to repeat, since an upload whose URL was lost
// never completes, unless its length is zero.
func (u *upload) create(ctx context.Context) error {
	pairs := []string{formatMetadataPair(fingerprintKey, u.source.fingerprint)}
	for _, key := range slices.Sorted(maps.Keys(u.opts.Metadata)) {
		pairs = append(pairs, formatMetadataPair(key, u.opts.Metadata[key]))
	}
	header := http.Header{"Upload-Length": {strconv.FormatInt(u.source.size, 10)}, "Upload-Metadata": {strings.Join(pairs, ",")}}
	resp, err := u.client.send(ctx, http.MethodPost, u.endpoint, header, nil)
	if err != nil {
		u.mayBeComplete = u.source.size == 0 && errors.Is(err, policies.ErrOutcomeUnknown)
		return err
	}
	location, err := resp.Location()
	if err == nil {
		_, err = urlprefix.ParseURL(location.String())
	}
	if err != nil {
		return fmt.Errorf("%w: status %d to POST has no valid Location", ErrProtocol, resp.StatusCode)
	}
	u.url, u.isResumed = location.String(), false
	u.offset, u.maxOffset, u.progressOffset, u.failureCount = 0, 0, 0, 0
	if u.opts.OnCreate != nil {
		if err := u.opts.OnCreate(u.url); err != nil {
			return fmt.Errorf("Options.OnCreate: %w", err)
		}
	}
	u.opts.Progress(0, u.source.size)
	return nil
}

func formatMetadataPair(key, value string) string {
	return strings.TrimSpace(key + " " + base64.StdEncoding.EncodeToString([]byte(value)))
}

// fetchOffset sends a HEAD, and checks that the upload is for this source.
func (u *upload) fetchOffset(ctx context.Context) error {
	resp, err := u.client.send(ctx, http.MethodHead, u.url, http.Header{"Cache-Control": {"no-cache"}}, nil)
	if err != nil {
		return err
	}
	if length := resp.Header.Get("Upload-Length"); length != "" || resp.Header.Get("Upload-Defer-Length") != "" {
		switch actual, err := strconv.ParseInt(length, 10, 64); {
		case err != nil:
			return fmt.Errorf("%w: Upload-Length is deferred or not an integer", ErrProtocol)
		case actual != u.source.size && u.isResumed:
			return fmt.Errorf("%w: Upload-Length is %d, and size is %d", ErrSourceChanged, actual, u.source.size)
		case actual != u.source.size:
			return fmt.Errorf("%w: Upload-Length is %d, and size is %d", ErrProtocol, actual, u.source.size)
		}
	}
	if u.isResumed {
		if err := u.verifyFingerprint(resp.Header); err != nil {
			return err
		}
	}
	return u.updateOffset(resp.Header, u.maxOffset)
}

// verifyFingerprint accepts the bytes that another process sent if they are of the same content.
func (u *upload) verifyFingerprint(header http.Header) error {
	for pair := range strings.SplitSeq(strings.Join(header.Values("Upload-Metadata"), ","), ",") {
		if pair = strings.TrimSpace(pair); pair == formatMetadataPair(fingerprintKey, u.source.fingerprint) {
			u.maxOffset = u.source.size
			return nil
		}
		if strings.HasPrefix(pair, fingerprintKey+" ") {
			return fmt.Errorf("%w: its fingerprint differs from that of Options.UploadURL", ErrSourceChanged)
		}
	}
	if u.maxOffset == 0 && header.Get("Upload-Offset") != "0" {
		return fmt.Errorf("%w: Upload-Metadata has no %s, so the content of Options.UploadURL cannot be verified", ErrProtocol, fingerprintKey)
	}
	return nil
}

// sendChunk sends a PATCH of at most chunkSize bytes.
func (u *upload) sendChunk(ctx context.Context, chunkSize int64) error {
	c := &chunk{source: u.source, progress: u.opts.Progress, start: u.offset, readOffset: u.offset}
	c.end = c.start + min(chunkSize, u.source.size-c.start)
	header := http.Header{"Content-Type": {"application/offset+octet-stream"}, "Upload-Offset": {strconv.FormatInt(c.start, 10)}}
	if u.previousChunkStart < c.start {
		ctx = callopts.With(ctx, func(o *callopts.Options) { o.FollowsProgress = true })
	}
	u.previousChunkStart = c.start
	resp, err := u.client.send(ctx, http.MethodPatch, u.url, header, c)
	c.stop()
	u.maxOffset = max(u.maxOffset, c.readOffset)
	status := getStatusCode(err)
	u.mayBeComplete = c.readOffset == u.source.size && (status/100 != 4 || status == http.StatusRequestTimeout)
	u.mayCompleteLater = err != nil && (u.mayCompleteLater || u.mayBeComplete)
	switch {
	case c.sourceErr != nil:
		return c.sourceErr
	case status == http.StatusRequestEntityTooLarge:
		return fmt.Errorf("a body of %d bytes is too large; set a smaller Options.ChunkSize: %w", c.end-c.start, err)
	case err != nil:
		return err
	}
	if err := u.updateOffset(resp.Header, c.readOffset); err != nil {
		return err
	}
	if u.offset < c.end {
		return &transientError{error: fmt.Errorf("PATCH from offset %d to %d returned Upload-Offset %d", c.start, c.end, u.offset)}
	}
	return nil
}

// updateOffset adopts Upload-Offset, even if it has decreased: a server can lose data in a crash.
func (u *upload) updateOffset(header http.Header, maxOffset int64) error {
	offset, err := strconv.ParseInt(header.Get("Upload-Offset"), 10, 64)
	if err != nil {
		return fmt.Errorf("%w: Upload-Offset is missing or not an integer", ErrProtocol)
	}
	if offset < 0 || offset > maxOffset {
		return fmt.Errorf("%w: Upload-Offset is %d, and at most %d bytes were sent", ErrProtocol, offset, maxOffset)
	}
	u.offset, u.mayBeComplete = offset, false
	u.opts.Progress(offset, u.source.size)
	return nil
}
