//go:build linux || darwin

package multipart_test

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/multipart"
)

func TestNamedPipeIsRejectedWithoutBlocking(t *testing.T) {
	body, path, _ := newFileForm(t)
	require.NoError(t, os.Remove(path))
	require.NoError(t, syscall.Mkfifo(path, 0o600))

	requireFailure(t, body, openBody(t, body), multipart.ErrChanged)
	_, err := multipart.New(multipart.File("file", path))
	assert.ErrorContains(t, err, "not a regular file")
}

func TestSymlinkIsSentUnderItsOwnName(t *testing.T) {
	link := filepath.Join(t.TempDir(), "latest.mp3")
	require.NoError(t, os.Symlink(writeFile(t, "0001", []byte("x")), link))
	assert.Equal(t, []entry{{"file", "latest.mp3", "audio/mpeg", "x"}}, encodeAndParse(t, multipart.File("file", link)))
}
