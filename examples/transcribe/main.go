// Transcribe uploads a recording through a failing server, and is billed once.
//
//	go run ./examples/transcribe                 # a 429, an interrupted upload, a lost response
//	go run ./examples/transcribe -mode fallback  # the primary shuts down and a backup is used
//	go run ./examples/transcribe -mode poll      # the server responds with 202, and the job is polled
//	go run ./examples/transcribe -mode resend    # interrupted uploads to a server with no idempotency key
//
// These run against servers on loopback, and fail unless the servers' billing logs
// show one bill, for the right bytes. -file and -url name a real recording and a
// real endpoint; see -h. The code to copy is in transcribe.go.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/signal"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	status := run(ctx, os.Args[1:], os.Getenv, os.Stdout, os.Stderr)
	stop()
	os.Exit(status)
}

// run returns the exit status.
func run(ctx context.Context, args []string, getenv func(string) string, stdout, stderr io.Writer) int {
	j, err := parseFlags(args, getenv, stdout)
	switch {
	case errors.Is(err, flag.ErrHelp):
		return 0
	case err != nil:
		fmt.Fprintf(stderr, "transcribe: %v (see -h)\n", err)
		return 2
	case j.primary == nil:
		err = runDemo(ctx, j, newConsole(stdout))
	default:
		err = j.send(ctx, newConsole(stderr), stdout) // so that the transcript can be piped
	}
	if err != nil {
		printError(stderr, err)
		return 1
	}
	return 0
}

// send uploads the recording, and copies the response to transcript.
func (j job) send(ctx context.Context, output *console, transcript io.Writer) error {
	client, err := newClient(j.primary, j.backup, j.mode == modeResend, output.onEvent)
	if err != nil {
		return err
	}
	defer client.CloseIdleConnections()
	upload, err := newUpload(ctx, j.primary, j.file, j.fields, output.onUploadProgress)
	if err != nil {
		return err
	}
	var resp *http.Response
	if j.mode == modePoll {
		resp, err = transcribeAndPoll(client, upload, output.onPollProgress)
	} else {
		resp, err = transcribe(client, upload)
	}
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode == http.StatusAccepted {
		output.printLine("the server accepted the job and has not finished it; -mode poll waits for such jobs")
	}
	if _, err := io.Copy(transcript, resp.Body); err != nil {
		return fmt.Errorf("the job was billed, but its response is incomplete: %w", err)
	}
	return nil
}

func printError(w io.Writer, err error) {
	if withURL := (*url.Error)(nil); errors.As(err, &withURL) {
		err = withURL.Err // the query may hold a secret
	}
	fmt.Fprintln(w, "transcribe:", err)
	if status := (*roundtripper.StatusError)(nil); errors.As(err, &status) && len(status.Body) > 0 {
		fmt.Fprintf(w, "The server responded: %q\n", status.Body)
	}
	if stopped := (*roundtripper.PollError)(nil); errors.As(err, &stopped) && stopped.Job.URL != "" {
		fmt.Fprintf(w, "The job was accepted, so do not upload it again. It is at %q\n", stopped.Job.URL)
	} else if errors.Is(err, policies.ErrOutcomeUnknown) {
		fmt.Fprintln(w, "The job may have been billed. Check with the provider before you upload it again.")
	}
}
