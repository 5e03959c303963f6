package roundtripper_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/roundtripper"
)

// startRenderServer starts a job on a POST, and finishes a third of it on each GET.
func startRenderServer() *httptest.Server {
	var pollCount atomic.Int32
	return httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPost {
			fmt.Println("server: job started")
		} else if pollCount.Add(1) == 3 {
			fmt.Fprint(w, `{"id": "7", "status": "done"}`)
			return
		}
		w.Header().Set("Location", "/renders/7")
		w.WriteHeader(http.StatusAccepted)
		fmt.Fprintf(w, `{"id": "7", "status": "running", "percent": %d}`, 33*pollCount.Load())
	}))
}

func ExamplePoll() {
	server := startRenderServer()
	defer server.Close()

	submit, _ := http.NewRequest(http.MethodPost, server.URL+"/renders", strings.NewReader("a scene"))
	resp, err := roundtripper.Poll(server.Client(), submit, roundtripper.PollOptions{Interval: time.Millisecond})
	if err != nil {
		log.Print(err)
		return
	}
	defer resp.Body.Close()
	result, _ := io.ReadAll(resp.Body)
	fmt.Println(string(result))
	// Output:
	// server: job started
	// {"id": "7", "status": "done"}
}

// Many APIs report a job's state in the body, and not by status and Location.
func ExamplePoll_state() {
	server := startRenderServer()
	defer server.Close()

	submit, _ := http.NewRequest(http.MethodPost, server.URL+"/renders", strings.NewReader("a scene"))
	resp, err := roundtripper.Poll(server.Client(), submit, roundtripper.PollOptions{
		Interval: time.Millisecond,
		State: func(_ *http.Response, body []byte) (roundtripper.JobState, error) {
			var render struct {
				ID, Status string
				Percent    float64
			}
			if err := json.Unmarshal(body, &render); err != nil || render.Status == "done" {
				return roundtripper.JobState{Done: true}, err
			}
			return roundtripper.JobState{URL: "/renders/" + render.ID, Percent: render.Percent}, nil
		},
		Progress: func(p roundtripper.PollProgress) { fmt.Printf("%v%%\n", p.State.Percent) },
	})
	if err != nil {
		log.Print(err)
		return
	}
	defer resp.Body.Close()
	fmt.Println(resp.Status)
	// Output:
	// server: job started
	// 0%
	// 33%
	// 66%
	// 200 OK
}

func ExampleContinuePoll() {
	server := startRenderServer()
	defer server.Close()
	opts := roundtripper.PollOptions{Interval: time.Millisecond, MaxPolls: 2}

	submit, _ := http.NewRequest(http.MethodPost, server.URL+"/renders", strings.NewReader("a scene"))
	resp, err := roundtripper.Poll(server.Client(), submit, opts)
	if pollErr := (*roundtripper.PollError)(nil); errors.As(err, &pollErr) {
		fmt.Println("stopped after", pollErr.Polls, "polls")
		resp, err = roundtripper.ContinuePoll(server.Client(), submit, pollErr.Job, opts)
	}
	if err != nil {
		log.Print(err)
		return
	}
	defer resp.Body.Close()
	fmt.Println(resp.Status)
	// Output:
	// server: job started
	// stopped after 2 polls
	// 200 OK
}
