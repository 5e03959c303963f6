package cache

import (
	"bytes"
	"io"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/holdfast/holdfast/internal/clock"
)

// entry is a shareable response. Except for nextRefresh, it is immutable once stored.
type entry struct {
	location    location
	lookups     contextLookups
	requestedAt clock.Instant
	// hitForMiss marks an entry without a response: the last one was not shareable, so calls do not
	// coalesce until expiresAt.
	hitForMiss bool

	status, proto      string
	code, major, minor int
	header             http.Header
	length             int64 // as declared, or -1
	maxBodyBytes       int64 // MaxEntryBytes minus the overhead
	uncompressed       bool
	body               []byte

	generatedAt clock.Instant // when its age was zero
	expiresAt   clock.Instant
	// reusable is false if every call must validate the entry.
	reusable bool
	// How long after expiresAt the entry may be served.
	staleWhileRevalidate, staleIfError time.Duration

	nextRefresh atomic.Int64 // a clock.Instant
}

// measureOverhead returns the memory that e uses apart from its body, including its key.
func (e *entry) measureOverhead() int {
	size := entryOverhead + len(e.status) + len(e.proto) + len(e.lookups)*lookupOverhead
	for name, values := range e.header {
		size += headerOverhead + len(name)
		for _, value := range values {
			size += valueOverhead + len(value) + len(value)/8 // allocations are rounded up
		}
	}
	return size
}

// isFreshFor reports whether e is fresh and satisfies the request directives in control.
func (e *entry) isFreshFor(control *directives, now clock.Instant) bool {
	return !control.noCache && now < e.expiresAt && now.Sub(e.generatedAt) < control.maxAge &&
		(control.minFresh == unspecified || e.expiresAt.Sub(now) >= control.minFresh)
}

// newResponse returns a response with its own header and no body.
func (e *entry) newResponse(req *http.Request) *http.Response {
	return &http.Response{
		Status: e.status, StatusCode: e.code, Proto: e.proto, ProtoMajor: e.major, ProtoMinor: e.minor,
		Header: e.header.Clone(), ContentLength: e.length, Uncompressed: e.uncompressed, Request: req,
	}
}

// newFullResponse is newResponse with the stored body.
func (e *entry) newFullResponse(req *http.Request) *http.Response {
	resp := e.newResponse(req)
	resp.ContentLength, resp.Body = int64(len(e.body)), http.NoBody
	if len(e.body) > 0 {
		resp.Body = io.NopCloser(bytes.NewReader(e.body))
	}
	return resp
}

// serve returns the stored response for req, with its Age and Cache-Status.
func (e *entry) serve(req *http.Request, now clock.Instant, member string) *http.Response {
	resp := e.newFullResponse(req)
	resp.Header["Age"] = []string{strconv.FormatInt(int64(now.Sub(e.generatedAt)/time.Second), 10)}
	return addCacheStatus(resp, member)
}
