// Transcribe keeps a recording through an outage of both providers and a restart,
// and has it transcribed once.
//
//	go run ./contrib/examples/transcribe
//
// It starts two providers on loopback and itself twice, and fails unless they
// bill exactly once, for the correct bytes. The code to copy is in worker.go.
package main

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
)

func main() {
	var w worker
	flag.StringVar(&w.dir, "dir", "", "the outbox directory; without it, the demo runs")
	flag.StringVar(&w.primary, "primary", "", "the URL of a provider that deduplicates on Idempotency-Key")
	flag.StringVar(&w.backup, "backup", "", "the URL of another provider")
	file := flag.String("file", "", "a recording to upload, in addition to those in the outbox")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	var err error
	if w.dir == "" {
		err = runDemo(ctx, os.Stdout)
	} else {
		err = w.run(ctx, *file)
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "transcribe:", err)
		os.Exit(1)
	}
}
