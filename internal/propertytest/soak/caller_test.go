package soak_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/multipart"
)

// A caller sends sequential calls of every kind, and sometimes misuses the response body.
type caller struct {
	t         *testing.T
	client    *http.Client
	billing   *billingServer
	url       string
	audioPath string // the path of a file
	id        int
	random    *rand.Rand
}

func (c *caller) runCalls(ctx context.Context) {
	for order := 1; ctx.Err() == nil; order++ {
		if c.sendCall(ctx, order) {
			c.billing.successCount.Add(1)
		} else {
			c.billing.failureCount.Add(1)
			time.Sleep(10 * time.Millisecond) // so that rejections cause no busy loop
		}
	}
}

func (c *caller) sendCall(ctx context.Context, order int) (succeeded bool) {
	behavior := c.random.IntN(25)
	if behavior < 2 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Duration(c.random.Int64N(int64(time.Second))))
		defer cancel()
	}
	req, err := c.newRequest(ctx)
	if err != nil {
		c.t.Error(err)
		return false
	}
	if req.Method == http.MethodPost {
		req.Header.Set("X-Order", fmt.Sprint(c.id, order))
	}
	resp, err := c.client.Do(req)
	if err != nil {
		return false
	}
	switch behavior {
	case 0: // only ctx releases the body
		return resp.StatusCode == http.StatusOK
	case 2:
		resp.Body.Close()
		return resp.StatusCode == http.StatusOK
	case 3: // reads to the end and omits Close
	default:
		defer resp.Body.Close()
	}
	body, err := io.ReadAll(resp.Body)
	if resp.StatusCode != http.StatusOK {
		return false
	}
	assert.True(c.t, bytes.HasPrefix(payload, body) && (err != nil || len(body) == len(payload)), "a wrong body of %d bytes", len(body))
	return err == nil
}

func (c *caller) newRequest(ctx context.Context) (*http.Request, error) {
	switch c.random.IntN(8) {
	case 0:
		return http.NewRequestWithContext(ctx, http.MethodPost, c.url, bytes.NewReader(payload))
	case 1:
		return http.NewRequestWithContext(ctx, http.MethodPut, c.url, io.MultiReader(bytes.NewReader(payload)))
	case 2:
		// A real file, so that a reader left open shows as a descriptor.
		form, err := multipart.New(multipart.File("audio", c.audioPath))
		if err != nil {
			return nil, err
		}
		return form.NewRequest(ctx, http.MethodPost, c.url)
	}
	return http.NewRequestWithContext(ctx, http.MethodGet, c.url, nil)
}
