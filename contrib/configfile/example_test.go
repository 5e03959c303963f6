package configfile_test

import (
	"fmt"
	"log"
	"net/http"

	"github.com/holdfast/holdfast/contrib/configfile"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func Example() {
	cfg, err := configfile.Parse([]byte(`
preset: rpc
timeouts:
  attempt: 500ms
retry:
  max_attempts: 2
prefixes:
  https://api.example.com/v1/reports:
    timeouts:
      attempt: 8s
`))
	if err != nil {
		log.Fatal(err)
	}
	reports := cfg.Prefixes["https://api.example.com/v1/reports"]
	fmt.Println(cfg.Timeouts.Attempt, cfg.Retry.MaxAttempts)
	fmt.Println(reports.Timeouts.Attempt, reports.Retry.MaxAttempts)
	// Output:
	// 500ms 2
	// 8s 2
}

func ExampleError() {
	_, err := configfile.Parse([]byte("timeouts:\n  attempt: 30\n"))
	fmt.Println(err)
	// Output: configfile: line 2: timeouts.attempt is "30"; it needs a unit, as in 30ms or 30s
}

func ExampleWatch() {
	transport, err := roundtripper.New(nil, policies.Default())
	if err != nil {
		log.Fatal(err)
	}
	perTenant := configfile.WithCode(func(prefix string, cfg *policies.Config) error {
		cfg.Bulkhead.Key = func(req *http.Request) string { return req.Header.Get("X-Tenant") }
		fmt.Printf("%q: %d calls for each tenant\n", prefix, cfg.Bulkhead.MaxConcurrent)
		return nil
	})
	watcher, err := configfile.Watch("testdata/every.yaml", transport.Update, perTenant)
	if err != nil {
		log.Fatal(err)
	}
	defer func() { _ = watcher.Close() }()
	// Output:
	// "": 64 calls for each tenant
	// "https://files.example.com/v2": 4 calls for each tenant
}
