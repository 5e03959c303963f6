package tus_test

import (
	"context"
	"fmt"
	"net/http/httptest"
	"strings"

	"github.com/holdfast/holdfast/contrib/tus"
)

func ExampleUpload() {
	// This server closes the connection after 5 bytes of the first PATCH.
	handler := &fakeServer{faults: faults{"PATCH": {disconnectAfter(5)}}}
	server := httptest.NewServer(handler)
	defer server.Close()

	source := strings.NewReader("hello, world")
	_, err := tus.Upload(context.Background(), nil, server.URL+"/files/", source, source.Size(), tus.Options{
		Metadata: map[string]string{"filename": "hello.txt"},
	})
	if err != nil {
		fmt.Println(err)
		return
	}
	for _, req := range handler.getRequests("PATCH") {
		fmt.Println("PATCH from offset", req.Header.Get("Upload-Offset"))
	}
	fmt.Printf("stored: %s\n", handler.getData())
	// Output:
	// PATCH from offset 0
	// PATCH from offset 5
	// stored: hello, world
}
