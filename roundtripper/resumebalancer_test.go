package roundtripper_test

import (
	"net/http"
	"testing"
	"testing/synctest"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func TestResumeStaysWithTheEndpointWhoseValidatorItHas(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := chaos.New(chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			newFileHandler("ETag", `"`+r.Host+`"`).ServeHTTP(w, r)
		})), chaos.Download.Cut(2))
		rt := newStack(t, server, policies.Default(),
			roundtripper.WithLoadBalancer(apiURL, roundtripper.Endpoint{URL: "https://a.test"}, roundtripper.Endpoint{URL: "https://b.test"}))
		for _, r := range getConcurrently(t.Context(), rt, apiURL, 10) {
			r.requireOK(t, alphabet)
		}
	})
}
