package configfile

import (
	"fmt"
	"slices"

	"go.yaml.in/yaml/v3"
)

const (
	// maxSettings bounds the work that aliases and inheritance can cause for a small file.
	maxSettings   = 200_000
	maxMergeDepth = 16
)

// entry is one key of a mapping, with any alias resolved.
type entry struct {
	key   string
	line  int
	value *yaml.Node
}

func resolveAlias(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

// listEntries returns the keys under e, whose field is name. Keys that are equal
// after normalize are one key. A key with nothing under it, as when its lines are commented
// out, has none.
func (d *decoder) listEntries(e entry, name string, normalize func(string) string) []entry {
	m := mapping{decoder: d, name: name, normalize: normalize, seen: map[string]bool{}}
	if !isNull(e.value) {
		m.addEntries(e.value, e.line, 0)
	}
	return m.entries
}

type mapping struct {
	*decoder
	name      string
	normalize func(string) string
	seen      map[string]bool
	entries   []entry
}

// addEntries collects the keys of n, and then those that n merges with "<<" and does not have itself.
func (m *mapping) addEntries(n *yaml.Node, line, depth int) {
	switch {
	case n.Kind != yaml.MappingNode:
		m.addError(line, m.name, "must hold keys with values, each as key: value")
		return
	case depth > maxMergeDepth:
		m.addError(line, m.name, fmt.Sprintf("has merges nested more than %d deep", maxMergeDepth))
		return
	case !m.countSettings(1+len(n.Content)/2, line):
		return
	}
	var merged []*yaml.Node
	firstLines := map[string]int{}
	for pair := range slices.Chunk(n.Content, 2) {
		e := entry{resolveAlias(pair[0]).Value, pair[0].Line, resolveAlias(pair[1])}
		id := m.normalize(e.key)
		switch {
		case pair[0].Tag == "!!merge" && e.value.Kind == yaml.SequenceNode:
			merged = append(merged, e.value.Content...)
		case pair[0].Tag == "!!merge":
			merged = append(merged, e.value)
		case firstLines[id] != 0:
			m.addError(e.line, m.name, fmt.Sprintf("repeats the key of line %d", firstLines[id]))
		case !m.seen[id]:
			m.seen[id], m.entries = true, append(m.entries, e)
			fallthrough
		default:
			firstLines[id] = e.line
		}
	}
	for _, other := range merged {
		if !m.countSettings(1, line) {
			return
		}
		m.addEntries(resolveAlias(other), other.Line, depth+1)
	}
}

func (d *decoder) countSettings(count, line int) bool {
	if d.settingCount <= maxSettings && d.settingCount+count > maxSettings {
		d.addError(line, "", fmt.Sprintf("has over %d settings, with those that aliases and prefixes repeat", maxSettings))
	}
	d.settingCount = min(d.settingCount+count, maxSettings+1)
	return d.settingCount <= maxSettings
}
