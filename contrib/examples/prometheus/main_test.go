package main

import (
	"bufio"
	"context"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestAScrapeShowsFailedAttemptsAndNoFailedCall(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(t.Context(), "", &out))
	assert.Regexp(t, `holdfast_attempt_duration_seconds_count\{error_type="503".*\} 2\n`, out.String())
	assert.Regexp(t, `holdfast_call_duration_seconds_count\{.*status_code="200",server_address="127.0.0.1".*\} 6\n`, out.String())
	assert.NotRegexp(t, `holdfast_call_duration.*error_type="\w`, out.String())
	assert.Regexp(t, `holdfast_breakers\{holdfast_breaker_state="closed".*\} 1\n`, out.String())
	assert.Regexp(t, `holdfast_calls_outcome_unknown_total\{.*\} 0\n`, out.String())
}

func TestListenServesUntilInterrupted(t *testing.T) {
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	output, out := io.Pipe()
	done := make(chan error, 1)
	go func() {
		done <- run(ctx, "127.0.0.1:0", out)
		out.CloseWithError(io.EOF)
	}()
	line, err := bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err)
	require.NoError(t, printScrape(strings.Fields(line)[1], io.Discard))
	interrupt()
	assert.NoError(t, <-done)
}
