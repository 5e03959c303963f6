package simulation

import (
	"context"
	"fmt"
	"io"
	"log"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// replicaSet is a connection-level balancer in front of net/http's server. One replica responds only with 503.
type replicaSet struct {
	count, brokenIndex  int
	isHTTP2, isRotating bool
	maxIdleConns        int
	latency             time.Duration
}

func drawBrokenReplica(random *rand.Rand) scenario {
	count, rate := 2+random.IntN(5), drawLogUniform(random, 2, 50)
	replicas := &replicaSet{
		count: count, brokenIndex: random.IntN(count), isHTTP2: random.IntN(2) == 0, isRotating: random.IntN(2) == 0,
		maxIdleConns: []int{http.DefaultMaxIdleConnsPerHost, 100}[random.IntN(2)], latency: secondsToDuration(drawLogUniform(random, 0.005, 0.5)),
	}
	if random.IntN(2) == 0 {
		replicas.brokenIndex = 0 // so that single-connection clients use it
	}
	return scenario{name: fmt.Sprintf("%.1f/s, %+v", rate, *replicas), rate: rate, duration: time.Minute, replicas: replicas}
}

// start returns net/http's own transport and the scheme to use with it. It records attempts in n.
func (r *replicaSet) start(t *testing.T, n *network, seed uint64) (base http.RoundTripper, scheme string) {
	type isBrokenKey struct{}
	shared := &call{random: rand.New(rand.NewPCG(seed, 2))}
	server := httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		n.mu.Lock()
		resp := shared.respond(r.latency)
		if req.Context().Value(isBrokenKey{}).(bool) {
			resp = shared.reject(http.StatusServiceUnavailable)
		}
		n.attempts = append(n.attempts, attempt{at: n.now(), status: resp.status})
		n.mu.Unlock()
		time.Sleep(resp.delay)
		w.WriteHeader(resp.status)
		_, _ = io.WriteString(w, http.StatusText(resp.status))
	}))
	index, assignment := -1, rand.New(rand.NewPCG(seed, 3))
	server.Config.ConnContext = func(ctx context.Context, _ net.Conn) context.Context {
		n.mu.Lock()
		defer n.mu.Unlock()
		if index = (index + 1) % r.count; !r.isRotating {
			index = assignment.IntN(r.count)
		}
		return context.WithValue(ctx, isBrokenKey{}, index == r.brokenIndex)
	}
	server.EnableHTTP2, server.Config.ErrorLog = r.isHTTP2, log.New(io.Discard, "", 0)
	transport := server.Client().Transport.(*http.Transport)
	if transport.MaxIdleConnsPerHost = r.maxIdleConns; r.isHTTP2 {
		return transport, "https"
	}
	return transport, "http"
}

func checkBrokenReplica(actual, _ *runResult) string {
	if value := computeRatio(len(actual.attempts), len(actual.calls)); value > 1.3 {
		return fmt.Sprintf("%.2f attempts a call, over 1.3. ", value) + checkSuccess(actual, 99.5)
	}
	return checkSuccess(actual, 99.5)
}

// Broken connections respond first, so they take the idle pool, and healthy ones are closed after one call.
func TestBrokenConnectionsDoNotFillASmallPool(t *testing.T) {
	replicas := &replicaSet{count: 2, isRotating: true, maxIdleConns: http.DefaultMaxIdleConnsPerHost, latency: 300 * time.Millisecond}
	assert.Empty(t, checkSuccess(scenario{rate: 12, duration: time.Minute, replicas: replicas}.run(t, holdfast, 13), 99.5))
}
