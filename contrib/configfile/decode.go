package configfile

import (
	"maps"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/holdfast/holdfast/policies"
)

const (
	presetKey = "preset"
	schemaKey = "$schema" // editors add it to JSON
)

var presets = map[string]func() policies.Config{
	"default": policies.Default, "rpc": policies.RPC, "upload": policies.Upload,
	"openai": policies.OpenAI, "anthropic": policies.Anthropic, "github": policies.GitHub, "stripe": policies.Stripe,
}

// decoder converts a document to a Config, and records the line of each setting.
type decoder struct {
	file             string
	prefix           string // current prefix
	lines            map[keyPath]int
	inheritsByPrefix map[string]bool
	topHeaders       map[string]string // the top level's Retry.IdempotencyHeaders, once prefixes are being decoded
	ownsHeaders      bool              // the Config being decoded has a new map of those, not the inherited one
	settingCount     int
	errs             []*Error
}

// keyPath is a field as a policies.FieldError names it.
type keyPath struct{ prefix, field string }

func decode(doc *document, code []func(string, *policies.Config) error) (policies.Config, error) {
	d := &decoder{file: doc.file, lines: map[keyPath]int{}, inheritsByPrefix: map[string]bool{}}
	cfg := d.decodeConfig(entry{line: doc.root.Line, value: doc.root}, policies.Default())
	if d.settingCount > maxSettings {
		return policies.Config{}, d.joinErrors() // validation would repeat the excessive work
	}
	if len(d.errs) == 0 {
		d.addCode(&cfg, code)
	}
	for _, invalid := range listFieldErrors(cfg) {
		d.addFieldError(d.findLine(invalid), invalid)
	}
	if err := d.joinErrors(); err != nil {
		return policies.Config{}, err
	}
	return cfg, nil
}

// decodeConfig decodes the top level or one prefix, over base or over the preset that it names.
func (d *decoder) decodeConfig(e entry, base policies.Config) policies.Config {
	entries := d.listEntries(e, "", normalizeKey)
	extractEntry := func(key string) (found entry, ok bool) {
		entries = slices.DeleteFunc(entries, func(e entry) bool {
			if normalizeKey(e.key) == key {
				found, ok = e, true
			}
			return normalizeKey(e.key) == key
		})
		return found, ok
	}
	cfg := base
	d.inheritsByPrefix[d.prefix] = true
	if presetEntry, ok := extractEntry(presetKey); ok {
		cfg, d.inheritsByPrefix[d.prefix] = d.decodePreset(presetEntry), false
		d.mergeTopHeaders(cfg.Retry.IdempotencyHeaders, presetEntry.line)
	}
	d.ownsHeaders = false
	extractEntry(schemaKey)
	prefixes, hasPrefixes := extractEntry("prefixes")
	d.decodeSection(&cfg, schema, entries)
	if !d.ownsHeaders && d.countSettings(len(cfg.Retry.IdempotencyHeaders), e.line) {
		cfg.Retry.IdempotencyHeaders = maps.Clone(cfg.Retry.IdempotencyHeaders) // WithCode may modify it
	}
	switch {
	case hasPrefixes && d.prefix != "":
		d.addError(prefixes.line, "Prefixes", "cannot be nested")
	case hasPrefixes:
		cfg.Prefixes = d.decodePrefixes(prefixes, cfg)
	}
	return cfg
}

func (d *decoder) decodePreset(e entry) policies.Config {
	if preset, ok := presets[strings.ToLower(strings.TrimSpace(e.value.Value))]; ok {
		return preset()
	}
	if d.hasValue(presetKey, e) {
		d.addError(e.line, presetKey, "is "+quoteTruncated(e.value.Value)+"; it must be default, rpc, upload, openai, anthropic, github or stripe")
	}
	return policies.Default()
}

func (d *decoder) decodePrefixes(e entry, topLevel policies.Config) (prefixes map[string]policies.Config) {
	d.topHeaders = topLevel.Retry.IdempotencyHeaders
	for _, override := range d.listURLEntries(e, "Prefixes") {
		if prefixes == nil {
			prefixes = map[string]policies.Config{}
		}
		d.prefix = override.key
		prefixes[override.key] = d.decodeConfig(override, topLevel)
	}
	d.prefix = ""
	return prefixes
}

// listURLEntries returns the keys under e that are URL prefixes. Each is validated
// alone, because a FieldError names only the map that contains it.
func (d *decoder) listURLEntries(e entry, name string) []entry {
	d.lines[keyPath{d.prefix, name}] = e.line
	return slices.DeleteFunc(d.listEntries(e, name, strings.TrimSpace), func(e entry) bool {
		if problem := checkLiteralPrefix(e.key); problem != "" {
			d.addError(e.line, name, problem)
			return true
		}
		problems := listFieldErrors(policies.Config{Prefixes: map[string]policies.Config{e.key: {}}})
		for _, invalid := range problems {
			invalid.Prefix, invalid.Field = d.prefix, name
			d.addFieldError(e.line, invalid)
		}
		return len(problems) > 0
	})
}

func (d *decoder) decodeSection(cfg *policies.Config, parent *field, entries []entry) {
	for _, e := range entries {
		f := parent.byKey[normalizeKey(e.key)]
		switch {
		case f == nil:
			d.addUnknownKeyError(parent, e)
		case f.isCode:
			d.addError(e.line, f.name, "is code, which the program adds with WithCode")
		case f.kind == reflect.Struct:
			d.decodeSubsection(cfg, f, e)
		case f.name == "Retry.IdempotencyHeaders":
			d.decodeIdempotencyHeaders(&cfg.Retry, f.name, e)
		default:
			d.decodeScalar(cfg, f, e)
		}
	}
}

func (d *decoder) addUnknownKeyError(parent *field, e entry) {
	problem := "has the unknown key " + quoteTruncated(e.key)
	if strings.Contains(e.key, "://") {
		problem = "has a URL as a key" // not repeated: it may hold a secret
	}
	d.addError(e.line, parent.name, problem+"; its keys are "+parent.formatKeys())
}

// decodeSubsection also reads "retry: off", which is short for disabled: true.
func (d *decoder) decodeSubsection(cfg *policies.Config, f *field, e entry) {
	if isEnabled, ok := parseBoolean(e.value.Value); ok && f.byKey["disabled"] != nil {
		reflect.ValueOf(cfg).Elem().FieldByIndex(f.byKey["disabled"].index).SetBool(!isEnabled)
		return
	}
	d.decodeSection(cfg, f, d.listEntries(e, f.name, normalizeKey))
}

func (d *decoder) decodeScalar(cfg *policies.Config, f *field, e entry) {
	if !d.hasValue(f.name, e) {
		return
	}
	target := reflect.ValueOf(cfg).Elem().FieldByIndex(f.index)
	if err := f.setValue(target, e.value.Value); err != nil {
		target.SetZero() // so that Validate does not report it again
		d.addError(e.line, f.name, "is "+quoteTruncated(e.value.Value)+"; "+err.Error())
	}
	d.lines[keyPath{d.prefix, f.name}] = e.line
}

func (d *decoder) hasValue(name string, e entry) bool {
	switch {
	case isNull(e.value):
		d.addError(e.line, name, "has no value")
	case e.value.Kind != yaml.ScalarNode:
		d.addError(e.line, name, "must be a single value")
	case !strings.HasPrefix(e.value.Tag, "!!"):
		d.addError(e.line, name, "has the tag "+quoteTruncated(e.value.Tag)+", which is not supported")
	default:
		return true
	}
	return false
}

func (d *decoder) addCode(cfg *policies.Config, code []func(string, *policies.Config) error) {
	applyCode := func(prefix string, cfg *policies.Config) {
		for _, add := range code {
			if err := add(prefix, cfg); err != nil {
				d.addUniqueError(&Error{Problem: "WithCode: " + err.Error(), Err: err})
			}
		}
	}
	applyCode("", cfg)
	for _, prefix := range slices.Sorted(maps.Keys(cfg.Prefixes)) {
		override := cfg.Prefixes[prefix]
		applyCode(prefix, &override)
		cfg.Prefixes[prefix] = override
	}
}
