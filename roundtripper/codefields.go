package roundtripper

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"

	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

// codeFields has the function and interface fields that a Config sets, by prefix and then by name.
// The zero Prefix is the top level. A Config decoded from data has only those of a preset.
type codeFields map[urlprefix.Prefix]map[string]reflect.Value

// findCodeFields requires a valid cfg.
func findCodeFields(cfg policies.Config) codeFields {
	fields := codeFields{{}: listCodeFields("", reflect.ValueOf(cfg))}
	for text, override := range cfg.Prefixes {
		prefix, _ := urlprefix.Parse(text)
		fields[prefix] = listCodeFields("", reflect.ValueOf(override))
	}
	return fields
}

func listCodeFields(parent string, section reflect.Value) map[string]reflect.Value {
	values := map[string]reflect.Value{}
	for field, value := range section.Fields() {
		switch kind := value.Kind(); {
		case kind == reflect.Struct:
			maps.Copy(values, listCodeFields(parent+field.Name+".", value))
		case (kind == reflect.Func || kind == reflect.Interface) && !value.IsNil():
			values[parent+field.Name] = value
		}
	}
	return values
}

var listPresetFields = sync.OnceValue(func() (fields []map[string]reflect.Value) {
	for _, preset := range []policies.Config{policies.OpenAI(), policies.Anthropic(), policies.GitHub(), policies.Stripe()} {
		fields = append(fields, listCodeFields("", reflect.ValueOf(preset)))
	}
	return fields
})

// isPresetFunction compares code pointers, so a preset must not use closures, which inlining duplicates.
func isPresetFunction(name string, value reflect.Value) bool {
	return slices.ContainsFunc(listPresetFields(), func(fields map[string]reflect.Value) bool {
		function, ok := fields[name]
		return ok && function.Pointer() == value.Pointer()
	})
}

// checkRetained returns an error that names the required fields that cfg leaves nil, or changes from the program's function to a preset's.
func (required codeFields) checkRetained(cfg policies.Config) error {
	var missing []string
	actual := findCodeFields(cfg)
	for prefix, values := range required {
		set, hasPrefix := actual[prefix]
		if !hasPrefix {
			set = actual[urlprefix.Prefix{}]
		}
		for name, value := range values {
			switch next, isSet := set[name]; {
			case isSet && (!isPresetFunction(name, next) || isPresetFunction(name, value)):
			case prefix == urlprefix.Prefix{}:
				missing = append(missing, name)
			default:
				missing = append(missing, fmt.Sprintf("Prefixes[%q].%s", prefix, name))
			}
		}
	}
	if len(missing) == 0 {
		return nil
	}
	slices.Sort(missing)
	return fmt.Errorf("holdfast: Update would remove %s, which the program set; set each again (for a file, with configfile.WithCode)", strings.Join(missing, ", "))
}
