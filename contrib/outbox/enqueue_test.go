package outbox_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/outbox"
)

type closeCounter struct {
	io.Reader
	closes int
}

func (c *closeCounter) Close() error {
	c.closes++
	return nil
}

func TestRejectedRequestLeavesNoFiles(t *testing.T) {
	const limit = 1 << 20
	newHalfLimitBody := func() io.Reader { return io.LimitReader(zeroReader{}, limit/2) }
	for _, tc := range []struct {
		name          string
		body          io.Reader
		edit          func(*http.Request)
		expectedError string
	}{
		{"body read fails", io.MultiReader(newHalfLimitBody(), iotest.ErrReader(errors.New("device removed"))), nil, "reading its body: device removed"},
		{"body is truncated", io.MultiReader(newHalfLimitBody(), iotest.ErrReader(io.ErrUnexpectedEOF)), nil, "unexpected EOF"},
		{"shorter than declared", newHalfLimitBody(), func(r *http.Request) { r.ContentLength = limit }, "Request.ContentLength"},
		{"longer than declared", newHalfLimitBody(), func(r *http.Request) { r.ContentLength = 9 }, "Request.ContentLength"},
		{"declared too long, so not read", iotest.ErrReader(io.ErrNoProgress), func(r *http.Request) { r.ContentLength = limit + 1 }, "Config.MaxBytes"},
		{"infinite body", zeroReader{}, nil, "Config.MaxBytes = 1048576"},
		{"an unlisted parameter", newHalfLimitBody(), func(r *http.Request) { r.URL.RawQuery = "token=s3cret" }, `"token", which neither Config.Query`},
		{"a bare parameter", newHalfLimitBody(), func(r *http.Request) { r.URL.RawQuery = "s3cret" }, "without a value"},
		{"a query that is not UTF-8", newHalfLimitBody(), func(r *http.Request) { r.URL.RawQuery = "q=\xff" }, "UTF-8"},
		{"unlisted headers", newHalfLimitBody(), func(r *http.Request) { r.Header = http.Header{"X-Dry-Run": {"s3cret"}, "x-mode": {"1"}} }, "SecretHeaders lists: X-Dry-Run, X-Mode"},
		{"an invalid header value", newHalfLimitBody(), func(r *http.Request) { r.Header.Set("Accept", "s3cret\n") }, `header "Accept" has an invalid`},
		{"no URL", newHalfLimitBody(), func(r *http.Request) { r.URL = nil }, "absolute"},
		{"another scheme", newHalfLimitBody(), func(r *http.Request) { r.URL.Scheme = "ftp" }, "absolute"},
		{"a bad method", newHalfLimitBody(), func(r *http.Request) { r.Method = "PO ST" }, "method"},
		{"trailers", newHalfLimitBody(), func(r *http.Request) { r.Trailer = http.Header{"Sum": nil} }, "trailers"},
		{"oversized headers", newHalfLimitBody(), func(r *http.Request) { r.Header.Set("Accept", strings.Repeat("x", 70_000)) }, "exceed"},
	} {
		t.Run(tc.name, func(t *testing.T) {
			r, body := newTestOutbox(t, outbox.Config{MaxBytes: limit}), &closeCounter{Reader: tc.body}
			req := newRequest(t, http.MethodPost, jobsURL, body)
			if tc.edit != nil {
				tc.edit(req)
			}
			id, err := r.Enqueue(req)
			require.ErrorContains(t, err, tc.expectedError)
			assert.NotContains(t, err.Error(), "s3cret")
			assert.Empty(t, id)
			assert.Equal(t, 1, body.closes)
			r.assertEmpty()
		})
	}
}

func TestBlockedBodyReadIsInterrupted(t *testing.T) {
	for name, expected := range map[string]error{"by its context": context.Canceled, "by Close": outbox.ErrClosed} {
		runSynctest(t, name, func(t *testing.T) {
			r := newTestOutbox(t, outbox.Config{})
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			body, source := io.Pipe()
			go func() {
				_, _ = source.Write([]byte("the start"))
				synctest.Wait()
				if errors.Is(expected, outbox.ErrClosed) {
					assert.NoError(t, r.Close())
				} else {
					cancel()
				}
			}()
			_, err := r.Enqueue(newRequest(t, http.MethodPost, jobsURL, body).WithContext(ctx))
			require.ErrorIs(t, err, expected)
			synctest.Wait()
			files, _ := os.ReadDir(r.getBodyPath(""))
			assert.Empty(t, files)
			r.reopen()
			r.assertEmpty()
		})
	}
}

func TestLimitsHoldUnderConcurrencyAndAcrossRestart(t *testing.T) {
	for name, cfg := range map[string]outbox.Config{"MaxEntries": {MaxEntries: 10}, "MaxBytes": {MaxBytes: 50}} {
		t.Run(name, func(t *testing.T) {
			r := newTestOutbox(t, cfg)
			var wg sync.WaitGroup
			for range 30 {
				req := newPost(t, "audio")
				wg.Go(func() { _, _ = r.Enqueue(req) })
			}
			wg.Wait()
			r.reopen()
			assert.Equal(t, outbox.Usage{Entries: 10, Bytes: 50}, r.Usage())

			_, err := r.Enqueue(newPost(t, "audio"))
			require.ErrorIs(t, err, outbox.ErrFull)
			require.ErrorContains(t, err, name)
			require.NoError(t, r.Delete(r.listEntries()[0].ID))
			r.enqueue(newPost(t, "audio"))
		})
	}
}

func TestRequestIsDeliveredUnchanged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const target = "https://primary.test/a%2Fb/日本?z=1&flag&a=%20+x&z=2"
		r := newTestOutbox(t, outbox.Config{Headers: []string{"x-tenant"}, Query: []string{"a", "z", "flag"}}, respondOK)
		header := []string{"X-Tenant", "a&b=c;d", "X-Tenant", "", "If-Match", `"v1"`, "Content-Disposition", "caf\xe9"}
		req := newRequest(t, http.MethodPatch, target, iotest.OneByteReader(strings.NewReader("audio")), header...)
		req.Host = "virtual.test"
		r.enqueue(req)
		r.enqueue(newRequest(t, http.MethodDelete, jobsURL, nil))
		r.config.Concurrency = 1
		r.reopen()
		r.runFor(time.Second)

		sent := r.sent.snapshot()
		require.Len(t, sent, 2)
		assert.Equal(t, http.MethodPatch, sent[0].req.Method)
		assert.Equal(t, req.URL.String(), sent[0].req.URL.String())
		assert.Equal(t, "virtual.test", sent[0].req.Host)
		assert.Equal(t, newHeader(header), sent[0].req.Header)
		assert.Equal(t, "audio", sent[0].body)
		assert.EqualValues(t, 5, sent[0].req.ContentLength)
		assert.Equal(t, http.NoBody, sent[1].req.Body)
	})
}

func TestCredentialsAreNotStored(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("reads the index while it is locked")
	}
	synctest.Test(t, func(t *testing.T) {
		secretError := errors.New("Post https://primary.test/?key=s3cret: failed")
		var location string
		r := newTestOutbox(t, outbox.Config{
			Query: []string{"lang"}, SecretQuery: []string{"key"}, SecretHeaders: []string{"content-signature"}, MaxAttempts: 3,
			Handle: func(_ context.Context, _ outbox.Entry, resp *http.Response) error {
				location = resp.Header.Get("Location")
				return secretError
			},
		},
			func(*http.Request) (*http.Response, error) { return nil, secretError },
			respondWith(500, "bad key s3cret"),
			respondWith(201, "done", "Set-Cookie", "s=s3cret", "Content-Signature", "s3cret", "Operation-Location", "/1?key=s3cret",
				"Link", `</2?key=s3cret>; rel="next",</3?key=s3cret>`, "Location", "//me:s3cret@primary.test/1?key=s3cret&page=2"))
		id := r.enqueue(newRequest(t, http.MethodPost, "https://me:s3cret@primary.test/jobs?k%65y=s3cret&lang=de#s3cret", strings.NewReader("audio"),
			"Idempotency-Key", "k", "Authorization", "Bearer s3cret", "Cookie", "s=s3cret", "X-Api-Key", "s3cret", "Content-Signature", "s3cret"))

		defer r.start()()
		for range 30 {
			time.Sleep(500 * time.Millisecond)
			synctest.Wait()
			require.False(t, strings.Contains(r.readAllFiles(), "s3cret")) //nolint:testifylint // NotContains would print the whole index
		}
		assert.Equal(t, "https://primary.test/jobs?lang=de", r.getEntry(id).URL)
		assert.Equal(t, "//primary.test/1?page=2", location)
		assert.ErrorIs(t, r.failures.snapshot()[0], secretError, "the whole error goes to OnFailure")
	})
}

func TestFileModesAreOwnerOnly(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows has no file modes")
	}
	r := newTestOutbox(t, outbox.Config{})
	r.dir = filepath.Join(r.dir, "new", "outbox")
	r.reopen()
	id := r.enqueue(newPost(t, "audio"))
	index := filepath.Join(r.dir, "index.db")
	assertModes := func() {
		for path, expected := range map[string]os.FileMode{r.dir: 0o700, r.getBodyPath(""): 0o700, index: 0o600, r.getBodyPath(id + ".request"): 0o600} {
			info, err := os.Stat(path)
			require.NoError(t, err)
			assert.Equal(t, expected, info.Mode().Perm(), path)
		}
	}
	assertModes()
	require.NoError(t, errors.Join(os.Chmod(index, 0o644), os.Chmod(r.getBodyPath(""), 0o755)))
	r.reopen()
	assertModes()
}

func TestOpenNamesInvalidConfigField(t *testing.T) {
	for expectedError, cfg := range map[string]outbox.Config{
		"Config.MaxBytes is -1":                   {MaxBytes: -1},
		"Config.Timeout is 30ns; it needs a unit": {Timeout: 30},
		"Config.Grace is -1s":                     {Grace: -time.Second},
		"Config.Headers lists Authorization":      {Headers: []string{"authorization"}},
		"Config.Headers lists X-Token":            {Headers: []string{"X-Token"}, SecretHeaders: []string{"x-token"}},
		"Config.KeyHeaders[0] is not":             {KeyHeaders: []string{"X-A, X-B"}},
		`both list "key"`:                         {Query: []string{"key"}, SecretQuery: []string{"key"}},
	} {
		_, err := outbox.Open(t.TempDir(), cfg)
		require.ErrorContains(t, err, expectedError)
	}
	_, err := outbox.Open("", outbox.Config{})
	assert.ErrorContains(t, err, "directory name is empty")
}
