package configfile

import (
	"bytes"
	"regexp"
	"slices"

	"go.yaml.in/yaml/v3"
)

// Most prefixes of a YAML file are valid YAML, so parsing does not detect truncation.
// A file with an end marker is complete. For any other, the evidence is how it was
// written, and how it compares with the active version.

// writeState is the evidence about a file besides its content.
type writeState struct {
	isReplaced bool // by a rename or a symlink, and not written to since
	isOpen     bool // by a program that has written to it
	wasApplied bool // the same content was active earlier, so this is a rollback
}

// detectTruncation returns why doc may be truncated, or "".
func (doc *document) detectTruncation(activeDoc *document, state writeState) string {
	const hint = `; if it is complete, end it with the line "..."`
	switch {
	case doc.hasEndMarker() || doc.root.Style&yaml.FlowStyle != 0:
		return ""
	case state.isOpen:
		return "its writer has not closed it"
	case state.wasApplied:
		return ""
	case activeDoc.hasEndMarker():
		return `it lacks the last line "..." that the active version has` + hint
	case !state.isReplaced && !containsPath(doc.root, findLastEntryPath(activeDoc.root)):
		// After a rename, a deleted setting is far more likely than a truncation at a line boundary.
		return "it lacks the setting that came last in the active version" + hint + " or rename it into place"
	case doc.endsMidEntry() && !activeDoc.endsMidEntry():
		return "it stops within a line, or at a key with nothing under it" + hint
	}
	return ""
}

var endMarker = regexp.MustCompile(`[\r\n]\.\.\.(?:\s+(?:#[^\r\n]*)?)*$`)

func (doc *document) hasEndMarker() bool { return endMarker.Match(doc.text) }

func (doc *document) endsMidEntry() bool {
	path, text := findLastEntryPath(doc.root), bytes.TrimRight(doc.text, " \t")
	endsLine := bytes.HasSuffix(text, []byte("\n")) || bytes.HasSuffix(text, []byte("\r"))
	return !endsLine || len(path) > 0 && isNull(path[len(path)-1].value)
}

// findLastEntryPath returns the path to the setting that is written last.
func findLastEntryPath(n *yaml.Node) (path []entry) {
	for n.Kind == yaml.MappingNode && len(n.Content) > 0 {
		key, value := n.Content[len(n.Content)-2], n.Content[len(n.Content)-1]
		path, n = append(path, entry{key.Value, key.Line, value}), value
	}
	return path
}

// containsPath reports whether n has the setting at path, or has closed the section
// that held it in some other way, such as "retry: off".
func containsPath(n *yaml.Node, path []entry) bool {
	if len(path) == 0 {
		return true
	}
	if n.Kind != yaml.MappingNode || n.Style&yaml.FlowStyle != 0 {
		return !isNull(n)
	}
	for pair := range slices.Chunk(n.Content, 2) {
		if normalizeKey(pair[0].Value) == normalizeKey(path[0].key) {
			return containsPath(pair[1], path[1:])
		}
	}
	return false
}
