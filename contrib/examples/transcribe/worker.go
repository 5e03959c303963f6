package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"time"

	"github.com/holdfast/holdfast/contrib/outbox"
	"github.com/holdfast/holdfast/multipart"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

type worker struct{ dir, primary, backup string }

// run uploads file, if there is one, and then delivers every entry in the outbox.
func (w worker) run(ctx context.Context, file string) (err error) {
	// The base transports add the API keys, so the outbox never sees one.
	primary, backup := bearerTransport(os.Getenv("PRIMARY_API_KEY")), bearerTransport(os.Getenv("BACKUP_API_KEY"))
	cfg := policies.Upload()
	cfg.Retry.MaxAttempts = 1 // the outbox retries
	cfg.Retry.IdempotencyHeaders = map[string]string{w.primary: "Idempotency-Key"}
	deliveries, err := roundtripper.New(primary, cfg)
	if err != nil {
		return err
	}
	box, err := outbox.Open(w.dir, outbox.Config{
		Transport: deliveries,
		OrderKey:  func(*http.Request) string { return "" }, // recordings are independent, although they share a URL
		BaseDelay: 200 * time.Millisecond,
		Handle:    func(_ context.Context, _ outbox.Entry, resp *http.Response) error { return printTranscript(resp) },
		OnFailure: func(entry outbox.Entry, err error) { fmt.Printf("%s: %v\n", entry.State, err) },
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, box.Close()) }()

	if file != "" {
		client, err := roundtripper.Wrap(&http.Client{Transport: primary}, cfg,
			roundtripper.WithFallback(w.primary, roundtripper.Route{URL: w.backup, Transport: backup}, box.Route()))
		if err != nil {
			return err
		}
		if err = w.uploadFile(ctx, client, file); err != nil {
			return err
		}
	}
	return drainOutbox(ctx, box)
}

func (w worker) uploadFile(ctx context.Context, client *http.Client, file string) error {
	form, err := multipart.New(multipart.File("file", file))
	if err != nil {
		return err
	}
	req, err := form.NewRequest(ctx, http.MethodPost, w.primary)
	if err != nil {
		return err
	}
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if id, ok := outbox.Stored(resp); ok {
		fmt.Println("stored as", id)
		return nil
	}
	if err = roundtripper.CheckStatus(resp); err != nil {
		return err
	}
	return printTranscript(resp)
}

func printTranscript(resp *http.Response) error {
	_, err := io.Copy(os.Stdout, resp.Body)
	return err
}

// drainOutbox is for a program that exits. A service calls box.Run for its whole lifetime.
func drainOutbox(ctx context.Context, box *outbox.Outbox) error {
	runResult := make(chan error, 1)
	go func() { runResult <- box.Run(ctx) }()
	for {
		select {
		case err := <-runResult:
			return err
		case <-time.After(100 * time.Millisecond):
		}
		entryCount, blockedCount := 0, 0
		for entry, err := range box.List() {
			if err != nil {
				return err
			}
			if entryCount++; entry.State == outbox.Parked || entry.State == outbox.Dead {
				blockedCount++
			}
		}
		switch entryCount {
		case 0:
			return nil
		case blockedCount:
			return fmt.Errorf("recordings in the outbox that require an operator: %d", blockedCount)
		}
	}
}

// bearerTransport adds an API key.
type bearerTransport string

func (key bearerTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	out := req.Clone(req.Context())
	out.Header.Set("Authorization", "Bearer "+string(key))
	return http.DefaultTransport.RoundTrip(out)
}
