package roundtripper_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/multipart"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// A backup provider has a key and a response format of its own.
func ExampleFallback_backupProvider() {
	network := chaos.New(chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, `{"transcript": "transcribed with %s"}`, r.Header.Get("X-Api-Key"))
	})), chaos.NoSuchHost().Host("api.example.com"))

	client, _ := roundtripper.Wrap(&http.Client{Transport: network}, policies.Default(),
		roundtripper.WithFallback("https://api.example.com/v1/transcribe", roundtripper.Route{
			URL: "https://backup.example.net/listen",
			Rewrite: func(out, _ *http.Request) error {
				out.Header.Set("X-Api-Key", "the backup's key")
				return nil
			},
			Adapt: func(resp *http.Response) (*http.Response, error) {
				var backupResponse struct{ Transcript string }
				err := json.NewDecoder(resp.Body).Decode(&backupResponse)
				resp.Body, resp.ContentLength = io.NopCloser(strings.NewReader(backupResponse.Transcript)), -1
				return resp, err
			},
		}))

	resp, err := client.Post("https://api.example.com/v1/transcribe", "audio/wav", strings.NewReader("RIFF"))
	printResponse(resp, err)
	fmt.Println("route", roundtripper.ReportOf(resp, err).Route)
	// Output:
	// 200 transcribed with the backup's key
	// route 1
}

// A mirror gets the same path, query and headers.
func ExampleFallback_mirror() {
	mirror := roundtripper.Fallback("https://eu.example.com", roundtripper.Route{URL: "https://us.example.com", Mirror: true})
	client := &http.Client{Transport: mirror(newChaosTransport(chaos.Status(503).Host("eu.example.com")))}

	resp, err := client.Get("https://eu.example.com/models?page=2")
	if err != nil {
		panic(err)
	}
	defer resp.Body.Close()
	fmt.Println(resp.Request.URL)
	// Output: https://us.example.com/models?page=2
}

// When the large model is throttled, the request is resent with the small model.
func ExampleFallback_cheaperParameters() {
	provider := chaos.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.FormValue("model") == "large" {
			w.WriteHeader(http.StatusTooManyRequests)
		}
		fmt.Fprint(w, "by the ", r.FormValue("model"), " model")
	}))
	audio := multipart.Bytes("file", []byte("RIFF")).WithFilename("call.wav")
	large, _ := multipart.New(multipart.Field("model", "large"), audio)
	small, _ := multipart.New(multipart.Field("model", "small"), audio)

	const url = "https://api.example.com/v1/transcribe"
	fallback := roundtripper.Fallback(url, roundtripper.Route{URL: url, Rewrite: func(out, _ *http.Request) (err error) {
		out.Header.Set("Content-Type", small.ContentType())
		out.ContentLength, out.GetBody = small.Len(), small.Open
		out.Body, err = small.Open()
		return err
	}})

	req, _ := large.NewRequest(context.Background(), http.MethodPost, url)
	printResponse((&http.Client{Transport: fallback(provider)}).Do(req))
	// Output: 200 by the small model
}

// A default response needs no server.
func ExampleFallback_defaultResponse() {
	empty := roundtripper.Fallback("https://api.example.com/suggestions", roundtripper.Route{
		Respond: func(*http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: http.StatusOK, Body: io.NopCloser(strings.NewReader("[]"))}, nil
		},
	})
	client := &http.Client{Transport: empty(newChaosTransport(chaos.Reset()))}
	printResponse(client.Get("https://api.example.com/suggestions"))
	// Output: 200 []
}
