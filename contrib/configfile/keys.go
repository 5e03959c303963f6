package configfile

import (
	"reflect"
	"regexp"
	"strings"

	"github.com/holdfast/holdfast/policies"
)

// field is a field of policies.Config, at any depth. The format is derived from that
// type, so that the two cannot diverge.
type field struct {
	name     string // as in a policies.FieldError: "Retry.MaxAttempts"
	key      string // as in the file: "max_attempts"
	index    []int  // for FieldByIndex on the Config
	kind     reflect.Kind
	isCode   bool // only a program can set it
	children []*field
	byKey    map[string]*field // by normalized key
}

var schema = describeField(&field{}, reflect.TypeFor[policies.Config]())

func describeField(f *field, fieldType reflect.Type) *field {
	f.kind = fieldType.Kind()
	f.isCode = f.kind == reflect.Func || f.kind == reflect.Interface
	if f.kind != reflect.Struct {
		return f
	}
	f.byKey = map[string]*field{}
	for member := range fieldType.Fields() {
		if member.Name == "RequireCode" { // not a setting: Watch sets it
			continue
		}
		child := describeField(&field{
			name:  strings.TrimPrefix(f.name+"."+member.Name, "."),
			key:   toSnakeCase(member.Name),
			index: append(append([]int{}, f.index...), member.Index...),
		}, member.Type)
		f.children, f.byKey[normalizeKey(child.key)] = append(f.children, child), child
	}
	return f
}

// formatKeys lists the valid keys under f.
func (f *field) formatKeys() string {
	var keys []string
	if f == schema {
		keys = append(keys, presetKey)
	}
	for _, child := range f.children {
		if !child.isCode {
			keys = append(keys, child.key)
		}
	}
	return strings.Join(keys, ", ")
}

var separators = strings.NewReplacer("_", "", "-", "", " ", "")

// normalizeKey makes max_attempts, max-attempts, maxAttempts and MaxAttempts one key.
func normalizeKey(key string) string { return strings.ToLower(separators.Replace(key)) }

var (
	wordStart = regexp.MustCompile(`([a-z])([A-Z])`)
	goName    = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|\b[A-Z][a-z]\w*`)
)

func toSnakeCase(name string) string {
	return strings.ToLower(wordStart.ReplaceAllString(name, "${1}_${2}"))
}

// replaceGoNames rewrites the Go names in a message of policies, outside its quotes, as keys.
func replaceGoNames(message string) string {
	return goName.ReplaceAllStringFunc(message, func(match string) string {
		if match[0] == '"' {
			return match
		}
		return toSnakeCase(match)
	})
}
