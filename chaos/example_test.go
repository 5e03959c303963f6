package chaos_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"time"

	"github.com/holdfast/holdfast/chaos"
)

var helloHandler = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "hello, world") })

// A 503, then a stall, then success.
func Example() {
	script := chaos.Sequence(chaos.Status(503), chaos.Hang())
	client := &http.Client{Transport: chaos.New(chaos.Handler(helloHandler), script), Timeout: 250 * time.Millisecond}

	for range 3 {
		resp, err := client.Get("http://api.test/")
		if errors.Is(err, context.DeadlineExceeded) {
			fmt.Println("timeout")
			continue
		}
		resp.Body.Close()
		fmt.Println(resp.Status)
	}
	// Output:
	// 503 Service Unavailable
	// timeout
	// 200 OK
}

func ExampleLoseReply() {
	faults := chaos.New(chaos.Handler(helloHandler), chaos.LoseReply().Method("POST"))
	client := &http.Client{Transport: faults}

	_, err := client.Post("http://api.test/orders", "text/plain", strings.NewReader("one pizza"))
	fmt.Println(err)
	fmt.Println("requests received:", faults.Stats().Deliveries)
	// Output:
	// Post "http://api.test/orders": EOF
	// requests received: 1
}

func ExampleDirection_Cut() {
	client := &http.Client{Transport: chaos.New(chaos.Handler(helloHandler), chaos.Download.Cut(5))}

	resp, err := client.Get("http://api.test/")
	if err != nil {
		fmt.Println(err)
		return
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	fmt.Printf("%q, %v\n", body, err)
	// Output: "hello", unexpected EOF
}

func ExampleTransport_String() {
	faults := chaos.New(chaos.Handler(helloHandler), chaos.Status(429, chaos.RetryAfter(time.Second)).Probability(0.5))
	faults.SetSeed(42)
	client := &http.Client{Transport: faults}

	for range 3 {
		if resp, err := client.Get("http://api.test/search?q=private"); err == nil {
			resp.Body.Close()
		}
	}
	fmt.Println(faults)
	// Output:
	// chaos: seed 42, requests 3, faults 2, deliveries 1
	// #1 GET "api.test/search" [Status(429)] delivered 0: 429
	// #2 GET "api.test/search" [] delivered 1: 200
	// #3 GET "api.test/search" [Status(429)] delivered 0: 429
}
