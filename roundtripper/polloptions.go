package roundtripper

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

// maxStateBytes is large, since many APIs put the whole result in the job's last state.
const maxStateBytes = 32 << 20

// PollOptions configures [Poll]. A zero field means its default, and none may be negative.
type PollOptions struct {
	// Interval is the wait before the first poll. It doubles, with ±50% jitter. Default 1s.
	Interval time.Duration
	// MaxInterval caps that wait, but not Retry-After, and is at least Interval. Default 15s.
	MaxInterval time.Duration
	// Timeout limits polling, from when the job is accepted. Default 1h.
	Timeout time.Duration
	// EachPoll limits each poll, after which it counts as failed. Default 1m.
	EachPoll time.Duration
	// MaxPolls limits their number, failed ones included. Default none.
	MaxPolls int

	// State reads each 2xx response, the submit's included, in place of the rule that
	// 202 means pending. It gets the whole body, of up to 32 MiB. An error ends the
	// polling, as for a job that failed.
	State func(resp *http.Response, body []byte) (JobState, error)
	// Classify says which failed polls to tolerate: the retryable ones, besides
	// those that a breaker or a limit rejected. The default is [policies.Classify], and
	// also tolerates a 404 to the first three polls of a URL that the server has just given.
	Classify policies.Classifier
	// Progress is called before each wait for a poll, on the caller's goroutine.
	Progress func(PollProgress)

	// OtherOrigins sends what a job's URL or a redirect leads to on another origin,
	// and must add no credentials. The default is the *http.Transport that the client
	// has, directly or under [Wrap], without the client's layers. If it has any other
	// kind, or a TLS client certificate, such a request is rejected.
	OtherOrigins http.RoundTripper
}

func (o PollOptions) validate() (PollOptions, error) {
	err := errors.Join(
		checkPollDuration("Interval", o.Interval), checkPollDuration("MaxInterval", o.MaxInterval), checkPollDuration("Timeout", o.Timeout),
		checkPollDuration("EachPoll", o.EachPoll), checkPollCount("MaxPolls", o.MaxPolls),
	)
	o.Interval = cmp.Or(o.Interval, time.Second)
	o.MaxInterval = max(cmp.Or(o.MaxInterval, 15*time.Second), o.Interval)
	o.Timeout = cmp.Or(o.Timeout, time.Hour)
	o.EachPoll = cmp.Or(o.EachPoll, time.Minute)
	return o, err
}

func checkPollCount(field string, count int) error {
	if count >= 0 {
		return nil
	}
	return &policies.FieldError{Field: "PollOptions." + field, Problem: "must be positive, or zero for the default"}
}

func checkPollDuration(field string, d time.Duration) error {
	if problem := clock.MissingUnit(d); problem != "" {
		return &policies.FieldError{Field: "PollOptions." + field, Problem: problem}
	}
	return checkPollCount(field, cmp.Compare(d, 0))
}

// JobState is what PollOptions.State found in a response.
type JobState struct {
	// Done ends the polling. The result is this response, or else what is at URL.
	Done bool
	// URL, which may be relative, is where to poll next. Empty means Location, or the same URL.
	URL string
	// Wait is the least time to the next poll, as Retry-After is.
	Wait time.Duration
	// Status and Percent mean nothing to Poll, which passes them to PollOptions.Progress.
	Status  string
	Percent float64
}

// Job is a job that a server has accepted. It can be stored, as JSON for example, for [ContinuePoll].
type Job struct {
	// URL is where to poll. Its query may be a secret. It is empty if the server gave none.
	URL string `json:"url"`
	// Route is the fallback route that has the job, counted from 1, or 0 for the primary.
	Route int `json:"route,omitempty"`
	// Endpoint identifies the load balancer's [Endpoint] that has the job, if any, by a digest of its URL and Header.
	Endpoint string `json:"endpoint,omitempty"`
	// IsResult is whether URL is the result's, because the job was done immediately.
	IsResult bool `json:"is_result,omitempty"`

	// These find that route and endpoint where third-party layers hide them, but only within client.
	backend *backend
	route   *route
	client  *http.Client
}

// PollProgress is the state of the polling before a wait.
type PollProgress struct {
	Job Job
	// Polls counts those made so far: 0 when the job has just been accepted.
	Polls int
	// State is the latest that PollOptions.State returned.
	State JobState
	// Err is why the last poll failed, or nil.
	Err error
	// Wait is the time to the next poll.
	Wait time.Duration
}

// PollError is polling that ended without a result. The job exists, so it matches
// [policies.ErrOutcomeUnknown], and never [policies.ErrNotSent], whatever happened to the
// last poll. Its text has the job's origin, and no more of the URL.
type PollError struct {
	Job   Job
	Polls int
	// RetryAfter is the wait that the last response asked for, or zero.
	RetryAfter time.Duration
	// Err is the cause.
	Err error
}

func (e *PollError) Error() string {
	job := "a job"
	if u, err := url.Parse(e.Job.URL); err == nil && u.Host != "" {
		job += " at " + urlprefix.OriginOf(u).String()
	}
	return fmt.Sprintf("holdfast: stopped polling %s (polls made: %d): %v", job, e.Polls, e.Err)
}

// Unwrap returns the cause, inside a [*policies.Error] that describes the job and not a poll.
func (e *PollError) Unwrap() error { return e.toError() }

// Timeout reports whether the cause is a timeout.
func (e *PollError) Timeout() bool { return e.toError().Timeout() }

func (e *PollError) toError() *policies.Error {
	u, _ := url.Parse(e.Job.URL) // OriginOf takes nil
	return &policies.Error{Origin: urlprefix.OriginOf(u).String(), Attempts: 1, Err: e.Err}
}
