package cache_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"

	"github.com/holdfast/holdfast/contrib/cache"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func printResponse(client *http.Client, url string) {
	resp, err := client.Get(url)
	if err != nil {
		panic(err)
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	if err != nil {
		panic(err)
	}
	fmt.Println(cache.StatusOf(resp), string(text))
}

func Example() {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Cache-Control", "max-age=60")
		fmt.Fprint(w, "today's prices")
	}))
	defer server.Close()

	client, err := roundtripper.Wrap(nil, policies.Default(), roundtripper.WithCallLayers(cache.New(cache.Config{})))
	if err != nil {
		panic(err)
	}
	printResponse(client, server.URL)
	printResponse(client, server.URL)
	// Output:
	// miss today's prices
	// hit today's prices
}

// A response without a lifetime is fetched on every call, and served from memory only during an
// outage.
func Example_staleIfError() {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "today's prices")
	}))
	client := &http.Client{Transport: roundtripper.Chain(nil, cache.New(cache.Config{}))}

	printResponse(client, server.URL)
	printResponse(client, server.URL)
	server.Close()
	printResponse(client, server.URL)
	// Output:
	// miss today's prices
	// miss today's prices
	// stale today's prices
}
