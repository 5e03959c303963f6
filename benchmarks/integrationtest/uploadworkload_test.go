package integrationtest_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/multipart"
	"github.com/holdfast/holdfast/policies"
)

var measuresUploadSizes = flag.Bool("upload-sizes", false, "measure which upload sizes are resent with the kernel's default socket buffers")

// uploadFault is the fault injected into the first attempt of an upload.
type uploadFault int

const (
	noUploadFault uploadFault = iota
	interruptMidway
	rejectWith429
	dropResponse
)

// billingServer has no deduplication: it bills every complete body.
type billingServer struct {
	faults                    []uploadFault // by upload index
	attemptCounts, billCounts []atomic.Int32
}

func (s *billingServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	index, _ := strconv.Atoi(r.URL.Query().Get("index"))
	fault := noUploadFault
	if s.attemptCounts[index].Add(1) == 1 {
		fault = s.faults[index]
	}
	switch fault {
	case interruptMidway:
		_, _ = io.CopyN(io.Discard, r.Body, r.ContentLength/2)
		panic(http.ErrAbortHandler)
	case rejectWith429:
		respondWith429(w, r)
	default:
		if _, err := io.Copy(io.Discard, r.Body); err != nil {
			panic(http.ErrAbortHandler)
		}
		if s.billCounts[index].Add(1); fault == dropResponse {
			panic(http.ErrAbortHandler)
		}
	}
}

type uploadWorkload struct {
	faults           []uploadFault
	fileSize         int
	socketBufferSize int // zero for the kernel's default
}

type workloadResult struct{ completedCount, unknownCount, billedCount, billedTwiceCount int }

// run sends the uploads, 16 at a time. A nil cfg means a bare client.
func (workload uploadWorkload) run(t *testing.T, cfg *policies.Config) (result workloadResult) {
	uploadCount := len(workload.faults)
	billing := &billingServer{workload.faults, make([]atomic.Int32, uploadCount), make([]atomic.Int32, uploadCount)}
	server, base := httptest.NewUnstartedServer(billing), newBase(t)
	if workload.socketBufferSize > 0 {
		workload.limitSocketBuffers(t, server.Config, base)
	}
	server.Start()
	defer server.Close()
	client := &http.Client{Transport: base}
	if cfg != nil {
		client = newStackClient(t, base, *cfg)
	}
	form, err := multipart.New(multipart.Field("model", "small"), multipart.Bytes("file", make([]byte, workload.fileSize)))
	require.NoError(t, err)

	errs, permits := make([]error, uploadCount), make(chan struct{}, 16)
	var wg sync.WaitGroup
	for index := range uploadCount {
		permits <- struct{}{}
		wg.Go(func() {
			defer func() { <-permits }()
			errs[index] = postForm(t.Context(), client, form, fmt.Sprint(server.URL, "/transcriptions?index=", index))
		})
	}
	wg.Wait()
	server.Close() // waits for the handlers

	for index, err := range errs {
		billCount := int(billing.billCounts[index].Load())
		if err == nil {
			result.completedCount++
			assert.Positive(t, billCount, "upload %d", index)
		} else if errors.Is(err, policies.ErrOutcomeUnknown) {
			result.unknownCount++
		}
		result.billedCount += min(billCount, 1)
		result.billedTwiceCount += min(billCount/2, 1)
	}
	return result
}

func (workload uploadWorkload) limitSocketBuffers(t *testing.T, server *http.Server, base *http.Transport) {
	server.ConnState = func(conn net.Conn, state http.ConnState) {
		if state == http.StateNew {
			assert.NoError(t, conn.(*net.TCPConn).SetReadBuffer(workload.socketBufferSize))
		}
	}
	base.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, address)
		if err == nil {
			assert.NoError(t, conn.(*net.TCPConn).SetWriteBuffer(workload.socketBufferSize))
		}
		return conn, err
	}
}

func postForm(ctx context.Context, client *http.Client, form *multipart.Body, url string) error {
	req, err := form.NewRequest(ctx, http.MethodPost, url)
	if err != nil {
		return err
	}
	resp, _, err := sendAndReadBody(client, req)
	if err == nil && resp.StatusCode != http.StatusOK {
		return fmt.Errorf("status %d", resp.StatusCode)
	}
	return err
}

// newUploadConfig is the preset with a short backoff, for the real clock.
func newUploadConfig(resendsIncomplete bool) *policies.Config {
	cfg := policies.Upload()
	cfg.Retry.BaseDelay, cfg.Retry.ResendIncompleteUploads = 10*time.Millisecond, resendsIncomplete
	return &cfg
}

func TestUploadWorkloadWithoutDeduplication(t *testing.T) {
	faults := slices.Concat(
		slices.Repeat([]uploadFault{interruptMidway}, 60), slices.Repeat([]uploadFault{rejectWith429}, 10),
		slices.Repeat([]uploadFault{dropResponse}, 6), slices.Repeat([]uploadFault{noUploadFault}, 124))
	rand.New(rand.NewPCG(1, 2)).Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
	// Half of the file exceeds both socket buffers, so the client sees each interruption before its final byte.
	workload := uploadWorkload{faults: faults, fileSize: 1 << 20, socketBufferSize: 64 << 10}

	assert.Equal(t, workloadResult{completedCount: 124, billedCount: 130}, workload.run(t, nil), "bare client")
	assert.Equal(t, workloadResult{completedCount: 134, unknownCount: 66, billedCount: 140}, workload.run(t, newUploadConfig(false)), "Upload()")
	assert.Equal(t, workloadResult{completedCount: 194, unknownCount: 6, billedCount: 200}, workload.run(t, newUploadConfig(true)), "ResendIncompleteUploads")
}

// An upload whose remainder fits in the socket buffers has been written completely when it is interrupted.
func TestUploadSizesThatAreResent(t *testing.T) {
	sizes := []int{1 << 10}
	if *measuresUploadSizes {
		sizes = append(sizes, 256<<10, 1<<20, 4<<20, 8<<20, 16<<20, 32<<20, 64<<20)
	}
	for _, size := range sizes {
		faults := slices.Repeat([]uploadFault{interruptMidway, noUploadFault, noUploadFault}, 40)
		result := uploadWorkload{faults: faults, fileSize: size}.run(t, newUploadConfig(true))
		assert.Zero(t, result.billedTwiceCount)
		assert.Equal(t, len(faults), result.completedCount+result.unknownCount)
		t.Logf("%d KiB: %d of 40 interrupted uploads were resent", size>>10, 40-result.unknownCount)
	}
}
