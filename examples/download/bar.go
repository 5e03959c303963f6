package main

import (
	"context"
	"fmt"
	"io"
	"strings"
	"sync"

	"github.com/holdfast/holdfast/policies"
)

const mebibyte = 1 << 20

// bar is a progress bar that counts bytes written to it.
type bar struct {
	out io.Writer

	mu                  sync.Mutex
	writtenBytes, total int64 // total is -1 if unknown
	resumeCount         int
}

func (b *bar) start(total int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.total = total
	b.draw("")
}

func (b *bar) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	previousBytes := b.writtenBytes
	if b.writtenBytes += int64(len(p)); b.writtenBytes/mebibyte != previousBytes/mebibyte {
		b.draw("")
	}
	return len(p), nil
}

func (b *bar) onEvent(_ context.Context, event policies.Event) {
	if resumed, ok := event.(policies.Resumed); ok {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.resumeCount++
		b.draw(fmt.Sprintf("  truncated; resuming at byte %d\n", resumed.Offset))
	}
}

func (b *bar) end() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.draw("\n")
}

func (b *bar) draw(suffix string) {
	const width = 30
	barText := ""
	if b.total > 0 {
		ratio := min(float64(b.writtenBytes)/float64(b.total), 1)
		barText = fmt.Sprintf("[%-*s] %3d%% ", width, strings.Repeat("=", int(ratio*width)), int(ratio*100))
	}
	fmt.Fprintf(b.out, "\r%s%5.1f MiB%s", barText, float64(b.writtenBytes)/mebibyte, suffix)
}
