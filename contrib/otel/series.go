package otel

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"

	"github.com/holdfast/holdfast/internal/urlprefix"
)

// maxSeries limits an instrument's series that keep all attributes. It is half of the
// SDK's own limit, past which a measurement loses all its attributes.
const maxSeries = 1000

// labeler decides which origins get their own server.address. None is evicted, since a cumulative
// series cannot be removed.
type labeler struct {
	constantAttributes []attribute.KeyValue
	pinned             map[string]bool
	maxOrigins         int

	mu       sync.RWMutex
	admitted map[string]bool
}

func newLabeler(o options) (*labeler, error) {
	if o.maxOrigins < 0 {
		return nil, fmt.Errorf("otel: WithMaxOrigins has %d; it must not be negative", o.maxOrigins)
	}
	l := &labeler{constantAttributes: slices.Clip(o.attributes), pinned: map[string]bool{}, maxOrigins: o.maxOrigins, admitted: map[string]bool{}}
	for i, text := range o.origins {
		u, err := urlprefix.ParseURL(text)
		if err != nil {
			return nil, fmt.Errorf("otel: origin %d of WithOrigins %w", i+1, err)
		}
		l.pinned[urlprefix.OriginOf(u).String()] = true
	}
	return l, nil
}

// resolveOrigin returns origin, or otherValue once maxOrigins others are admitted.
func (l *labeler) resolveOrigin(origin string) string {
	l.mu.RLock()
	isAdmitted, isFull := l.admitted[origin] || l.pinned[origin], len(l.admitted) >= l.maxOrigins
	l.mu.RUnlock()
	if !isAdmitted && !isFull {
		l.mu.Lock()
		if len(l.admitted) < l.maxOrigins {
			l.admitted[origin] = true
		}
		isAdmitted = l.admitted[origin]
		l.mu.Unlock()
	}
	if isAdmitted {
		return origin
	}
	return otherValue
}

func (l *labeler) newAttributeOption(key label) metric.MeasurementOption {
	return metric.WithAttributeSet(attribute.NewSet(key.appendTo(slices.Clone(l.constantAttributes))...))
}

// seriesCache holds the attribute sets of one instrument, each built once.
type seriesCache struct {
	labels       *labeler
	mu           sync.RWMutex
	measurements map[label]*measurement
}

// measurement holds options as slices, which a variadic call would allocate each time.
type measurement struct {
	add    []metric.AddOption
	record []metric.RecordOption
}

func (s *seriesCache) getOrCreate(l label) *measurement {
	if m, _ := s.find(l); m != nil {
		return m
	}
	l.origin = s.labels.resolveOrigin(l.origin)
	m, isFull := s.find(l)
	if m == nil && isFull {
		m, _ = s.find(s.toOverflowLabel(l))
	}
	if m != nil {
		return m
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.measurements[l] == nil && len(s.measurements) >= maxSeries {
		l = s.toOverflowLabel(l)
	}
	if s.measurements[l] == nil {
		option := s.labels.newAttributeOption(l)
		s.measurements[l] = &measurement{[]metric.AddOption{option}, []metric.RecordOption{option}}
	}
	return s.measurements[l]
}

func (s *seriesCache) find(l label) (m *measurement, isFull bool) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.measurements[l], len(s.measurements) >= maxSeries
}

func (s *seriesCache) toOverflowLabel(l label) label {
	if !s.labels.pinned[l.origin] {
		l.origin = otherValue
	}
	return l.reduceCardinality()
}

type counter struct {
	instrument metric.Int64Counter
	series     *seriesCache
}

func (c counter) add(ctx context.Context, l label) {
	c.instrument.Add(ctx, 1, c.series.getOrCreate(l).add...)
}

func (c counter) addZero(ctx context.Context, l label) {
	c.instrument.Add(ctx, 0, c.series.getOrCreate(l).add...)
}

type histogram struct {
	instrument metric.Float64Histogram
	series     *seriesCache
}

func (h histogram) record(ctx context.Context, l label, d time.Duration) {
	h.instrument.Record(ctx, d.Seconds(), h.series.getOrCreate(l).record...)
}

// instrumentFactory creates instruments and collects the errors.
type instrumentFactory struct {
	meter  metric.Meter
	labels *labeler
	errs   []error
}

func (m *instrumentFactory) newSeries(err error) *seriesCache {
	m.errs = append(m.errs, err)
	return &seriesCache{labels: m.labels, measurements: map[label]*measurement{}}
}

func (m *instrumentFactory) newCounter(name, unit, description string) counter {
	instrument, err := m.meter.Int64Counter(name, metric.WithUnit(unit), metric.WithDescription(description))
	return counter{instrument, m.newSeries(err)}
}

func (m *instrumentFactory) newHistogram(name, description string) histogram {
	// The conventions' buckets, and three more for holdfast's longer timeouts.
	buckets := metric.WithExplicitBucketBoundaries(0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60, 120)
	instrument, err := m.meter.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description), buckets)
	return histogram{instrument, m.newSeries(err)}
}
