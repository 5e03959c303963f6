package simulation

import (
	"cmp"
	"context"
	"io"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	mainHost  = "api.test"
	otherHost = "other.test"
)

// scenario is a traffic pattern, a server model, and the metrics to compute.
type scenario struct {
	name    string
	server  func() server
	metrics []metric

	rate     float64       // Poisson calls a second, to each host
	duration time.Duration // of the arrivals
	// workloads, if any, replace rate.
	workloads []workload
	burst     int // calls that start together at time zero
	fault     timeRange

	deadline    time.Duration // of each call; 0 means 10s
	clients     int           // that share the calls and no state; 0 means 1
	hasTwoHosts bool
	connections int // for all hosts together; 0 means no limit

	replicas *replicaSet // if set, it replaces server
}

// timeRange is an interval of a run. Times are relative to the start of the run.
type timeRange struct{ from, to time.Duration }

func (s timeRange) contains(at time.Duration) bool { return s.from <= at && at < s.to }

// workload is one stream of Poisson arrivals.
type workload struct {
	rate       float64
	drawTarget func(random *rand.Rand) target
}

// target describes a call's request. The zero target is an anonymous GET of the root.
type target struct {
	method, path, credential string
	// isAffected marks the calls that a partial failure applies to.
	isAffected bool
}

type call struct {
	target
	host            string
	client          int
	start, duration time.Duration
	succeeded       bool
	endpoint        int // of the attempt that is being served, from 1; 0 without a load balancer
	// random seeds this call's attempts, so that its nth attempt draws the same
	// numbers under every library, regardless of the call order.
	random *rand.Rand
}

// attempt is a request that reached the server.
type attempt struct {
	at       time.Duration
	status   int
	endpoint int
}

// runResult records the calls and attempts of one run.
type runResult struct {
	scenario
	calls    []*call
	attempts []attempt
}

// planCalls returns the calls in the order that they start. They depend only on seed.
func (s scenario) planCalls(seed uint64) (calls []*call) {
	random := rand.New(rand.NewPCG(seed, 0))
	hosts := []string{mainHost}
	if s.hasTwoHosts {
		hosts = append(hosts, otherHost)
	}
	add := func(start time.Duration) {
		calls = append(calls, &call{
			host:   hosts[random.IntN(len(hosts))],
			client: random.IntN(max(s.clients, 1)),
			start:  start,
			random: rand.New(rand.NewPCG(random.Uint64(), random.Uint64())),
		})
	}
	for _, w := range s.workloads {
		for at := secondsToDuration(random.ExpFloat64() / w.rate); at < s.duration; at += secondsToDuration(random.ExpFloat64() / w.rate) {
			add(at)
			calls[len(calls)-1].target = w.drawTarget(random)
		}
	}
	slices.SortFunc(calls, func(a, b *call) int { return cmp.Compare(a.start, b.start) })
	for range s.burst {
		add(0)
	}
	for at := time.Duration(0); s.rate > 0; add(at) {
		at += secondsToDuration(random.ExpFloat64() / (s.rate * float64(len(hosts))))
		if at >= s.duration {
			break
		}
	}
	return calls
}

func secondsToDuration(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

func (s scenario) run(t *testing.T, lib library, seed uint64) *runResult {
	t.Helper()
	result := &runResult{scenario: s, calls: s.planCalls(seed)}
	synctest.Test(t, func(t *testing.T) {
		net := &network{start: time.Now()}
		base, scheme := http.RoundTripper(net), "http"
		if s.replicas != nil {
			base, scheme = s.replicas.start(t, net, seed)
		} else {
			net.server = s.server()
		}
		if s.connections > 0 {
			net.connections = make(chan struct{}, s.connections)
		}
		clients := make([]*http.Client, max(s.clients, 1))
		for i := range clients {
			transport, err := lib.newTransport(base)
			require.NoError(t, err)
			clients[i] = &http.Client{Transport: transport}
		}
		var callers sync.WaitGroup
		for _, c := range result.calls {
			time.Sleep(c.start - net.now())
			callers.Go(func() {
				c.succeeded = c.sendRequest(clients[c.client], scheme, cmp.Or(s.deadline, 10*time.Second)) == http.StatusOK
				c.duration = net.now() - c.start
			})
		}
		callers.Wait()
		result.attempts = net.attempts
	})
	return result
}

type callKey struct{}

// sendRequest returns the status of a response that was read completely, or else zero.
func (c *call) sendRequest(client *http.Client, scheme string, deadline time.Duration) int {
	ctx, cancel := context.WithTimeout(context.WithValue(context.Background(), callKey{}, c), deadline)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, c.method, scheme+"://"+c.host+c.path, nil)
	if err != nil {
		panic(err)
	}
	if c.credential != "" {
		req.Header.Set("Authorization", "Bearer "+c.credential)
	}
	resp, err := client.Do(req)
	if err != nil {
		return 0
	}
	defer resp.Body.Close()
	if _, err := io.Copy(io.Discard, resp.Body); err != nil {
		return 0
	}
	return resp.StatusCode
}

// network is the transport under every library.
type network struct {
	start       time.Time
	connections chan struct{}

	mu       sync.Mutex
	server   server
	attempts []attempt
}

func (n *network) now() time.Duration { return time.Since(n.start) }

func (n *network) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx := req.Context()
	if n.connections != nil {
		select {
		case n.connections <- struct{}{}:
			defer func() { <-n.connections }()
		case <-ctx.Done():
		}
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}

	n.mu.Lock()
	c := ctx.Value(callKey{}).(*call)
	c.endpoint = slices.Index(endpointKeys, req.Header.Get(endpointKeyHeader)) + 1
	r := n.server(n.now(), c)
	n.attempts = append(n.attempts, attempt{n.now(), r.status, c.endpoint})
	n.mu.Unlock()

	timer := time.NewTimer(r.delay)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	text := http.StatusText(r.status)
	resp := &http.Response{StatusCode: r.status, Body: io.NopCloser(strings.NewReader(text)), ContentLength: int64(len(text)), Request: req}
	if r.status == http.StatusTooManyRequests {
		resp.Header = http.Header{"Retry-After": {"1"}}
	}
	if r.header != nil {
		resp.Header = r.header
	}
	if r.streamDuration > 0 {
		resp.Body, resp.ContentLength = &stream{ctx, r.streamDuration}, -1
	}
	return resp, nil
}

// stream is a body that blocks for a duration, and then ends.
type stream struct {
	ctx      context.Context
	duration time.Duration
}

func (s *stream) Read([]byte) (int, error) {
	timer := time.NewTimer(s.duration)
	defer timer.Stop()
	select {
	case <-timer.C:
		return 0, io.EOF
	case <-s.ctx.Done():
		return 0, s.ctx.Err()
	}
}

func (s *stream) Close() error { return nil }
