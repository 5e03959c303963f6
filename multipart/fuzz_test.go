package multipart_test

import (
	"bytes"
	"io"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/multipart"
)

// FuzzForm checks that mime/multipart parses every form New accepts.
func FuzzForm(f *testing.F) {
	for i, tc := range specialNames {
		f.Add(tc.name, tc.name+".wav", "", "X-Id", "1", []byte("\r\n--\r\n"), uint8(i))
	}
	f.Add("a", "", `text/plain; a="b"`, "x-id", " 録音 ", generateRandomBytes(300), uint8(255))
	f.Add("a\x00", "b", "a/b\r\n", "X:", "\n", []byte(nil), uint8(0))

	whatwgEscaper := strings.NewReplacer(`"`, "%22", "\r", "%0D", "\n", "%0A")
	invalidNameCharacters := regexp.MustCompile(`[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]`)

	f.Fuzz(func(t *testing.T, name, filename, contentType, key, value string, content []byte, readSize uint8) {
		field, file := multipart.Field(name, string(content)), multipart.Bytes(name, content).WithFilename(filename)
		_, err := multipart.New(field, file)
		require.Equal(t, name == "" || invalidNameCharacters.MatchString(name+filename), err != nil, "New: %v", err)

		body, err := multipart.New(field, file.WithHeader(key, value).WithContentType(contentType))
		if err != nil {
			return
		}
		var raw bytes.Buffer
		_, err = io.CopyBuffer(struct{ io.Writer }{&raw}, openBody(t, body), make([]byte, int(readSize)+1))
		require.NoError(t, err)
		require.EqualValues(t, body.Len(), raw.Len())

		actual, headers := parseForm(t, body, raw.Bytes())
		require.Len(t, actual, 2)
		expectedType := actual[1].Type
		if contentType != "" {
			expectedType = strings.Trim(contentType, " \t")
		}
		require.Equal(t, []entry{
			{whatwgEscaper.Replace(name), "", "", string(content)},
			{whatwgEscaper.Replace(name), whatwgEscaper.Replace(filename), expectedType, string(content)},
		}, actual)
		if !strings.EqualFold(key, "Content-Type") {
			require.Equal(t, strings.Trim(value, " \t"), headers[1].Get(key))
		}
		headers[1].Del(key)
		headers[1].Del("Content-Type")
		require.Len(t, headers[1], 1, "nothing may add a header")
	})
}
