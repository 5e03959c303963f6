package redislimit_test

import (
	"context"
	"fmt"
	"math"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/redislimit"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

const (
	hourly      = 1.0 / 3600
	longTimeout = time.Minute // a Timeout that does not expire under load
)

func TestLimitersShareABurstForEachKey(t *testing.T) {
	store := startRedis(t)
	cfg := redislimit.Config{PerSecond: hourly, LocalPerSecond: hourly, Burst: 3, Timeout: longTimeout}
	a, b := newLimiter(t, store.newClient(), cfg), newLimiter(t, store.newClient(), cfg)
	for _, l := range []*redislimit.Limiter{a, b, a} {
		require.NoError(t, waitWithTimeout(time.Minute, l, "one"))
	}
	for range 3 { // a rejection reserves nothing, so the wait does not grow
		err := waitWithTimeout(time.Minute, b, "one")
		require.ErrorIs(t, err, policies.ErrRateLimited)
		assert.Regexp(t, `quota "api" is (59m|1h0m0s)`, err.Error())
	}
	assert.NoError(t, waitWithTimeout(time.Minute, b, "another"))
}

func TestKeyIsHashedInRedisAndAbsentFromErrors(t *testing.T) {
	store := startRedis(t).newClient()
	target := httptest.NewServer(http.NotFoundHandler())
	defer target.Close()
	for _, secret := range []string{"", "pepper"} {
		client, err := roundtripper.Wrap(target.Client(), policies.Config{RateLimit: policies.RateLimit{
			Limiter: newLimiter(t, store, redislimit.Config{PerSecond: hourly, LocalPerSecond: hourly, Timeout: longTimeout, Secret: []byte(secret)}),
			Key:     func(*http.Request) string { return "Bearer hunter2" },
			MaxWait: time.Minute,
		}})
		require.NoError(t, err)
		resp, err := client.Get(target.URL)
		require.NoError(t, err)
		resp.Body.Close()
		_, err = client.Get(target.URL)
		require.ErrorIs(t, err, policies.ErrRateLimited)
		require.ErrorIs(t, err, policies.ErrNotSent)
		assert.NotContains(t, err.Error(), "hunter2")
	}
	// Processes of different versions must agree on these. They are from openssl dgst -sha256 -hmac.
	keys := store.Keys(t.Context(), "*").Val()
	assert.ElementsMatch(t, []string{"rate:holdfast:api:c9d031ff0040e333c553ddd3588527b2", "rate:holdfast:api:854898dc28b05108cd9f1e0cb5fde925"}, keys)
	assert.Positive(t, store.TTL(t.Context(), keys[0]).Val(), "a key must expire")
}

func TestStalledOrReadOnlyRedisIsOneOutage(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		inject, repair func(context.Context, *redis.Client) error
		cause          string
	}{
		"stalled": {
			func(ctx context.Context, c *redis.Client) error {
				return c.Do(ctx, "CLIENT", "PAUSE", 60_000, "WRITE").Err()
			},
			func(ctx context.Context, c *redis.Client) error { return c.ClientUnpause(ctx).Err() },
			"no response from Redis within Timeout",
		},
		"out of memory": {
			func(ctx context.Context, c *redis.Client) error { return c.ConfigSet(ctx, "maxmemory", "1").Err() },
			func(ctx context.Context, c *redis.Client) error { return c.ConfigSet(ctx, "maxmemory", "0").Err() },
			"OOM",
		},
		"no replicas": {
			func(ctx context.Context, c *redis.Client) error {
				return c.ConfigSet(ctx, "min-replicas-to-write", "1").Err()
			},
			func(ctx context.Context, c *redis.Client) error {
				return c.ConfigSet(ctx, "min-replicas-to-write", "0").Err()
			},
			"NOREPLICAS",
		},
		"SET denied": {
			func(ctx context.Context, c *redis.Client) error { return c.ACLSetUser(ctx, "default", "-set").Err() },
			func(ctx context.Context, c *redis.Client) error { return c.ACLSetUser(ctx, "default", "+set").Err() },
			"redislimit: ",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			timeout := longTimeout
			if name == "stalled" {
				timeout = time.Second
			}
			store, changes := startRedis(t), make(chan error, 100)
			admin := store.newClient()
			l := newLimiter(t, store.newClient(), redislimit.Config{
				PerSecond: 100_000, LocalPerSecond: 1000, Timeout: timeout, Recheck: time.Millisecond,
				OnChange: func(cause error) { changes <- cause },
			})
			require.NoError(t, tc.inject(t.Context(), admin))
			for range 100 {
				require.NoError(t, waitWithTimeout(30*time.Second, l, "k"))
			}
			require.ErrorContains(t, <-changes, tc.cause)
			require.ErrorContains(t, l.Err(), tc.cause)
			require.Empty(t, changes, "a probe passed")

			require.NoError(t, tc.repair(t.Context(), admin))
			require.Eventually(t, func() bool { return waitWithTimeout(time.Minute, l, "k") == nil && l.Err() == nil }, 20*time.Second, time.Millisecond)
			assert.NoError(t, <-changes)
		})
	}
}

func TestInvalidConfigErrorNamesTheField(t *testing.T) {
	for expected, edit := range map[string]func(*redislimit.Config){
		"Name is empty":        func(c *redislimit.Config) { c.Name = "" },
		"contain a brace":      func(c *redislimit.Config) { c.Name = "{api}" },
		": PerSecond is NaN":   func(c *redislimit.Config) { c.PerSecond = math.NaN() },
		": PerSecond is 1e+06": func(c *redislimit.Config) { c.PerSecond = 1e6 },
		"LocalPerSecond is 0":  func(c *redislimit.Config) { c.LocalPerSecond = 0 },
		"LocalPerSecond is 11": func(c *redislimit.Config) { c.LocalPerSecond = 11 },
		"Burst is -1":          func(c *redislimit.Config) { c.Burst = -1 },
		"a year's worth":       func(c *redislimit.Config) { c.PerSecond, c.LocalPerSecond, c.Burst = hourly, hourly, 10_000 },
		"Timeout is -1ns":      func(c *redislimit.Config) { c.Timeout = policies.Off },
		"Recheck is -1ns":      func(c *redislimit.Config) { c.Recheck = policies.Off },
	} {
		cfg := redislimit.Config{Name: "api", PerSecond: 10, LocalPerSecond: 5}
		edit(&cfg)
		_, err := redislimit.New(&fakeRedis{}, cfg)
		require.ErrorContains(t, err, expected)
	}
	_, err := redislimit.New(nil, redislimit.Config{})
	assert.ErrorContains(t, err, "client is nil")
}

func BenchmarkWait(b *testing.B) {
	store := startRedis(b)
	cfg := redislimit.Config{PerSecond: 100_000, LocalPerSecond: 100_000, Burst: 1_000_000, Timeout: longTimeout, OnChange: func(error) {}}
	keys := make([]string, 1000)
	for i := range keys {
		keys[i] = fmt.Sprintf("https://host%d.example.com", i)
	}
	for _, tc := range []struct {
		name   string
		client redis.Cmdable
	}{{"shared", store.newClient()}, {"local share", &fakeRedis{}}} {
		b.Run(tc.name, func(b *testing.B) {
			l := newLimiter(b, tc.client, cfg)
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				if err := l.Wait(b.Context(), keys[i%len(keys)]); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
	b.Run("a bare PING", func(b *testing.B) {
		client := store.newClient()
		for b.Loop() {
			if err := client.Ping(b.Context()).Err(); err != nil {
				b.Fatal(err)
			}
		}
	})
}
