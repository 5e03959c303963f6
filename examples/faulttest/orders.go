// Package faulttest shows how to test an HTTP client against faults. This file
// represents your code; orders_test.go is the test to copy.
//
//	go test -v ./examples/faulttest
package faulttest

import (
	"context"
	"io"
	"net/http"
	"strings"

	"github.com/holdfast/holdfast/roundtripper"
)

// Shop is a client for an API of orders.
type Shop struct {
	HTTP *http.Client
	URL  string
}

// Orders returns the orders placed so far.
func (s Shop) Orders(ctx context.Context) (string, error) {
	return s.sendRequest(ctx, http.MethodGet, nil)
}

// Place orders an item. It is not idempotent.
func (s Shop) Place(ctx context.Context, item string) error {
	_, err := s.sendRequest(ctx, http.MethodPost, strings.NewReader(item))
	return err
}

func (s Shop) sendRequest(ctx context.Context, method string, body io.Reader) (string, error) {
	req, err := http.NewRequestWithContext(ctx, method, s.URL+"/orders", body)
	if err != nil {
		return "", err
	}
	resp, err := s.HTTP.Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	if err := roundtripper.CheckStatus(resp); err != nil {
		return "", err
	}
	responseBody, err := io.ReadAll(resp.Body)
	return string(responseBody), err
}
