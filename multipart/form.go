package multipart

import (
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"math"
	"strings"
	"sync/atomic"
)

const (
	contentTypePrefix = "multipart/form-data; boundary="

	// Lower case, because some servers fold the case of the whole header.
	boundaryAlphabet = "abcdefghijklmnopqrstuvwxyz234567"
	boundaryLength   = 18 // 90 random bits

	// A longer field value is sent from the caller's string, not from a copy.
	maxCopiedValue = 256
)

// A form is the encoding of a list of parts, shared by all attempts.
type form struct {
	contentType string
	length      int64
	segments    []segment
	hasOneShot  bool

	// changedErr holds the first ErrChanged, which every later Read returns.
	changedErr atomic.Pointer[error]
}

// A segment is text that New encoded, then the content that follows it, if any.
type segment struct {
	text string
	src  *source
}

// encodeForm writes the boundaries, headers and short values once, so that the length is computed
// from the bytes that every attempt sends.
func encodeForm(parts []Part) (*form, error) {
	f := &form{contentType: newContentType()}
	boundary := f.contentType[len(contentTypePrefix):]

	textSize, segments := estimateSizes(parts)
	f.segments = make([]segment, 0, segments)
	var text strings.Builder
	text.Grow(textSize)
	start := 0
	endSegment := func(src *source) {
		f.segments = append(f.segments, segment{text.String()[start:], src})
		start = text.Len()
	}

	for _, p := range parts {
		text.WriteString("--")
		text.WriteString(boundary)
		if err := writeHeaders(&text, p); err != nil {
			return nil, wrapPartError(p.name, err)
		}
		switch {
		case p.newSource != nil:
			src, err := p.newSource()
			if err != nil {
				return nil, wrapPartError(p.name, err)
			}
			src.name = p.name
			if src.oneShot != nil {
				f.hasOneShot = true
			}
			endSegment(src)
		case len(p.value) > maxCopiedValue:
			endSegment(nil)
			f.segments = append(f.segments, segment{text: p.value})
		default:
			text.WriteString(p.value)
		}
		text.WriteString("\r\n")
	}
	text.WriteString("--")
	text.WriteString(boundary)
	text.WriteString("--\r\n")
	endSegment(nil)

	var err error
	f.length, err = sumLengths(f.segments)
	return f, err
}

// newContentType generates a random boundary, so that a collision with the content is improbable.
func newContentType() string {
	var boundary [boundaryLength]byte
	rand.Read(boundary[:])
	for i, b := range boundary {
		boundary[i] = boundaryAlphabet[int(b)%len(boundaryAlphabet)]
	}
	return contentTypePrefix + string(boundary[:])
}

// estimateSizes sizes the buffers of encodeForm. An underestimate costs only an allocation.
func estimateSizes(parts []Part) (textSize, segments int) {
	const (
		delimiter     = len("--\r\n") + boundaryLength
		fieldOverhead = delimiter + len(dispositionPrefix+"\"\r\n\r\n")
		fileOverhead  = len(filenamePrefix + typePrefix + binaryType)
	)
	textSize, segments = delimiter+len("--"), 1
	for _, p := range parts {
		textSize += fieldOverhead + len(p.name)
		if len(p.value) > maxCopiedValue {
			segments += 2
		} else {
			textSize += len(p.value)
		}
		if p.newSource != nil || p.customOptions != nil {
			textSize += fileOverhead + len(p.getOptions().filename)
			segments++
		}
	}
	return textSize, segments
}

func sumLengths(segments []segment) (int64, error) {
	var total int64
	for _, s := range segments {
		var size int64
		if s.src != nil {
			size = s.src.size
		}
		if size == unknownSize {
			return unknownSize, nil
		}
		if size > math.MaxInt64-total-int64(len(s.text)) {
			return 0, errors.New("multipart: the sizes of the parts add up to more than an int64 holds")
		}
		total += int64(len(s.text)) + size
	}
	return total, nil
}

// listOneShots yields the sources of the form's Reader parts.
func (f *form) listOneShots() iter.Seq[*source] {
	return func(yield func(*source) bool) {
		if !f.hasOneShot {
			return
		}
		for _, s := range f.segments {
			if s.src != nil && s.src.oneShot != nil && !yield(s.src) {
				return
			}
		}
	}
}

// claimOneShots claims all of the form's Reader parts for one attempt, or none.
func (f *form) claimOneShots() error {
	var claimed []*oneShot
	for src := range f.listOneShots() {
		if src.oneShot.claimed.Swap(true) {
			for _, claimedReader := range claimed {
				claimedReader.claimed.Store(false)
			}
			return wrapPartError(src.name, ErrConsumed)
		}
		claimed = append(claimed, src.oneShot)
	}
	return nil
}

func wrapPartError(name string, err error) error {
	return fmt.Errorf("multipart: part %q: %w", name, err)
}
