package otel

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	"github.com/holdfast/holdfast/policies"
)

// slowCallDuration is the duration at which even a successful first attempt adds a span event.
const slowCallDuration = time.Second

type phaseDuration struct {
	name     string
	duration time.Duration
}

func getPhases(t policies.Timing) [6]phaseDuration {
	return [...]phaseDuration{
		{"queue", t.Queue}, {"backoff", t.Backoff}, {"connect", t.Connect}, {"upload", t.Upload}, {"server", t.Server}, {"body", t.Body},
	}
}

func (t *Telemetry) recordCallEnded(ctx context.Context, e *policies.CallEnded) {
	if l := (label{origin: e.Origin, method: normalizeMethod(e.Method)}); e.OutcomeUnknown {
		t.unknownOutcomes.add(ctx, l)
	} else {
		t.unknownOutcomes.addZero(ctx, l)
	}
	phases := getPhases(e.Timing)
	for _, phase := range phases {
		if phase.duration > 0 {
			t.phases.record(ctx, label{origin: e.Origin, detail: detail{phaseKey, phase.name}}, phase.duration)
		}
	}

	l := newOutcomeLabel(e.Call, e.Status, e.Err)
	isHealthy := l.errorType == "" && e.Attempts <= 1 && e.Route == 0 && e.Timing.Total() < slowCallDuration
	if isHealthy || !trace.SpanFromContext(ctx).IsRecording() {
		return
	}
	l.route = e.Route
	attributes := []attribute.KeyValue{durationKey.Float64(e.Timing.Total().Seconds()), attribute.Bool("holdfast.outcome_unknown", e.OutcomeUnknown)}
	for _, phase := range phases {
		attributes = append(attributes, attribute.Float64("holdfast.timing."+phase.name, phase.duration.Seconds()))
	}
	for _, text := range []detail{{"holdfast.request_id", e.RequestID}, {"holdfast.server_request_id", e.ServerRequestID}, {"holdfast.prefix", e.Prefix}} {
		if text.value != "" {
			attributes = append(attributes, text.key.String(sanitizeText(text.value)))
		}
	}
	addEvent(ctx, "holdfast.call", e.Call, l, attributes...)
}

// initCounters starts the counters of origin at zero, so that a query can distinguish a healthy
// origin from missing data.
func (t *Telemetry) initCounters(ctx context.Context, origin string) {
	name := t.stats.labels.resolveOrigin(origin)
	if _, isInitialized := t.initializedOrigins.Load(name); isInitialized {
		return
	}
	t.initializedOrigins.Store(name, struct{}{})
	for _, c := range []counter{t.declinedRetries, t.timeouts, t.rejections, t.breakerChanges, t.endpointChanges, t.holdOffs, t.fallbacks, t.resumes, t.truncatedBodies, t.unclosedBodies} {
		c.addZero(ctx, label{origin: origin})
	}
}
