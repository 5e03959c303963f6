package configfile_test

import (
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/contrib/configfile"
	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

func writeFile(t *testing.T, path, text string) {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
}

func replaceFile(t *testing.T, path, text string) {
	t.Helper()
	writeFile(t, path+".tmp", text)
	require.NoError(t, os.Rename(path+".tmp", path))
}

func swapSymlink(t *testing.T, link, target string) {
	t.Helper()
	if runtime.GOOS == "windows" {
		t.Skip("symlinks need a privilege on Windows")
	}
	require.NoError(t, os.Symlink(target, link+"_tmp"))
	require.NoError(t, os.Rename(link+"_tmp", link))
}

func formatHead(attempts int) string { return fmt.Sprintf("retry:\n  max_attempts: %d\n", attempts) }
func formatFile(attempts int) string {
	return formatHead(attempts) + "bulkhead:\n  max_concurrent: 100\n"
}

type watcherFixture struct {
	*configfile.Watcher
	t       *testing.T
	applied chan policies.Config
	reports chan error
}

// startWatcher starts on a file that allows one attempt.
func startWatcher(t *testing.T, path string, opts ...configfile.Option) *watcherFixture {
	t.Helper()
	w := &watcherFixture{t: t, applied: make(chan policies.Config, 100), reports: make(chan error, 100)}
	var err error
	w.Watcher, err = configfile.Watch(path, func(cfg policies.Config) error {
		if cfg.Retry.MaxAttempts == 13 {
			return errRejected
		}
		w.applied <- cfg
		return nil
	}, append(opts, configfile.WithReport(func(err error) { w.reports <- err }))...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, w.Close()) })
	require.Equal(t, 1, (<-w.applied).Retry.MaxAttempts)
	return w
}

var errRejected = errors.New("rejected")

func watchNewFile(t *testing.T, text string, opts ...configfile.Option) (string, *watcherFixture) {
	t.Helper()
	path := filepath.Join(t.TempDir(), "limits.yaml")
	writeFile(t, path, text)
	return path, startWatcher(t, path, opts...)
}

// waitForReport skips other reports, since under load the watcher can read a partially saved file.
func (w *watcherFixture) waitForReport(match func(error) bool) error {
	w.t.Helper()
	for timeout := time.After(20 * time.Second); ; {
		select {
		case err := <-w.reports:
			if match(err) {
				return err
			}
			require.Error(w.t, err, "the file was applied")
		case <-timeout:
			require.FailNow(w.t, "no matching report", "the last was: %v", w.Err())
		}
	}
}

func (w *watcherFixture) expectApplied(attempts int) policies.Config {
	w.t.Helper()
	require.NoError(w.t, w.waitForReport(func(err error) bool { return err == nil }))
	require.Len(w.t, w.applied, 1)
	cfg := <-w.applied
	require.Equal(w.t, attempts, cfg.Retry.MaxAttempts)
	require.NoError(w.t, w.Err())
	return cfg
}

func (w *watcherFixture) expectRejected(message string) error {
	w.t.Helper()
	err := w.waitForReport(func(err error) bool { return err != nil && strings.Contains(err.Error(), message) })
	require.Empty(w.t, w.applied)
	require.ErrorContains(w.t, w.Err(), message)
	return err
}

func TestWatcherAppliesEachWriteMethod(t *testing.T) {
	t.Parallel()
	for name, saveFile := range map[string]func(t *testing.T, path, text string){
		"in place":     writeFile,
		"renamed over": replaceFile,
		"old file renamed first": func(t *testing.T, path, text string) {
			require.NoError(t, os.Rename(path, path+"~"))
			writeFile(t, path, text)
			require.NoError(t, os.Remove(path+"~"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			path, w := watchNewFile(t, formatFile(1))
			for attempts := 2; attempts <= 3; attempts++ {
				saveFile(t, path, formatFile(attempts))
				w.expectApplied(attempts)
			}
		})
	}
}

func TestWatcherFollowsKubernetesSwappingASymlink(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	publish := func(version int, text string) {
		directory := fmt.Sprint("..v", version)
		writeFile(t, filepath.Join(dir, directory, "limits.yaml"), text)
		swapSymlink(t, filepath.Join(dir, "..data"), directory)
		require.NoError(t, os.RemoveAll(filepath.Join(dir, fmt.Sprint("..v", version-1))))
	}
	publish(1, formatFile(1))
	swapSymlink(t, filepath.Join(dir, "limits.yaml"), "..data/limits.yaml")
	w := startWatcher(t, filepath.Join(dir, "limits.yaml"))

	publish(2, formatFile(2))
	w.expectApplied(2)
	publish(3, formatHead(3)) // a swap may remove the last setting
	assert.Equal(t, policies.Default().Bulkhead.MaxConcurrent, w.expectApplied(3).Bulkhead.MaxConcurrent)
	writeFile(t, filepath.Join(dir, "..v3", "limits.yaml"), formatFile(4))
	w.expectApplied(4)
}

func TestWatcherAppliesRollbackInPlace(t *testing.T) {
	t.Parallel()
	path, w := watchNewFile(t, formatHead(1))
	for _, newer := range []string{formatFile(2), formatFile(2) + "...\n"} {
		writeFile(t, path, newer)
		w.expectApplied(2)
		writeFile(t, path, formatHead(1))
		w.expectApplied(1)
	}
}

func TestWatcherPollsForChangesWithoutEvents(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	writeFile(t, filepath.Join(dir, "v1", "etc", "limits.yaml"), formatFile(1))
	writeFile(t, filepath.Join(dir, "v2", "etc", "limits.yaml"), formatFile(2))
	swapSymlink(t, filepath.Join(dir, "current"), "v1")
	w := startWatcher(t, filepath.Join(dir, "current", "etc", "limits.yaml"))
	swapSymlink(t, filepath.Join(dir, "current"), "v2")
	w.expectApplied(2)
}

func TestWatcherKeepsTheLastValidConfiguration(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct{ old, bad, message string }{
		"syntax error":                    {formatFile(1), "retry: [", "not valid YAML"},
		"invalid":                         {formatFile(1), formatFile(2) + "  max_wait: 5\n", "line 5: bulkhead.max_wait"},
		"empty":                           {formatFile(1), "", "is empty"},
		"rejected by apply":               {formatFile(1), formatFile(13), "rejected"},
		"truncated at a line":             {formatFile(1), formatHead(2), "lacks the setting that came last"},
		"truncated in a number":           {formatFile(1), strings.TrimSuffix(formatFile(2), "0\n"), "stops within a line"},
		"truncated after a new key":       {formatFile(1), formatFile(2) + "breaker:\n", "nothing under it"},
		"truncated before its end marker": {formatFile(1) + "...\n", formatFile(2), `lacks the last line "..."`},
		"truncated before its brace":      {formatFile(1), `{"retry": {"max_attempts": 2}`, "not valid YAML"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			path, w := watchNewFile(t, tc.old)
			writeFile(t, path, tc.bad)
			require.Error(t, w.expectRejected(tc.message))
			writeFile(t, path, formatFile(3)+"...\n")
			w.expectApplied(3)
		})
	}
}

func TestWatcherWaitsForAWriterThatPauses(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux reports when a writer closes a file")
	}
	t.Parallel()
	path, w := watchNewFile(t, formatHead(1))
	f, err := os.Create(path)
	require.NoError(t, err)
	fmt.Fprint(f, formatHead(2))
	require.ErrorIs(t, w.expectRejected("has not closed it"), configfile.ErrIncomplete)
	fmt.Fprint(f, strings.TrimPrefix(formatFile(2), formatHead(2)))
	require.NoError(t, f.Close())
	assert.Equal(t, 100, w.expectApplied(2).Bulkhead.MaxConcurrent)
}

func TestWatcherAppliesPossiblyTruncatedFileAfterRename(t *testing.T) {
	t.Parallel()
	path, w := watchNewFile(t, formatFile(1))
	require.NoError(t, os.Remove(path))
	writeFile(t, path, formatHead(2))
	require.ErrorIs(t, w.expectRejected("came last"), configfile.ErrIncomplete)
	replaceFile(t, path, formatHead(2))
	w.expectApplied(2)
}

// A rename is atomic, but the program that wrote the temporary file may have failed first.
func TestWatcherRejectsTruncatedFileThatIsRenamedIntoPlace(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct{ old, truncated, message string }{
		"before its end marker": {formatFile(1) + "...\n", formatHead(2), `lacks the last line "..."`},
		"in a number":           {formatFile(1), strings.TrimSuffix(formatFile(2), "0\n"), "stops within a line"},
		"after a key":           {formatFile(1), formatHead(2) + "bulkhead:\n", "nothing under it"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			path, w := watchNewFile(t, tc.old)
			replaceFile(t, path, tc.truncated)
			require.ErrorIs(t, w.expectRejected(tc.message), configfile.ErrIncomplete)
		})
	}
}

func TestWatcherRejectsTruncatedFileInRecreatedDirectory(t *testing.T) {
	t.Parallel()
	path, w := watchNewFile(t, formatFile(1))
	replaceFile(t, path, formatFile(2))
	w.expectApplied(2)
	require.NoError(t, os.RemoveAll(filepath.Dir(path)))
	require.ErrorIs(t, w.expectRejected(""), os.ErrNotExist)
	require.NoError(t, os.Mkdir(filepath.Dir(path), 0o700))
	writeFile(t, path, formatHead(3))
	require.ErrorIs(t, w.expectRejected("came last"), configfile.ErrIncomplete)
}

func TestWatcherDoesNotReapplyActiveContent(t *testing.T) {
	t.Parallel()
	path, w := watchNewFile(t, formatFile(1))
	require.NoError(t, os.Remove(path))
	require.ErrorIs(t, w.expectRejected("limits.yaml"), fs.ErrNotExist)
	writeFile(t, path, formatFile(1))
	require.NoError(t, w.waitForReport(func(err error) bool { return err == nil }))
	assert.Empty(t, w.applied)
	assert.NoError(t, w.Err())
}

func TestWatcherAddsCodeOnEachLoad(t *testing.T) {
	t.Parallel()
	path, w := watchNewFile(t, formatFile(1), configfile.WithCode(func(_ string, cfg *policies.Config) error {
		cfg.RateLimit.Limiter = noopLimiter{}
		return nil
	}))
	writeFile(t, path, formatFile(2))
	assert.Equal(t, noopLimiter{}, w.expectApplied(2).RateLimit.Limiter)
}

func TestWatchFailsRatherThanRemoveCodeSetByTheProgram(t *testing.T) {
	path := filepath.Join(t.TempDir(), "limits.yaml")
	writeFile(t, path, formatFile(1))
	transport, err := roundtripper.New(nil, policies.Config{
		RateLimit: policies.RateLimit{Limiter: noopLimiter{}},
		Prefixes:  map[string]policies.Config{"https://a.test/v1": {Bulkhead: policies.Bulkhead{Key: policies.Overall}}},
	})
	require.NoError(t, err)
	_, err = configfile.Watch(path, transport.Update)
	require.ErrorContains(t, err, `would remove Prefixes["https://a.test/v1"].Bulkhead.Key, RateLimit.Limiter,`)

	watcher, err := configfile.Watch(path, transport.Update, configfile.WithCode(func(_ string, cfg *policies.Config) error {
		cfg.RateLimit.Limiter, cfg.Bulkhead.Key = noopLimiter{}, func(*http.Request) string { return "tenant" }
		return nil
	}))
	require.NoError(t, err)
	require.NoError(t, watcher.Close())

	require.NoError(t, transport.Update(policies.Default()), "the program itself may remove them")
	watcher, err = configfile.Watch(path, transport.Update)
	require.NoError(t, err)
	assert.NoError(t, watcher.Close())
}

func TestWatchFailsUnlessTheFirstLoadIsApplied(t *testing.T) {
	dir := t.TempDir()
	writeFile(t, filepath.Join(dir, "bad.yaml"), "retry: 3")
	writeFile(t, filepath.Join(dir, "good.yaml"), formatFile(1))
	for name, message := range map[string]string{
		"missing.yaml": "missing.yaml", "bad.yaml": "line 1: retry", "good.yaml": "rejected", ".": "not a regular file",
	} {
		_, err := configfile.Watch(filepath.Join(dir, name), func(policies.Config) error { return errRejected })
		assert.ErrorContains(t, err, message)
	}
}
