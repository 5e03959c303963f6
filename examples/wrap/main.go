// Wrap gives an http.Client retries, timeouts and a breaker, and calls a server
// on loopback that fails twice before it succeeds.
package main

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"sync/atomic"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func main() {
	server := startFlakyServer()
	err := printResponse(server.URL)
	server.Close()
	if err != nil {
		log.Fatal(err)
	}
}

func printResponse(url string) error {
	client, err := roundtripper.Wrap(http.DefaultClient, policies.Default())
	if err != nil {
		return err
	}
	resp, err := client.Get(url)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil {
		return err
	}
	fmt.Printf("%s after %d attempts: %s\n", resp.Status, roundtripper.ReportOf(resp, nil).Attempts, body)
	return nil
}

func startFlakyServer() *httptest.Server {
	var calls atomic.Int32
	return httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if calls.Add(1) <= 2 {
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		fmt.Fprint(w, "hello")
	}))
}
