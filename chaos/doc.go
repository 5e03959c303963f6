// Package chaos injects faults into any HTTP client, in process.
//
// A [Transport] wraps a RoundTripper and applies rules. A [Rule] is a fault,
// such as [Status], [Refuse] or [Direction.Cut], with methods that restrict
// when it applies:
//
//	client := &http.Client{Transport: chaos.New(base,
//		chaos.Status(503).First(2),
//		chaos.LoseReply().Method("POST").Probability(0.1),
//		chaos.Download.Cut(1024).Path("/files"),
//	)}
//
// A fault matches the real one on a new HTTP/1.1 connection: it has the same
// error type, fires the same httptrace hooks, ends with the request's context
// and closes the request's body.
//
// [Handler] is a base that needs no socket, so a test of timeouts and backoff
// can run in testing/synctest and take no time.
//
// An invalid argument causes a panic that names the function and the value.
package chaos
