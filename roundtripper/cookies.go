package roundtripper

import (
	"cmp"
	"net/http"
	"slices"
	"strings"
)

// storeCookies does for a response that the client will never see what http.Client does for a
// redirect: it stores the cookies in the client's jar, and sends them with the next attempt.
func (r *resender) storeCookies(resp *http.Response) {
	if r.call.service == nil || r.call.isCrossOrigin || resp.Header["Set-Cookie"] == nil {
		return
	}
	client := r.call.service.transport.options.client
	if client == nil || client.Jar == nil {
		return
	}
	target, received := r.req.URL.Clone(), resp.Cookies()
	target.Host = cmp.Or(r.req.Host, target.Host)
	client.Jar.SetCookies(target, received)

	isReceived := func(cookie *http.Cookie) bool {
		return slices.ContainsFunc(received, func(other *http.Cookie) bool { return other.Name == cookie.Name })
	}
	pairs := slices.DeleteFunc(strings.Split(strings.Join(r.req.Header["Cookie"], "; "), ";"), func(pair string) bool {
		name, _, _ := strings.Cut(strings.TrimSpace(pair), "=")
		return name == "" || isReceived(&http.Cookie{Name: name})
	})
	out := withHeader(r.req, "Cookie", strings.TrimSpace(strings.Join(pairs, ";")))
	if len(pairs) == 0 {
		out.Header.Del("Cookie")
	}
	for _, cookie := range client.Jar.Cookies(target) {
		if isReceived(cookie) {
			out.AddCookie(cookie)
		}
	}
	r.req = out
	r.body.SetRequest(out)
}
