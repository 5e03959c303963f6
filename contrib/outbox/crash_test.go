package outbox_test

import (
	"bufio"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/outbox"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

var killCount = flag.Int("outbox.kills", 6, "how often to kill the process that enqueues and delivers")

// childVariable makes the test binary run as the child process.
const childVariable = "HOLDFAST_OUTBOX_CHILD"

// processRun configures one run of the child process.
type processRun struct {
	Dir, URL   string
	Number     int
	Reconciles bool
	// KillPoint, if set, makes the process store one job and wait to be killed in "delivery" or in "handler".
	// With "exit", it stores nothing, and Handle exits the process on the entry named "poison".
	KillPoint string
}

// generateContent derives a body of up to 300 KB from name.
func generateContent(name string) string {
	return strings.Repeat(name+"\n", 1<<(crc32.ChecksumIEEE([]byte(name))%15))
}

func (p processRun) newConfig(onHandled func(name string)) outbox.Config {
	transport := transportFunc(func(req *http.Request) (*http.Response, error) {
		req = req.Clone(req.Context())
		req.Header.Set("Run-Number", strconv.Itoa(p.Number))
		return http.DefaultTransport.RoundTrip(req)
	})
	cfg := outbox.Config{Transport: transport, BaseDelay: time.Millisecond, MaxDelay: 5 * time.Millisecond}
	cfg.OnFailure = func(outbox.Entry, error) {} // expected, and too many to log
	cfg.Handle = func(_ context.Context, entry outbox.Entry, resp *http.Response) error {
		name := entry.Header.Get("X-Request-Id")
		if responseBody, err := io.ReadAll(resp.Body); err != nil || string(responseBody) != generateContent("response "+name) {
			name = "corrupt response"
		}
		onHandled(name)
		return nil
	}
	if p.Reconciles {
		cfg.Reconcile = func(_ context.Context, entry outbox.Entry) (*http.Response, error) {
			resp, err := (&http.Client{Transport: transport}).Get(p.URL + "/" + entry.Header.Get("X-Request-Id"))
			if err == nil && resp.StatusCode == http.StatusNotFound {
				err = policies.ErrAbsent
			}
			return resp, err
		}
	}
	return cfg
}

func must[T any](value T, err error) T {
	if err != nil {
		fmt.Println("failed", err)
		os.Exit(1)
	}
	return value
}

const exitCodeHandle = 7

func listStates(box *outbox.Outbox) (states []outbox.State) {
	for entry, err := range box.List() {
		states = append(states, must(entry, err).State)
	}
	return states
}

func runChild(runJSON string) {
	var run processRun
	must(0, json.Unmarshal([]byte(runJSON), &run))
	cfg := run.newConfig(func(name string) { fmt.Println("handled", name) })
	waitForKill := func() {
		fmt.Println("ready for kill")
		select {}
	}
	switch base := cfg.Transport; run.KillPoint {
	case "handler":
		cfg.Handle = func(context.Context, outbox.Entry, *http.Response) error { waitForKill(); return nil }
	case "exit":
		handle := cfg.Handle
		cfg.Handle = func(ctx context.Context, entry outbox.Entry, resp *http.Response) error {
			if entry.Header.Get("X-Request-Id") == "poison" {
				os.Exit(exitCodeHandle)
			}
			return handle(ctx, entry, resp)
		}
	case "delivery":
		cfg.Transport = transportFunc(func(req *http.Request) (*http.Response, error) {
			defer waitForKill()
			return base.RoundTrip(req)
		})
	}
	box := must(outbox.Open(run.Dir, cfg))
	go func() { must(0, box.Run(context.Background())) }()
	switch run.KillPoint {
	case "exit":
		for slices.ContainsFunc(listStates(box), func(state outbox.State) bool { return state != outbox.Parked && state != outbox.Dead }) {
			time.Sleep(5 * time.Millisecond)
		}
		os.Exit(0)
	case "handler", "delivery":
		run.storeRequest(box, "plain-only", false)
	default:
		fmt.Println("ready for kill")
		for _, kind := range []string{"keyed", "plain"} {
			go func() {
				for n := range 100 {
					run.storeRequest(box, fmt.Sprintf("%s-%d-%d", kind, run.Number, n), n%2 == 0)
					time.Sleep(rand.N(6 * time.Millisecond))
				}
			}()
		}
	}
	_, _ = io.Copy(io.Discard, os.Stdin) // returns when the parent exits
	os.Exit(1)
}

func (p processRun) storeRequest(box *outbox.Outbox, name string, routed bool) {
	req := must(http.NewRequest(http.MethodPost, p.URL+"/"+name, strings.NewReader(generateContent(name))))
	req.Header.Set("X-Request-Id", name)
	if strings.HasPrefix(name, "keyed") {
		req.Header.Set("Idempotency-Key", "key of "+name)
	}
	if routed {
		must(roundtripper.Chain(refuseConnection, roundtripper.Fallback(p.URL, box.Route())).RoundTrip(req)).Body.Close()
	} else {
		must(box.Enqueue(req))
	}
	fmt.Println("acknowledged", name)
}

func (p processRun) newCommand() *exec.Cmd {
	child := exec.Command(os.Args[0])
	child.Env = append(os.Environ(), childVariable+"="+string(must(json.Marshal(p))), "GORACE=atexit_sleep_ms=0")
	child.Stderr = os.Stderr
	return child
}

// killAfter starts the process, and kills it once beforeKill returns. It returns the output lines, grouped by their first word.
func (p processRun) killAfter(t *testing.T, beforeKill func(ready <-chan struct{})) map[string][]string {
	child := p.newCommand()
	defer must(child.StdinPipe()).Close()
	lines := bufio.NewScanner(must(child.StdoutPipe()))
	require.NoError(t, child.Start())

	output, ready, finished := map[string][]string{}, make(chan struct{}), make(chan struct{})
	go func() {
		defer close(finished)
		signal := sync.OnceFunc(func() { close(ready) })
		defer signal()
		for lines.Scan() {
			word, name, _ := strings.Cut(lines.Text(), " ")
			if output[word] = append(output[word], name); word == "ready" {
				signal()
			}
		}
	}()
	beforeKill(ready)
	require.NoError(t, child.Process.Kill())
	<-finished
	require.Error(t, child.Wait())
	require.Empty(t, output["failed"])
	return output
}

// deduplicatingServer processes each idempotency key once, and every request without a key.
type deduplicatingServer struct {
	mu              sync.Mutex
	currentRun      string
	dropsResponses  bool
	keys            map[string]bool
	processedCounts map[string]int

	corruptBodyCount, replayCount, foundCount, absentCount int
}

func startDeduplicatingServer(t *testing.T, dropsResponses bool) (*deduplicatingServer, string) {
	handler := &deduplicatingServer{dropsResponses: dropsResponses, keys: map[string]bool{}, processedCounts: map[string]int{}}
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return handler, server.URL
}

// setCurrentRun rejects requests still in flight from earlier runs, which makes ErrAbsent final.
func (s *deduplicatingServer) setCurrentRun(next processRun) processRun {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.currentRun = strconv.Itoa(next.Number)
	return next
}

func (s *deduplicatingServer) ServeHTTP(w http.ResponseWriter, req *http.Request) {
	body, err := io.ReadAll(req.Body)
	name, key := req.URL.Path[1:], req.Header.Get("Idempotency-Key")
	time.Sleep(rand.N(2 * time.Millisecond))
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case err != nil || req.Header.Get("Run-Number") != s.currentRun:
		panic(http.ErrAbortHandler)
	case req.Method == http.MethodGet && s.processedCounts[name] == 0:
		s.absentCount++
		w.WriteHeader(http.StatusNotFound)
		return
	case req.Method == http.MethodGet:
		s.foundCount++
	case string(body) != generateContent(name):
		s.corruptBodyCount++
	case s.keys[key]:
		s.replayCount++
	default:
		s.keys[key] = key != ""
		if s.processedCounts[name]++; s.dropsResponses && rand.N(20) == 0 {
			panic(http.ErrAbortHandler)
		}
	}
	_, _ = io.WriteString(w, generateContent("response "+name))
}

// reopenDirectory opens the child's outbox in this process.
func reopenDirectory(t *testing.T, run processRun, handled *eventRecorder[string]) *testOutbox {
	r := newTestOutbox(t, run.newConfig(func(name string) { handled.add(name) }))
	r.dir = run.Dir
	r.reopen()
	return r
}

func TestKillsCauseNoLossOrDuplicate(t *testing.T) {
	server, url := startDeduplicatingServer(t, true)
	dir, random := t.TempDir(), rand.New(rand.NewPCG(1, 2))
	var acknowledged []string
	var handled eventRecorder[string]
	for number := range *killCount {
		output := server.setCurrentRun(processRun{Dir: dir, URL: url, Number: number, Reconciles: number%3 != 0}).killAfter(t, func(ready <-chan struct{}) {
			if number%8 == 0 { // while it starts and recovers
				time.Sleep(time.Duration(random.Int64N(int64(30 * time.Millisecond))))
				return
			}
			<-ready
			time.Sleep(time.Duration(random.Int64N(int64(150 * time.Millisecond))))
		})
		acknowledged = append(acknowledged, output["acknowledged"]...)
		handled.items = append(handled.items, output["handled"]...)
	}

	r := reopenDirectory(t, server.setCurrentRun(processRun{Dir: dir, URL: url, Number: *killCount, Reconciles: true}), &handled)
	r.drain()
	parked := r.listEntries()
	for _, entry := range parked {
		if entry.Failure != "process crashed" { // one entry's callbacks can be killed 3 times
			assert.Equal(t, outbox.Parked, entry.State)
			assert.Empty(t, entry.Key)
		}
		require.NoError(t, r.Retry(entry.ID))
	}
	r.drain()
	require.NoError(t, r.Close())
	r.reopen()
	r.assertEmpty()

	server.setCurrentRun(processRun{Number: -1})
	handleCounts := map[string]int{}
	for _, name := range handled.snapshot() {
		handleCounts[name]++
	}
	for _, name := range acknowledged {
		assert.Contains(t, server.processedCounts, name, "acknowledged and lost")
	}
	for name, count := range server.processedCounts {
		assert.Equal(t, 1, count, "processed count of %s", name)
		assert.Positive(t, handleCounts[name], "the response to %s was lost", name)
	}
	assert.Zero(t, server.corruptBodyCount+handleCounts["corrupt response"])
	t.Logf("%d kills: %d acknowledged, %d processed, %d deduplicated by key, %d parked or dead, %d reconciled as done and %d as absent, %d handled again",
		*killCount, len(acknowledged), len(server.processedCounts), server.replayCount, len(parked), server.foundCount, server.absentCount, len(handled.snapshot())-len(handleCounts))
}

func TestKillAfterServerProcessedCausesNoResend(t *testing.T) {
	for killPoint, expectedHandled := range map[string][]string{"delivery": nil, "handler": {"plain-only"}} {
		t.Run("in the "+killPoint, func(t *testing.T) {
			server, url := startDeduplicatingServer(t, false)
			run := server.setCurrentRun(processRun{Dir: t.TempDir(), URL: url, KillPoint: killPoint})
			run.killAfter(t, func(ready <-chan struct{}) {
				<-ready
				_, err := outbox.Open(run.Dir, outbox.Config{})
				assert.ErrorIs(t, err, outbox.ErrLocked, "Open in a second process")
			})
			var handled eventRecorder[string]
			r := reopenDirectory(t, run, &handled)
			r.drain()

			server.setCurrentRun(processRun{Number: -1})
			assert.Equal(t, map[string]int{"plain-only": 1}, server.processedCounts)
			assert.Equal(t, expectedHandled, handled.snapshot())
			assert.Len(t, r.listEntries(), 1-len(expectedHandled))
		})
	}
}

func TestEntryThatCrashesHandleBecomesDeadWithoutCrashLoop(t *testing.T) {
	const neighborCount = 40
	server, url := startDeduplicatingServer(t, false)
	run := server.setCurrentRun(processRun{Dir: t.TempDir(), URL: url, KillPoint: "exit"})
	var handled eventRecorder[string]
	r := reopenDirectory(t, run, &handled)
	enqueueNamed := func(name string) string {
		return r.enqueue(newRequest(t, http.MethodPost, url+"/"+name, strings.NewReader(generateContent(name)), "X-Request-Id", name))
	}
	poisonID := enqueueNamed("poison")
	for i := range neighborCount {
		enqueueNamed(fmt.Sprint("plain-", i))
	}

	var unknownCounts []int // after each start
	for exitCode := exitCodeHandle; exitCode == exitCodeHandle && len(unknownCounts) < 10; {
		require.NoError(t, r.Close())
		child := run.newCommand()
		_ = child.Run() // the exit code is checked instead
		exitCode = child.ProcessState.ExitCode()
		r.reopen()
		unknownCounts = append(unknownCounts, len(slices.DeleteFunc(r.listEntries(), func(entry outbox.Entry) bool { return !entry.OutcomeUnknown })))
	}

	require.Len(t, unknownCounts, 4, "three crashes and one complete run")
	assert.LessOrEqual(t, unknownCounts[0], 3, "only deliveries in flight at the first crash")
	assert.Equal(t, unknownCounts[0], unknownCounts[3])
	assert.Len(t, r.listEntries(), 1+unknownCounts[0])
	assert.Equal(t, outbox.Dead, r.getEntry(poisonID).State)
	assert.Equal(t, "process crashed", r.getEntry(poisonID).Failure)

	require.NoError(t, r.Retry(poisonID))
	r.drain()
	assert.Equal(t, []string{"poison"}, handled.snapshot())
	server.setCurrentRun(processRun{Number: -1})
	assert.Equal(t, 1, server.processedCounts["poison"])
}
