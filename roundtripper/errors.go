package roundtripper

import (
	"fmt"
	"strings"
	"time"

	"github.com/holdfast/holdfast/policies"
)

// errorChain is several errors on one line. The first decides Timeout.
type errorChain []error

func (errs errorChain) Unwrap() []error { return errs }

func (errs errorChain) Timeout() bool { return (&policies.Error{Err: errs[0]}).Timeout() }

func (errs errorChain) Error() string { return joinErrors(errs, ": ") }

// routeErrors is the error that the caller receives, followed by one for each route.
type routeErrors struct{ errorChain }

func (e routeErrors) Error() string {
	return "no route responded [" + joinErrors(e.errorChain[1:], "; ") + "]"
}

func joinErrors(errs []error, separator string) string {
	texts := make([]string, len(errs))
	for i, err := range errs {
		texts[i] = err.Error()
	}
	return strings.Join(texts, separator)
}

func newLimit[T any](sentinel error, field string, value T, with ...string) *policies.LimitError {
	return &policies.LimitError{Err: sentinel, Field: field, Limit: fmt.Sprint(value), With: with}
}

// scopedLimits holds one limit for each scope, so that a rejection allocates none.
type scopedLimits map[policies.Scope]*policies.LimitError

func newScopedLimits(limit *policies.LimitError, getKey policies.KeyFunc) scopedLimits {
	limits := scopedLimits{}
	for _, scope := range []policies.Scope{policies.ScopeOrigin, policies.ScopeCredential, policies.ScopeRoute, policies.ScopePath} {
		limits[scope] = withScope(limit, scope, getKey)
	}
	return limits
}

func withScope(limit *policies.LimitError, scope policies.Scope, getKey policies.KeyFunc) *policies.LimitError {
	scoped := *limit
	if scoped.Scope = scope; getKey != nil {
		scoped.Scope = policies.ScopeKey
	}
	return &scoped
}

// formatMaxWait prints a MaxWait setting.
func formatMaxWait(setting time.Duration) string {
	switch setting {
	case 0:
		return "automatic"
	case policies.Off:
		return "Off"
	}
	return setting.String()
}
