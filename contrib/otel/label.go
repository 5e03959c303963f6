package otel

import (
	"cmp"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/holdfast/holdfast/policies"
)

// otherValue is the semantic conventions' placeholder for a value outside the known set.
const otherValue = "_OTHER"

const (
	reasonKey        = attribute.Key("holdfast.reason")
	limitKey         = attribute.Key("holdfast.limit")
	stateKey         = attribute.Key("holdfast.breaker.state")
	endpointKey      = attribute.Key("holdfast.endpoint")
	endpointStateKey = attribute.Key("holdfast.endpoint.state")
	scopeKey         = attribute.Key("holdfast.scope")
	routeKey         = attribute.Key("holdfast.route")
	phaseKey         = attribute.Key("holdfast.phase")
	cacheKey         = attribute.Key("holdfast.cache")

	// These have too high a cardinality for metrics.
	durationKey      = attribute.Key("holdfast.duration")
	waitKey          = attribute.Key("holdfast.wait")
	offsetKey        = attribute.Key("holdfast.offset")
	limitValueKey    = attribute.Key("holdfast.limit.value")
	previousStateKey = attribute.Key("holdfast.breaker.previous_state")
)

// label is the attributes of a measurement in a form that can key a map. Zero fields are omitted.
type label struct {
	origin    string
	method    string
	status    int
	errorType string
	route     int
	endpoint  int
	scope     policies.Scope
	detail    detail
}

type detail struct {
	key   attribute.Key
	value string
}

func newOutcomeLabel(call policies.Call, status int, err error) label {
	l := label{origin: call.Origin, method: normalizeMethod(call.Method), status: status, errorType: getErrorType(err)}
	if status >= http.StatusBadRequest {
		l.errorType = strconv.Itoa(status)
	}
	return l
}

// maxEndpoints bounds the endpoint numbers in metrics. Later endpoints share the series that has none.
const maxEndpoints = 32

func getEndpointLabel(number int) int {
	if number > maxEndpoints {
		return 0
	}
	return number
}

func newLimitLabel(call policies.Call, limit *policies.LimitError) label {
	return label{origin: call.Origin, errorType: getErrorType(limit), scope: limit.Scope, detail: detail{limitKey, limit.Field}}
}

func getErrorType(err error) string {
	if name := policies.ErrorType(err); name != "other" {
		return name
	}
	return otherValue
}

func normalizeMethod(method string) string {
	switch method {
	case "", http.MethodGet, http.MethodHead, http.MethodPost, http.MethodPut, http.MethodPatch,
		http.MethodDelete, http.MethodConnect, http.MethodOptions, http.MethodTrace, "QUERY":
		return cmp.Or(method, http.MethodGet)
	}
	return otherValue
}

var reasonNames = map[policies.Reason]string{
	policies.PermanentFailure:  "permanent_failure",
	policies.RouteUnsafe:       "route_unsafe",
	policies.RouteAvailable:    "route_available",
	policies.RewriteFailed:     "rewrite_failed",
	policies.RetryDisabled:     "retry_disabled",
	policies.NotRepeatable:     "not_repeatable",
	policies.ReconcileFailed:   "reconcile_failed",
	policies.BodyNotReplayable: "body_not_replayable",
	policies.AttemptsUsed:      "attempts_used",
	policies.BudgetEmpty:       "budget_empty",
	policies.RetryForbidden:    "retry_forbidden",
	policies.RetryAfterTooLong: "retry_after_too_long",
	policies.NoTimeLeft:        "no_time_left",
	policies.CallCanceled:      "call_canceled",
	policies.AttemptRefused:    "attempt_refused",
}

func getReasonName(reason policies.Reason) string { return cmp.Or(reasonNames[reason], otherValue) }

// reduceCardinality returns l without its method, status and endpoint, so that overflow series need no limit.
func (l label) reduceCardinality() label {
	if l.method != "" {
		l.method = otherValue
	}
	switch {
	case l.status >= http.StatusInternalServerError:
		l.errorType = "5xx"
	case l.status >= http.StatusBadRequest:
		l.errorType = "4xx"
	}
	l.status, l.endpoint = 0, 0
	return l
}

func (l label) appendTo(attributes []attribute.KeyValue) []attribute.KeyValue {
	if l.origin != "" {
		attributes = appendServer(attributes, l.origin)
	}
	if l.method != "" {
		attributes = append(attributes, semconv.HTTPRequestMethodKey.String(l.method))
	}
	if l.status != 0 {
		attributes = append(attributes, semconv.HTTPResponseStatusCode(l.status))
	}
	if l.errorType != "" {
		attributes = append(attributes, semconv.ErrorTypeKey.String(l.errorType))
	}
	if l.route != 0 {
		attributes = append(attributes, routeKey.Int(l.route))
	}
	if l.endpoint != 0 {
		attributes = append(attributes, endpointKey.Int(l.endpoint))
	}
	if l.scope != "" {
		attributes = append(attributes, scopeKey.String(string(l.scope)))
	}
	if l.detail.key != "" {
		attributes = append(attributes, l.detail.key.String(l.detail.value))
	}
	return attributes
}

var defaultPorts = map[string]string{"http": "80", "https": "443"}

func appendServer(attributes []attribute.KeyValue, origin string) []attribute.KeyValue {
	u, err := url.Parse(origin)
	if err != nil || u.Host == "" || u.Scheme+"://"+u.Host != origin {
		return append(attributes, semconv.ServerAddress(otherValue))
	}
	attributes = append(attributes, semconv.ServerAddress(sanitizeText(u.Hostname())))
	if port, err := strconv.Atoi(cmp.Or(u.Port(), defaultPorts[u.Scheme])); err == nil {
		attributes = append(attributes, semconv.ServerPort(port))
	}
	return attributes
}

// sanitizeText truncates text and replaces invalid UTF-8, which would fail the whole export.
func sanitizeText(text string) string {
	const maxLength = 255
	return strings.ToValidUTF8(text[:min(len(text), maxLength)], "?")
}
