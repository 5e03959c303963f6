package main

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"sync"
)

// fault is a failure injected into one upload.
type fault int

const (
	noFault         fault = iota
	rejectUpload          // 429 with Retry-After, which proves that the upload was not processed
	interruptUpload       // drop the connection halfway through the upload
	dropResponse          // process and bill the upload, then drop the connection
	shutDown              // respond with 429, and close the listener
)

// server is a transcription service with scripted faults. It bills each complete
// upload, unless it has seen the Idempotency-Key before.
type server struct {
	provider
	name     string
	isAsync  bool // responds with 202, and is polled
	output   *console
	listener net.Listener
	http     http.Server

	mu        sync.Mutex
	script    []fault  // one for each future upload
	bills     []string // the SHA-256 of each job's recording
	jobs      map[string]int
	pollCount int
}

func startServer(name string, isAsync bool, output *console, script ...fault) (*server, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	s := &server{name: name, isAsync: isAsync, output: output, listener: listener, script: script, jobs: map[string]int{}}
	s.provider = provider{&url.URL{Scheme: "http", Host: listener.Addr().String(), Path: "/v1/transcriptions"}, rand.Text(), "Idempotency-Key"}

	mux := http.NewServeMux()
	mux.HandleFunc("POST /v1/transcriptions", s.handleUpload)
	mux.HandleFunc("GET /v1/transcriptions/{job}", s.handlePoll)
	s.http.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+s.apiKey {
			http.Error(w, "wrong API key", http.StatusUnauthorized)
			return
		}
		mux.ServeHTTP(w, r)
	})
	// Loopback buffers can hold a whole recording, and the client would finish sending before an interruption.
	s.http.ConnState = func(conn net.Conn, state http.ConnState) {
		if tcp, ok := conn.(*net.TCPConn); ok && state == http.StateNew {
			_ = tcp.SetReadBuffer(256 << 10)
		}
	}
	go s.http.Serve(listener) //nolint:errcheck // ends when the listener is closed
	return s, nil
}

func (s *server) stop() {
	_ = s.listener.Close() // Serve may not own it yet
	_ = s.http.Close()
}

func (s *server) printLine(message string) { s.output.printLine("  (" + s.name + ": " + message + ")") }

func (s *server) handleUpload(w http.ResponseWriter, r *http.Request) {
	next := s.popFault()
	switch next {
	case rejectUpload, shutDown:
		s.printLine("rejecting, with Retry-After: 1")
		if next == shutDown {
			s.printLine("shutting down")
			_ = s.listener.Close()
		}
		w.Header().Set("Connection", "close")
		w.Header().Set("Retry-After", "1")
		w.WriteHeader(http.StatusTooManyRequests)
		return
	case interruptUpload:
		_, _ = io.CopyN(io.Discard, r.Body, r.ContentLength/2)
		s.printLine("closing the connection mid-upload")
		panic(http.ErrAbortHandler)
	}

	sum, err := hashRecording(r)
	if err == nil {
		_, err = io.Copy(io.Discard, r.Body) // only a complete request is billed
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	number := s.billJob(r.Header.Get("Idempotency-Key"), sum)
	switch {
	case next == dropResponse:
		s.printLine("dropping the response")
		panic(http.ErrAbortHandler)
	case s.isAsync:
		w.Header().Set("Location", r.URL.Path+"/"+strconv.Itoa(number))
		w.WriteHeader(http.StatusAccepted)
	default:
		writeTranscript(w, number)
	}
}

func (s *server) handlePoll(w http.ResponseWriter, r *http.Request) {
	s.mu.Lock()
	s.pollCount++
	pollCount, jobCount := s.pollCount, len(s.bills)
	s.mu.Unlock()
	switch number, _ := strconv.Atoi(r.PathValue("job")); {
	case number < 1 || number > jobCount:
		http.NotFound(w, r)
	case pollCount == 2:
		w.WriteHeader(http.StatusBadGateway)
	case pollCount < 4:
		w.WriteHeader(http.StatusAccepted)
	default:
		writeTranscript(w, number)
	}
}

func writeTranscript(w http.ResponseWriter, job int) {
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintf(w, `{"job": %d, "text": "Testing, one, two, three."}`, job)
}

func (s *server) popFault() (next fault) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.script) > 0 {
		next, s.script = s.script[0], s.script[1:]
	}
	return next
}

// billJob returns the number of the job, which is new unless key is known.
func (s *server) billJob(key, sum string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	if number, seen := s.jobs[key]; seen && key != "" && s.bills[number-1] == sum {
		s.printLine(fmt.Sprintf("this key is job %d, so no new bill", number))
		return number
	}
	s.bills = append(s.bills, sum)
	s.jobs[key] = len(s.bills)
	s.printLine(fmt.Sprintf("job %d billed", len(s.bills)))
	return len(s.bills)
}

func (s *server) listBills() []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.bills)
}

// hashRecording streams the form as far as its file.
func hashRecording(r *http.Request) (string, error) {
	form, err := r.MultipartReader()
	if err != nil {
		return "", err
	}
	for {
		part, err := form.NextPart()
		if err != nil {
			return "", fmt.Errorf("looking for the file: %w", err)
		}
		if part.FileName() != "" {
			return computeHash(part)
		}
	}
}

func computeHash(r io.Reader) (string, error) {
	sum := sha256.New()
	_, err := io.Copy(sum, r)
	return fmt.Sprintf("%x", sum.Sum(nil)), err
}
