package main

// This file is the part to copy.

import (
	"context"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/multipart"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// newClient is called once, for all uploads. backup may be nil.
func newClient(primary, backup *provider, resendsIncomplete bool, observer policies.Observer) (*http.Client, error) {
	cfg := policies.Upload()
	cfg.Retry.BaseDelay = 250 * time.Millisecond
	// With a key, an upload that may have been billed is safe to send again. Without one, it is never resent.
	cfg.Retry.IdempotencyHeaders = getIdempotencyHeaders(primary, backup)
	// If the server processes only complete bodies, an upload that lacked its final byte was not billed.
	cfg.Retry.ResendIncompleteUploads = resendsIncomplete

	opts := []roundtripper.Option{roundtripper.WithObserver(observer)}
	if backup != nil {
		opts = append(opts, roundtripper.WithFallback(primary.getURLPrefix(), roundtripper.Route{
			URL:     backup.url.String(),
			Rewrite: func(out, _ *http.Request) error { backup.authorize(out); return nil },
		}))
	}
	return roundtripper.Wrap(&http.Client{Transport: roundtripper.NewBase()}, cfg, opts...)
}

// newUpload streams the file from disk, from the start in each attempt.
func newUpload(ctx context.Context, to *provider, path string, fields []multipart.Part, progress func(sent, total int64)) (*http.Request, error) {
	form, err := multipart.New(append(fields, multipart.File("file", path))...)
	if err != nil {
		return nil, err
	}
	req, err := form.WithProgress(progress).NewRequest(ctx, http.MethodPost, to.url.String())
	if err != nil {
		return nil, err
	}
	req.Header.Set("Expect", "100-continue") // lets a busy server reject it before the file is sent
	to.authorize(req)
	return req, nil
}

// transcribe is for a server that responds with the transcript.
func transcribe(client *http.Client, upload *http.Request) (*http.Response, error) {
	resp, err := client.Do(upload)
	if err != nil {
		return nil, err
	}
	return resp, roundtripper.CheckStatus(resp)
}

// transcribeAndPoll is for a server that responds with 202, with the job's URL in Location.
func transcribeAndPoll(client *http.Client, upload *http.Request, progress func(roundtripper.PollProgress)) (*http.Response, error) {
	return roundtripper.Poll(client, upload, roundtripper.PollOptions{Interval: 200 * time.Millisecond, Progress: progress})
}
