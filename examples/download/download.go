package main

// This file is the part to copy.

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// download saves url to a new file at path. On failure it leaves no file.
func download(ctx context.Context, url, path string, progress *bar) (err error) {
	base := roundtripper.NewBase()
	base.DisableCompression = true // a body that net/http decompresses cannot be resumed
	defer base.CloseIdleConnections()
	client, err := roundtripper.Wrap(&http.Client{Transport: base}, policies.Default(), roundtripper.WithObserver(progress.onEvent))
	if err != nil {
		return err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o666)
	if err != nil {
		return err
	}
	defer func() {
		if err = errors.Join(err, file.Close()); err != nil {
			err = errors.Join(err, os.Remove(path))
		}
	}()

	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if err := roundtripper.CheckStatus(resp); err != nil {
		return err
	}
	progress.start(resp.ContentLength)
	defer progress.end()
	// An ordinary copy: the body itself resumes after a truncation.
	_, err = io.Copy(io.MultiWriter(file, progress), resp.Body)
	return err
}
