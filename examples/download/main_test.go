package main

import (
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestProgressContinuesAcrossTruncations(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(t.Context(), "", "", nil, &out))
	assert.Contains(t, out.String(), "after 4 truncations, all 25165824 bytes match")

	lastPercent := 0
	for _, match := range regexp.MustCompile(`(\d+)%`).FindAllStringSubmatch(out.String(), -1) {
		percent, _ := strconv.Atoi(match[1])
		require.GreaterOrEqual(t, percent, lastPercent)
		lastPercent = percent
	}
	assert.Equal(t, 100, lastPercent)
}

func TestFailureLeavesNoFile(t *testing.T) {
	var version atomic.Int32
	for expected, handler := range map[string]http.HandlerFunc{
		"status 404": http.NotFound,
		"unexpected EOF": func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("ETag", fmt.Sprintf(`"%d"`, version.Add(1))) // replaced midway
			http.ServeContent(&truncatingWriter{w, 100 << 10}, r, "", time.Time{}, strings.NewReader(strings.Repeat("x", 150<<10)))
		},
	} {
		t.Run(expected, func(t *testing.T) {
			server, path := httptest.NewServer(handler), filepath.Join(t.TempDir(), "data")
			defer server.Close()
			require.ErrorContains(t, run(t.Context(), server.URL, path, nil, io.Discard), expected)
			assert.NoFileExists(t, path)
		})
	}
}

func TestInvalidArgumentsKeepAnExistingFile(t *testing.T) {
	server, path := httptest.NewServer(http.NotFoundHandler()), filepath.Join(t.TempDir(), "data")
	defer server.Close()
	require.NoError(t, os.WriteFile(path, []byte("mine"), 0o600))

	require.ErrorIs(t, run(t.Context(), server.URL, path, nil, io.Discard), fs.ErrExist)
	require.ErrorContains(t, run(t.Context(), server.URL, "", nil, io.Discard), "both -url and -o")
	require.ErrorContains(t, run(t.Context(), "data.bin", path, nil, io.Discard), "-url must be")
	existingContent, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, "mine", string(existingContent))
}
