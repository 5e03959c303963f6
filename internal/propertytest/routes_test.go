package propertytest_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"strings"

	"github.com/holdfast/holdfast/roundtripper"
)

const (
	primaryHost = "primary.test"
	primaryURL  = "http://" + primaryHost + "/v1"

	// Markers in a route's URL or headers, which the server records.
	backupHost = "backup.test"
	// chosenByBackup is in the path of every URL that another provider redirects to.
	chosenByBackup        = "/chosen-by-backup"
	routeSecret           = "key-of-"
	acceptsDuplicatesPath = "/may-repeat"
	rewrittenHeader       = "Content-Rewritten"
	localResponseHeader   = "X-Local-Response"
)

var rewrittenPayload = content{7, 900}

func (s *scenario) drawRoutes() []roundtripper.Route {
	random := s.random
	routes := make([]roundtripper.Route, random.drawInt(1, 3))
	for i := range routes {
		r := &routes[i]
		if !s.isFaultFree {
			r.After = drawChoice(random, 0, 0, 500*ms, 2000*ms)
		}
		if random.drawOneIn(5) {
			r.Respond = s.respondLocally
			s.logSetup("route %s", formatSetting(*r))
			continue
		}
		host := drawChoice(random, primaryHost, "mirror.test", backupHost)
		r.URL, r.Mirror = "http://"+host+"/route"+string(rune('1'+i)), host == "mirror.test"
		if r.AcceptDuplicates = random.drawOneIn(6); r.AcceptDuplicates {
			r.URL += acceptsDuplicatesPath
		}
		if random.drawOneIn(4) || s.mayAddCredentials && host == backupHost {
			r.Transport, s.stack.hasRouteTransport = s.newCheckingTransport(), true
			if random.drawOneIn(3) && !s.reusesConnections { // on reuse, only the hooks report a resend
				r.Transport = removeTraceHooks(r.Transport)
				s.logSetup("the next route's transport fires no trace hooks")
			}
		}
		if random.drawOneIn(3) {
			r.Rewrite = drawChoice(random, s.swapPayload, s.swapPayload, setRouteCredential, failRewrite)
		}
		if random.drawOneIn(4) {
			r.Adapt = drawChoice(random, adaptInMemory, adaptStreaming)
		}
		s.logSetup("route %s", formatSetting(*r))
	}
	return routes
}

// removeTraceHooks hides the httptrace hooks from next, as a transport other than net/http's would ignore them.
func removeTraceHooks(next http.RoundTripper) transportFunc {
	return func(req *http.Request) (*http.Response, error) {
		return next.RoundTrip(req.WithContext(withoutTrace{req.Context()}))
	}
}

type withoutTrace struct{ context.Context }

func (c withoutTrace) Value(key any) any {
	value := c.Context.Value(key)
	if _, isTrace := value.(*httptrace.ClientTrace); isTrace {
		return nil
	}
	return value
}

// getRouteName names the route that a request took.
func getRouteName(req *http.Request) string {
	first, _, _ := strings.Cut(strings.TrimPrefix(strings.TrimPrefix(req.URL.Path, endpointPath), "/"), "/")
	if first == outsideDirectory {
		return "v1"
	}
	return first
}

func (s *scenario) swapPayload(out, original *http.Request) error {
	if out.Body == nil || out.Body == http.NoBody {
		return nil
	}
	out.GetBody = func() (io.ReadCloser, error) {
		return s.trackBody(s.findCall(original), "a rewritten body", io.NopCloser(bytes.NewReader(rewrittenPayload.getBytes()))), nil
	}
	out.Header.Set(rewrittenHeader, "yes")
	out.ContentLength = int64(rewrittenPayload.size)
	var err error
	out.Body, err = out.GetBody()
	return err
}

func setRouteCredential(out, _ *http.Request) error {
	out.Header.Set("Authorization", "Bearer "+routeSecret+out.URL.Host)
	return nil
}

func failRewrite(_, _ *http.Request) error { return errors.New("this request cannot be rewritten") }

func adaptInMemory(resp *http.Response) (*http.Response, error) {
	data, err := io.ReadAll(resp.Body)
	if err != nil {
		return nil, err
	}
	adapted := *resp
	adapted.Body = io.NopCloser(bytes.NewReader(data))
	return &adapted, nil
}

func adaptStreaming(resp *http.Response) (*http.Response, error) {
	resp.Body = io.NopCloser(resp.Body)
	return resp, nil
}

func (s *scenario) respondLocally(req *http.Request) (*http.Response, error) {
	body := content{3, 40}
	resp := &http.Response{StatusCode: http.StatusOK, Header: http.Header{localResponseHeader: {"yes"}}}
	resp.Body = s.trackBody(s.findCall(req), "a local response", io.NopCloser(bytes.NewReader(body.getBytes())))
	body.setContentHeader(resp.Header)
	return resp, nil
}
