package roundtripper

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/callopts"
	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/urlprefix"
	"github.com/holdfast/holdfast/policies"
)

// Poll sends submit, once, and polls the job that it starts until the job is done.
// It returns the 2xx response that holds the result, which the caller must close.
// By default a 202 means that the job is pending. Its URL is Location, or else
// Content-Location, or else that of submit if that is a GET.
//
// A submit that fails returns the client's error or a [*StatusError]. Once the
// server has accepted it, every error is a [*PollError], whose Job can be given to
// [ContinuePoll]. The context of submit covers it all. A nil client is a default one.
//
// Polls are GETs with the headers of submit. They never fall back, and a job that a
// [Route] or an [Endpoint] accepted is polled there. No other origin is called with those
// headers or through the client's transport; see PollOptions.OtherOrigins.
func Poll(client *http.Client, submit *http.Request, opts PollOptions) (*http.Response, error) {
	p, err := newPoller(client, submit, opts)
	if err != nil {
		o := new(call).failUnsent(submit, err)
		return o.export()
	}
	resp, last, err := p.submit()
	switch {
	case err != nil:
		return nil, err
	case resp != nil:
		return resp, nil
	}
	return p.run(last)
}

// ContinuePoll continues a job that [Poll] began, in this process or another,
// with a poll immediately and its limits anew. submit is never sent and needs no body:
// it gives the context, the headers and the origin that they belong to.
func ContinuePoll(client *http.Client, submit *http.Request, job Job, opts PollOptions) (*http.Response, error) {
	bodyio.CloseRequest(submit)
	p, err := newPoller(client, submit, opts)
	if err == nil {
		err = p.restoreJob(job)
	}
	if err != nil {
		return nil, &PollError{Job: job, Err: err}
	}
	return p.run(pollResult{isImmediate: true})
}

// poller is one call of Poll or ContinuePoll.
type poller struct {
	opts     PollOptions
	template *http.Request
	client   *pollClient

	jobURL    *url.URL
	resultURL *url.URL // of the result, from JobState.URL
	pollCount int
	state     JobState
	// lastLaggingPoll is the number of the last poll whose 404 is attributed to replication lag.
	lastLaggingPoll int
}

// pollResult is what a response that is not the result says about the next poll.
type pollResult struct {
	minDelay    time.Duration // from Retry-After or JobState.Wait
	isImmediate bool          // no backoff is due
	failure     error
}

func newPoller(client *http.Client, submit *http.Request, opts PollOptions) (*poller, error) {
	if submit.URL == nil {
		return nil, errors.New("the request has no URL")
	}
	opts, err := opts.validate()
	return &poller{opts: opts, template: submit, client: newPollClient(client, submit, opts.OtherOrigins)}, err
}

func (p *poller) restoreJob(job Job) (err error) {
	if p.jobURL, err = urlprefix.ParseURL(job.URL); err != nil {
		return fmt.Errorf("Job.URL %w", err)
	}
	if job.IsResult {
		p.jobURL, p.resultURL = nil, p.jobURL
	}
	return cmp.Or(p.client.restoreRoute(job), p.client.restoreBackend(job))
}

func (p *poller) submit() (*http.Response, pollResult, error) {
	ctx, cancel := context.WithCancelCause(p.template.Context())
	submit := p.template.WithContext(ctx)
	submit.Header = submit.Header.Clone() // http.Client adds its jar's cookies, which the response may replace
	resp, err := p.client.submit(submit)
	if err == nil && !isSeeOther(resp, p.template) {
		err = CheckStatus(resp)
	}
	if err != nil {
		cancel(nil)
		return nil, pollResult{}, err
	}
	errNoJob := errors.New("the server accepted the job, but neither Location nor PollOptions.State gave its URL")
	if r := getOutcome(resp).route; r.respondsLocally() {
		errNoJob = fmt.Errorf("fallback route %d stored the request or responded locally, so there is no job to poll; do not submit it again", r.number)
	}
	timer := p.getPollDeadline(deadline{}).startCancelTimer(cancel)
	resp, last, err := p.readBeforeDeadline(ctx, cancel, timer, resp)
	if err == nil && resp == nil && p.jobURL == nil && p.resultURL == nil {
		err = cmp.Or(last.failure, errNoJob)
	}
	if err != nil {
		return nil, last, p.newError(err, last)
	}
	return resp, last, nil
}

// run polls until there is a result or a reason to stop.
func (p *poller) run(last pollResult) (*http.Response, error) {
	errExpired := newLimit(policies.ErrTotalTimeout, "PollOptions.Timeout", p.opts.Timeout)
	c := call{total: deadline{at: clock.Now().Add(p.opts.Timeout), limit: errExpired}}
	for {
		if err := p.waitForNextPoll(c, last); err != nil {
			if last.failure != nil && !errors.Is(last.failure, err) {
				err = errorChain{err, fmt.Errorf("the last poll failed: %w", last.failure)}
			}
			return nil, p.newError(err, last)
		}
		resp, next, err := p.poll(c)
		if err != nil {
			return nil, p.newError(err, next)
		}
		if resp != nil {
			return resp, nil
		}
		last = next
	}
}

// waitForNextPoll waits for the next poll, or returns the error that ends the polling.
func (p *poller) waitForNextPoll(c call, last pollResult) error {
	var backoff time.Duration
	if !last.isImmediate {
		backoff = policies.Backoff(p.pollCount+1, p.opts.Interval, p.opts.MaxInterval)
	}
	wait := policies.AtLeast(last.minDelay, backoff)
	if err := c.checkDone(p.template); err != nil {
		return err
	}
	switch {
	case p.opts.MaxPolls > 0 && p.pollCount >= p.opts.MaxPolls:
		return newLimit(policies.ErrPollsUsed, "PollOptions.MaxPolls", p.opts.MaxPolls)
	case wait >= c.total.at.Sub(clock.Now()):
		return c.total.limit
	case wait >= c.getTimeLeft(p.template):
		return fmt.Errorf("the next poll is due after the deadline: %w", context.DeadlineExceeded)
	}
	if p.opts.Progress != nil {
		p.opts.Progress(PollProgress{Job: p.getJob(), Polls: p.pollCount, State: p.state, Err: last.failure, Wait: wait})
	}
	return c.wait(p.template, wait, nil)
}

// poll sends one GET. It returns the result, or the delay and failure before the next poll, or a final error.
func (p *poller) poll(c call) (*http.Response, pollResult, error) {
	p.pollCount++
	ctx, cancel := context.WithCancelCause(p.template.Context())
	end := p.getPollDeadline(c.total)
	timer := end.startCancelTimer(cancel)
	defer timer.Stop()

	resp, err := p.getBeforeDeadline(ctx, end)
	if err == nil && resp.StatusCode/100 == 2 {
		result, last, err := p.readBeforeDeadline(ctx, cancel, timer, resp)
		if errors.Is(last.failure, context.Canceled) && p.template.Context().Err() == nil {
			last.failure = end.limit // the caller did not cancel, so the read tied with the timer
		}
		return result, last, err
	}
	defer cancel(nil)
	if err != nil && ctx.Err() != nil {
		return nil, pollResult{failure: context.Cause(ctx)}, nil // waitForNextPoll distinguishes a late poll from the end of the call
	}
	var last pollResult
	class := p.classify(resp, err)
	if err == nil {
		last.minDelay = max(getOutcome(resp).retryAfter, 0)
		err = CheckStatus(resp)
	}
	if !class.Retryable() && !isRejection(err) {
		return nil, last, err
	}
	last.failure = err
	return nil, last, nil
}

// maxLaggingPolls is how many polls of a new URL may get 404 from a replica that does not have it yet.
const maxLaggingPolls = 3

func (p *poller) classify(resp *http.Response, err error) policies.Class {
	switch {
	case p.opts.Classify != nil:
		return p.opts.Classify(resp, err)
	case err == nil && resp.StatusCode == http.StatusNotFound && p.pollCount <= p.lastLaggingPoll:
		return policies.Transient
	}
	return policies.Classify(resp, err)
}

// readBeforeDeadline is readResponse, but does not return a result whose body the timer has just canceled.
func (p *poller) readBeforeDeadline(ctx context.Context, cancel context.CancelCauseFunc, timer *time.Timer, resp *http.Response) (*http.Response, pollResult, error) {
	result, last, err := p.readResponse(ctx, cancel, resp)
	if !timer.Stop() && result != nil {
		<-ctx.Done() // before Close, whose own cancellation has no cause
		bodyio.CloseResponse(result)
		return nil, pollResult{failure: context.Cause(ctx)}, nil
	}
	return result, last, err
}

// getBeforeDeadline keeps the client's layers from a wait that end would interrupt, which would lose its Retry-After.
func (p *poller) getBeforeDeadline(ctx context.Context, end deadline) (*http.Response, error) {
	var hasResponse atomic.Bool
	defer hasResponse.Store(true)
	return p.client.get(callopts.WithWaitLimit(ctx, func() time.Time {
		if hasResponse.Load() {
			return time.Time{}
		}
		return end.at.Time()
	}), cmp.Or(p.resultURL, p.jobURL))
}

func (p *poller) getPollDeadline(total deadline) deadline {
	errExpired := newLimit(policies.ErrAttemptTimeout, "PollOptions.EachPoll", p.opts.EachPoll)
	return total.orEarlier(deadline{at: clock.Now().Add(p.opts.EachPoll), limit: errExpired})
}

// startCancelTimer is a timer and no context's deadline, because a result's body outlives its poll.
func (d deadline) startCancelTimer(cancel context.CancelCauseFunc) *time.Timer {
	return time.AfterFunc(d.at.Sub(clock.Now()), func() { cancel(d.limit) })
}

func (p *poller) getJob() Job {
	job := Job{client: p.client.original, route: p.client.route, backend: p.client.backend}
	if known := cmp.Or(p.jobURL, p.resultURL); known != nil {
		job.URL, job.IsResult = known.String(), p.jobURL == nil
	}
	if job.route != nil {
		job.Route = job.route.number
	}
	if job.backend != nil {
		job.Endpoint = job.backend.ID
	}
	return job
}

func (p *poller) newError(cause error, last pollResult) error {
	return &PollError{Job: p.getJob(), Polls: p.pollCount, RetryAfter: last.minDelay, Err: cause}
}
