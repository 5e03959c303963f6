package roundtripper_test

import (
	"context"
	"errors"
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/bodydeadline"
	"github.com/holdfast/holdfast/policies"
)

func TestContextsDerivedFromAnAttemptEndWithItsCause(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		type key struct{}
		errShutdown := errors.New("shutdown")
		ctx, cancel := context.WithCancelCause(t.Context())
		time.AfterFunc(time.Millisecond, func() { cancel(errShutdown) })
		base := transportFunc(func(req *http.Request) (*http.Response, error) {
			deriveChild := func(parent context.Context) context.Context {
				child, cancelChild := context.WithCancel(parent)
				t.Cleanup(cancelChild)
				return child
			}
			parent := req.Context()
			contexts := []context.Context{deriveChild(parent), deriveChild(parent), deriveChild(context.WithValue(parent, key{}, 1)), parent}
			require.NoError(t, context.Cause(parent))
			<-parent.Done()
			for _, child := range append(contexts, deriveChild(parent)) {
				<-child.Done()
				assert.Equal(t, context.Canceled, child.Err())
				assert.ErrorIs(t, context.Cause(child), errShutdown)
			}
			return nil, parent.Err()
		})
		r := sendGET(ctx, newStack(t, base, policies.Default()), apiURL)
		assert.ErrorIs(t, r.err, errShutdown)
		assert.Equal(t, time.Millisecond, r.duration)
	})
}

func TestBodyThatIsReadInATightLoopKeepsItsTimeout(t *testing.T) {
	runInBubble(t, "", func(t *testing.T) {
		source, sink := io.Pipe()
		go func() {
			for range 3 {
				_, _ = sink.Write(make([]byte, 1000))
				time.Sleep(4 * time.Second)
			}
		}()
		rt := newStack(t, transportFunc(func(req *http.Request) (*http.Response, error) {
			return &http.Response{StatusCode: http.StatusOK, ContentLength: -1, Body: source, Request: req}, nil
		}), policies.Config{Timeouts: policies.Timeouts{BodyIdle: 5 * time.Second}})
		resp, start := openResponse(t.Context(), t, rt, apiURL), time.Now()
		defer resp.Body.Close()
		size, err := io.CopyBuffer(struct{ io.Writer }{io.Discard}, resp.Body, make([]byte, 1))
		assert.ErrorIs(t, err, bodydeadline.ErrIdle)
		assert.EqualValues(t, 3000, size)
		assert.Equal(t, (2*4+5)*time.Second, time.Since(start))
	})
}
