package exchange

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
	"github.com/holdfast/holdfast/internal/nethttp"
)

var errExchangeEnded = errors.New("the attempt has ended")

// maxBufferSize exceeds what the kernel and net/http accept for a peer that reads nothing.
const maxBufferSize = 16 << 20

// upload follows the request body, whose Reads show that the peer is receiving it.
// A nil *upload is a request with nothing to follow.
type upload struct {
	exchange *Exchange

	mu      sync.Mutex
	current *uploadReader // the one that was read last
	state   uploadState
	stopped bool
	meter   rateMeter
	// closeDeferred is set by a Close that precedes every Read. When a connection retires just
	// before a request without GetBody starts on it, net/http closes the body and then sends it on another.
	closeDeferred bool
	// unread holds the results of GetBody until their first Read. After GOAWAY, net/http
	// discards one without closing it if the retry needs a new connection.
	unread []*uploadReader
	// isComplete is whether some reader has returned its final byte. With isEndWithheld, none will.
	isComplete, isEndWithheld bool
	sentSize                  int64 // by the last reader
}

type uploadState struct {
	activity  activity
	finished  bool // the source has ended
	closed    bool // the transport needs nothing more
	sourceErr error
}

func (x *Exchange) wrapRequestBody() {
	const socketBufferSize = 64 << 10
	req := &x.Request
	if !nethttp.HasBody(req) {
		return
	}
	if size, _ := nethttp.SizeInMemory(req.Body); size == 0 || size > socketBufferSize || size != req.ContentLength {
		x.upload = &upload{exchange: x}
		x.isStream.Store(req.ContentLength <= 0)
		x.upload.current = &uploadReader{upload: x.upload, source: req.Body}
		req.Body = x.upload.current
	}
	if req.GetBody == nil || x.isDirect() && x.upload == nil {
		return
	}
	req.GetBody = x.getBody
}

func (x *Exchange) getBody() (io.ReadCloser, error) {
	x.onGetBody()
	source, err := x.caller.GetBody()
	if err != nil || x.upload == nil {
		return source, err
	}
	u := x.upload
	reader := &uploadReader{upload: u, source: source}
	u.mu.Lock()
	isStopped := u.stopped
	u.unread = append(u.unread, reader)
	u.mu.Unlock()
	if isStopped {
		u.stop()
	}
	return reader, nil
}

type uploadReader struct {
	upload       *upload
	source       io.ReadCloser
	totalSize    int64
	lastReadSize int
	closed       atomic.Bool
}

func (r *uploadReader) Read(p []byte) (int, error) {
	if r.upload.exchange.isDiscarded.Load() {
		return 0, errConnDiscarded // the source stays unread, for the next connection
	}
	waited, err := r.beginRead()
	if err != nil {
		return 0, err
	}
	// HTTP/2 reads 512 KiB at a time, and a slow peer would seem stalled between such Reads.
	// A peer is known to be fast once it keeps up beyond any buffer.
	const smallReadSize, fastWait = 64 << 10, 10 * time.Millisecond
	if r.totalSize < maxBufferSize || waited > fastWait {
		p = p[:min(len(p), smallReadSize)]
	}
	n, err := r.readDeclaredLength(p)
	r.lastReadSize = n

	u := r.upload
	u.mu.Lock()
	defer u.mu.Unlock()
	u.state.activity, u.state.finished = -activity(clock.Now()), err == io.EOF //nolint:errorlint // only EOF itself is a clean end
	if u.state.finished && u.isEndWithheld {
		return 0, errExchangeEnded
	}
	u.isComplete, u.sentSize = u.isComplete || u.state.finished, r.totalSize
	u.state.closed = u.state.closed || u.closeDeferred && err != nil
	// After Close, an error is the effect of a failure elsewhere.
	if err != nil && !u.state.finished && !r.closed.Load() {
		u.state.sourceErr = err
	}
	return n, err
}

// readDeclaredLength withholds the last bytes until the source has ended. HTTP/1.1 would deliver
// the prefix of a long body as a complete request, and HTTP/2 would do so with a short body.
func (r *uploadReader) readDeclaredLength(p []byte) (int, error) {
	declared := r.upload.exchange.caller.ContentLength
	if declared > 0 && r.totalSize == declared {
		return 0, io.EOF
	}
	n, err := r.source.Read(p)
	r.totalSize += int64(n)
	if declared <= 0 {
		return n, err
	}
	if r.totalSize == declared && err == nil {
		var extra int64
		extra, err = io.CopyN(io.Discard, r.source, 1)
		r.totalSize += extra
	}
	switch atEOF := err == io.EOF; { //nolint:errorlint // only EOF itself is a clean end
	case r.totalSize > declared || atEOF && r.totalSize < declared:
		return 0, LengthError(declared)
	case err != nil && !atEOF:
		r.totalSize -= int64(n)
		return 0, err
	}
	return n, err
}

// LengthError describes a request body whose length is not the declared one.
func LengthError(declared int64) error {
	return fmt.Errorf("its length is not the %d bytes of Request.ContentLength", declared)
}

// beginRead returns how long the peer took to receive the bytes of the last Read.
func (r *uploadReader) beginRead() (time.Duration, error) {
	u, x, now := r.upload, r.upload.exchange, clock.Now()
	u.mu.Lock()
	waited, previous := now.Sub(u.state.activity.since()), u.state
	// A finished upload must still return EOF, which keeps the connection usable.
	stopped := u.stopped && (!previous.finished || u.current != r)
	tooSlow := !stopped && x.timeouts.MinRate > 0 && r.lastReadSize > 0 && u.meter.isTooSlow(r.lastReadSize, waited, x)
	if !stopped && !tooSlow {
		u.current, u.state = r, uploadState{activity: activity(now), closed: r.closed.Load(), sourceErr: previous.sourceErr}
		u.unread = slices.DeleteFunc(u.unread, func(other *uploadReader) bool { return other == r })
	}
	u.mu.Unlock()
	if tooSlow {
		x.mu.Lock()
		hasHeaders := x.hasHeaders
		x.mu.Unlock()
		x.expire(MinRate, hasHeaders, PeerFailure)
	}
	if stopped || tooSlow {
		return 0, errExchangeEnded
	}
	if previous.finished || previous.closed {
		x.wakeBy(now.After(x.timeouts.Idle))
	}
	return waited, nil
}

func (r *uploadReader) Close() error {
	u := r.upload
	u.mu.Lock()
	deferred := u.state.activity == 0 && !u.stopped && u.exchange.caller.GetBody == nil
	u.closeDeferred = deferred
	u.state.closed = u.state.closed || u.current == r
	u.mu.Unlock()
	defer u.exchange.releaseIfFinished()
	if deferred {
		return nil
	}
	return r.closeSource()
}

func (r *uploadReader) closeSource() error {
	if r.closed.Swap(true) {
		return nil
	}
	return r.source.Close()
}

// stop fails further Reads, unblocks the current one, performs a deferred Close, and closes the unread bodies.
func (u *upload) stop() {
	u.mu.Lock()
	isBlocked, isDeferred, reader := !u.stopped && u.state.activity.isReading(), u.closeDeferred, u.current
	unread := u.unread
	u.stopped, u.closeDeferred, u.unread = true, false, nil
	u.mu.Unlock()
	for _, discarded := range unread {
		_ = discarded.closeSource() // net/http ignores this error too
	}
	if isBlocked {
		// Some bodies, such as a server's, make Close wait for Read.
		go reader.closeSource() //nolint:errcheck // there is no caller to report it to
	} else if isDeferred {
		_ = reader.closeSource() // the transport's Close has already returned
	}
}

func (u *upload) getState() uploadState {
	if u == nil {
		return uploadState{finished: true, closed: true}
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.state
}

// WithholdUploadEnd reports whether the transport has yet to get the final byte of the request body. If so, it never will.
func (x *Exchange) WithholdUploadEnd() bool {
	u := x.upload
	if u == nil {
		return false
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	u.isEndWithheld = !u.isComplete
	return u.isEndWithheld
}

// HasUploadProgress reports an upload that was interrupted after substantial progress.
func (x *Exchange) HasUploadProgress(isTimeout bool) bool {
	const minProgress = 1 << 20
	u := x.upload
	if u == nil {
		return false
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	return !u.isComplete && (u.sentSize >= maxBufferSize || u.sentSize >= minProgress && !isTimeout)
}
