package integrationtest_test

import (
	"bytes"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/chaos"
	"github.com/holdfast/holdfast/policies"
)

// newMinio uses TLS, over which minio-go sends an object as it is, with no signed chunks.
func newMinio(t *testing.T, store http.Handler, faults ...chaos.Rule) *minio.Client {
	server := httptest.NewTLSServer(store)
	t.Cleanup(server.Close)
	sdk, err := minio.New(server.Listener.Addr().String(), &minio.Options{
		Creds: credentials.NewStaticV4("test-id", "test-secret", ""), Secure: true, Region: "local", MaxRetries: 1,
		Transport: newStackClient(t, chaos.New(server.Client().Transport, faults...), policies.Config{}).Transport,
	})
	require.NoError(t, err)
	return sdk
}

func TestMinioPutObjectHasNoGetBody(t *testing.T) {
	t.Parallel()
	object := newRandomBytes(1 << 20)
	put := func(sdk *minio.Client) error {
		_, err := sdk.PutObject(t.Context(), "bucket", "object", bytes.NewReader(object), int64(len(object)), minio.PutObjectOptions{})
		return err
	}

	t.Run("so it is retried while unread", func(t *testing.T) {
		store := newScriptedHandler(func(_ http.ResponseWriter, r *http.Request) {
			actual, err := io.ReadAll(r.Body)
			assert.NoError(t, err)
			assert.True(t, bytes.Equal(object, actual))
		})
		require.NoError(t, put(newMinio(t, store, chaos.Refuse().First(2))))
		assert.Equal(t, 1, store.countRequests())
	})
	t.Run("and not once it has been read", func(t *testing.T) {
		store := newScriptedHandler(respondWith429)
		assert.Equal(t, http.StatusTooManyRequests, minio.ToErrorResponse(put(newMinio(t, store))).StatusCode)
		assert.Equal(t, 1, store.countRequests())
	})
}

func TestMinioGetObjectIsRetriedAndResumedUnderOneSignature(t *testing.T) {
	t.Parallel()
	object := newRandomBytes(1 << 20)
	store := newScriptedHandler(respondWith429, newFileHandler(object))
	sdk := newMinio(t, store, chaos.Download.Cut(400_000))

	reader, err := sdk.GetObject(t.Context(), "bucket", "object", minio.GetObjectOptions{})
	require.NoError(t, err)
	defer reader.Close() //nolint:errcheck // only read
	actual, err := io.ReadAll(reader)

	require.NoError(t, err)
	assert.True(t, bytes.Equal(object, actual))
	assert.Equal(t, []string{"", "", `"v1"`, `"v1"`}, store.getHeaderValues("If-Range"))
	for _, signature := range store.getHeaderValues("Authorization") {
		assert.Equal(t, store.getHeaderValues("Authorization")[0], signature)
	}
}
