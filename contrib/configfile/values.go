package configfile

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/holdfast/holdfast/policies"
)

// booleans has false for off too, because tools that read YAML 1.1 write off back as false.
var booleans = map[string]bool{"on": true, "true": true, "yes": true, "off": false, "false": false, "no": false}

func parseBoolean(text string) (isTrue, ok bool) {
	isTrue, ok = booleans[strings.ToLower(strings.TrimSpace(text))]
	return isTrue, ok
}

// offWhenZero lists the fields that zero disables, and that do not accept policies.Off.
// In any other, zero selects the default, which may be an automatic value.
var offWhenZero = []string{"RateLimit.PerSecond", "RateLimit.Burst", "Breaker.FailureRate", "Breaker.SlowCall"}

// automaticWhenZero lists the fields whose default is automatic. A file needs a keyword for that, to override
// the explicit value of a preset or of the top level.
var automaticWhenZero = []string{"Timeouts.Attempt", "Timeouts.BodyIdle", "HoldOff.MaxWait", "RateLimit.MaxWait", "Bulkhead.MaxConcurrent"}

// setValue stores text in the boolean, duration or number that f describes.
func (f *field) setValue(target reflect.Value, text string) error {
	text = strings.TrimSpace(text)
	isTrue, isBoolean := parseBoolean(text)
	switch {
	case f.kind == reflect.Bool && isBoolean:
		target.SetBool(isTrue)
		return nil
	case f.kind == reflect.Bool:
		return errors.New("it must be true or false")
	case isBoolean && !isTrue && slices.Contains(offWhenZero, f.name),
		strings.EqualFold(text, "automatic") && slices.Contains(automaticWhenZero, f.name):
		target.SetZero()
		return nil
	case isBoolean && !isTrue:
		target.Set(reflect.ValueOf(policies.Off).Convert(target.Type())) // Validate rejects it where it is not allowed
		return nil
	}
	value, err := f.parseValue(target.Type(), text)
	if err != nil {
		return err
	}
	target.Set(value)
	// In a Config, zero is the default and -1 is Off. In a file, neither has that meaning.
	switch {
	case target.IsZero():
		return errors.New("it must be above zero" + f.formatKeywordHint() + "; omit the key to inherit its value")
	case strings.HasPrefix(text, "-"):
		return errors.New("it must be above zero" + f.formatKeywordHint())
	}
	return nil
}

func (f *field) parseValue(fieldType reflect.Type, text string) (reflect.Value, error) {
	switch fieldType {
	case reflect.TypeFor[time.Duration]():
		return toReflectValue(f.parseDuration(text))
	case reflect.TypeFor[int]():
		return toReflectValue(f.parseCount(text))
	case reflect.TypeFor[float64]():
		if f.key == "per_second" {
			return toReflectValue(parseRate(text))
		}
		return toReflectValue(parseNumber(text, strings.HasSuffix(f.name, "Rate")))
	}
	return reflect.Value{}, fmt.Errorf("a file cannot hold a %v", fieldType)
}

func toReflectValue[T time.Duration | int | float64](value T, err error) (reflect.Value, error) {
	return reflect.ValueOf(value), err
}

// formatKeywordHint lists, for an error message, the keywords that f accepts.
func (f *field) formatKeywordHint() (hint string) {
	if slices.Contains(automaticWhenZero, f.name) {
		hint = ", or automatic"
	}
	var cfg policies.Config
	target := reflect.ValueOf(&cfg).Elem().FieldByIndex(f.index)
	if f.setValue(target, "off") != nil || cfg.Validate() != nil {
		return hint
	}
	if f.key == "max_wait" {
		return hint + ", or off for an unlimited wait" // zero would suggest no wait
	}
	return hint + ", or off"
}

var spaceByUnit = regexp.MustCompile(`\pZ*(\pL+)\pZ*`)

func (f *field) parseDuration(text string) (time.Duration, error) {
	if n, err := parseNumber(text, false); err == nil && n != 0 {
		return 0, fmt.Errorf("it needs a unit, as in %vms or %[1]vs", n)
	}
	d, err := time.ParseDuration(text)
	if err != nil {
		d, err = time.ParseDuration(spaceByUnit.ReplaceAllString(text, "$1"))
	}
	if err != nil {
		return 0, errors.New("it must be a duration such as 500ms, 30s, 5m or 1h" + f.formatKeywordHint())
	}
	return d, nil
}

// groupedThousands matches an ambiguous number such as 1.000, whose dot is a thousands separator
// in many locales.
var groupedThousands = regexp.MustCompile(`^[1-9]\d{0,2}\.\d{3}$`)

func (f *field) parseCount(text string) (int, error) {
	n, err := parseNumber(text, false)
	if err != nil || n != math.Trunc(n) || math.Abs(n) > math.MaxInt32 || groupedThousands.MatchString(text) {
		return 0, fmt.Errorf("it must be a whole number of up to %d, in digits alone%s", math.MaxInt32, f.formatKeywordHint())
	}
	return int(n), nil
}

var ratePeriods = map[string]time.Duration{
	"s": time.Second, "sec": time.Second, "second": time.Second, "m": time.Minute, "min": time.Minute, "minute": time.Minute,
	"h": time.Hour, "hour": time.Hour, "d": 24 * time.Hour, "day": 24 * time.Hour,
}

// parseRate converts a number, or a count over a period such as 5000/h or 50/10s, to a rate per second.
func parseRate(text string) (float64, error) {
	countText, periodText, hasPeriod := strings.Cut(text, "/")
	countText, periodText = strings.TrimSpace(countText), strings.TrimSpace(periodText)
	count, err := parseNumber(countText, false)
	if err == nil && !hasPeriod {
		return count, nil
	}
	period, isUnit := ratePeriods[periodText]
	if !isUnit {
		period, _ = time.ParseDuration(periodText) // zero if malformed
	}
	if err != nil || period <= 0 || groupedThousands.MatchString(countText) {
		return 0, errors.New("it must be a number such as 20 or 0.5, or a rate such as 5000/h or 50/10s")
	}
	return count / period.Seconds(), nil
}

func parseNumber(text string, isRatio bool) (float64, error) {
	scale := 1.0
	if digits, ok := strings.CutSuffix(text, "%"); ok && isRatio {
		text, scale = strings.TrimSpace(digits), 100
	}
	n, err := strconv.ParseFloat(text, 64)
	if err != nil || math.IsNaN(n) || math.IsInf(n, 0) {
		return 0, errors.New("it must be a number such as 20 or 0.5")
	}
	return n / scale, nil
}
