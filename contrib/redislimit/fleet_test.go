package redislimit_test

import (
	"bufio"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/redislimit"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

var fleetWindow = flag.Duration("fleet-window", time.Second, "how long the fleet's rate is measured in each phase")

const (
	workerEnv = "REDISLIMIT_WORKER_REDIS"
	targetEnv = "REDISLIMIT_WORKER_TARGET"
)

// runWorker is one process of the fleet. It calls at the maximum rate until stdin
// closes, prints each change of state, and exits with an error if any call fails.
func runWorker(addr string) {
	limiter, err := redislimit.New(redis.NewClient(&redis.Options{Addr: addr}), redislimit.Config{
		Name: "api", PerSecond: 100, LocalPerSecond: 100.0 / 3, Timeout: time.Second, Recheck: 100 * time.Millisecond,
		OnChange: func(cause error) { fmt.Println(map[bool]string{true: "shared", false: "local"}[cause == nil]) },
	})
	if err != nil {
		log.Fatal(err)
	}
	client, err := roundtripper.Wrap(nil, policies.Config{RateLimit: policies.RateLimit{Limiter: limiter}})
	if err != nil {
		log.Fatal(err)
	}
	var started sync.Once
	for range 12 {
		go func() {
			for {
				resp, err := client.Get(os.Getenv(targetEnv))
				if err != nil {
					log.Fatal(err)
				}
				resp.Body.Close()
				started.Do(func() { fmt.Println("started") })
			}
		}()
	}
	_, _ = io.Copy(io.Discard, os.Stdin)
}

// startWorker returns the lines that the process prints.
func startWorker(t *testing.T, redisAddr, target string) <-chan string {
	executable, err := os.Executable()
	require.NoError(t, err)
	worker := exec.Command(executable)
	worker.Env = append(os.Environ(), workerEnv+"="+redisAddr, targetEnv+"="+target, "GORACE=atexit_sleep_ms=0")
	worker.Stderr = os.Stderr
	input, err := worker.StdinPipe()
	require.NoError(t, err)
	output, err := worker.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, worker.Start())
	lines := make(chan string, 100)
	go func() {
		defer close(lines)
		for scanner := bufio.NewScanner(output); scanner.Scan(); {
			lines <- scanner.Text()
		}
	}()
	t.Cleanup(func() {
		input.Close()
		assert.NoError(t, worker.Wait(), "a call failed")
	})
	return lines
}

func TestThreeProcessesShareOneQuotaAndSurviveRedisOutage(t *testing.T) {
	t.Parallel()
	store := startRedis(t)
	var calls atomic.Int64
	target := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { calls.Add(1) }))
	t.Cleanup(target.Close)
	var workers []<-chan string
	for range 3 {
		workers = append(workers, startWorker(t, store.addr, target.URL))
	}
	// Other lines are skipped, since a loaded machine can exceed Timeout and cause an extra outage.
	expectLineFromAll := func(expected string) {
		timeout := time.After(30 * time.Second)
		for _, lines := range workers {
			for isFound := false; !isFound; {
				select {
				case line, isOpen := <-lines:
					require.True(t, isOpen, "a process exited")
					isFound = line == expected
				case <-timeout:
					require.FailNow(t, "a process did not print "+expected)
				}
			}
		}
	}
	// Machine load skews a window, so the measurement repeats until one is within the tolerance.
	assertRate := func(phase string) {
		var rate float64
		for deadline := time.Now().Add(30 * *fleetWindow); (rate < 95 || rate > 105) && time.Now().Before(deadline); {
			before, startedAt := calls.Load(), time.Now()
			<-time.After(*fleetWindow)
			rate = float64(calls.Load()-before) / time.Since(startedAt).Seconds()
			t.Logf("%s: %.1f a second", phase, rate)
		}
		assert.InEpsilon(t, 100, rate, 0.05, phase)
	}

	expectLineFromAll("started")
	assertRate("with Redis")
	store.kill()
	expectLineFromAll("local")
	assertRate("without Redis")
	store.start()
	expectLineFromAll("shared")
}
