package multipart_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing/fstest"

	"github.com/holdfast/holdfast/multipart"
)

func Example() {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, file, err := r.FormFile("file")
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		fmt.Println(r.FormValue("language"), file.Filename, file.Header.Get("Content-Type"), file.Size)
	}))
	defer server.Close()

	body, err := multipart.New(
		multipart.Field("language", "en"),
		// For a file on disk: multipart.File("file", "meeting.wav").
		multipart.Bytes("file", make([]byte, 4096)).WithFilename("meeting.wav"),
	)
	if err != nil {
		log.Panic(err)
	}
	req, err := body.NewRequest(context.Background(), http.MethodPost, server.URL)
	if err != nil {
		log.Panic(err)
	}
	resp, err := server.Client().Do(req)
	if err != nil {
		log.Panic(err)
	}
	defer resp.Body.Close()
	fmt.Println(resp.Status)
	// Output:
	// en meeting.wav audio/wav 4096
	// 200 OK
}

func ExampleBody_WithProgress() {
	body, err := multipart.New(multipart.Bytes("file", make([]byte, 1000)))
	if err != nil {
		log.Panic(err)
	}
	body = body.WithProgress(func(sent, total int64) {
		fmt.Printf("%d%%\n", 100*sent/total)
	})

	// The first attempt stops halfway, and the second restarts.
	for _, length := range []int64{body.Len() / 2, body.Len()} {
		attempt, err := body.Open()
		if err != nil {
			log.Panic(err)
		}
		if _, err := io.CopyN(io.Discard, attempt, length); err != nil {
			log.Panic(err)
		}
		attempt.Close()
	}
	// Output:
	// 50%
	// 100%
}

func ExampleReader() {
	body, err := multipart.New(multipart.Reader("log", strings.NewReader("read only once")))
	if err != nil {
		log.Panic(err)
	}
	req, err := body.NewRequest(context.Background(), http.MethodPost, "http://localhost/logs")
	if err != nil {
		log.Panic(err)
	}
	defer req.Body.Close()
	fmt.Println("length:", req.ContentLength, "rewindable:", req.GetBody != nil)
	// Output: length: -1 rewindable: false
}

func ExampleFS() {
	files := fstest.MapFS{"notes.txt": {Data: []byte("draft")}}
	body, err := multipart.New(multipart.FS("file", files, "notes.txt"))
	if err != nil {
		log.Panic(err)
	}
	files["notes.txt"].Data = []byte("final version")

	attempt, err := body.Open()
	if err != nil {
		log.Panic(err)
	}
	defer attempt.Close()
	_, err = io.Copy(io.Discard, attempt)
	fmt.Println(errors.Is(err, multipart.ErrChanged))
	fmt.Println(err)
	// Output:
	// true
	// multipart: part "file": content changed: "notes.txt" had 5 bytes and now has 13
}
