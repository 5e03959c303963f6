package configfile

import (
	"bytes"
	"errors"
	"io"
	"regexp"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// document is a file as a tree, before its keys are decoded.
type document struct {
	file string
	text []byte // in UTF-8
	root *yaml.Node
}

func parseDocument(file string, data []byte) (*document, error) {
	if len(data) > maxSize {
		return nil, &Error{File: file, Problem: "the file is larger than 1 MiB"}
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data)
	if err != nil {
		return nil, &Error{File: file, Problem: err.Error()}
	}
	doc := &document{file: file, text: normalizeToYAML(text)}
	for stream := yaml.NewDecoder(bytes.NewReader(doc.text)); ; {
		var secondDocument yaml.Node
		switch err := stream.Decode(&secondDocument); {
		case errors.Is(err, io.EOF) && doc.root == nil:
			return nil, &Error{File: file, Problem: `the file is empty; "preset: default" selects the defaults`}
		case errors.Is(err, io.EOF):
			return doc, nil
		case err != nil:
			return nil, doc.newSyntaxError(err)
		case isNull(secondDocument.Content[0]):
		case doc.root != nil:
			return nil, &Error{File: file, Line: secondDocument.Line, Problem: "a second document starts here; a file holds one"}
		default:
			doc.root = secondDocument.Content[0]
		}
	}
}

func isNull(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.Tag == "!!null" }

var (
	// Strings, YAML's comments and bare URLs are matched only to be skipped.
	jsonComment   = regexp.MustCompile(`"(?:[^"\\\r\n]|\\.)*"|'[^'\r\n]*'|#[^\r\n]*|://\S*|//[^\r\n]*|/\*(?s:.*?)\*/`)
	lineContent   = regexp.MustCompile(`[^\r\n]+`)
	blankLineTabs = regexp.MustCompile(`(?m)^ *\t[ \t]*(#|\r|$)`)
	jsonEscapes   = strings.NewReplacer(`\\`, `\\`, `\/`, "/", "\t", " ")
)

// normalizeToYAML removes syntax that editors and JSON allow and the parser does not. It preserves line numbers.
func normalizeToYAML(text []byte) []byte {
	if start := bytes.TrimSpace(text); len(start) == 0 || start[0] != '{' && start[0] != '/' {
		return blankLineTabs.ReplaceAll(text, []byte("$1"))
	}
	if bytes.Contains(text, []byte("//")) || bytes.Contains(text, []byte("/*")) {
		text = jsonComment.ReplaceAllFunc(text, func(match []byte) []byte {
			if match[0] != '/' {
				return match
			}
			return lineContent.ReplaceAll(match, []byte(" "))
		})
	}
	return []byte(jsonEscapes.Replace(string(text)))
}

var parserMessage = regexp.MustCompile(`^(?:yaml: )?(?:line (\d+): )?((?s).*)`)

// commonTypos are the causes that the parser's message does not name.
var commonTypos = []struct {
	pattern *regexp.Regexp
	problem string
}{
	{regexp.MustCompile(`(?m)^\.\.\.(?:\s+#.*$)*\s+[^\s#]`), `follows the line "...", which ends the file; move that line to the end`},
	{regexp.MustCompile(`(?m)^ *\t[ \t]*[^\s#]`), "is indented with a tab; YAML needs spaces"},
	{regexp.MustCompile(`(?m)^[^#\n]*\x{a0}`), "has a no-break space; replace it with an ASCII space"},
	{regexp.MustCompile(`(?m)^[^#\n]*[“”‘’]`), "has a curly quote; replace it with an ASCII quote"},
	{regexp.MustCompile("(?m)^```"), "is a Markdown code fence; remove it"},
	{regexp.MustCompile(`\x00`), "has a zero byte; save the file as UTF-8"},
}

func (doc *document) newSyntaxError(err error) error {
	for _, m := range commonTypos {
		if offsets := m.pattern.FindIndex(doc.text); offsets != nil {
			return &Error{File: doc.file, Line: 1 + bytes.Count(doc.text[:offsets[1]], []byte("\n")), Problem: m.problem}
		}
	}
	message := parserMessage.FindStringSubmatch(err.Error())
	line, _ := strconv.Atoi(message[1]) // zero when the parser names none
	return &Error{File: doc.file, Line: line, Problem: "not valid YAML or JSON: " + message[2]}
}
