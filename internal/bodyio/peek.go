package bodyio

import (
	"net/http"
	"time"

	"github.com/holdfast/holdfast/internal/httpsyntax"
)

// These limit the buffering of a response that is being classified.
const (
	MaxPeekBytes = 64 << 10
	MaxPeekTime  = time.Second
)

// Peek implements roundtripper.PeekBody, which the presets in package policies cannot import.
func Peek(resp *http.Response) []byte {
	if resp == nil || resp.StatusCode == http.StatusSwitchingProtocols || httpsyntax.IsStreamResponse(resp) {
		return nil
	}
	prefix, _ := Prefetch(resp, MaxPeekBytes, MaxPeekTime) // the caller's Read returns any error
	return prefix
}
