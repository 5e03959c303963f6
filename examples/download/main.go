// Download saves a file with a progress bar that continues after a lost connection.
//
//	go run ./examples/download                   # from a server on loopback that truncates each response
//	go run ./examples/download -url URL -o FILE  # from a real one
//
// The code to copy is in download.go.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/url"
	"os"
	"os/signal"
)

func main() {
	source := flag.String("url", "", "the `URL` to download, instead of the demo")
	path := flag.String("o", "", "the new `file` to save -url in")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err := run(ctx, *source, *path, flag.Args(), os.Stdout)
	stop()
	if withURL := (*url.Error)(nil); errors.As(err, &withURL) {
		err = withURL.Err // the query may hold a secret
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "download:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, source, path string, extraArgs []string, out io.Writer) error {
	if len(extraArgs) > 0 || (source == "") != (path == "") {
		return errors.New("give both -url and -o, or nothing for the demo")
	}
	if source == "" {
		return runDemo(ctx, out)
	}
	if u, err := url.Parse(source); err != nil || u.Scheme != "http" && u.Scheme != "https" {
		return errors.New("-url must be a URL such as https://example.com/data.bin")
	}
	return download(ctx, source, path, &bar{out: out})
}
