package outbox_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/contrib/outbox"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func Example() {
	var up atomic.Bool
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		if !up.Load() {
			w.WriteHeader(http.StatusTooManyRequests)
			return
		}
		order, _ := io.ReadAll(req.Body)
		fmt.Fprintf(w, "ordered %s", order)
	}))
	defer server.Close()
	dir, _ := os.MkdirTemp("", "outbox")
	defer func() { _ = os.RemoveAll(dir) }()

	ctx, stop := context.WithTimeout(context.Background(), time.Minute)
	box, err := outbox.Open(dir, outbox.Config{
		Transport: server.Client().Transport,
		BaseDelay: 10 * time.Millisecond,
		Handle: func(_ context.Context, _ outbox.Entry, resp *http.Response) error {
			defer stop()
			_, err := io.Copy(os.Stdout, resp.Body)
			return err
		},
	})
	if err != nil {
		log.Panic(err)
	}
	defer func() { _ = box.Close() }()
	client, err := roundtripper.Wrap(server.Client(), policies.Config{Retry: policies.Retry{MaxAttempts: 1}},
		roundtripper.WithFallback(server.URL, box.Route()))
	if err != nil {
		log.Panic(err)
	}

	resp, err := client.Post(server.URL+"/orders", "text/plain", strings.NewReader("two lamps"))
	if err != nil {
		log.Panic(err)
	}
	resp.Body.Close()
	_, stored := outbox.Stored(resp)
	fmt.Println(resp.Status, "stored:", stored)

	up.Store(true)
	if err := box.Run(ctx); err != nil {
		log.Panic(err)
	}
	// Output:
	// 202 Accepted stored: true
	// ordered two lamps
}

func ExampleOutbox_Layer() {
	dir, _ := os.MkdirTemp("", "outbox")
	defer func() { _ = os.RemoveAll(dir) }()
	box, err := outbox.Open(dir, outbox.Config{})
	if err != nil {
		log.Panic(err)
	}
	defer func() { _ = box.Close() }()
	server := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer server.Close()
	client, err := roundtripper.Wrap(server.Client(), policies.Default(), roundtripper.WithCallLayers(box.Layer()))
	if err != nil {
		log.Panic(err)
	}

	put, _ := http.NewRequest(http.MethodPut, server.URL+"/documents/1", strings.NewReader("draft"))
	if _, err = box.Enqueue(put); err != nil {
		log.Panic(err)
	}
	for _, path := range []string{"/documents/1", "/documents/2"} {
		req, _ := http.NewRequest(http.MethodDelete, server.URL+path, nil)
		resp, err := client.Do(req)
		if err != nil {
			log.Panic(err)
		}
		resp.Body.Close()
		_, isStored := outbox.Stored(resp)
		fmt.Println(path, "stored:", isStored)
	}
	// Output:
	// /documents/1 stored: true
	// /documents/2 stored: false
}
