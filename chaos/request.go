package chaos

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"
)

var errNoURL = errors.New("http: nil Request.URL")

// validateRequest returns the error with which net/http would reject req before
// requesting a connection.
func validateRequest(req *http.Request) error {
	switch {
	case req.URL == nil:
		return errNoURL
	case req.URL.Scheme != "http" && req.URL.Scheme != "https":
		return fmt.Errorf("unsupported protocol scheme %q", req.URL.Scheme)
	case req.URL.Host == "":
		return errors.New("http: no Host in request URL")
	case strings.ContainsFunc(req.Method, isNotToken):
		return fmt.Errorf("net/http: invalid method %q", req.Method)
	}
	for name, values := range req.Header {
		if name == "" || strings.ContainsFunc(name, isNotToken) {
			return fmt.Errorf("net/http: invalid header field name %q", name)
		}
		for _, v := range values {
			if strings.ContainsFunc(v, isControl) {
				return fmt.Errorf("net/http: invalid header field value for %q", name)
			}
		}
	}
	return context.Cause(req.Context())
}

func isNotToken(r rune) bool {
	return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r)
}

func isControl(r rune) bool { return r < ' ' && r != '\t' || r == 0x7f }

// failRequest closes the body of a request that is not forwarded, and returns err.
func failRequest(req *http.Request, err error) error {
	if req.Body != nil {
		req.Body.Close()
	}
	return err
}

func hasBody(req *http.Request) bool { return req.Body != nil && req.Body != http.NoBody }

// getUploadLength returns the length of req's body, or -1 when it is unknown.
func getUploadLength(req *http.Request) int64 {
	if !hasBody(req) {
		return 0
	}
	return cmp.Or(req.ContentLength, -1)
}

func getMethod(req *http.Request) string { return cmp.Or(req.Method, http.MethodGet) }

func getPort(u *url.URL) string {
	if u.Scheme == "https" {
		return cmp.Or(u.Port(), "443")
	}
	return cmp.Or(u.Port(), "80")
}

func getHostPort(u *url.URL) string { return net.JoinHostPort(u.Hostname(), getPort(u)) }

// sleep waits for d. Like net/http, it reports the cause of a context that ends.
func sleep(ctx context.Context, d time.Duration) error {
	if d <= 0 {
		return nil
	}
	// Forever has no timer, so that synctest reports the wait as a deadlock.
	var elapsed <-chan time.Time
	if d != Forever {
		timer := time.NewTimer(d)
		defer timer.Stop()
		elapsed = timer.C
	}
	select {
	case <-elapsed:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func mustBeNonNegative(caller string, d time.Duration) { must(d >= 0, "%s: %v is negative", caller, d) }

// formatDuration formats d for the log.
func formatDuration(d time.Duration) string {
	if d == Forever {
		return "Forever"
	}
	return d.String()
}
