// Package sentinel holds the errors that both the public packages and the internal ones need.
package sentinel

import "errors"

var (
	// ErrNotSent is policies.ErrNotSent.
	ErrNotSent = errors.New("not sent")
	// ErrNoResponse replaces the result of a transport that returned nil and nil.
	ErrNoResponse = errors.New("the transport returned no response and no error")
	// ErrIdle is bodydeadline.ErrIdle.
	ErrIdle error = &stallError{text: "the body stalled"}
	// ErrTooSlow is bodydeadline.ErrTooSlow. It also matches ErrIdle.
	ErrTooSlow error = &stallError{text: "the body moved too slowly", parent: ErrIdle}
)

type stallError struct {
	text   string
	parent error
}

func (e *stallError) Error() string   { return e.text }
func (e *stallError) Unwrap() error   { return e.parent }
func (e *stallError) Timeout() bool   { return true }
func (e *stallError) Temporary() bool { return true }

// ErrResolvedRecently accompanies "no such host" for an origin that has responded recently, and makes it transient.
var ErrResolvedRecently = errors.New("the host resolved recently")
