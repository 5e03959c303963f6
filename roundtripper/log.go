package roundtripper

import (
	"context"
	"log/slog"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/policies"
)

// LogTo returns an observer that logs to logger, or to slog's default if it is
// nil. Successful attempts are logged at Debug; failures, and what is done about them, at
// Info; a declined retry, an opened breaker and a neglected body at Warn. The end of a call is logged
// at Debug; at Info if it failed, was resent or took a second; at Warn if its outcome is unknown. Errors appear by
// [policies.ErrorType], since their text may hold a URL.
func LogTo(logger *slog.Logger) policies.Observer {
	return func(ctx context.Context, event policies.Event) {
		to := logger
		if to == nil {
			to = slog.Default()
		}
		log := func(level slog.Level, message string, details ...slog.Attr) {
			if !to.Enabled(ctx, level) {
				return
			}
			call := event.Subject()
			attrs := append(make([]slog.Attr, 0, 6),
				slog.String("method", call.Method), slog.String("origin", call.Origin), slog.Int("attempt", call.Attempt))
			if call.Endpoint > 0 {
				attrs = append(attrs, slog.Int("endpoint", call.Endpoint))
			}
			to.LogAttrs(ctx, level, "holdfast: "+message, append(attrs, details...)...)
		}
		switch e := event.(type) {
		case policies.AttemptStarted:
			log(slog.LevelDebug, "attempt started")
		case policies.AttemptEnded:
			level, outcome := slog.LevelDebug, slog.Int("status", e.Status)
			if e.Err != nil {
				outcome = slog.String("error", policies.ErrorType(e.Err))
			}
			if e.Err != nil || e.Status >= 500 || e.Status == 429 {
				level = slog.LevelInfo
			}
			log(level, "attempt ended", outcome, slog.Duration("duration", e.Duration))
		case policies.RetryScheduled:
			log(slog.LevelInfo, "retrying", slog.Duration("wait", e.Wait))
		case policies.RetryDeclined:
			log(slog.LevelWarn, "not retrying", slog.String("reason", string(e.Reason)))
		case policies.TimedOut:
			log(slog.LevelInfo, "timed out", slog.String("field", e.Limit.Field), slog.String("limit", e.Limit.Limit))
		case policies.Refused:
			log(slog.LevelInfo, "refused", slog.String("field", e.Limit.Field), slog.String("limit", e.Limit.Limit), slog.String("scope", string(e.Limit.Scope)))
		case policies.BreakerChanged:
			level := slog.LevelInfo
			if e.From == policies.BreakerClosed {
				level = slog.LevelWarn
			}
			log(level, "breaker changed", slog.String("from", string(e.From)), slog.String("to", string(e.To)), slog.String("scope", string(e.Scope)))
		case policies.EndpointChanged:
			if e.Ejected {
				log(slog.LevelWarn, "endpoint ejected")
			} else {
				log(slog.LevelInfo, "endpoint restored")
			}
		case policies.HoldOffStarted:
			log(slog.LevelInfo, "holding off", slog.Duration("pause", e.Pause))
		case policies.RouteTaken:
			log(slog.LevelInfo, "falling back", slog.Int("route", e.Route))
		case policies.BodyCut:
			log(slog.LevelInfo, "the response body was truncated", slog.String("error", policies.ErrorType(e.Err)))
		case policies.CallEnded:
			if level := getCallEndedLevel(&e); to.Enabled(ctx, level) {
				log(level, "call ended", getCallEndedAttrs(&e)...)
			}
		case policies.BodyNeglected:
			log(slog.LevelWarn, "a response body was neither read nor closed")
		case policies.Resumed:
			log(slog.LevelInfo, "resuming", slog.Int64("offset", e.Offset))
		}
	}
}

func getCallEndedLevel(e *policies.CallEnded) slog.Level {
	switch {
	case e.OutcomeUnknown:
		return slog.LevelWarn
	case e.Err != nil, e.Status >= http.StatusInternalServerError, e.Status == http.StatusTooManyRequests, e.Attempts > 1, e.Timing.Total() >= time.Second:
		return slog.LevelInfo
	}
	return slog.LevelDebug
}

func getCallEndedAttrs(e *policies.CallEnded) []slog.Attr {
	t := e.Timing
	attrs := []slog.Attr{
		slog.Int("status", e.Status), slog.Int("route", e.Route), slog.Bool("outcome_unknown", e.OutcomeUnknown),
		slog.Duration("duration", t.Total()), slog.Duration("queue", t.Queue), slog.Duration("backoff", t.Backoff),
		slog.Duration("connect", t.Connect), slog.Duration("upload", t.Upload), slog.Duration("server", t.Server), slog.Duration("body", t.Body),
	}
	for _, attr := range []slog.Attr{
		slog.String("error", policies.ErrorType(e.Err)), slog.String("request_id", e.RequestID),
		slog.String("server_request_id", e.ServerRequestID), slog.String("prefix", e.Prefix),
	} {
		if attr.Value.String() != "" {
			attrs = append(attrs, attr)
		}
	}
	return attrs
}
