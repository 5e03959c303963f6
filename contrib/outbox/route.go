package outbox

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/holdfast/holdfast/internal/httpsyntax"
	"github.com/holdfast/holdfast/roundtripper"
)

// Route returns the fallback route that stores a request, as Enqueue does, and responds
// with 202 and the header Holdfast-Outbox-Id. [Stored] distinguishes that response from a
// server's. If the request cannot be stored, or has a safe method such as GET, the caller gets
// the failure of the earlier routes.
//
// While an entry is undelivered, a later PUT, PATCH or DELETE with the same Config.OrderKey is stored
// behind it, since the entry would otherwise overwrite it. [Outbox.Layer] orders POSTs too.
func (o *Outbox) Route() roundtripper.Route {
	return roundtripper.Route{Respond: o.storeAndRespond, Preempts: func(req *http.Request) bool {
		return req.Method != http.MethodPost && o.wouldOvertake(req)
	}}
}

func (o *Outbox) wouldOvertake(req *http.Request) bool {
	return !httpsyntax.IsSafe(req.Method) && o.queue.hasSequence(o.config.OrderKey(req))
}

// idHeader identifies the entry in the outbox's own 202.
const idHeader = "Holdfast-Outbox-Id"

type storedIDKey struct{}

// Stored reports whether resp is the response of an outbox in this process, which
// no server can forge, and returns the id of the entry. resp may be nil.
func Stored(resp *http.Response) (id string, ok bool) {
	if resp == nil || resp.Request == nil {
		return "", false
	}
	// A later request may have inherited the context, so the header has to match.
	if id, ok = resp.Request.Context().Value(storedIDKey{}).(string); !ok || id != resp.Header.Get(idHeader) {
		return "", false
	}
	return id, true
}

func (o *Outbox) storeAndRespond(req *http.Request) (*http.Response, error) {
	if httpsyntax.IsSafe(req.Method) {
		return nil, errors.New("outbox: a request with a safe method is not stored")
	}
	retryAfter := roundtripper.CallInfoFrom(req.Context()).RetryAfter
	entry, err := o.storeRequest(req, o.config.getBackoff(1, retryAfter))
	if err != nil {
		o.config.OnFailure(entry, err) // the caller may get an earlier route's response instead of err
		return nil, err
	}
	if entry.State == Parked {
		o.config.OnFailure(entry, wrapEntryError(entry.ID, errUnsafeToSend))
	}
	// Not JSON, which a client that does not call Stored would decode as an empty result.
	text := "Not delivered yet: stored in the outbox as " + entry.ID + "\n"
	resp := newResponse(http.StatusAccepted, io.NopCloser(strings.NewReader(text)), int64(len(text)))
	resp.Header = http.Header{idHeader: {entry.ID}, "Content-Type": {"text/plain; charset=utf-8"}, "Cache-Control": {"no-store"}}
	resp.Request = req.WithContext(context.WithValue(req.Context(), storedIDKey{}, entry.ID))
	return resp, nil
}

func newResponse(status int, body io.ReadCloser, length int64) *http.Response {
	return &http.Response{
		Status: strconv.Itoa(status) + " " + http.StatusText(status), StatusCode: status,
		Proto: "HTTP/1.1", ProtoMajor: 1, ProtoMinor: 1, Body: body, ContentLength: length,
	}
}
