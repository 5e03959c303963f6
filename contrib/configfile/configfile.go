// Package configfile reads a [policies.Config] from YAML or JSON, and applies it
// to a running client as the file changes.
//
//	preset: rpc
//	timeouts:
//	  attempt: 500ms
//	  total: off
//	prefixes:
//	  https://api.example.com/v1/reports:
//	    timeouts:
//	      attempt: 20s
//
// Keys are the Config's field names in snake case. Omitted keys take their values from the preset.
// A prefix starts from the file's top level, unless it names a preset of its own. [WithCode] sets
// the fields that are functions or interfaces.
//
// Case, hyphens and underscores in a key do not matter. A BOM, UTF-16 with a BOM, CRLF,
// comments (also in JSON), anchors and merges are accepted. A file may hold 1 MiB, and
// 200,000 settings once aliases and inherited headers are counted. Up to 20 errors are
// reported together.
package configfile

import (
	"fmt"
	"io"
	"log/slog"
	"os"

	"github.com/holdfast/holdfast/policies"
)

// maxSize is the size in bytes of the largest file that is read.
const maxSize = 1 << 20

// Load reads the file at path and returns a valid Config. Each error in the
// file's content is an [*Error]; several are joined by errors.Join.
func Load(path string, opts ...Option) (policies.Config, error) {
	data, err := readLimited(path)
	if err != nil {
		return policies.Config{}, err
	}
	return collectOptions(opts).load(path, data)
}

// Parse is [Load] for content that is in memory.
func Parse(data []byte, opts ...Option) (policies.Config, error) {
	return collectOptions(opts).load("", data)
}

// Option changes how a file is loaded or watched.
type Option func(*options)

// WithCode sets the fields that a file cannot hold: functions and RateLimit.Limiter. On each load,
// before validation, add is called for the top level, with an empty prefix, and then for each
// prefix as written in the file. No prefix inherits the changes that add made to the top level. An
// error fails the load. add sees the functions of a provider's preset, and may wrap or replace
// them.
func WithCode(add func(prefix string, cfg *policies.Config) error) Option {
	return func(o *options) {
		if add != nil {
			o.code = append(o.code, add)
		}
	}
}

// WithReport passes report the outcome of each change that a [Watcher] detects: nil
// if it was applied, and otherwise the error. It replaces the default, which
// logs a warning to slog's default logger for each rejected change.
func WithReport(report func(error)) Option {
	return func(o *options) {
		if report != nil {
			o.report = report
		}
	}
}

type options struct {
	code   []func(string, *policies.Config) error
	report func(error)
}

func collectOptions(opts []Option) options {
	o := options{report: logRejection}
	for _, opt := range opts {
		opt(&o)
	}
	return o
}

func logRejection(err error) {
	if err != nil {
		slog.Warn("holdfast: keeping the last valid configuration", "error", err)
	}
}

func (o options) load(file string, data []byte) (policies.Config, error) {
	doc, err := parseDocument(file, data)
	if err != nil {
		return policies.Config{}, err
	}
	return decode(doc, o.code)
}

// readLimited returns at most one byte more than maxSize, which is enough to reject the file.
func readLimited(path string) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("configfile: %w", err)
	}
	defer func() { _ = f.Close() }()
	data, err := io.ReadAll(io.LimitReader(f, maxSize+1))
	if err != nil {
		return nil, fmt.Errorf("configfile: %w", err)
	}
	return data, nil
}
