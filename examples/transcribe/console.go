package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/holdfast/holdfast/policies"
	"github.com/holdfast/holdfast/roundtripper"
)

// console prints events and progress. A terminal gets one progress line that is redrawn,
// and a log gets a line for each quarter.
type console struct {
	out        io.Writer
	isTerminal bool

	mu        sync.Mutex
	percent   int64 // last shown in this attempt
	isMidLine bool
}

func newConsole(out io.Writer) *console {
	c := &console{out: out}
	if file, ok := out.(*os.File); ok {
		info, err := file.Stat()
		c.isTerminal = err == nil && info.Mode()&os.ModeCharDevice != 0
	}
	return c
}

func (c *console) printLine(line string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isMidLine {
		fmt.Fprintln(c.out)
	}
	c.isMidLine = false
	fmt.Fprintln(c.out, line)
}

func (c *console) onUploadProgress(sent, total int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	step, layout := int64(25), "  sent %3d%% of %.1f MiB\n"
	if c.isTerminal {
		step, layout = 1, "\r  sent %3d%% of %.1f MiB"
	}
	if percent := sent * 100 / total / step * step; percent != c.percent {
		c.percent, c.isMidLine = percent, c.isTerminal
		fmt.Fprintf(c.out, layout, percent, float64(total)/(1<<20))
	}
}

func (c *console) onEvent(_ context.Context, event policies.Event) {
	if event.Subject().Method != http.MethodPost {
		c.printPollEvent(event)
		return
	}
	switch e := event.(type) {
	case policies.AttemptStarted:
		c.mu.Lock()
		c.percent = 0
		c.mu.Unlock()
		c.printLine(fmt.Sprintf("attempt %d to %s", e.Attempt, e.Origin))
	case policies.AttemptEnded:
		c.printLine("  " + formatOutcome(e))
	case policies.RetryScheduled:
		c.printLine(fmt.Sprint("  retrying in ", e.Wait.Round(10*time.Millisecond)))
	case policies.RetryDeclined:
		c.printLine("  not retrying: " + string(e.Reason))
	case policies.RouteTaken:
		c.printLine("the primary did not accept the job, so the backup gets it")
	}
}

// printPollEvent shows only the polls that fail.
func (c *console) printPollEvent(event policies.Event) {
	if e, ok := event.(policies.AttemptEnded); ok && (e.Err != nil || e.Status >= http.StatusBadRequest) {
		c.printLine("  a poll " + formatOutcome(e))
	}
}

func formatOutcome(e policies.AttemptEnded) string {
	if e.Err != nil {
		return "failed: " + policies.ErrorType(e.Err)
	}
	return fmt.Sprintf("got %d %s", e.Status, http.StatusText(e.Status))
}

func (c *console) onPollProgress(p roundtripper.PollProgress) {
	c.printLine(fmt.Sprintf("no result yet; poll %d in %v", p.Polls+1, p.Wait.Round(10*time.Millisecond)))
}
