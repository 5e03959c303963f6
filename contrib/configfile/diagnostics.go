package configfile

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/holdfast/holdfast/policies"
)

const maxErrors = 20

// addError records a problem with the field whose Go name is name, or with the file as a whole.
func (d *decoder) addError(line int, name, problem string) {
	switch {
	case name != "":
	case d.prefix != "":
		problem = "the prefix " + problem
	default:
		problem = "the file " + problem
	}
	d.addUniqueError(&Error{Line: line, Field: toSnakeCase(name), Problem: problem})
}

func (d *decoder) addFieldError(line int, cause *policies.FieldError) {
	problem := replaceGoNames(strings.TrimSuffix(cause.Problem, ", or zero for the default"))
	d.addUniqueError(&Error{Line: line, Field: toSnakeCase(cause.Field), Problem: problem, Err: cause})
}

// addUniqueError records an error once, however many prefixes inherit it.
func (d *decoder) addUniqueError(fileErr *Error) {
	fileErr.File = d.file
	isDuplicate := func(e *Error) bool {
		return e.Line == fileErr.Line && e.Field == fileErr.Field && e.Problem == fileErr.Problem
	}
	if len(d.errs) < maxErrors && !slices.ContainsFunc(d.errs, isDuplicate) {
		d.errs = append(d.errs, fileErr)
	}
}

func (d *decoder) findLine(invalid *policies.FieldError) int {
	line := d.lines[keyPath{invalid.Prefix, invalid.Field}]
	if line == 0 && d.inheritsByPrefix[invalid.Prefix] {
		return d.lines[keyPath{"", invalid.Field}]
	}
	return line
}

// joinErrors returns the errors sorted by line.
func (d *decoder) joinErrors() error {
	slices.SortStableFunc(d.errs, func(a, b *Error) int { return cmp.Compare(a.Line, b.Line) })
	var errs []error
	for _, fileErr := range d.errs {
		errs = append(errs, fileErr)
	}
	return errors.Join(errs...)
}

func listFieldErrors(cfg policies.Config) (all []*policies.FieldError) {
	var joined interface{ Unwrap() []error }
	if !errors.As(cfg.Validate(), &joined) {
		return nil
	}
	for _, err := range joined.Unwrap() {
		if invalid, ok := errors.AsType[*policies.FieldError](err); ok {
			all = append(all, invalid)
		}
	}
	return all
}
