package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"
)

var recording = bytes.Repeat([]byte("la "), 1<<20)

// provider bills each new key, and drops the connection instead of sending that response.
type provider struct {
	apiKey string

	mu          sync.Mutex
	isAvailable bool
	billedKeys  map[string]bool
}

func (p *provider) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	var audio []byte
	if file, _, err := req.FormFile("file"); err == nil {
		audio, _ = io.ReadAll(file)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch key := req.Header.Get("Idempotency-Key"); {
	case req.Header.Get("Authorization") != "Bearer "+p.apiKey:
		w.WriteHeader(http.StatusUnauthorized)
	case !p.isAvailable:
		w.Header().Set("Retry-After", "1")
		w.WriteHeader(http.StatusTooManyRequests)
	case key == "" || !bytes.Equal(audio, recording):
		w.WriteHeader(http.StatusBadRequest)
	case !p.billedKeys[key]:
		p.billedKeys[key] = true
		panic(http.ErrAbortHandler)
	default:
		fmt.Fprintln(w, "transcript: la la la")
	}
}

func (p *provider) setAvailable() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.isAvailable = true
}

func runDemo(ctx context.Context, out io.Writer) (err error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	executable, err := os.Executable()
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "transcribe")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	file := filepath.Join(dir, "meeting.wav")
	if err = os.WriteFile(file, recording, 0o600); err != nil {
		return err
	}
	primary, backup := &provider{apiKey: "one", billedKeys: map[string]bool{}}, &provider{apiKey: "two", billedKeys: map[string]bool{}}
	primaryServer, backupServer := httptest.NewServer(primary), httptest.NewServer(backup)
	defer primaryServer.Close()
	defer backupServer.Close()
	newWorkerCommand := func(file string) *exec.Cmd {
		cmd := exec.CommandContext(ctx, executable, "-dir", filepath.Join(dir, "outbox"), "-primary", primaryServer.URL, "-backup", backupServer.URL, "-file", file)
		cmd.Env, cmd.Stderr = append(os.Environ(), "PRIMARY_API_KEY="+primary.apiKey, "BACKUP_API_KEY="+backup.apiKey), os.Stderr
		return cmd
	}

	fmt.Fprintln(out, "== Both providers reject requests. A process uploads the recording.")
	if err = killOnceStored(newWorkerCommand(file), out); err != nil {
		return err
	}
	fmt.Fprintln(out, "== The process is killed and the recording is deleted.")
	if err = os.Remove(file); err != nil {
		return err
	}
	fmt.Fprintln(out, "== The providers recover, but will drop their first response. A new process starts.")
	primary.setAvailable()
	backup.setAvailable()
	second := newWorkerCommand("")
	second.Stdout = out
	if err = second.Run(); err != nil {
		return err
	}

	primaryServer.Close() // waits for the handlers, so billedKeys can be read
	backupServer.Close()
	fmt.Fprintf(out, "== Bills: %d from the primary, %d from the backup.\n", len(primary.billedKeys), len(backup.billedKeys))
	if len(primary.billedKeys)+len(backup.billedKeys) != 1 {
		return errors.New("the recording was not transcribed exactly once")
	}
	return nil
}

func killOnceStored(cmd *exec.Cmd, out io.Writer) error {
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err = cmd.Start(); err != nil {
		return err
	}
	line, _ := bufio.NewReader(stdout).ReadString('\n')
	fmt.Fprint(out, line)
	_, _ = cmd.Process.Kill(), cmd.Wait() // Wait can only report the kill
	if !strings.HasPrefix(line, "stored") {
		return errors.New("the recording was not stored")
	}
	return nil
}
