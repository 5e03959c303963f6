package outbox

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"net/http"
	"net/url"
	"time"
)

// The storage format, described in docs/outbox-format.md. A change that an earlier
// release would misread needs a new version and an additional fixture.
const (
	formatVersion = "1"

	indexFile       = "index.db"
	reserveFile     = "reserve"
	bodiesDirectory = "bodies"
	requestSuffix   = ".request"
	responseSuffix  = ".response"

	metaBucket    = "meta"
	versionKey    = "version"
	entriesBucket = "entries"
)

// record is the persistent state of an entry. Before each step it is written as if
// that step had been interrupted, so it is accurate whenever the process dies.
type record struct {
	State   State     `json:"state"`
	Created time.Time `json:"created"`

	Method     string       `json:"method"`
	URL        string       `json:"url"`
	Host       string       `json:"host,omitempty"`
	Header     storedHeader `json:"header,omitempty"`
	Body       storedBody   `json:"body"`
	KeyHeader  string       `json:"key_header,omitempty"`
	Idempotent bool         `json:"idempotent,omitempty"`

	Attempts     int             `json:"attempts,omitempty"`
	CrashCount   int             `json:"crash_count,omitempty"` // calls of Handle or Reconcile that did not return
	Due          time.Time       `json:"due,omitzero"`
	Failure      string          `json:"failure,omitempty"`
	UnknownSince time.Time       `json:"unknown_since,omitzero"`
	KeySpent     bool            `json:"key_spent,omitempty"`
	EndpointID   string          `json:"endpoint,omitempty"` // of a load balancer, which may have processed the key
	Response     *storedResponse `json:"answer,omitempty"`
}

type storedResponse struct {
	Status int          `json:"status"`
	Header storedHeader `json:"header,omitempty"`
	Body   storedBody   `json:"body"`
}

// storedBody has a file unless all of it is in Inline.
type storedBody struct {
	Size   int64  `json:"size"`
	CRC    uint32 `json:"crc32c"`
	Inline []byte `json:"inline,omitempty"`
}

func (b storedBody) hasFile() bool { return b.Size > int64(len(b.Inline)) }

// storedHeader is percent-encoded, because JSON would corrupt a value that is not UTF-8.
type storedHeader map[string][]string

func (h storedHeader) MarshalText() ([]byte, error) { return []byte(url.Values(h).Encode()), nil }

func (h *storedHeader) UnmarshalText(text []byte) error {
	values, err := url.ParseQuery(string(text))
	*h = storedHeader(values)
	return err
}

var castagnoliTable = crc32.MakeTable(crc32.Castagnoli)

func computeChecksum(id string, text []byte) uint32 {
	return crc32.Update(crc32.Checksum([]byte(id), castagnoliTable), castagnoliTable, text)
}

func encodeRecord(id string, r *record) ([]byte, error) {
	text, err := json.Marshal(r)
	return binary.BigEndian.AppendUint32(text, computeChecksum(id, text)), err
}

func decodeRecord(id string, value []byte) (*record, error) {
	end, r := len(value)-crc32.Size, new(record)
	if end < 0 || binary.BigEndian.Uint32(value[end:]) != computeChecksum(id, value[:end]) || json.Unmarshal(value[:end], r) != nil {
		return nil, fmt.Errorf("its record is %w", ErrDamaged)
	}
	return r, nil
}

// newRequest returns the stored request without its body.
func (r *record) newRequest(ctx context.Context) (*http.Request, error) {
	req, err := http.NewRequestWithContext(ctx, r.Method, r.URL, nil)
	if err != nil {
		return nil, err
	}
	req.Header = r.Header.clone()
	if r.Host != "" {
		req.Host = r.Host
	}
	return req, nil
}

// isRunnable reports whether Run has work to do on r.
func (r *record) isRunnable() bool { return r.State == Pending || r.State == Answered }

// getDueTime converts r.Due to the monotonic clock. It is zero if r is not runnable.
func (r *record) getDueTime(now time.Time) time.Time {
	if !r.isRunnable() {
		return time.Time{}
	}
	return now.Add(min(max(r.Due.Sub(now), 0), maxEntryDelay))
}

func (r *record) isOutcomeUnknown() bool { return !r.UnknownSince.IsZero() }

func (r *record) clearOutcomeUnknown() {
	r.UnknownSince, r.KeySpent, r.EndpointID = time.Time{}, false, ""
}

// isRepeatable reports whether r could be resent after a delivery with an unknown outcome.
func (r *record) isRepeatable() bool { return r.Idempotent || r.KeyHeader != "" }

// isUnsafeToSend reports whether sending r now could duplicate a side effect.
func (r *record) isUnsafeToSend(keyLifetime time.Duration) bool {
	if !r.isOutcomeUnknown() || r.Idempotent {
		return false
	}
	// Abs prevents a clock that was set far back from renewing the key.
	return r.KeyHeader == "" || r.KeySpent || time.Since(r.UnknownSince).Abs() >= keyLifetime
}

func (r *record) getResponseSize() int64 {
	if r.Response == nil {
		return 0
	}
	return r.Response.Body.Size
}
