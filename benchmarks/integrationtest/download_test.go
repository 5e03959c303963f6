package integrationtest_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"flag"
	"io"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/policies"
)

var downloadMiB = flag.Int64("download-mib", 8, "size of the file that is truncated 20 times")

// truncator closes the first connections of a transport, each after it has delivered some bytes.
type truncator struct {
	byteLimit       int64
	maxCount        int32
	onTruncate      func()
	truncationCount atomic.Int32
	received        atomic.Int64
}

func (faults *truncator) wrapDialer(base *http.Transport) *http.Transport {
	dial := base.DialContext
	base.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return &truncatedConn{conn, faults, faults.byteLimit}, nil
	}
	return base
}

type truncatedConn struct {
	net.Conn
	truncator      *truncator
	remainingBytes int64
}

func (c *truncatedConn) Read(p []byte) (int, error) {
	faults := c.truncator
	if c.remainingBytes == 0 && faults.truncationCount.Load() < faults.maxCount {
		faults.truncationCount.Add(1)
		if faults.onTruncate != nil {
			faults.onTruncate()
		}
		_ = c.Close() // the next Read reports it
	}
	if c.remainingBytes > 0 {
		p = p[:min(int64(len(p)), c.remainingBytes)]
	}
	n, err := c.Conn.Read(p)
	c.remainingBytes = max(c.remainingBytes-int64(n), 0)
	faults.received.Add(int64(n))
	if err != nil && c.remainingBytes == 0 {
		c.remainingBytes = -1
	}
	return n, err
}

// publishFile renames a file into place, as a deployment does, and returns its hash.
func (n *nginx) publishFile(content io.Reader, modified time.Time) []byte {
	file, createErr := os.Create(n.getPath("next"))
	hash := sha256.New()
	_, copyErr := io.Copy(io.MultiWriter(file, hash), content)
	assert.NoError(n.t, errors.Join(
		createErr, copyErr, file.Close(), os.Chtimes(n.getPath("next"), modified, modified), os.Rename(n.getPath("next"), n.getPath("file")),
	))
	return hash.Sum(nil)
}

func (n *nginx) countBytesSent() (total int64) {
	log, err := os.ReadFile(n.getPath("access.log"))
	require.NoError(n.t, err)
	for line := range strings.FieldsSeq(string(log)) {
		sent, err := strconv.ParseInt(line, 10, 64)
		require.NoError(n.t, err)
		total += sent
	}
	return total
}

func TestNginxDownloadTruncatedTwentyTimesIsComplete(t *testing.T) {
	runOnBothProtocols(t, func(t *testing.T, protocol string) {
		const truncationCount = 20
		size := *downloadMiB << 20
		n := startNginx(t, protocol, "", "")
		expected := n.publishFile(newRandomReader(1, size), time.Now().Add(-time.Hour))
		faults := &truncator{byteLimit: size / (truncationCount + 1), maxCount: truncationCount}
		client := newStackClient(t, faults.wrapDialer(n.newBase()), policies.Config{})

		resp, err := client.Do(newRequest(t, http.MethodGet, n.url+"/file", nil))
		require.NoError(t, err)
		defer resp.Body.Close()
		hash := sha256.New()
		_, err = io.Copy(hash, resp.Body)
		require.NoError(t, err)

		assert.Equal(t, expected, hash.Sum(nil))
		assert.EqualValues(t, truncationCount, faults.truncationCount.Load())
		// A truncation also loses the TLS record and the frame that were in flight.
		var inFlight int64
		if protocol == http2 {
			inFlight = truncationCount * 32 << 10
		}
		extraBytes := faults.received.Load() - size
		assert.Less(t, extraBytes, size/100+inFlight)
		t.Logf("received %d bytes beyond the file's (%.4f%%); nginx sent %d beyond", extraBytes, 100*float64(extraBytes)/float64(size), n.countBytesSent()-size)
	})
}

func TestNginxFileReplacedDuringADownloadIsAnError(t *testing.T) {
	t.Parallel()
	const size = 1 << 20
	for name, tc := range map[string]struct {
		directives string
		age        time.Duration // of the first version
	}{
		"with an ETag":      {"", time.Hour},
		"with only a date":  {"etag off;", time.Hour},
		"within the second": {"", 0}, // nginx derives the ETag from size and mtime in seconds
	} {
		t.Run(name, func(t *testing.T) {
			n := startNginx(t, http1, "", tc.directives)
			now := time.Now()
			if tc.age == 0 {
				now = now.Add(time.Minute) // represents the server's current second, however slow the machine
			}
			n.publishFile(newRandomReader(1, size), now.Add(-tc.age))
			faults := &truncator{byteLimit: size / 2, maxCount: 1, onTruncate: func() { n.publishFile(newRandomReader(2, size), now) }}
			client := newStackClient(t, faults.wrapDialer(n.newBase()), policies.Config{})

			_, actual, err := sendAndReadBody(client, newRequest(t, http.MethodGet, n.url+"/file", nil))

			require.ErrorIs(t, err, net.ErrClosed)
			original, _ := io.ReadAll(newRandomReader(1, size))
			assert.True(t, bytes.HasPrefix(original, actual), "the caller received bytes of the new file")
		})
	}
}
