// Command prometheus calls a flaky local server through holdfast, and serves the metrics for
// Prometheus. It prints one scrape and exits, or with -listen keeps calling and serving until it
// is interrupted:
//
//	go run ./examples/prometheus -listen localhost:9464
package main

import (
	"bufio"
	"cmp"
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/signal"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/holdfast/holdfast/contrib/otel"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func main() {
	listen := flag.String("listen", "", "keep serving /metrics on this address")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, *listen, os.Stdout)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

// newInstrumentedClient returns a client, and the handler that serves its metrics.
func newInstrumentedClient() (*http.Client, http.Handler, error) {
	registry := prometheus.NewRegistry()
	reader, err := exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo())
	if err != nil {
		return nil, nil, err
	}
	telemetry, err := otel.New(otel.WithMeterProvider(metric.NewMeterProvider(metric.WithReader(reader))))
	if err != nil {
		return nil, nil, err
	}
	transport, err := roundtripper.New(nil, policies.Default(),
		roundtripper.WithObserver(telemetry.Observe),
		roundtripper.WithCallLayers(telemetry.MeasureCalls),
	)
	if err != nil {
		return nil, nil, err
	}
	telemetry.Track(transport)
	return &http.Client{Transport: transport}, promhttp.HandlerFor(registry, promhttp.HandlerOpts{}), nil
}

func run(ctx context.Context, listen string, out io.Writer) error {
	client, metrics, err := newInstrumentedClient()
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", cmp.Or(listen, "127.0.0.1:0"))
	if err != nil {
		return err
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", metrics)
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}
	go func() { _ = server.Serve(listener) }() // ends with Close
	defer func() { _ = server.Close() }()
	url := "http://" + listener.Addr().String() + "/metrics"

	api := startFlakyServer()
	defer api.Close()
	if listen == "" {
		for range 6 {
			sendRequest(client, api.URL)
		}
		return printScrape(url, out)
	}
	fmt.Fprintln(out, "serving", url)
	for {
		sendRequest(client, api.URL)
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(200 * time.Millisecond):
		}
	}
}

// startFlakyServer fails every third request.
func startFlakyServer() *httptest.Server {
	var requests atomic.Int64
	return httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if requests.Add(1)%3 == 0 {
			w.WriteHeader(http.StatusServiceUnavailable)
		}
	}))
}

func sendRequest(client *http.Client, url string) {
	resp, err := client.Get(url)
	if err != nil {
		log.Print(err)
		return
	}
	resp.Body.Close()
}

// printScrape omits the histogram buckets, for brevity.
func printScrape(url string, out io.Writer) error {
	resp, err := http.Get(url)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	lines := bufio.NewScanner(resp.Body)
	for lines.Scan() {
		if line := lines.Text(); strings.HasPrefix(line, "holdfast_") && !strings.Contains(line, "_bucket{") {
			fmt.Fprintln(out, line)
		}
	}
	return lines.Err()
}
