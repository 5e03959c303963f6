package exchange

import (
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

// closeSource closes the response body once.
func (x *Exchange) closeSource() error {
	if x.source == nil || x.sourceClosed.Swap(true) {
		return nil
	}
	if !x.isMultiplexed || x.terminal.Load() == stateEOF {
		return x.source.Close()
	}
	x.isClosing.Store(true)
	timer := time.AfterFunc(abandonDelay, x.unblockConn)
	defer func() {
		if x.isClosing.Store(false); !activity(x.activity.Load()).isReading() {
			timer.Stop()
		}
	}()
	return x.source.Close()
}

// unblockConn fails a connection on which Read or Close has been blocked for the idle timeout. HTTP/2 takes the
// connection's write lock in both, ignoring the context, and another stream holds it while the peer reads nothing.
func (x *Exchange) unblockConn() {
	download := activity(x.activity.Load())
	if !download.isReading() && !x.isClosing.Load() {
		return
	}
	if timeLeft := download.since().Add(x.timeouts.getWindow()).Sub(clock.Now()); timeLeft > 0 {
		time.AfterFunc(timeLeft, x.unblockConn)
	} else if conn := x.Summary().SendLog.Conn; conn != nil {
		_ = conn.SetWriteDeadline(time.Now()) // Close would wait to write a TLS alert
	}
}
