package outbox

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strings"
	"sync/atomic"

	"github.com/holdfast/holdfast/policies"
)

// sendMonitor detects a transport that fails before it starts to send, as
// oauth2.Transport does when it gets no token. Such an error does not match
// policies.ErrNotSent, because no trace hook fired.
type sendMonitor struct {
	url              string
	hasImmediateBody bool // any transport that sends the request reads its body at once
	state            atomic.Int32
}

const (
	sendNotStarted = iota
	sendStarted
	sendRevoked
)

var errSendRevoked = errors.New("outbox: the request body was read after its delivery failed")

// monitorSend returns a copy of req that reports connection requests and body reads to the monitor.
func monitorSend(req *http.Request) (*http.Request, *sendMonitor) {
	m := &sendMonitor{url: req.URL.String(), hasImmediateBody: req.ContentLength > 0 && req.Header.Get("Expect") == ""}
	out := req.WithContext(httptrace.WithClientTrace(req.Context(), &httptrace.ClientTrace{GetConn: func(string) { m.markStarted() }}))
	if req.ContentLength > 0 {
		out.Body = &monitoredBody{req.Body, m}
		out.GetBody = func() (io.ReadCloser, error) {
			body, err := req.GetBody()
			if err != nil {
				return nil, err
			}
			return &monitoredBody{body, m}, nil
		}
	}
	return out, m
}

// markStarted reports false if the send has been revoked.
func (m *sendMonitor) markStarted() bool {
	m.state.CompareAndSwap(sendNotStarted, sendStarted)
	return m.state.Load() == sendStarted
}

// provesNotSent reports whether RoundTrip failed with err before it started to send, and if so fails later reads.
//
// A transport without trace hooks can send headers unobserved. So the missing hook
// counts only with an error from a token request, or with an unread body and no lost connection.
func (m *sendMonitor) provesNotSent(err error) bool {
	isBeforeSend := m.isTokenError(err) || m.hasImmediateBody && policies.ErrorType(err) != "connection_lost"
	return isBeforeSend && m.state.CompareAndSwap(sendNotStarted, sendRevoked)
}

// isTokenError matches x/oauth2, whose errors have a fixed prefix or come from its own http.Client.
func (m *sendMonitor) isTokenError(err error) bool {
	if nested, ok := errors.AsType[*url.Error](err); ok {
		return nested.URL != m.url && (m.hasImmediateBody || policies.ErrorType(nested) == "dial" || policies.ErrorType(nested) == "dns")
	}
	return strings.Contains(err.Error(), "oauth2: ")
}

type monitoredBody struct {
	io.ReadCloser
	monitor *sendMonitor
}

func (b *monitoredBody) Read(p []byte) (int, error) {
	if !b.monitor.markStarted() {
		return 0, errSendRevoked
	}
	return b.ReadCloser.Read(p)
}
