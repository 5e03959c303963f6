package chaos_test

import (
	"fmt"
	"math"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
)

var status500 = chaos.Status(500)

func TestRulesCountRequests(t *testing.T) {
	for name, tt := range map[string]struct {
		rule     chaos.Rule
		expected []int
	}{
		"zero rule":          {chaos.Rule{}, []int{200, 200}},
		"always":             {status500, []int{500, 500}},
		"first":              {status500.First(2), []int{500, 500, 200}},
		"nth":                {status500.Nth(2), []int{200, 500, 200, 200}},
		"every":              {status500.Every(2), []int{200, 500, 200, 500}},
		"counts combine":     {status500.Every(2).First(3), []int{200, 500, 200, 200}},
		"never":              {status500.Probability(0), []int{200, 200}},
		"certain":            {status500.Probability(1), []int{500, 500}},
		"sequence":           {chaos.Sequence(status500, chaos.Pass(), chaos.Status(429)), []int{500, 200, 429, 200}},
		"narrowed sequence":  {chaos.Sequence(status500, chaos.Status(429)).Every(2), []int{200, 500, 200, 429, 200, 200}},
		"each rule sees all": {chaos.All(status500.Nth(1), chaos.Status(429).First(2)), []int{500, 429, 200}},
	} {
		t.Run(name, func(t *testing.T) {
			for range 2 { // a Rule keeps no count of its own
				assert.Equal(t, tt.expected, getStatuses(t, chaos.New(stub, tt.rule), len(tt.expected)))
			}
		})
	}
}

func TestRulesMatchRequests(t *testing.T) {
	shared := status500.Method("GET").Host("a.test").Path("/")
	x, _ := shared.Path("/x"), shared.Path("/y")
	for name, tt := range map[string]struct {
		rule                               chaos.Rule
		unmatchedRequests, matchedRequests []string
	}{
		"method":                 {status500.Method("post", "PUT"), []string{"GET http://a.test"}, []string{"POST http://a.test", "PUT http://a.test"}},
		"host":                   {status500.Host("A.test"), []string{"GET http://aa.test"}, []string{"GET http://a.test", "GET http://a.test:81"}},
		"host and port":          {status500.Host("a.test:443"), []string{"GET http://a.test"}, []string{"GET https://a.test", "GET http://a.test:443"}},
		"IPv6 host":              {status500.Host("[::1]"), []string{"GET http://[::2]"}, []string{"GET http://[::1]", "GET http://[::1]:81"}},
		"path":                   {status500.Path("/v1/"), []string{"GET http://a.test/v10", "GET http://a.test"}, []string{"GET http://a.test/v1", "GET http://a.test/v1/x?q"}},
		"predicate":              {status500.If(func(r *http.Request) bool { return r.URL.RawQuery != "" }), []string{"GET http://a.test"}, []string{"GET http://a.test?q"}},
		"match before count":     {status500.First(1).Method("POST"), []string{"GET http://a.test"}, []string{"POST http://a.test"}},
		"copies are independent": {x, []string{"GET http://a.test/y"}, []string{"GET http://a.test/x"}},
	} {
		t.Run(name, func(t *testing.T) {
			rt := chaos.New(stub, tt.rule)
			for i, line := range slices.Concat(tt.unmatchedRequests, tt.matchedRequests) {
				method, url, _ := strings.Cut(line, " ")
				resp, _, err := fetchBody(rt, newRequest(t, method, url, nil))
				require.NoError(t, err)
				assert.Equal(t, i >= len(tt.unmatchedRequests), resp.StatusCode == http.StatusInternalServerError, line)
			}
		})
	}
}

func TestWindowCountsFromWhenRulesAreSet(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := chaos.New(stub)
		time.Sleep(time.Hour)
		rt.SetRules(status500.Between(time.Second, 3*time.Second))
		for _, expected := range []int{200, 500, 500, 200} {
			assert.Equal(t, []int{expected}, getStatuses(t, rt, 1))
			time.Sleep(time.Second)
		}
	})
}

func TestProbabilityIsTheFractionOfRequests(t *testing.T) {
	rt := chaos.New(stub, chaos.Latency(0).Probability(0.2))
	rt.SetSeed(1)
	getStatuses(t, rt, 10_000)
	assert.InDelta(t, 2000, rt.Stats().Faults, 150)
}

func TestSeedGivesTheSameFaults(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rt := chaos.New(chaos.Handler(helloHandler), status500.Probability(0.5), chaos.Jitter(0, time.Second), chaos.Download.Slice(1, 5, time.Second))
		run := func() ([]int, time.Duration) {
			start := time.Now()
			return getStatuses(t, rt, 64), time.Since(start)
		}
		first, elapsed := run()
		rt.SetSeed(rt.Seed())
		repeated, repeatedElapsed := run()
		assert.Equal(t, first, repeated)
		assert.Equal(t, elapsed, repeatedElapsed)

		rt.SetSeed(chaos.New(stub).Seed())
		other, _ := run()
		assert.NotEqual(t, first, other)
	})
}

func TestSeedGivesEachRequestTheSameFaultsInAnyOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		type outcome struct {
			status  int
			latency time.Duration
		}
		// The first rule depends on the order, which must not shift the samples of the others.
		rules := []chaos.Rule{chaos.Latency(0).First(10).Probability(0.5), status500.Probability(0.5), chaos.Jitter(0, time.Second)}
		sendAll := func(port string, ids []int) map[int][]outcome {
			rt, outcomes := chaos.New(stub, rules...), map[int][]outcome{}
			rt.SetSeed(7)
			for _, id := range ids {
				start := time.Now()
				resp, _, err := fetchBody(rt, newRequest(t, http.MethodGet, fmt.Sprintf("http://api.test:%s/%d?page=%d", port, id/10, id%10), nil))
				require.NoError(t, err)
				outcomes[id] = append(outcomes[id], outcome{resp.StatusCode, time.Since(start)})
			}
			return outcomes
		}
		ids := make([]int, 300)
		for i := range ids {
			ids[i] = i % 100
		}
		expected := sendAll("8001", ids)
		slices.Reverse(ids)
		assert.Equal(t, expected, sendAll("8002", ids))
		assert.NotEqual(t, expected[0][0], expected[0][1], "a retry is sampled independently")
		assert.NotEqual(t, expected[0][0], expected[1][0], "the query distinguishes requests")
	})
}

func TestRulesAreSampledIndependently(t *testing.T) {
	rt := chaos.New(stub, chaos.Latency(0).Probability(0.5), chaos.Latency(0).Probability(0.5))
	rt.SetSeed(1)
	getStatuses(t, rt, 4000)
	var requestsByFaultCount [3]float64
	for _, entry := range rt.Log() {
		requestsByFaultCount[len(entry.Faults)]++
	}
	assert.InEpsilonSlice(t, []float64{1000, 2000, 1000}, requestsByFaultCount[:], 0.1)
}

func TestRulesChangeWhileRunning(t *testing.T) {
	rt := chaos.New(stub, status500.First(2))
	assert.Equal(t, []int{500}, getStatuses(t, rt, 1))
	rt.SetEnabled(false)
	assert.Equal(t, []int{200, 200}, getStatuses(t, rt, 2))
	rt.SetEnabled(true)
	assert.Equal(t, []int{500, 200}, getStatuses(t, rt, 2))
	rt.SetRules(chaos.Status(429).First(1))
	assert.Equal(t, []int{429, 200}, getStatuses(t, rt, 2))
}

func TestCountsAreExactUnderConcurrency(t *testing.T) {
	rt := chaos.New(stub, status500.Every(4))
	req := newRequest(t, http.MethodGet, apiURL, nil)
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			for range 50 {
				_, _, _ = fetchBody(rt, req)
				rt.SetSeed(uint64(len(rt.Log())))
			}
		})
	}
	wg.Wait()
	assert.Equal(t, chaos.Stats{Requests: 400, Faults: 100, Deliveries: 300}, rt.Stats())
}

func TestInvalidArgumentPanicsWithFunctionName(t *testing.T) {
	for expected, f := range map[string]func(){
		"chaos: Probability: NaN is not between 0 and 1":                                func() { status500.Probability(math.NaN()) },
		"chaos: Nth: 0 is below 1":                                                      func() { status500.Nth(0) },
		"chaos: Every: 0 is below 1":                                                    func() { status500.Every(0) },
		"chaos: Between: from is 2s and to is 1s; expected 0 <= from <= to":             func() { status500.Between(2*time.Second, time.Second) },
		`chaos: Host: "http://a.test" is not a host or a host:port`:                     func() { status500.Host("http://a.test") },
		`chaos: Path: "v1" does not start with a slash`:                                 func() { status500.Path("v1") },
		"chaos: Status: 101 is not between 200 and 999":                                 func() { chaos.Status(101) },
		"chaos: Latency: -1ns is negative":                                              func() { chaos.Latency(-1) },
		"chaos: Cut: byte -1 is negative":                                               func() { chaos.Upload.Cut(-1) },
		"chaos: Cut(1): the Direction is neither Upload nor Download":                   func() { chaos.Direction(0).Cut(1) },
		"chaos: Throttle: bytesPerSecond is 0; it must be positive":                     func() { chaos.Upload.Throttle(0) },
		"chaos: Slice: minSize is 0 and maxSize is 1; expected 1 <= minSize <= maxSize": func() { chaos.Upload.Slice(0, 1, 0) },
		"chaos: LongTail: median is 0s and p99 is 1s; expected 0 < median <= p99":       func() { chaos.LongTail(0, time.Second) },
	} {
		assert.PanicsWithValue(t, expected, f)
	}
}
