package chaos

import "syscall"

// Sockets on Windows fail with Winsock's numbers, not with syscall.ECONNRESET.
const (
	errRefused = syscall.Errno(10061) // WSAECONNREFUSED
	errReset   = syscall.WSAECONNRESET
)
