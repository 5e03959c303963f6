package integrationtest_test

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// nginx is one process, so killing it orphans no worker.
type nginx struct {
	t         *testing.T
	program   string
	dir       string // also the root of the files that it serves
	addr      string
	url       string
	tlsConfig *tls.Config
	process   *exec.Cmd
}

const nginxConfig = `
daemon off;
master_process off;
pid nginx.pid;
events { worker_connections 1024; }
http {
	log_format sent '$body_bytes_sent';
	access_log access.log sent;
	client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
	ssl_certificate tls.pem;
	ssl_certificate_key tls.pem;
	proxy_http_version 1.1;
	%s
	server { listen %s %s; root .; %s }
}`

const (
	http1 = "HTTP/1.1"
	http2 = "HTTP/2.0"
)

// runOnBothProtocols runs test over plain HTTP/1.1, and over HTTP/2 with TLS.
func runOnBothProtocols(t *testing.T, test func(t *testing.T, protocol string)) {
	t.Parallel()
	for name, protocol := range map[string]string{"h1": http1, "h2": http2} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, protocol)
		})
	}
}

// startNginx takes directives for the http block and for the server block.
func startNginx(t *testing.T, protocol, inHTTP, inServer string) *nginx {
	t.Helper()
	n := &nginx{t: t, program: findNginx(t), dir: t.TempDir(), addr: findFreeAddress(t)}
	n.url = "http://" + n.addr
	n.writeCertificate()
	var listen string
	if protocol == http2 {
		n.url, listen = "https://"+n.addr, "ssl http2"
	}
	require.NoError(t, os.WriteFile(n.getPath("nginx.conf"), fmt.Appendf(nil, nginxConfig, inHTTP, n.addr, listen, inServer), 0o600))
	t.Cleanup(n.kill)
	n.start()
	return n
}

func findNginx(t *testing.T) string {
	for _, name := range []string{"nginx", "/usr/sbin/nginx"} {
		if program, err := exec.LookPath(name); err == nil {
			return program
		}
	}
	if os.Getenv("HOLDFAST_REQUIRE_PROGRAMS") != "" {
		t.Fatal("nginx is not installed, and HOLDFAST_REQUIRE_PROGRAMS is set")
	}
	t.Skip("nginx is not installed")
	return ""
}

func findFreeAddress(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer listener.Close() //nolint:errcheck // it never accepted
	return listener.Addr().String()
}

func (n *nginx) getPath(name string) string { return filepath.Join(n.dir, name) }

// writeCertificate writes httptest's certificate, which is valid for 127.0.0.1.
func (n *nginx) writeCertificate() {
	certificateServer := httptest.NewTLSServer(nil)
	defer certificateServer.Close()
	key, err := x509.MarshalPKCS8PrivateKey(certificateServer.TLS.Certificates[0].PrivateKey)
	require.NoError(n.t, err)
	pemData := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificateServer.Certificate().Raw}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	require.NoError(n.t, os.WriteFile(n.getPath("tls.pem"), pemData, 0o600))
	n.tlsConfig = &tls.Config{RootCAs: x509.NewCertPool()}
	n.tlsConfig.RootCAs.AddCert(certificateServer.Certificate())
}

func (n *nginx) start() {
	_ = os.Remove(n.getPath("nginx.pid")) // left by a killed nginx
	n.process = exec.Command(n.program, "-p", n.dir, "-c", n.getPath("nginx.conf"), "-e", n.getPath("error.log"))
	require.NoError(n.t, n.process.Start())
	// nginx writes this file once it is listening.
	for deadline := time.Now().Add(10 * time.Second); ; time.Sleep(2 * time.Millisecond) {
		if _, err := os.Stat(n.getPath("nginx.pid")); err == nil {
			return
		}
		if time.Now().After(deadline) {
			log, _ := os.ReadFile(n.getPath("error.log"))
			n.t.Fatalf("nginx did not start:\n%s", log)
		}
	}
}

func (n *nginx) kill() {
	if n.process != nil && n.process.Process != nil {
		_ = n.process.Process.Kill()
		_ = n.process.Wait() // reports the kill
	}
}

// newBase returns a transport that trusts n.
func (n *nginx) newBase() *http.Transport {
	base := newBase(n.t)
	base.TLSClientConfig = n.tlsConfig.Clone()
	return base
}
