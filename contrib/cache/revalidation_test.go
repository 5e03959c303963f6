package cache_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/holdfast/holdfast/contrib/cache"
)

// serveFile responds like a file server, which sends 304 if modified is not after If-Modified-Since.
func serveFile(content string, modified time.Time, header ...string) handler {
	return func(w http.ResponseWriter, req *http.Request, _ int) {
		w.Header().Set(cacheControl, "no-cache")
		for i := 0; i < len(header); i += 2 {
			w.Header().Set(header[i], header[i+1])
		}
		http.ServeContent(w, req, "", modified, strings.NewReader(content))
	}
}

func TestNotModifiedMustMatchStoredValidator(t *testing.T) {
	newer, older := time.Now().Add(-time.Hour), time.Now().Add(-2*time.Hour)
	for name, tc := range map[string]struct {
		current      handler
		expected     string
		requestCount int
	}{
		"unchanged":                 {serveFile("unsent", newer), "miss new", 2},
		"rolled back":               {serveFile("old", older), "miss old", 3},
		"rolled back, with an ETag": {serveFile("old", older, "Etag", `"old"`), "miss old", 3},
	} {
		forEachProtocol(t, name, func(t *testing.T, p protocol) {
			f := p.newFixture(t, respondInSequence(serveFile("new", newer), tc.current), withCache(cache.Config{}))
			f.get()
			assert.Equal(t, tc.expected, f.get().formatSummary())
			assert.Equal(t, tc.requestCount, f.requestCount())
		})
	}
}

func TestNotModifiedKeepsHeadersThatDescribeTheBody(t *testing.T) {
	for _, name := range []string{"Content-Digest", "Content-Md5", "Content-Range"} {
		f := newFixture(cache.Config{}, respondInSequence(
			respondVersion("Etag", `"a"`, cacheControl, "no-cache", name, "stored"), respondStatus(304, name, "other")))
		f.get()
		assert.Equal(t, "stored", f.get().Header.Get(name), name)
	}
}
