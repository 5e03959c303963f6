package propertytest_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/holdfast/holdfast/chaos"
)

// A scenario is one stack, its servers and faults, and the calls made through it.
type scenario struct {
	seed   uint64
	random *randomSource
	// isFaultFree is a scenario with no faults and default limits, where every call without a timeout must succeed.
	isFaultFree bool
	// isDownloadScenario is a scenario of GETs whose bodies are often truncated.
	isDownloadScenario bool
	// isOrderScenario is a scenario of POSTs with Fallback and Retry, where dials fail and responses are lost.
	isOrderScenario bool
	// reusesConnections is a scenario on net/http's own transport and server, which resends on reused connections.
	reusesConnections bool
	// mayAddCredentials is a base under which a route to another provider needs its own Transport.
	mayAddCredentials bool
	// passThrough chooses the position of one more layer, which must change no result. It may be nil.
	passThrough *randomSource
	stack       stackInfo
	faults      *chaos.Transport
	client      *http.Client
	calls       map[string]*call // by request id; complete before the first starts
	startedAt   time.Time

	mu                  sync.Mutex // also guards the fields of each call that the servers and the transport write
	setup               []string
	violations          []string
	firstFailedCall     *call
	counts              counters
	openBodies          map[*trackedBody]bool
	active              map[*exchange]bool
	pendingAttemptCount int // started and not ended, according to observer events
}

func newScenario(seed uint64) *scenario {
	return &scenario{
		seed: seed, random: newRandomSource(seed), calls: map[string]*call{}, counts: counters{},
		openBodies: map[*trackedBody]bool{}, active: map[*exchange]bool{},
	}
}

// maxRunTime exceeds the duration of any call that terminates.
const maxRunTime = 1000 * time.Hour

func (s *scenario) run(t *testing.T) {
	s.startedAt, s.isFaultFree, s.isDownloadScenario = time.Now(), s.random.drawOneIn(16), s.random.drawOneIn(8)
	s.isOrderScenario = !s.isDownloadScenario && s.random.drawOneIn(4)
	s.reusesConnections, s.mayAddCredentials = s.random.drawOneIn(6), s.random.drawOneIn(3)
	s.faults = chaos.New(s.newNetwork(t))
	s.drawStack()
	s.drawFaults()
	startSpread := drawChoice(s.random, 0, 0, 50, 1000, 20000)
	calls := make([]*call, drawChoice(s.random, 1, 3, 10, 25, 40))
	for i := range calls {
		calls[i] = s.drawCall(fmt.Sprint("call-", i), time.Duration(s.random.drawInt(0, startSpread))*ms+s.random.drawDelay()%ms)
		s.calls[calls[i].id] = calls[i]
	}
	s.counts["calls"], s.counts["scenarios"] = len(calls), 1

	// Half the scenarios have a cancellable context that stays active, as in a server.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if s.random.drawOneIn(2) {
		ctx = context.Background()
	}
	for _, c := range calls {
		go c.run(ctx)
	}
	s.stack.applyUpdates()
	waitUntilIdle()

	s.faults.SetEnabled(false)
	s.checkPermitsReleased()
	for _, c := range calls {
		c.checkAfterRun()
	}
	waitUntilIdle()
	s.checkNoLeaks()
}

func (s *scenario) newNetwork(t *testing.T) http.RoundTripper {
	if !s.reusesConnections {
		return chaos.Handler(http.HandlerFunc(s.serve))
	}
	server := httptest.NewTestServer(t, http.HandlerFunc(s.serve))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	transport := server.Client().Transport.(*http.Transport)
	transport.MaxIdleConnsPerHost = 10
	s.logSetup("network net/http, with reused connections")
	return transport
}

func waitUntilIdle() {
	time.Sleep(maxRunTime)
	synctest.Wait()
}

func (s *scenario) checkNoLeaks() {
	s.mu.Lock()
	open, pendingAttemptCount := slices.Collect(maps.Keys(s.openBodies)), s.pendingAttemptCount
	s.mu.Unlock()
	for _, body := range open {
		s.reportViolation(body.call, "%s was never closed", body.name)
	}
	if pendingAttemptCount != 0 {
		s.reportViolation(nil, "observers received %d more AttemptStarted than AttemptEnded events", pendingAttemptCount)
	}
}

// A trackedBody is a body that must be closed, and not be read after Close.
type trackedBody struct {
	io.Reader
	scenario *scenario
	call     *call
	name     string
	closer   io.Closer
}

func (s *scenario) trackBody(c *call, name string, source io.ReadCloser) io.ReadCloser {
	body := &trackedBody{source, s, c, name, source}
	s.withLock(func() { s.openBodies[body] = true })
	return body
}

func (body *trackedBody) Read(p []byte) (int, error) {
	var isOpen bool
	body.scenario.withLock(func() { isOpen = body.scenario.openBodies[body] })
	if !isOpen {
		return 0, fmt.Errorf("%s: %w", body.name, errReadAfterClose)
	}
	return body.Reader.Read(p)
}

func (body *trackedBody) Close() error {
	body.scenario.withLock(func() { delete(body.scenario.openBodies, body) })
	return body.closer.Close()
}

func (s *scenario) withLock(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *scenario) incrementCounter(name string) { s.withLock(func() { s.counts[name]++ }) }

func (s *scenario) logSetup(format string, args ...any) {
	s.withLock(func() { s.setup = append(s.setup, fmt.Sprintf(format, args...)) })
}

// reportViolation records a violated invariant; c may be nil.
func (s *scenario) reportViolation(c *call, format string, args ...any) {
	text := "VIOLATION: " + fmt.Sprintf(format, args...)
	s.withLock(func() {
		if c != nil {
			text += " (" + c.id + ")"
		}
		if s.violations = append(s.violations, text); s.firstFailedCall == nil {
			s.firstFailedCall = c
		}
	})
}

// formatTrace prints the violations, the scenario, and the trace of the first affected call.
func (s *scenario) formatTrace() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	lines := slices.Concat(s.violations[:min(len(s.violations), 3)], s.setup)
	if s.firstFailedCall != nil {
		lines = append(lines, s.firstFailedCall.String())
		for _, e := range s.firstFailedCall.trace {
			lines = append(lines, fmt.Sprintf("  %v: %s", e.at.Sub(s.startedAt), fmt.Sprintf(e.format, e.args...)))
		}
	}
	return strings.Join(lines, "\n")
}

// counters counts events by name.
type counters map[string]int

func (c counters) add(other counters) {
	for name, n := range other {
		c[name] += n
	}
}

func (c counters) String() string {
	var counts []string
	for _, name := range slices.Sorted(maps.Keys(c)) {
		counts = append(counts, fmt.Sprint(c[name], " ", name))
	}
	return strings.Join(counts, ", ")
}
