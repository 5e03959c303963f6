package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"time"
)

const (
	demoBytes        = 24 * mebibyte
	bytesPerResponse = 5 * mebibyte
)

// runDemo downloads from a loopback server, and compares the saved and the served bytes.
func runDemo(ctx context.Context, out io.Writer) error {
	content := make([]byte, demoBytes)
	rand.Read(content)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("ETag", `"v1"`)
		http.ServeContent(&truncatingWriter{w, bytesPerResponse}, r, "data.bin", time.Time{}, bytes.NewReader(content))
	}))
	defer server.Close()

	dir, err := os.MkdirTemp("", "download")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir) //nolint:errcheck // a leftover in the temporary directory is harmless
	path, progress := filepath.Join(dir, "data.bin"), &bar{out: out}
	if err := download(ctx, server.URL, path, progress); err != nil {
		return err
	}
	saved, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if !bytes.Equal(saved, content) {
		return errors.New("the saved file differs from the server's")
	}
	fmt.Fprintf(out, "after %d truncations, all %d bytes match the server's\n", progress.resumeCount, len(saved))
	return nil
}

// truncatingWriter delays each write, and closes the connection after remainingBytes.
type truncatingWriter struct {
	http.ResponseWriter
	remainingBytes int
}

func (w *truncatingWriter) Write(p []byte) (int, error) {
	if w.remainingBytes -= len(p); w.remainingBytes < 0 {
		panic(http.ErrAbortHandler)
	}
	time.Sleep(time.Millisecond)
	return w.ResponseWriter.Write(p)
}
