package main

import (
	"net/http"
	"net/url"
)

// provider is a transcription endpoint.
type provider struct {
	url    *url.URL
	apiKey string
	// idempotencyHeader is empty unless the provider is known to deduplicate.
	idempotencyHeader string
}

// getURLPrefix returns the URL without its query or userinfo, for use in a Config.
func (p *provider) getURLPrefix() string {
	return p.url.Scheme + "://" + p.url.Host + p.url.EscapedPath()
}

// authorize replaces the credentials of req with the provider's.
func (p *provider) authorize(req *http.Request) {
	req.Header.Del("Authorization")
	if p.apiKey != "" {
		req.Header.Set("Authorization", "Bearer "+p.apiKey)
	}
}

func getIdempotencyHeaders(providers ...*provider) map[string]string {
	headers := map[string]string{}
	for _, p := range providers {
		if p != nil && p.idempotencyHeader != "" {
			headers[p.getURLPrefix()] = p.idempotencyHeader
		}
	}
	return headers
}
