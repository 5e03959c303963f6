package redislimit_test

import (
	"context"
	"flag"
	"net"
	"os"
	"os/exec"
	"strconv"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/holdfast/holdfast/contrib/redislimit"
)

func TestMain(m *testing.M) {
	logging.Disable()
	if addr := os.Getenv(workerEnv); addr != "" {
		runWorker(addr)
		return
	}
	// The parallel tests mostly sleep, so GOMAXPROCS is too low a default. -parallel overrides this.
	if err := flag.Set("test.parallel", "16"); err != nil {
		panic(err)
	}
	// After failed dials, go-redis sleeps for up to a second before it sees that its client was closed.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("github.com/redis/go-redis/v9/internal/pool.(*ConnPool).tryDial"))
}

// server is a redis-server on loopback.
type server struct {
	tb      testing.TB
	addr    string
	args    []string
	process *exec.Cmd
}

func startRedis(tb testing.TB, args ...string) *server {
	tb.Helper()
	if _, err := exec.LookPath("redis-server"); err != nil {
		require.Empty(tb, os.Getenv("HOLDFAST_REQUIRE_PROGRAMS"), "redis-server is not installed")
		tb.Skip("redis-server is not installed")
	}
	port := getFreePort(tb)
	s := &server{tb: tb, addr: "127.0.0.1:" + port, args: append([]string{"--bind", "127.0.0.1", "--port", port, "--save", ""}, args...)}
	s.start()
	tb.Cleanup(s.kill)
	return s
}

func getFreePort(tb testing.TB) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(tb, err)
	require.NoError(tb, listener.Close())
	return strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
}

func (s *server) start() {
	s.tb.Helper()
	s.process = exec.Command("redis-server", s.args...)
	s.process.Dir = s.tb.TempDir()
	require.NoError(s.tb, s.process.Start())
	require.Eventually(s.tb, func() bool {
		conn, err := net.Dial("tcp", s.addr)
		return err == nil && conn.Close() == nil
	}, 20*time.Second, 5*time.Millisecond, "redis-server did not start")
}

func (s *server) kill() {
	_ = s.process.Process.Kill() // it may have exited
	_ = s.process.Wait()
}

// newClient has go-redis's defaults, under which it ignores deadlines and retries by itself.
func (s *server) newClient() *redis.Client {
	client := redis.NewClient(&redis.Options{Addr: s.addr})
	s.tb.Cleanup(func() { _ = client.Close() })
	return client
}

func newLimiter(tb testing.TB, client redis.Cmdable, cfg redislimit.Config) *redislimit.Limiter {
	tb.Helper()
	cfg.Name = "api"
	l, err := redislimit.New(client, cfg)
	require.NoError(tb, err)
	return l
}

func waitWithTimeout(timeout time.Duration, l *redislimit.Limiter, key string) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return l.Wait(ctx, key)
}
