// Tus uploads a file to a tus server, with a progress bar. Kill it and run it
// again, and it continues from the offset that the server has.
//
//	tusd -host 127.0.0.1 &
//	go run ./contrib/examples/tus http://127.0.0.1:8080/files/ video.mp4
//
// It keeps the URL of an unfinished upload in video.mp4.tus.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"strings"

	"github.com/holdfast/holdfast/contrib/tus"
)

func main() {
	if len(os.Args) != 3 {
		fmt.Fprintln(os.Stderr, "usage: tus ENDPOINT FILE")
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := uploadFile(ctx, os.Args[1], os.Args[2])
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func uploadFile(ctx context.Context, endpoint, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close() //nolint:errcheck // the file is only read
	info, err := file.Stat()
	if err != nil {
		return err
	}
	statePath := path + ".tus"
	storedURL, err := os.ReadFile(statePath)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}

	uploadURL, err := tus.Upload(ctx, nil, endpoint, file, info.Size(), tus.Options{
		UploadURL: string(storedURL),
		OnCreate:  func(uploadURL string) error { return os.WriteFile(statePath, []byte(uploadURL), 0o600) },
		Progress:  newProgressBar(os.Stderr),
		Metadata:  map[string]string{"filename": filepath.Base(path)},
	})
	fmt.Fprintln(os.Stderr)
	if errors.Is(err, tus.ErrSourceChanged) {
		return fmt.Errorf("%w; delete %s to upload the new content", err, statePath)
	}
	if err != nil {
		return err
	}
	fmt.Println(uploadURL)
	return os.Remove(statePath)
}

// newProgressBar returns a function that redraws a bar when the percentage changes.
func newProgressBar(output io.Writer) func(sent, total int64) {
	lastPercent := -1
	return func(sent, total int64) {
		percent := 100
		if total > 0 {
			percent = int(100 * sent / total)
		}
		if percent != lastPercent {
			lastPercent = percent
			fmt.Fprintf(output, "\r[%-50s] %3d%% of %.1f MB", strings.Repeat("#", percent/2), percent, float64(total)/1e6)
		}
	}
}
