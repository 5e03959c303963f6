package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"net/url"
	"strings"

	"github.com/holdfast/holdfast/multipart"
)

// Keys come from the environment, since other users can read a command line.
const (
	keyVariable       = "TRANSCRIBE_API_KEY"
	backupKeyVariable = "TRANSCRIBE_BACKUP_API_KEY"
)

const (
	modeRetry    = "retry"
	modeFallback = "fallback"
	modePoll     = "poll"
	modeResend   = "resend"
)

// job holds the parsed flags. With no primary, it is the demo.
type job struct {
	mode, file      string
	fields          []multipart.Part
	primary, backup *provider
}

// parseFlags prints the usage to help for -h, and nothing otherwise.
func parseFlags(args []string, getenv func(string) string, helpOutput io.Writer) (job, error) {
	var j job
	flags := flag.NewFlagSet("transcribe", flag.ContinueOnError)
	flags.StringVar(&j.mode, "mode", modeRetry, "retry, fallback (fails over to a backup), poll (the server responds with 202) or resend (it has no idempotency key, but processes only complete uploads)")
	flags.StringVar(&j.file, "file", "", "the `path` of a recording (default: a generated one)")
	endpoint := flags.String("url", "", "a real `endpoint` instead of the demo server; its bearer token is $"+keyVariable)
	backup := flags.String("backup-url", "", "the backup `endpoint` for -url with -mode fallback; its bearer token is $"+backupKeyVariable)
	header := flags.String("idempotency-header", "", "the `header` on which -url deduplicates; without it, an upload that may have been billed is not sent again")
	flags.Func("field", "a form field as `name=value`, such as model=whisper-1; may be repeated", func(text string) error {
		name, value, ok := strings.Cut(text, "=")
		if !ok || name == "" {
			return errors.New("it must be name=value")
		}
		j.fields = append(j.fields, multipart.Field(name, value))
		return nil
	})
	flags.SetOutput(io.Discard)
	err := flags.Parse(args)
	if errors.Is(err, flag.ErrHelp) {
		flags.SetOutput(helpOutput)
		flags.Usage()
	}

	switch {
	case err != nil:
		return j, err
	case flags.NArg() > 0:
		return j, fmt.Errorf("unexpected argument %q; name a recording with -file", flags.Arg(0))
	case demoFaults[j.mode] == nil:
		return j, fmt.Errorf("-mode is %q; it must be retry, fallback, poll or resend", j.mode)
	case *endpoint == "" && (*backup != "" || *header != ""):
		return j, errors.New("-backup-url and -idempotency-header need -url")
	case *endpoint == "":
		return j, nil
	case j.file == "":
		return j, errors.New("-url needs -file")
	case (j.mode == modeFallback) != (*backup != ""):
		return j, errors.New("with -url, -mode fallback and -backup-url require each other")
	}
	if j.primary, err = parseProvider("-url", *endpoint, getenv(keyVariable), *header); err == nil && *backup != "" {
		j.backup, err = parseProvider("-backup-url", *backup, getenv(backupKeyVariable), "")
	}
	return j, err
}

func parseProvider(flagName, endpoint, apiKey, idempotencyHeader string) (*provider, error) {
	u, err := url.Parse(endpoint)
	switch {
	case err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https":
		return nil, fmt.Errorf("%s must be a URL such as https://api.example.com/v1/transcriptions", flagName)
	case u.User != nil:
		return nil, fmt.Errorf("%s must hold no credentials; they come from the environment", flagName)
	}
	// A key read from a file often ends in a line break.
	return &provider{u, strings.TrimSpace(apiKey), idempotencyHeader}, nil
}
