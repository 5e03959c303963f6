// Package doctest type-checks the Go code in the Markdown files, and follows their links.
package doctest

import (
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	debug.SetGCPercent(400) // type checking allocates heavily
	goleak.VerifyTestMain(m)
}

const holdfast = "github.com/holdfast/holdfast/"

// implicitImports are the packages that a snippet may use without importing them.
var implicitImports = strings.Fields(`bytes context encoding/json errors expvar fmt io log log/slog net/http net/url os strings testing testing/synctest time
	` + holdfast + `bodydeadline ` + holdfast + `chaos ` + holdfast + `multipart ` + holdfast + `policies ` + holdfast + `roundtripper
	` + holdfast + `contrib/cache ` + holdfast + `contrib/configfile ` + holdfast + `contrib/otel
	` + holdfast + `contrib/outbox ` + holdfast + `contrib/redislimit ` + holdfast + `contrib/tus
	github.com/failsafe-go/failsafe-go/adaptivethrottler github.com/openai/openai-go/v3 github.com/openai/openai-go/v3/option
	github.com/anthropics/anthropic-sdk-go/v2 github.com/google/go-github/v93/github github.com/stripe/stripe-go/v87
	github.com/minio/minio-go/v7 github.com/redis/go-redis/v9 golang.org/x/oauth2
	go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp`)

// anthropicOptionPath is imported as anthropicoption, because openai-go's package has the same name. Its client depends on it.
const anthropicOptionPath = "github.com/anthropics/anthropic-sdk-go/v2/option"

func readPages(t *testing.T) map[string]string {
	top, _ := filepath.Glob("../../*.md")
	docs, _ := filepath.Glob("../../docs/*.md")
	texts := map[string]string{}
	for _, path := range append(top, docs...) {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		texts[path] = strings.ReplaceAll(string(text), "\r\n", "\n")
	}
	require.Contains(t, texts, "../../README.md")
	return texts
}

func TestCodeCompiles(t *testing.T) {
	importer := newSourceImporter(t, token.NewFileSet(), implicitImports)
	blocks, texts := regexp.MustCompile("(?sm)^```go\n(.*?)^```"), readPages(t)
	for _, path := range slices.Sorted(maps.Keys(texts)) {
		for _, match := range blocks.FindAllStringSubmatchIndex(texts[path], -1) {
			position := fmt.Sprintf("\n//line %s:%d\n", path, strings.Count(texts[path][:match[2]], "\n")+1)
			assert.NoError(t, checkSnippet(importer, position, texts[path][match[2]:match[3]]))
		}
	}

	for code, expected := range map[string]string{
		`_ = policies.Config{Retries: 1}`:            "unknown field Retries",
		`roundtripper.Wrap(client)`:                  "not enough arguments",
		`var _ http.RoundTripper = client`:           "missing method RoundTrip",
		`_ = option.WithMaxRetries("0")`:             "as int value",
		"package p\nimport _ \"example.com/absent\"": "could not import",
	} {
		assert.ErrorContains(t, checkSnippet(importer, "\n", code+"\n"), expected, "an invalid snippet must fail")
	}
}

// checkSnippet returns the syntax and type errors in code.
func checkSnippet(importer *sourceImporter, position, code string) error {
	file, err := parser.ParseFile(importer.fileSet, "", wrapSnippet(position, code), 0)
	if err != nil {
		return err
	}
	var errs []error
	config := types.Config{Importer: importer, Error: func(err error) {
		// Unused variables and imports are soft errors, which a snippet may have.
		if typeError, ok := errors.AsType[types.Error](err); !ok || !typeError.Soft {
			errs = append(errs, err)
		}
	}}
	_, _ = config.Check("snippet", importer.fileSet, []*ast.File{file}, nil) // Error receives every error
	return errors.Join(errs...)
}

// wrapSnippet completes a snippet, which is a file or the body of a function that returns an error.
func wrapSnippet(position, code string) string {
	if regexp.MustCompile(`(?m)^package \w+$`).MatchString(code) {
		return position + code
	}
	return "package snippet\nimport (\"" + strings.Join(implicitImports, `"; "`) + "\"; anthropicoption \"" + anthropicOptionPath + "\")\n" +
		"func _(ctx context.Context, client *http.Client, req *http.Request, t *testing.T) error {{" + position + code + "}\nreturn nil\n}"
}

func TestLinkTargetsExist(t *testing.T) {
	links := regexp.MustCompile(`\]\(([^)#:\s]+)(#[^)]*)?\)`)
	for path, text := range readPages(t) {
		for _, link := range links.FindAllStringSubmatch(regexp.MustCompile("(?sm)^```.*?^```").ReplaceAllString(text, ""), -1) {
			_, err := os.Stat(filepath.Join(filepath.Dir(path), link[1]))
			assert.NoError(t, err, path)
		}
	}
}
