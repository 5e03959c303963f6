package main

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

// subprocessVariable makes the test binary run main, since the program starts itself.
const subprocessVariable = "TRANSCRIBE_TEST_AS_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(subprocessVariable) != "" {
		main()
		return
	}
	goleak.VerifyTestMain(m)
}

func TestRecordingIsTranscribedOnceAfterRestart(t *testing.T) {
	t.Setenv(subprocessVariable, "1")
	var out strings.Builder
	require.NoError(t, runDemo(t.Context(), &out), out.String())
	assert.Regexp(t, `(?s)stored as \w+.*killed.*outcome unknown.*transcript: la la la\n== Bills: 1 from the primary, 0 from the backup`, out.String())
	assert.Equal(t, 1, strings.Count(out.String(), "transcript:"))
}
