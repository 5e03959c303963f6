package configfile

import (
	"errors"
	"strconv"
	"strings"
)

// ErrIncomplete is matched by a [Watcher]'s error for a file that is valid but may be truncated.
var ErrIncomplete = errors.New("may be truncated")

// Error is one error in a file.
type Error struct {
	// File is empty for [Parse].
	File string
	// Line counts from 1, and is zero where the error has no single line.
	Line int
	// Field is a key such as "retry.max_attempts", or empty.
	Field   string
	Problem string
	// Err is the cause, if there is one: a *policies.FieldError, [ErrIncomplete],
	// or what a function given to [WithCode] returned.
	Err error
}

func (e *Error) Error() string {
	parts := []string{"configfile"}
	if e.File != "" {
		parts = append(parts, e.File)
	}
	if e.Line > 0 {
		parts = append(parts, "line "+strconv.Itoa(e.Line))
	}
	return strings.Join(append(parts, strings.TrimSpace(e.Field+" "+e.Problem)), ": ")
}

// Unwrap returns the cause.
func (e *Error) Unwrap() error { return e.Err }

// quoteTruncated makes text from the file safe, and short enough, for a line in a log.
func quoteTruncated(text string) string {
	const maxLength = 60
	if len(text) > maxLength {
		text = strings.ToValidUTF8(text[:maxLength], "") + "..."
	}
	return strconv.Quote(text)
}
