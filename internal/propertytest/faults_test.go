package propertytest_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/holdfast/holdfast/chaos"
)

func (s *scenario) drawFaults() {
	if s.isFaultFree {
		return
	}
	random := s.random
	rules := make([]chaos.Rule, random.drawInt(1, 6))
	for i := range rules {
		var fault, condition string
		rules[i], fault = s.drawFault()
		switch n := random.drawInt(1, 20); random.drawInt(1, 8) {
		case 1:
			rules[i], condition = rules[i].First(n), fmt.Sprint("on the first ", n)
		case 2:
			rules[i], condition = rules[i].Host(primaryHost).Probability(0.8), "mostly on the primary"
		case 3:
			rules[i], condition = rules[i].Between(0, time.Duration(n)*200*ms), fmt.Sprint("for ", time.Duration(n)*200*ms)
		default:
			rules[i], condition = rules[i].Probability(float64(n)/25), fmt.Sprint("with probability ", float64(n)/25)
		}
		s.logSetup("fault %s %s", fault, condition)
	}
	if s.isDownloadScenario {
		rules = append(rules[:min(len(rules), 2)], chaos.Download.Cut(int64(random.drawInt(100, 499))).Probability(0.6))
		s.logSetup("fault Download.Cut, and only the first two of those above")
	}
	if s.isOrderScenario {
		rules = append(rules[:min(len(rules), 2)], chaos.Refuse().Probability(0.4), chaos.LoseReply().Probability(0.3))
		s.logSetup("fault Refuse and LoseReply, and only the first two of those above")
	}
	s.faults.SetRules(rules...)
	s.faults.SetSeed(uint64(random.drawInt(0, 1<<30)))
}

// drawFault omits duplication and corruption, which no client can prevent or detect.
func (s *scenario) drawFault() (chaos.Rule, string) {
	random := s.random
	longWait := 2 * time.Minute
	if s.stack.hasTimeouts {
		longWait = chaos.Forever
	}
	wait, offset := drawChoice(random, random.drawDelay(), longWait), int64(drawChoice(random, 0, 1, 30, 100, 100, 1000, 70<<10))
	status := drawChoice(random, 400, 408, 409, 429, 429, 500, 501, 502, 503, 503, 504)
	faults := []struct {
		name string
		rule chaos.Rule
	}{
		{"Refuse", chaos.Refuse()},
		{"Refuse", chaos.Refuse()},
		{"NoSuchHost or BadCertificate", drawChoice(random, chaos.NoSuchHost(), chaos.BadCertificate())},
		{"DNSFailure or ResetHandshake", drawChoice(random, chaos.DNSFailure(), chaos.ResetHandshake())},
		{"DialTimeout", chaos.DialTimeout(wait)},
		{"SlowConnect", chaos.SlowConnect(random.drawDelay())},
		{"Fail", chaos.Fail(errors.New("a transport with no trace hooks failed"))},
		{"Drop or Reset", drawChoice(random, chaos.Drop(), chaos.Reset())},
		{"LoseReply", chaos.LoseReply()},
		{"LoseReply", chaos.LoseReply()},
		{"Latency", chaos.Latency(wait)},
		{"Jitter", chaos.Jitter(0, 2*time.Second)},
		{fmt.Sprint("status ", status), chaos.Respond(s.newGatewayHandler(status))},
		{fmt.Sprint("status ", status), chaos.Respond(s.newGatewayHandler(status))},
		{"status 429", chaos.Respond(s.newGatewayHandler(http.StatusTooManyRequests))},
		{"status 503", chaos.Respond(s.newGatewayHandler(http.StatusServiceUnavailable))},
		{"Upload.Cut", chaos.Upload.Cut(offset)},
		{"Upload.Stall", chaos.Upload.Stall(offset, wait)},
		{"Upload.Throttle", chaos.Upload.Throttle(20 << 10)},
		{"Download.Cut", chaos.Download.Cut(offset)},
		{"Download.Cut", chaos.Download.Cut(offset)},
		{"Download.Cut", chaos.Download.Cut(offset)},
		{"Download.Reset", chaos.Download.Reset(offset)},
		{"Download.Stall", chaos.Download.Stall(offset, wait)},
		{"Download.Slice", chaos.Download.Slice(100, 20000, 100*ms)},
		{"Download.SlowClose", chaos.Download.SlowClose(wait)},
	}
	fault := drawChoice(random, faults...)
	return fault.rule, fmt.Sprintf("%s (byte %d, wait %v)", fault.name, offset, wait)
}

// newGatewayHandler responds with status instead of the server, before or after it reads the request body.
func (s *scenario) newGatewayHandler(status int) http.HandlerFunc {
	random := s.random.fork()
	return func(w http.ResponseWriter, req *http.Request) {
		if random.drawOneIn(2) {
			_, _ = io.Copy(io.Discard, req.Body) // the response is the same
		}
		if (status == http.StatusTooManyRequests || status == http.StatusServiceUnavailable) && !random.drawOneIn(4) {
			w.Header().Set("Retry-After", strconv.Itoa(drawChoice(random, 0, 1, 1, 3, 100)))
		}
		writeResponse(w, random, status, random.drawContent())
	}
}
