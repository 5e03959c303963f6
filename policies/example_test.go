package policies_test

import (
	"fmt"
	"net/http"
	"time"

	"github.com/holdfast/holdfast/policies"
)

func Example() {
	cfg := policies.Upload()
	cfg.Timeouts.Total = time.Hour
	cfg.Retry.MaxAttempts = -3
	cfg.Breaker.FailureRate = 50
	fmt.Println(cfg.Validate())
	// Output:
	// holdfast: Retry.MaxAttempts is -3; it must be positive, or zero for the default
	// holdfast: Breaker.FailureRate is 50; it must be between 0 and 1
}

func ExampleClassify() {
	// This provider responds with 529 when it is overloaded.
	retry := policies.Retry{Classify: func(resp *http.Response, err error) policies.Class {
		if err == nil && resp.StatusCode == 529 {
			return policies.Transient
		}
		return policies.Classify(resp, err)
	}}
	fmt.Println(retry.Classify(&http.Response{StatusCode: 529}, nil).Retryable())
	// Output: true
}

func ExampleHeaderHint() {
	retry := policies.Retry{Hint: policies.HeaderHint("Retry-After-Ms", time.Millisecond)}
	fmt.Println(retry.Hint(&http.Response{Header: http.Header{"Retry-After-Ms": {"250"}}}, nil))
	// Output: 250ms true
}
