package multipart

import (
	"errors"
	"fmt"
	"maps"
	"mime"
	"slices"
	"strings"
)

const (
	dispositionPrefix = "\r\nContent-Disposition: form-data; name=\""
	filenamePrefix    = "\"; filename=\""
	typePrefix        = "\r\nContent-Type: "

	// specials are the punctuation that RFC 2045 excludes from a token.
	specials = `()<>@,;:\"/[]?=`
)

// writeHeaders writes everything between a part's boundary and its content.
func writeHeaders(w *strings.Builder, p Part) error {
	if p.name == "" {
		return errors.New("the name is empty")
	}
	w.WriteString(dispositionPrefix)
	if err := writeEscaped(w, p.name); err != nil {
		return fmt.Errorf("the name %w", err)
	}
	o := p.getOptions()
	if o.filename != "" {
		w.WriteString(filenamePrefix)
		if err := writeEscaped(w, o.filename); err != nil {
			return fmt.Errorf("the file name %w", err)
		}
	}
	w.WriteByte('"')
	if err := writeContentType(w, o); err != nil {
		return err
	}
	if o.headers != nil {
		if err := writeCustomHeaders(w, o.headers); err != nil {
			return err
		}
	}
	w.WriteString("\r\n\r\n")
	return nil
}

// writeEscaped writes the inside of a quoted name as a browser does, which every
// server accepts. MIME's \" would end the name early for a WHATWG parser.
func writeEscaped(w *strings.Builder, name string) error {
	start := 0
	for i := range len(name) {
		var escape string
		switch c := name[i]; {
		case c == '"':
			escape = "%22"
		case c == '\r':
			escape = "%0D"
		case c == '\n':
			escape = "%0A"
		case c == '\\' && isEscapeSequence(name[i+1:]):
			escape = `\\`
		case isControl(rune(c)):
			return fmt.Errorf("has the control character %q", c)
		default:
			continue
		}
		w.WriteString(name[start:i])
		w.WriteString(escape)
		start = i + 1
	}
	w.WriteString(name[start:])
	return nil
}

// isEscapeSequence reports whether Go's reader would drop a backslash that comes
// before rest. WHATWG parsers never do, so any other backslash is not escaped.
func isEscapeSequence(rest string) bool {
	if rest == "" {
		return true // the closing quote follows
	}
	return rest[0] != '"' && strings.IndexByte(specials, rest[0]) >= 0
}

func writeContentType(w *strings.Builder, o options) error {
	contentType := o.contentType
	switch {
	case contentType != "":
		if strings.ContainsFunc(contentType, isControl) {
			return fmt.Errorf("the content type %q has a control character", contentType)
		}
		if _, _, err := mime.ParseMediaType(contentType); err != nil {
			return fmt.Errorf("the content type %q is invalid: %w", contentType, err)
		}
	case o.filename != "":
		contentType = getMediaType(o.filename)
	default:
		return nil
	}
	w.WriteString(typePrefix)
	w.WriteString(contentType)
	return nil
}

func writeCustomHeaders(w *strings.Builder, headers map[string]string) error {
	for _, key := range slices.Sorted(maps.Keys(headers)) {
		switch {
		case key == "" || strings.ContainsFunc(key, isNotToken):
			return fmt.Errorf("the header name %q is invalid", key)
		case key == "Content-Disposition":
			return errors.New("the Content-Disposition header cannot be set; use WithFilename")
		case strings.ContainsFunc(headers[key], isControl):
			return fmt.Errorf("the value of header %s has a control character", key)
		}
		w.WriteString("\r\n" + key + ": " + headers[key])
	}
	return nil
}

// isControl reports whether a header cannot hold r. It can hold a tab.
func isControl(r rune) bool {
	return r < ' ' && r != '\t' || r == 0x7f
}

func isNotToken(r rune) bool {
	return r <= ' ' || r > '~' || strings.ContainsRune(specials+"{}", r)
}
