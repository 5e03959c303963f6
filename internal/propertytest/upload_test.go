package propertytest_test

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"testing/iotest"
	"time"

	"github.com/holdfast/holdfast/multipart"
)

var (
	errReadAfterClose = errors.New("read after Close")
	errSource         = errors.New("the source of the upload failed")
)

var (
	validUploads  = []string{"none", "bytes", "bytes", "stream", "stream", "one-shot", "slow one-shot", "multipart", "one-shot multipart"}
	faultyUploads = []string{"failing stream", "failing GetBody", "short stream"}
)

// attachUpload gives req the body that was drawn for c, and records the bytes that the server must receive.
func (c *call) attachUpload(req *http.Request) error {
	random, data := c.random, c.random.drawContent().getBytes()
	if c.upload == "none" || len(data) == 0 {
		return nil
	}
	c.payload = data
	openBody := func(source io.Reader) io.ReadCloser {
		return c.scenario.trackBody(c, "a request body", io.NopCloser(source))
	}
	req.GetBody = func() (io.ReadCloser, error) { return openBody(bytes.NewReader(data)), nil }
	req.ContentLength = drawChoice(random, int64(len(data)), -1)

	switch firstHalf := data[:len(data)/2]; c.upload {
	case "bytes":
		plainRequest, err := http.NewRequest(req.Method, "/", bytes.NewReader(data))
		if err == nil {
			req.Body, req.GetBody, req.ContentLength = plainRequest.Body, plainRequest.GetBody, plainRequest.ContentLength
		}
		return err
	case "stream":
		req.Body = openBody(bytes.NewReader(data))
	case "one-shot":
		req.Body, req.GetBody = openBody(bytes.NewReader(data)), nil
	case "slow one-shot":
		req.Body, req.GetBody = openBody(io.MultiReader(bytes.NewReader(firstHalf), delayReader(random.drawDelay()), bytes.NewReader(data[len(firstHalf):]))), nil
	case "failing stream":
		req.Body = openBody(io.MultiReader(bytes.NewReader(firstHalf), iotest.ErrReader(errSource)))
	case "failing GetBody":
		req.Body, req.GetBody = openBody(bytes.NewReader(data)), func() (io.ReadCloser, error) { return nil, errSource }
	case "short stream":
		req.Body, req.ContentLength = openBody(bytes.NewReader(firstHalf)), int64(len(data))
	default:
		return c.attachForm(req, data)
	}
	return nil
}

func (c *call) attachForm(req *http.Request, data []byte) error {
	parts := []multipart.Part{
		multipart.Field("model", "small"),
		multipart.Opener("audio", int64(len(data)), func() (io.ReadCloser, error) {
			return c.scenario.trackBody(c, "a form's file", io.NopCloser(bytes.NewReader(data))), nil
		}),
	}
	form, err := multipart.New(parts...)
	if err != nil {
		return err
	}
	reference, err := form.Open()
	if err != nil {
		return err
	}
	defer reference.Close()
	if c.payload, err = io.ReadAll(reference); err != nil {
		return err
	}
	formRequest, err := form.NewRequest(req.Context(), req.Method, "/")
	if err != nil {
		return err
	}
	req.Body, req.GetBody, req.ContentLength = formRequest.Body, formRequest.GetBody, formRequest.ContentLength
	req.Header.Set("Content-Type", form.ContentType())
	if c.upload == "one-shot multipart" {
		req.GetBody = nil
	}
	return nil
}

// delayReader is an empty reader that blocks for its duration, even after Close.
type delayReader time.Duration

func (d delayReader) Read([]byte) (int, error) {
	time.Sleep(time.Duration(d))
	return 0, io.EOF
}
