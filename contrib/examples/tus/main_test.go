package main

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"go.uber.org/goleak"
)

// benchmarks/integrationtest kills and restarts the program against tusd.
func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestProgressBarDrawsEachPercentageOnce(t *testing.T) {
	for name, tc := range map[string]struct {
		total    int64
		sent     []int64
		expected []string
	}{
		"empty file": {0, []int64{0}, []string{"100%"}},
		"resumed":    {1000, []int64{500, 501, 400, 1000}, []string{"50%", "40%", "100%"}},
	} {
		var output strings.Builder
		drawBar := newProgressBar(&output)
		for _, sent := range tc.sent {
			drawBar(sent, tc.total)
		}
		assert.Equal(t, tc.expected, regexp.MustCompile(`\d+%`).FindAllString(output.String(), -1), name)
	}
}
