package propertytest_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"reflect"
	"runtime/debug"
	"time"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// secret is in every call's query and Authorization header.
const secret = "s3cret"

// A call is one caller's request, and its recorded outcome.
type call struct {
	scenario       *scenario
	random, server *randomSource
	id             string

	start                  time.Duration
	method, url            string
	key, upload, validator string
	cancelMode             string // how the caller stops waiting, if it does
	timeout                time.Duration
	readMode               string
	usesPolling            bool // the server responds with a job, which the caller polls

	payload  []byte
	cancelAt time.Time

	// Guarded by scenario.mu.
	file         content
	sendCount    int
	rejectedUpTo int // sends up to this one are no longer processed
	sideEffects  []*sideEffect
	notBefore    map[string]time.Time // by server and URL
	trace        []traceEntry
	resp         *http.Response
	returnedAt   time.Time
	err          error
	isEnded      bool
}

type traceEntry struct {
	at     time.Time
	format string
	args   []any
}

func (s *scenario) drawCall(id string, start time.Duration) *call {
	random := s.random
	c := &call{
		scenario: s, random: random.fork(), server: random.fork(), id: id, start: start, notBefore: map[string]time.Time{},
		method:     drawChoice(random, "GET", "GET", "GET", "POST", "POST", "POST", "POST", drawChoice(random, "HEAD", "PUT", "DELETE", "PATCH")),
		url:        drawChoice(random, primaryURL, primaryURL, primaryURL, "http://"+primaryHost+prefixPath, "http://other.test/v1"),
		key:        drawChoice(random, "", "", "", "", "Idempotency-Key", "X-Idempotency-Key", jobKey, "empty", "WithIdempotent"),
		upload:     drawChoice(random, validUploads...),
		validator:  drawChoice(random, "strong", "strong", "strong", "date", "weak", "none"),
		cancelMode: drawChoice(random, "", "", "", "", "", "cancel", "deadline", drawChoice(random, "Client.Timeout", "WithTimeouts")),
		timeout:    random.drawDelay(),
		readMode:   drawChoice(random, "all", "all", "all", "slowly", "part", "nothing", drawChoice(random, "omits Close", "closes during a Read")),
		file:       random.drawContent(),
	}
	if s.isOrderScenario {
		c.method, c.url, c.key = http.MethodPost, primaryURL, drawChoice(random, c.key, "Idempotency-Key")
	}
	if s.isDownloadScenario {
		c.method, c.file.size = http.MethodGet, max(c.file.size, 500)
	}
	if c.url += "/work"; random.drawOneIn(10) {
		c.url = c.url[:len(c.url)-len("work")] + "moved"
	}
	c.usesPolling = c.method == http.MethodPost && random.drawOneIn(6)
	if random.drawOneIn(12) && !s.isFaultFree {
		c.upload = drawChoice(random, faultyUploads...)
	}
	if c.method == http.MethodGet || c.method == http.MethodHead {
		c.upload = "none"
	}
	return c
}

func (c *call) String() string {
	return fmt.Sprintf("%s: %s %s, key %q, upload %s of %d bytes, validator %s, cancel mode %q after %v, reads %s, polls %t",
		c.id, c.method, c.url, c.key, c.upload, len(c.payload), c.validator, c.cancelMode, c.timeout, c.readMode, c.usesPolling)
}

// log adds to the trace of c, which is nil for a request that belongs to no call.
func (c *call) log(format string, args ...any) {
	if c != nil {
		c.scenario.withLock(func() { c.logLocked(format, args...) })
	}
}

func (c *call) logLocked(format string, args ...any) {
	c.trace = append(c.trace, traceEntry{time.Now(), format, args})
}

func (c *call) run(ctx context.Context) {
	s := c.scenario
	defer s.withLock(func() { c.isEnded = true })
	defer func() {
		if panicked := recover(); panicked != nil {
			s.reportViolation(c, "panic: %v\n%s", panicked, debug.Stack())
		}
	}()
	time.Sleep(c.start)
	client := *s.client
	ctx, release := c.applyCancelMode(ctx, &client)
	defer release()
	req, err := c.newRequest(ctx)
	if err != nil {
		panic(err)
	}
	before, startedAt := req.Clone(req.Context()), time.Now()

	resp, err := c.sendRequest(&client, req)

	s.withLock(func() { c.resp, c.err, c.returnedAt = resp, err, time.Now() })
	if req.Body != before.Body || *req.URL != *before.URL || req.Close || !reflect.DeepEqual(req.Header, before.Header) {
		s.reportViolation(c, "the caller's request was changed")
	}
	c.checkNotLate("Do", startedAt)
	if err != nil {
		c.log("Do: %v", err)
		c.checkError(err)
		return
	}
	c.log("Do: status %d, %+v", resp.StatusCode, roundtripper.ReportOf(resp, nil))
	c.consumeBody(resp)
}

// applyCancelMode applies c.cancelMode to ctx or client.
func (c *call) applyCancelMode(ctx context.Context, client *http.Client) (context.Context, func()) {
	release := func() {}
	switch c.cancelMode {
	case "":
		return ctx, release
	case "cancel":
		var cancel context.CancelFunc
		ctx, cancel = context.WithCancel(ctx)
		time.AfterFunc(c.timeout, cancel)
	case "deadline":
		ctx, release = context.WithTimeout(ctx, c.timeout)
	case "Client.Timeout":
		c.timeout += ms
		client.Timeout = c.timeout
	case "WithTimeouts":
		c.timeout += ms
		ctx = roundtripper.WithTimeouts(ctx, policies.Timeouts{Total: c.timeout})
	}
	c.cancelAt = time.Now().Add(c.timeout)
	return ctx, release
}

func (c *call) newRequest(ctx context.Context) (*http.Request, error) {
	header := http.Header{requestIDHeader: {c.id}, "Authorization": {"Bearer " + secret}}
	switch c.key {
	case "":
	case "empty":
		header.Set("Idempotency-Key", "")
	case "WithIdempotent":
		ctx = roundtripper.WithIdempotent(ctx)
	default:
		header.Set(c.key, "key-"+c.id)
	}
	if c.random.drawOneIn(20) {
		ctx = roundtripper.WithoutRetry(ctx)
	}
	req, err := http.NewRequestWithContext(ctx, c.method, c.url+"?token="+secret, nil)
	if err != nil {
		return nil, err
	}
	req.Header = header
	return req, c.attachUpload(req)
}

// consumeBody reads the body according to c.readMode, and checks every byte against the X-Content header.
func (c *call) consumeBody(resp *http.Response) {
	s, random := c.scenario, c.random
	file, err := parseContentHeader(resp.Header)
	if err != nil {
		s.reportViolation(c, "a response with status %d was not sent by any server", resp.StatusCode)
	}
	remaining := file.getBytes()
	if c.method == http.MethodHead && resp.Header.Get(localResponseHeader) == "" {
		remaining = nil
	}
	readCount := -1
	switch c.readMode {
	case "nothing":
		readCount = 0
	case "part", "omits Close":
		readCount = random.drawInt(0, 2)
	case "closes during a Read":
		time.AfterFunc(random.drawDelay(), func() { resp.Body.Close() })
	}
	if c.readMode != "omits Close" {
		defer resp.Body.Close()
	}

	buf := make([]byte, max(len(remaining)/drawChoice(random, 1, 3, 7), 16))
	for ; readCount != 0; readCount-- {
		if c.readMode == "slowly" {
			time.Sleep(random.drawDelay())
		}
		startedAt := time.Now()
		n, err := resp.Body.Read(buf)
		c.checkNotLate("Read", startedAt)
		if !bytes.HasPrefix(remaining, buf[:n]) {
			s.reportViolation(c, "wrong bytes, %d from the end of the body", len(remaining))
			return
		}
		switch remaining = remaining[n:]; {
		case err == nil:
			continue
		case err != io.EOF:
			c.log("Read: %v", err)
			s.incrementCounter("failed bodies")
			c.checkCause(err)
		case len(remaining) > 0:
			s.reportViolation(c, "EOF arrived %d bytes early", len(remaining))
		default:
			s.incrementCounter("complete bodies")
		}
		return
	}
}
