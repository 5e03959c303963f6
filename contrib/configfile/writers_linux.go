package configfile

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// writerTracker tracks whether a file was written to and not yet closed. fsnotify does
// not pass on inotify's close events, so this has its own instance.
type writerTracker struct {
	inotifyFD int
	watch     int
	open      map[string]bool // by name
}

func newWriterTracker() (*writerTracker, error) {
	inotifyFD, err := syscall.InotifyInit1(syscall.IN_CLOEXEC | syscall.IN_NONBLOCK)
	return &writerTracker{inotifyFD: inotifyFD, watch: -1, open: map[string]bool{}}, os.NewSyscallError("inotify_init1", err)
}

func (w *writerTracker) close() { _ = syscall.Close(w.inotifyFD) }

// watchDirectory replaces the watch with one on the directory of path, which contains no symlink.
func (w *writerTracker) watchDirectory(path string) error {
	const events = syscall.IN_MODIFY | syscall.IN_CLOSE_WRITE | syscall.IN_MOVE | syscall.IN_DELETE | syscall.IN_EXCL_UNLINK
	watch, err := syscall.InotifyAddWatch(w.inotifyFD, filepath.Dir(path), events)
	if err == nil && watch != w.watch {
		_, _ = syscall.InotifyRmWatch(w.inotifyFD, uint32(w.watch)) // fails if the directory was deleted
		w.watch = watch
		clear(w.open)
	}
	return os.NewSyscallError("inotify_add_watch", err)
}

// isOpenForWriting reports whether a writer still has path open.
func (w *writerTracker) isOpenForWriting(path string) bool {
	var buffer [4096]byte
	for {
		n, err := syscall.Read(w.inotifyFD, buffer[:])
		if err != nil || n == 0 {
			return w.open[filepath.Base(path)]
		}
		for events := buffer[:n]; len(events) > 0; {
			var event struct {
				Watch             int32
				Mask, Cookie, Len uint32
			}
			size, _ := binary.Decode(events, binary.NativeEndian, &event) // the kernel returns whole events
			name := strings.TrimRight(string(events[size:size+int(event.Len)]), "\x00")
			events = events[size+int(event.Len):]
			switch {
			case event.Mask&syscall.IN_Q_OVERFLOW != 0:
				clear(w.open) // a close may be among those lost
			case int(event.Watch) != w.watch:
			case event.Mask&syscall.IN_MODIFY != 0:
				w.open[name] = true
			default:
				delete(w.open, name)
			}
		}
	}
}
