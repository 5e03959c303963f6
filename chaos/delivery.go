package chaos

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net/http"
	"net/http/httptrace"
	"time"
)

// Latency delays the response for d, after the server has processed the request.
// With [Forever], there is no response.
func Latency(d time.Duration) Rule {
	mustBeNonNegative("Latency", d)
	return newLatencyRule("Latency("+formatDuration(d)+")", func(*rand.Rand) time.Duration { return d })
}

// Jitter is a [Latency] sampled uniformly from minLatency to maxLatency.
func Jitter(minLatency, maxLatency time.Duration) Rule {
	must(0 <= minLatency && minLatency <= maxLatency, "Jitter: minLatency is %v and maxLatency is %v; expected 0 <= minLatency <= maxLatency", minLatency, maxLatency)
	return newLatencyRule(fmt.Sprintf("Jitter(%v, %v)", minLatency, formatDuration(maxLatency)), func(random *rand.Rand) time.Duration {
		return minLatency + time.Duration(random.Uint64N(uint64(maxLatency-minLatency)+1))
	})
}

// LongTail is a log-normal [Latency]: median and p99 are its 50th and 99th percentiles.
func LongTail(median, p99 time.Duration) Rule {
	must(0 < median && median <= p99, "LongTail: median is %v and p99 is %v; expected 0 < median <= p99", median, p99)
	const z99 = 2.3263478740 // the standard normal distribution's 99th percentile
	sigma := math.Log(float64(p99)/float64(median)) / z99
	return newLatencyRule(fmt.Sprintf("LongTail(%v, %v)", median, formatDuration(p99)), func(random *rand.Rand) time.Duration {
		return time.Duration(min(float64(median)*math.Exp(sigma*random.NormFloat64()), float64(Forever/2)))
	})
}

func newLatencyRule(name string, sample func(*rand.Rand) time.Duration) Rule {
	return newRule(name, stageResponseDelay, func(req *http.Request, next nextTransport) (*http.Response, error) {
		conn, d := newSimulatedConn(req), sample(rand.New(rand.NewPCG(next.seed, 0)))
		resp, err := next.send(conn.withoutFirstByteHook())
		if ctxErr := sleep(req.Context(), d); ctxErr != nil {
			if err == nil {
				resp.Body.Close()
			}
			return nil, ctxErr
		}
		if err == nil {
			conn.fireGotFirstByte()
		}
		return resp, err
	})
}

// LoseReply lets the server process the request, and closes the connection as its
// response begins: the error is io.EOF. If the client resends the request, it is processed twice.
func LoseReply() Rule {
	return disableReuse(newRule("LoseReply", stageResponseDelay, func(req *http.Request, next nextTransport) (*http.Response, error) {
		resp, err := next.send(newSimulatedConn(req).withoutFirstByteHook())
		if err != nil {
			return nil, err
		}
		resp.Body.Close()
		return nil, io.EOF
	}))
}

// withoutFirstByteHook returns a request whose trace has no GotFirstResponseByte hook.
func (conn simulatedConn) withoutFirstByteHook() *http.Request {
	if conn.trace.GotFirstResponseByte == nil {
		return conn.req
	}
	trace := *conn.trace
	trace.GotFirstResponseByte = nil
	return conn.replaceTrace(&trace)
}

const maxDuplicateSize = 128 << 20

var errBodyTooLarge = errors.New("chaos: Duplicate holds the request body in memory, and this one is over 128 MiB")

// Duplicate delivers the request twice, as a proxy that retries does. The caller sees one
// exchange, and the second response. The body is held in memory, and a request with over 128 MiB
// fails before it is sent.
func Duplicate() Rule {
	return newRule("Duplicate", stageDeliver, func(req *http.Request, next nextTransport) (*http.Response, error) {
		if req.ContentLength > maxDuplicateSize {
			return nil, failRequest(req, errBodyTooLarge)
		}
		conn := newSimulatedConn(req)
		conn.open(func(error) {})
		body, err := readUpload(req)
		conn.fireWroteRequest(err)
		if err != nil {
			return nil, err
		}
		first, err := next.send(conn.cloneWithBody(body))
		if err != nil {
			return nil, err
		}
		first.Body.Close()
		second, err := next.send(conn.cloneWithBody(body))
		if err == nil {
			conn.fireGotFirstByte()
		}
		return second, err
	})
}

func readUpload(req *http.Request) ([]byte, error) {
	if req.Body == nil {
		return nil, nil
	}
	ctx := req.Context()
	stop := context.AfterFunc(ctx, func() { req.Body.Close() }) // ends a blocked Read
	body, err := io.ReadAll(io.LimitReader(req.Body, maxDuplicateSize+1))
	if stop() {
		req.Body.Close()
	}
	if len(body) > maxDuplicateSize {
		return nil, errBodyTooLarge
	}
	return body, cmp.Or(context.Cause(ctx), err)
}

// cloneWithBody returns a copy of the request that sends body, without firing the trace's hooks.
func (conn simulatedConn) cloneWithBody(body []byte) *http.Request {
	// The dial's hooks are a separate context value, which only a trace with a dial hook replaces.
	out := conn.replaceTrace(&httptrace.ClientTrace{ConnectStart: func(_, _ string) {}})
	if hasBody(out) {
		out.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
		out.Body, _ = out.GetBody()
	}
	return out
}
