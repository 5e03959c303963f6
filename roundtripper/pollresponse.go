package roundtripper

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"

	"github.com/holdfast/holdfast/internal/bodyio"
	"github.com/holdfast/holdfast/internal/nethttp"
)

// readResponse takes a 2xx, or the redirect of a submit. If that is the result, ctx lasts until its body is closed.
func (p *poller) readResponse(ctx context.Context, cancel context.CancelCauseFunc, resp *http.Response) (*http.Response, pollResult, error) {
	result, last, err := p.interpretResponse(resp)
	if last.failure != nil {
		last.failure = cmp.Or(context.Cause(ctx), last.failure)
	}
	bodyio.CloseWithResponse(resp, bodyio.CloserFunc(func() { cancel(nil) }))
	if result == nil {
		bodyio.CloseResponse(resp)
	}
	return result, last, err
}

// interpretResponse returns resp if that is the result.
func (p *poller) interpretResponse(resp *http.Response) (*http.Response, pollResult, error) {
	last := pollResult{minDelay: max(getOutcome(resp).retryAfter, 0)}
	redirected := resp.StatusCode/100 == 3
	pending := redirected || resp.StatusCode == http.StatusAccepted
	// Location is taken first, so that the job is not lost with a body that is truncated.
	if location, ok := p.findJobReference(resp); ok && (pending || p.pollCount == 0 && p.opts.State != nil) {
		if err := p.setURL(resp, location); err != nil {
			return nil, last, err
		}
	}
	if p.opts.State == nil || p.resultURL != nil || redirected {
		// Reading ahead frees the connection, and makes a small result that is truncated a failed poll.
		if _, err := bodyio.Prefetch(resp, maxBufferedBytes, maxBufferingTime); err != nil && err != io.EOF && !pending { //nolint:errorlint // only EOF itself is a clean end
			last.failure = err
			return nil, last, nil
		}
		if last.isImmediate = redirected; pending {
			return nil, last, nil
		}
		return resp, last, nil
	}
	return p.readState(resp, last)
}

// findJobReference returns the URL reference that resp gives for the job. An empty one is the request's own URL.
func (p *poller) findJobReference(resp *http.Response) (string, bool) {
	if location := resp.Header.Get("Location"); location != "" || p.pollCount > 0 {
		return location, location != ""
	}
	if location := resp.Header.Get("Content-Location"); location != "" && resp.StatusCode == http.StatusAccepted {
		return location, true
	}
	// Repeating a GET is safe, and is how a server that computes a resource on demand is polled.
	isGET := cmp.Or(resp.Request.Method, http.MethodGet) == http.MethodGet && !nethttp.HasBody(resp.Request)
	return "", isGET && !getOutcome(resp).route.respondsLocally()
}

// readState lets the user's function interpret resp.
func (p *poller) readState(resp *http.Response, last pollResult) (*http.Response, pollResult, error) {
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxStateBytes+1))
	bodyio.CloseResponse(resp)
	if len(body) > maxStateBytes {
		return nil, last, fmt.Errorf("the response is over the %d MiB that PollOptions.State can be given", maxStateBytes>>20)
	}
	if last.failure = err; err != nil {
		return nil, last, nil //nolint:nilerr // the next poll may get the complete body
	}
	resp.Body = http.NoBody
	if p.state, err = p.opts.State(resp, body); err != nil {
		return nil, last, err
	}
	last.minDelay = max(last.minDelay, p.state.Wait)
	reference := p.state.URL
	if b := getOutcome(resp).backend; b != nil {
		reference = b.Value.resolveReference(b.Value.newRequest(resp.Request).URL, reference)
	}
	switch {
	case p.state.URL == "" && p.state.Done:
		resp.Body = io.NopCloser(bytes.NewReader(body))
		return resp, last, nil
	case p.state.Done:
		// The job's URL is kept for ContinuePoll, since links to results tend to expire.
		p.resultURL, err = resolveJobURL(resp, reference)
		last, p.lastLaggingPoll = pollResult{isImmediate: true}, p.pollCount+maxLaggingPolls
	case p.state.URL != "":
		err = p.setURL(resp, reference)
	}
	return nil, last, err
}

func (p *poller) setURL(resp *http.Response, reference string) error {
	target, err := resolveJobURL(resp, reference)
	if err != nil {
		return err
	}
	if current := cmp.Or(p.resultURL, p.jobURL); current == nil || current.Path != target.Path {
		p.lastLaggingPoll = p.pollCount + maxLaggingPolls
	}
	if p.resultURL != nil {
		p.resultURL = target
	} else {
		p.jobURL = target
	}
	return nil
}

func resolveJobURL(resp *http.Response, reference string) (*url.URL, error) {
	target, err := resp.Request.URL.Parse(reference)
	if err != nil || target.Host == "" || target.Scheme != "http" && target.Scheme != "https" {
		return nil, errors.New("the URL given for the job is not a valid http or https URL")
	}
	target.User = nil // a relative reference inherits it
	return target, nil
}
