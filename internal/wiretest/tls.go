package wiretest

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"testing"
)

// NewFastTLSConfig returns a server configuration for httptest.NewTestServer, whose client verifies no certificate.
// Its Ed25519 key makes a handshake several times cheaper than httptest's RSA key does.
func NewFastTLSConfig(tb testing.TB) *tls.Config {
	tb.Helper()
	key, template := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)), new(x509.Certificate)
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		tb.Fatalf("creating a certificate: %v", err)
	}
	return &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: key}}}
}
