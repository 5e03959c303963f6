package chaos

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/textproto"
	"strconv"
	"strings"
	"time"
)

// These are net/http's values.
const (
	bufferSize = 2048      // a response that ends within this many bytes gets a Content-Length
	drainBytes = 256 << 10 // a server reads this much of an unread upload before it responds
)

// A responseWriter is the handler's side of an exchange.
type responseWriter struct {
	x              *exchange
	isHead         bool
	uploadLength   int64 // the request's length, or -1
	header         http.Header
	buffer         *bufio.Writer
	isFullDuplex   bool
	status         int         // 0 until WriteHeader
	headerSnapshot http.Header // header, as of WriteHeader
	trailer        []string    // the declared names
	length         int64       // -1 when not declared
	written        int64       // by the handler
	sent           int64       // to the caller

	headerSent, returned bool
}

func newResponseWriter(x *exchange, in *http.Request) *responseWriter {
	w := &responseWriter{x: x, isHead: in.Method == http.MethodHead, uploadLength: in.ContentLength, header: http.Header{}, length: -1}
	w.buffer = bufio.NewWriterSize(writerFunc(w.sendBody), bufferSize)
	return w
}

func (w *responseWriter) Header() http.Header { return w.header }

func (w *responseWriter) WriteHeader(status int) {
	must(100 <= status && status <= 999, "invalid WriteHeader code %d", status)
	if w.status != 0 {
		return
	}
	if status < http.StatusOK && status != http.StatusSwitchingProtocols {
		if hook := w.x.conn.trace.Got1xxResponse; hook != nil {
			if err := hook(status, textproto.MIMEHeader(canonicalizeHeader(w.header))); err != nil {
				w.x.closeConnection(err)
			}
		}
		return
	}
	w.status, w.headerSnapshot = status, w.header.Clone()
	if n, err := strconv.ParseInt(w.headerSnapshot.Get("Content-Length"), 10, 64); err == nil && n >= 0 {
		w.length = n
	}
}

func (w *responseWriter) Write(p []byte) (int, error) {
	w.WriteHeader(http.StatusOK)
	switch {
	case len(p) == 0:
		return 0, nil
	case !isBodyAllowed(w.status):
		return 0, http.ErrBodyNotAllowed
	case w.length >= 0 && w.written+int64(len(p)) > w.length:
		return 0, http.ErrContentLength
	}
	w.written += int64(len(p))
	return w.buffer.Write(p)
}

func (w *responseWriter) Flush() { _ = w.FlushError() }

func (w *responseWriter) FlushError() error {
	w.WriteHeader(http.StatusOK)
	err := w.buffer.Flush()
	w.sendHeader(nil)
	return err
}

func (w *responseWriter) EnableFullDuplex() error {
	w.isFullDuplex = true
	return nil
}

// sendBody writes the bytes that the buffer flushes.
func (w *responseWriter) sendBody(p []byte) (int, error) {
	w.sendHeader(p)
	if w.isHead {
		return len(p), nil
	}
	n, err := w.x.downloadPipe.Write(p)
	if err != nil {
		return n, w.x.conn.reset("write")
	}
	if w.sent += int64(n); w.sent == w.length {
		w.x.downloadPipe.end(io.EOF, nil)
	}
	return n, nil
}

// sendHeader gives the caller the response's header, once. The body starts with first.
func (w *responseWriter) sendHeader(first []byte) {
	if w.headerSent {
		return
	}
	w.headerSent = true
	resp, h := &w.x.resp, w.headerSnapshot
	hasTrailer := w.declareTrailers()
	if _, isSet := h["Date"]; !isSet {
		h.Set("Date", time.Now().UTC().Format(http.TimeFormat))
	}
	if _, isSet := h["Content-Type"]; !isSet && len(first) > 0 && h.Get("Content-Encoding") == "" {
		h.Set("Content-Type", http.DetectContentType(first))
	}
	if w.length < 0 && w.returned && !hasTrailer && (!w.isHead || w.written > 0) && h.Get("Transfer-Encoding") == "" {
		w.length = w.written
	}
	delete(h, "Content-Length")
	delete(h, "Transfer-Encoding")
	switch {
	case !isBodyAllowed(w.status):
		w.length = 0
		if w.status == http.StatusNotModified {
			delete(h, "Content-Type")
		}
	case w.length >= 0:
		h.Set("Content-Length", strconv.FormatInt(w.length, 10))
	case !w.isHead:
		resp.TransferEncoding = []string{"chunked"}
	}

	resp.StatusCode = w.status
	resp.Status = strconv.Itoa(w.status) + " " + getStatusText(w.status)
	resp.Proto, resp.ProtoMajor, resp.ProtoMinor = "HTTP/1.1", 1, 1
	resp.Header, resp.ContentLength = canonicalizeHeader(h), w.length
	resp.Request, resp.TLS = w.x.conn.req, w.x.conn.getTLSState()
	resp.Body = responseBody{w.x}
	if w.isHead || w.length == 0 {
		resp.Body = http.NoBody
	}
	close(w.x.headerSent)
}

func getStatusText(status int) string {
	if text := http.StatusText(status); text != "" {
		return text
	}
	return fmt.Sprintf("status code %d", status)
}

// declareTrailers moves the names of trailers out of the header, and reports whether there are any.
func (w *responseWriter) declareTrailers() (found bool) {
	for name := range w.headerSnapshot {
		if strings.HasPrefix(name, http.TrailerPrefix) {
			found = true
			delete(w.headerSnapshot, name)
		}
	}
	if w.length >= 0 {
		return found // only a chunked body carries trailers
	}
	for _, list := range w.headerSnapshot["Trailer"] {
		for name := range strings.FieldsFuncSeq(list, isNotToken) {
			w.trailer = append(w.trailer, http.CanonicalHeaderKey(name))
			declareTrailer(&w.x.resp.Trailer, name)
		}
	}
	delete(w.headerSnapshot, "Trailer")
	return found || len(w.trailer) > 0
}

// finish completes the response of a handler that has returned.
func (w *responseWriter) finish() {
	w.returned = true
	if !w.headerSent && !w.isFullDuplex && w.uploadLength != 0 && w.uploadLength < drainBytes {
		_, _ = io.CopyN(io.Discard, &w.x.uploadPipe, drainBytes)
	}
	w.x.endUpload()
	w.Flush()
	if w.sent < w.length {
		w.x.downloadPipe.end(io.ErrUnexpectedEOF, nil)
		return
	}
	trailer := http.Header{}
	for _, name := range w.trailer {
		trailer[name] = w.header[name]
	}
	for name, values := range w.header {
		if name, ok := strings.CutPrefix(name, http.TrailerPrefix); ok {
			trailer[name] = values
		}
	}
	w.x.downloadPipe.end(io.EOF, canonicalizeHeader(trailer))
}

// abort closes the connection. Buffered bytes are lost, as in net/http.
func (w *responseWriter) abort() {
	if !w.headerSent {
		w.x.closeConnection(cmp.Or(w.x.checkClientDone(), io.EOF))
		return
	}
	w.x.endUpload()
	w.x.downloadPipe.end(io.ErrUnexpectedEOF, nil)
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

// canonicalizeHeader returns a copy of h as the peer would parse it.
func canonicalizeHeader(h http.Header) http.Header {
	out := make(http.Header, len(h))
	for name, values := range h {
		for _, v := range values {
			out.Add(name, textproto.TrimString(v))
		}
	}
	return out
}

// declareTrailer adds a name with no value yet to a trailer.
func declareTrailer(trailer *http.Header, name string) {
	if *trailer == nil {
		*trailer = http.Header{}
	}
	(*trailer)[http.CanonicalHeaderKey(name)] = nil
}
