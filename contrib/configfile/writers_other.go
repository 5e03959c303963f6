//go:build !linux

package configfile

// writerTracker is a no-op: only Linux reports when a writer closes a file.
type writerTracker struct{}

func newWriterTracker() (*writerTracker, error)     { return &writerTracker{}, nil }
func (*writerTracker) close()                       {}
func (*writerTracker) watchDirectory(string) error  { return nil }
func (*writerTracker) isOpenForWriting(string) bool { return false }
