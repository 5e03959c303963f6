package redislimit_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"

	"github.com/redis/go-redis/v9"

	"github.com/holdfast/holdfast/contrib/redislimit"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// Four processes share 100 calls a second. Redis is down, and the call succeeds.
func Example() {
	api := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer api.Close()
	store := redis.NewClient(&redis.Options{
		Dialer: func(context.Context, string, string) (net.Conn, error) { return nil, errors.New("Redis is down") },
	})
	defer func() { _ = store.Close() }()

	limiter, err := redislimit.New(store, redislimit.Config{Name: "search-api", PerSecond: 100, LocalPerSecond: 25})
	if err != nil {
		panic(err)
	}
	client, err := roundtripper.Wrap(api.Client(), policies.Config{RateLimit: policies.RateLimit{Limiter: limiter}})
	if err != nil {
		panic(err)
	}
	resp, err := client.Get(api.URL)
	if err != nil {
		panic(err)
	}
	resp.Body.Close()
	fmt.Println(resp.Status)
	fmt.Println("on the local share:", limiter.Err() != nil)
	// Output:
	// 200 OK
	// on the local share: true
}
