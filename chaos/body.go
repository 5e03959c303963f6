package chaos

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"time"
)

// A Direction is the body that a fault applies to. Offsets start at 0, and a fault
// at a byte beyond the body's end has no effect on the body.
type Direction int

// The two bodies of an exchange.
const (
	Upload   Direction = iota + 1 // the request's
	Download                      // the response's
)

// String returns "Upload" or "Download".
func (d Direction) String() string {
	if d == Upload {
		return "Upload"
	}
	return "Download"
}

// Stall passes n bytes and then blocks for duration, which may be [Forever].
func (d Direction) Stall(n int64, duration time.Duration) Rule {
	mustBeNonNegative("Stall", duration)
	rule := d.newOffsetRule("Stall", n, ", "+formatDuration(duration), func(f *faultBody, p []byte) (int, error) {
		if err := sleep(f.ctx, duration); err != nil {
			return 0, err
		}
		return f.src.Read(p)
	})
	if d == Download && duration == Forever {
		return disableReuse(rule)
	}
	return rule
}

// Cut closes the connection after n bytes. The receiver of the body gets
// io.ErrUnexpectedEOF, and the sender of an upload gets a reset.
func (d Direction) Cut(n int64) Rule {
	return d.disconnect("Cut", n, func(simulatedConn) error { return io.ErrUnexpectedEOF })
}

// Reset resets the connection after n bytes. For an upload it is the same as Cut.
func (d Direction) Reset(n int64) Rule {
	return d.disconnect("Reset", n, func(conn simulatedConn) error { return conn.reset("read") })
}

func (d Direction) disconnect(name string, n int64, readError func(simulatedConn) error) Rule {
	rule := d.newOffsetRule(name, n, "", func(f *faultBody, _ []byte) (int, error) {
		_ = f.closeSource() // notifies the peer immediately
		if d == Upload {
			return 0, f.conn.reset("write")
		}
		return 0, readError(f.conn)
	})
	if d == Download { // net/http closes the connection of a failed upload itself
		return disableReuse(rule)
	}
	return rule
}

// Corrupt inverts the bits of byte n, with no error.
func (d Direction) Corrupt(n int64) Rule {
	return d.newOffsetRule("Corrupt", n, "", func(f *faultBody, p []byte) (int, error) {
		readCount, err := io.ReadAtLeast(f.src, p, 1)
		if readCount > 0 {
			p[0] ^= 0xff
		}
		return readCount, err
	})
}

// Throttle limits the body to bytesPerSecond, in reads of at most bytesPerSecond/20.
func (d Direction) Throttle(bytesPerSecond int) Rule {
	must(bytesPerSecond > 0, "Throttle: bytesPerSecond is %d; it must be positive", bytesPerSecond)
	// Timers fire late, so a high rate requires each read to compensate for the previous delay.
	const maxLag = 10 * time.Millisecond
	step := max(1, bytesPerSecond/20)
	return d.newBodyRule(fmt.Sprintf("Throttle(%d)", bytesPerSecond), stageBodyBytes, func(f *faultBody) readFunc {
		var nextReadAt time.Time
		return func(p []byte) (int, error) {
			n, err := f.src.Read(p[:min(len(p), step)])
			now := time.Now()
			if now.Sub(nextReadAt) > maxLag {
				nextReadAt = now
			}
			nextReadAt = nextReadAt.Add(time.Duration(n) * time.Second / time.Duration(bytesPerSecond))
			return f.returnAfter(nextReadAt.Sub(now), n, err)
		}
	})
}

// Slice delivers the body in chunks of minSize to maxSize bytes, each delayed by interval.
func (d Direction) Slice(minSize, maxSize int, interval time.Duration) Rule {
	must(1 <= minSize && minSize <= maxSize, "Slice: minSize is %d and maxSize is %d; expected 1 <= minSize <= maxSize", minSize, maxSize)
	mustBeNonNegative("Slice", interval)
	return d.newBodyRule(fmt.Sprintf("Slice(%d, %d, %s)", minSize, maxSize, formatDuration(interval)), stageBodyBytes, func(f *faultBody) readFunc {
		random := rand.New(rand.NewPCG(f.seed, 0))
		remaining := 0 // of this chunk, which may take several reads
		return func(p []byte) (int, error) {
			var wait time.Duration
			if remaining == 0 {
				remaining, wait = minSize+random.IntN(maxSize-minSize+1), interval
			}
			n, err := f.src.Read(p[:min(len(p), remaining)])
			remaining -= n
			if n == 0 {
				return 0, err
			}
			return f.returnAfter(wait, n, err)
		}
	})
}

// SlowClose passes every byte, and delays the EOF or error that follows by duration.
func (d Direction) SlowClose(duration time.Duration) Rule {
	mustBeNonNegative("SlowClose", duration)
	return d.newBodyRule("SlowClose("+formatDuration(duration)+")", stageBodyEnd, func(f *faultBody) readFunc {
		var end error
		return func(p []byte) (n int, err error) {
			if end == nil {
				if n, end = f.src.Read(p); n > 0 || end == nil {
					return n, nil
				}
			}
			return f.returnAfter(duration, 0, end)
		}
	})
}

// newOffsetRule returns a rule that calls event for the read at offset n.
func (d Direction) newOffsetRule(name string, n int64, args string, event func(*faultBody, []byte) (int, error)) Rule {
	must(n >= 0, "%s: byte %d is negative", name, n)
	return d.newBodyRule(fmt.Sprintf("%s(%d%s)", name, n, args), stageBodyBytes, func(f *faultBody) readFunc {
		remaining, isDone := n, 0 <= f.length && f.length <= n
		return func(p []byte) (int, error) {
			if isDone {
				return f.src.Read(p)
			}
			if remaining == 0 {
				isDone = true
				return event(f, p)
			}
			readCount, err := f.src.Read(p[:min(int64(len(p)), remaining)])
			if remaining -= int64(readCount); remaining == 0 && errors.Is(err, io.EOF) {
				err = nil // a source may return EOF with its last bytes or after them
			}
			return readCount, err
		}
	})
}
