package propertytest_test

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A sideEffect records that a server processed a request.
type sideEffect struct {
	server, route     string
	acceptsDuplicates bool
	// key is what the server deduplicates on: one payload, on one server. It may be empty.
	key    string
	isDone bool
}

// serve is every origin's server. It records the side effects of the call that a request belongs to.
func (s *scenario) serve(w http.ResponseWriter, req *http.Request) {
	c := s.findCall(req)
	s.checkCredentials(req, c)
	s.checkEndpointKey(req, c)
	switch resource := path.Base(req.URL.Path); {
	case resource == "lookup":
		s.serveLookup(w, req, s.calls[req.Header.Get("Accept-Job")])
	case c == nil:
		writeResponse(w, s.random, http.StatusOK, content{0, 10})
	case resource == "moved":
		s.incrementCounter("redirects")
		w.Header().Set("Location", "work")
		if req.Host == backupHost && !c.usesPolling && c.server.drawOneIn(2) {
			s.incrementCounter("redirects to another origin")
			directory := path.Dir(req.URL.Path) + chosenByBackup
			w.Header().Set("Location", "http://"+drawChoice(c.server, "cdn.test", primaryHost)+directory+"/work")
		}
		writeResponse(w, c.server, http.StatusTemporaryRedirect, content{0, 10})
	case resource == "job":
		s.serveJobStatus(w, req, c)
	case resource == "result", req.Method == http.MethodGet, req.Method == http.MethodHead:
		s.serveDownload(w, req, c)
	default:
		s.processRequest(w, req, c)
	}
}

// checkCredentials checks that primary credentials reach no URL chosen by another provider, and route credentials no other origin.
func (s *scenario) checkCredentials(req *http.Request, c *call) {
	received := fmt.Sprint(req.URL.RawQuery, req.Header)
	if (req.Host == backupHost || strings.Contains(req.URL.Path, chosenByBackup)) && strings.Contains(received, secret) {
		s.reportViolation(c, "the primary's credentials reached %s%s: %s", req.Host, req.URL.Path, received)
	}
	if strings.Contains(received, routeSecret) && !strings.Contains(received, routeSecret+req.Host) {
		s.reportViolation(c, "a route's credentials reached %s", req.Host)
	}
}

func (s *scenario) processRequest(w http.ResponseWriter, req *http.Request, c *call) {
	random, expected := c.server, c.payload
	if req.Header.Get(rewrittenHeader) != "" {
		expected = rewrittenPayload.getBytes()
	}
	actual, err := io.ReadAll(req.Body)
	if !bytes.HasPrefix(expected, actual) || err == nil && len(actual) != len(expected) {
		s.reportViolation(c, "the server received %d bytes, with error %v, that are not the %d sent", len(actual), err, len(expected))
	}
	if err != nil {
		panic(http.ErrAbortHandler)
	}
	// Like most servers, this one continues after its client disconnects.
	time.Sleep(drawChoice(random, 0, 0, 0, random.drawDelay()/4))
	effect, status := s.recordSideEffect(req, c)
	if effect == nil {
		writeResponse(w, random, status, random.drawContent())
		return
	}
	time.Sleep(drawChoice(random, 0, 0, 10*ms, random.drawDelay()/4))
	s.withLock(func() { effect.isDone = true })
	switch behavior := random.drawInt(1, 8); {
	case c.usesPolling && !random.drawOneIn(8):
		w.Header().Set("Location", drawChoice(random, "job", "job", getOutsideJobPath(req)))
		writeResponse(w, random, http.StatusAccepted, random.drawContent())
	case behavior == 1:
		s.incrementCounter("redirects")
		w.Header().Set("Location", "result")
		writeResponse(w, random, http.StatusSeeOther, content{0, 10})
	case behavior == 2 && !s.isFaultFree:
		s.incrementCounter("5xx after the commit")
		if random.drawOneIn(2) {
			w.Header().Set("Retry-After", "1")
		}
		writeResponse(w, random, drawChoice(random, 500, 502, 503, 503, 504, random.drawInt(500, 599)), random.drawContent())
	case behavior >= 7 && s.reusesConnections && !s.isFaultFree:
		s.incrementCounter("connections closed after the commit")
		panic(http.ErrAbortHandler)
	case behavior == 3:
		writeResponse(w, random, http.StatusNoContent, content{})
	default:
		writeResponse(w, random, http.StatusCreated, random.drawContent())
	}
}

// recordSideEffect records the side effect, or returns the status that rejects the request.
func (s *scenario) recordSideEffect(req *http.Request, c *call) (*sideEffect, int) {
	effect := &sideEffect{server: getServerName(req), route: getRouteName(req), acceptsDuplicates: strings.Contains(req.URL.Path, acceptsDuplicatesPath)}
	key := cmp.Or(req.Header.Get("Idempotency-Key"), req.Header.Get("X-Idempotency-Key"))
	if key == "" && (req.Host == primaryHost || req.Header.Get(endpointKey) != "") {
		key = req.Header.Get(jobKey)
	}
	if key != "" {
		effect.key = effect.server + " " + key + " " + req.Header.Get(rewrittenHeader)
	}
	number, _ := strconv.Atoi(req.Header.Get(sendNumberHeader))

	s.mu.Lock()
	defer s.mu.Unlock()
	switch i := slices.IndexFunc(c.sideEffects, func(earlier *sideEffect) bool { return effect.key != "" && earlier.key == effect.key }); {
	case number <= c.rejectedUpTo:
		return nil, http.StatusBadGateway
	case i >= 0 && c.sideEffects[i].isDone:
		s.counts["deduplicated"]++
		return nil, http.StatusOK
	case i >= 0:
		return nil, http.StatusConflict
	}
	c.sideEffects = append(c.sideEffects, effect)
	c.logLocked("the server processes send %d, with key %q", number, effect.key)
	return effect, 0
}

// serveLookup responds to Reconcile. If it finds no side effect, it rejects the requests still in flight.
func (s *scenario) serveLookup(w http.ResponseWriter, req *http.Request, c *call) {
	isEndpoint := req.Header.Get(endpointKey) != "" // endpoints do not share their records
	s.withLock(func() {
		w.Header().Set("X-Found", "yes")
		if !slices.ContainsFunc(c.sideEffects, func(effect *sideEffect) bool {
			return !isEndpoint || effect.server == getServerName(req) || !strings.Contains(effect.server, endpointSecret)
		}) {
			w.Header().Set("X-Found", "no")
			c.rejectedUpTo = c.sendCount
		}
		c.logLocked("looked up, with %d side effects", len(c.sideEffects))
	})
	writeResponse(w, c.server, http.StatusOK, c.server.drawContent())
}

// serveDownload serves a file that may be replaced between requests, with the Range handling defects of real servers.
func (s *scenario) serveDownload(w http.ResponseWriter, req *http.Request, c *call) {
	random := c.server
	var file content
	s.withLock(func() {
		if random.drawOneIn(6) {
			c.file.offset++ // the same length, so that only the validator distinguishes the versions
		}
		file = c.file
	})
	file.setContentHeader(w.Header())
	w.Header().Set("Content-Type", "application/octet-stream")
	var modified time.Time
	switch c.validator {
	case "strong":
		w.Header().Set("Etag", fmt.Sprintf(`"%d"`, file.offset))
	case "weak":
		w.Header().Set("Etag", `W/"same"`)
	case "date":
		modified = s.startedAt.Add(-100*time.Hour + time.Duration(file.offset)*time.Second)
		w.Header().Set("Date", time.Now().UTC().Format(http.TimeFormat))
	}
	var startOffset int
	if _, err := fmt.Sscanf(req.Header.Get("Range"), "bytes=%d-", &startOffset); err == nil {
		switch random.drawInt(1, 8) {
		case 1:
			req.Header.Del("If-Range")
		case 2:
			req.Header.Del("Range")
		case 3:
			req.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", startOffset, startOffset+file.size/3))
		case 4:
			req.Header.Set("Range", fmt.Sprintf("bytes=%d-", startOffset/2))
		}
	}
	http.ServeContent(w, req, "", modified, bytes.NewReader(file.getBytes()))
}

func writeResponse(w http.ResponseWriter, random *randomSource, status int, body content) {
	body.setContentHeader(w.Header())
	w.Header().Set("Content-Type", "application/octet-stream")
	if random.drawOneIn(2) && status != http.StatusNoContent {
		w.Header().Set("Content-Length", strconv.Itoa(body.size))
	}
	w.WriteHeader(status)
	_, _ = w.Write(body.getBytes()) // the client may have disconnected
}

// setContentHeader sets the header that identifies the expected bytes.
func (c content) setContentHeader(header http.Header) {
	header.Set("X-Content", fmt.Sprint(c.offset, " ", c.size))
}

func parseContentHeader(header http.Header) (c content, err error) {
	_, err = fmt.Sscan(header.Get("X-Content"), &c.offset, &c.size)
	return c, err
}
