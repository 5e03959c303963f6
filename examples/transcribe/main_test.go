package main

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func runWithEnv(t *testing.T, env map[string]string, args ...string) (status int, stdout, stderr string) {
	var out, errs strings.Builder
	status = run(t.Context(), args, func(name string) string { return env[name] }, &out, &errs)
	return status, out.String(), errs.String()
}

func writeSmallFile(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "my talk.mp3")
	require.NoError(t, os.WriteFile(path, []byte("sound"), 0o600))
	return path
}

func startTestServer(t *testing.T, script ...fault) *server {
	s, err := startServer("server", false, newConsole(io.Discard), script...)
	require.NoError(t, err)
	t.Cleanup(s.stop)
	return s
}

func TestEveryModeIsBilledOnce(t *testing.T) {
	t.Parallel()
	for mode, expectedLines := range map[string][]string{
		modeRetry:    {"got 429", "attempt 2", "mid-upload", "attempt 3", "sent 100%", "dropping the response", "attempt 4", "no new bill", "by the server: 1"},
		modeFallback: {"shutting down", "the backup gets it", "dropping the response", "no new bill", "by the server: 0", "by the backup: 1"},
		modeResend:   {"mid-upload", "attempt 2", "mid-upload", "attempt 3", "got 200", "by the server: 1"},
		modePoll:     {"mid-upload", "dropping the response", "got 202", "poll 1 in", "a poll got 502", "Testing", "by the server: 1"},
	} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			status, rest, stderr := runWithEnv(t, nil, "-mode", mode)
			require.Zero(t, status, "%s%s", rest, stderr)
			for _, step := range append(expectedLines, "billed once, and the hashes match") {
				require.Contains(t, rest, step)
				_, rest, _ = strings.Cut(rest, step)
			}
		})
	}
}

func TestRealEndpointIsBilledOnceWhenItsResponseIsLost(t *testing.T) {
	for name, tc := range map[string]struct {
		flags          []string
		status         int
		stdout, stderr string
	}{
		"no key is assumed":               {status: 1, stderr: "may have been billed"},
		"no key is assumed when polling":  {flags: []string{"-mode", modePoll}, status: 1, stderr: "may have been billed"},
		"no resend after a complete body": {flags: []string{"-mode", modeResend}, status: 1, stderr: "may have been billed"},
		"a key lets it retry":             {flags: []string{"-idempotency-header", "Idempotency-Key"}, stdout: "Testing", stderr: "attempt 2"},
	} {
		t.Run(name, func(t *testing.T) {
			s := startTestServer(t, dropResponse)
			args := append([]string{"-url", s.url.String() + "?token=SECRET", "-file", writeSmallFile(t), "-field", "model=small"}, tc.flags...)
			status, stdout, stderr := runWithEnv(t, map[string]string{keyVariable: s.apiKey + "\r\n"}, args...)
			assert.Equal(t, tc.status, status)
			assert.Contains(t, stdout, tc.stdout)
			assert.Contains(t, stderr, tc.stderr)
			assert.NotContains(t, stderr, "SECRET")
			assert.Len(t, s.listBills(), 1)
		})
	}
}

func TestInterruptedUploadWithoutAKeyIsResentOnlyInResendMode(t *testing.T) {
	path := filepath.Join(t.TempDir(), "recording.wav")
	require.NoError(t, os.WriteFile(path, generateRecording(), 0o600))
	for mode, expectedBillCount := range map[string]int{modeRetry: 0, modeResend: 1} {
		s := startTestServer(t, interruptUpload)
		status, _, stderr := runWithEnv(t, map[string]string{keyVariable: s.apiKey}, "-mode", mode, "-url", s.url.String(), "-file", path)
		assert.Equal(t, 1-expectedBillCount, status, stderr)
		assert.Len(t, s.listBills(), expectedBillCount, mode)
	}
}

func TestRealBackupIsNotAssumedToDeduplicate(t *testing.T) {
	t.Parallel()
	primary, backup := startTestServer(t), startTestServer(t, dropResponse)
	primary.stop()
	status, _, stderr := runWithEnv(t, map[string]string{backupKeyVariable: backup.apiKey}, "-mode", modeFallback, "-file", writeSmallFile(t),
		"-url", primary.url.String(), "-idempotency-header", "Idempotency-Key", "-backup-url", backup.url.String())
	assert.Equal(t, 1, status, stderr)
	assert.Contains(t, stderr, "may have been billed")
	assert.Len(t, backup.listBills(), 1)
}

func TestInvalidInputIsNamed(t *testing.T) {
	file, s := writeSmallFile(t), startTestServer(t)
	endpoint := s.url.String()
	for expected, args := range map[string][]string{
		"not defined: -fil":   {"-fil"},
		"must be retry":       {"-mode", "fast"},
		"with -file":          {"talk.wav"},
		"name=value":          {"-field", "model"},
		"need -url":           {"-idempotency-header", "Key"},
		"-url needs -file":    {"-url", endpoint},
		"-url must be a URL":  {"-url", s.url.Host, "-file", file},
		"hold no credentials": {"-url", "http://me:pw@" + s.url.Host, "-file", file},
		"require each other":  {"-url", endpoint, "-file", file, "-mode", modeFallback},
		"not a header name":   {"-url", endpoint, "-file", file, "-idempotency-header", "a b"},
		"wrong API key":       {"-url", endpoint, "-file", file},
		"missing.wav":         {"-file", filepath.Join(t.TempDir(), "missing.wav")},
		"is a directory":      {"-file", t.TempDir()},
	} {
		t.Run(expected, func(t *testing.T) {
			status, _, stderr := runWithEnv(t, nil, args...)
			assert.NotZero(t, status)
			assert.Contains(t, stderr, expected)
		})
	}
}

func TestCheckBillsFailsUnlessOneBillMatches(t *testing.T) {
	for expected, bills := range map[string][]string{"0 jobs": nil, "2 jobs": {"a", "a"}, "hashes differ": {"a"}} {
		require.ErrorContains(t, checkBills(newConsole(io.Discard), writeSmallFile(t), &server{bills: bills}), expected)
	}
}
