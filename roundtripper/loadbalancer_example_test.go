package roundtripper_test

import (
	"fmt"
	"net/http"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// Two regions have a key each. While one refuses connections, every call goes to the other.
func ExampleWithLoadBalancer() {
	network := chaos.New(chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Host, r.URL.Path, " with ", r.Header.Get("X-Api-Key"))
	})), chaos.Refuse().Host("eu.example.com"))

	client, _ := roundtripper.Wrap(&http.Client{Transport: network}, policies.Default(),
		roundtripper.WithLoadBalancer("https://api.example.com/v1",
			roundtripper.Endpoint{URL: "https://eu.example.com/v1", Header: http.Header{"X-Api-Key": {"eu-key"}}},
			roundtripper.Endpoint{URL: "https://us.example.com/v1", Header: http.Header{"X-Api-Key": {"us-key"}}},
		))

	printResponse(client.Get("https://api.example.com/v1/models"))
	printResponse(client.Post("https://api.example.com/v1/orders", "text/plain", nil))
	// Output:
	// 200 us.example.com/v1/models with us-key
	// 200 us.example.com/v1/orders with us-key
}
