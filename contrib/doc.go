// Package contrib holds the parts of holdfast with external dependencies. It is
// a separate module so that the root keeps its few dependencies.
//
//   - outbox: stores a request on disk when no route accepts it, and delivers it later.
//   - tus: resumable uploads with the tus 1.0 protocol.
//   - cache: serves GETs from memory, also while the origin is down.
//   - redislimit: one rate limit for many processes.
//   - otel: OpenTelemetry metrics and span events.
//   - configfile: the configuration as YAML or JSON, applied as it changes.
package contrib
