package multipart_test

import (
	"bytes"
	"io"
	"io/fs"
	"math"
	"net/textproto"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"testing/fstest"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/multipart"
)

const binary = "application/octet-stream"

// newMixedForm returns one part of each kind that can be sent again, and the entries that a server
// should parse.
func newMixedForm(t *testing.T) ([]multipart.Part, []entry) {
	audio, longValue := generateRandomBytes(100_000), strings.Repeat("long ", 1000)
	files := fstest.MapFS{"dir/a.json": {Data: []byte("{}")}}
	return []multipart.Part{
		multipart.Field("tag", "one\r\ntwo\n"),
		multipart.Field("tag", ""),
		multipart.Field("prompt", longValue),
		multipart.File("file", writeFile(t, "talk.wav", audio)),
		multipart.File("empty", writeFile(t, "empty", nil)),
		multipart.Bytes("bytes", []byte("\r\n--\r\n")),
		multipart.FS("fs", files, "dir/a.json"),
		multipart.ReaderAt("at", strings.NewReader("prefix, rest"), 6),
		newOpenerPart(6, func() io.Reader { return iotest.DataErrReader(strings.NewReader("opened")) }),
	}, []entry{
		{"tag", "", "", "one\r\ntwo\n"},
		{"tag", "", "", ""},
		{"prompt", "", "", longValue},
		{"file", "talk.wav", "audio/wav", string(audio)},
		{"empty", "empty", binary, ""},
		{"bytes", "bytes", binary, "\r\n--\r\n"},
		{"fs", "a.json", "application/json", "{}"},
		{"at", "at", binary, "prefix"},
		{"file", "file", binary, "opened"},
	}
}

func TestEveryKindOfPartRoundTrips(t *testing.T) {
	parts, expected := newMixedForm(t)
	assert.Equal(t, expected, encodeAndParse(t, parts...))
	assert.Empty(t, encodeAndParse(t))
}

func TestEveryAttemptHasSameBytesForAnyReadSize(t *testing.T) {
	parts, _ := newMixedForm(t)
	body := newBody(t, parts...)
	first := readAll(t, body)
	assert.EqualValues(t, len(first), body.Len())
	require.NoError(t, iotest.TestReader(openBody(t, body), first))
	assert.NotEqual(t, body.ContentType(), newBody(t, parts...).ContentType(), "each form has its own boundary")
}

func TestUnknownSizeMakesTheLengthUnknown(t *testing.T) {
	for _, part := range []multipart.Part{
		newOpenerPart(-1, func() io.Reader { return strings.NewReader("text") }),
		multipart.Reader("file", strings.NewReader("text")),
	} {
		body := newBody(t, part, multipart.Field("a", "b"))
		assert.EqualValues(t, -1, body.Len())
		actual, _ := parseForm(t, body, readAll(t, body))
		assert.Equal(t, []entry{{"file", "file", binary, "text"}, {"a", "", "", "b"}}, actual)
	}
}

func TestContentTypeFollowsTheFilename(t *testing.T) {
	for filename, expected := range map[string]string{
		"a.wav": "audio/wav", "A.MP3": "audio/mpeg", "a.b.m4a": "audio/mp4", "a.mpga": "audio/mpeg",
		"a.caf": "audio/x-caf", "a.weba": "audio/webm", "a.aiff": "audio/aiff",
		"a.png": "image/png", "a.html": "text/html", "a.no-such-type": binary, "wav": binary, "": "",
	} {
		actual := encodeAndParse(t, multipart.Bytes("file", nil).WithFilename(filename))
		assert.Equal(t, []entry{{"file", filename, expected, ""}}, actual)
	}
}

func TestOptionsDoNotModifyOriginalPart(t *testing.T) {
	base := multipart.Field("meta", "{}").WithHeader("x-id", "1")
	body := newBody(t,
		base.WithHeader("X-Id", "2").WithHeader("content-type", `text/plain; charset="utf-8"`),
		base.WithContentType("application/json").WithFilename("m.wav"),
		base)
	_, actual := parseForm(t, body, readAll(t, body))
	field := `form-data; name="meta"`
	assert.Equal(t, []textproto.MIMEHeader{
		{"Content-Disposition": {field}, "X-Id": {"2"}, "Content-Type": {`text/plain; charset="utf-8"`}},
		{"Content-Disposition": {field + `; filename="m.wav"`}, "X-Id": {"1"}, "Content-Type": {"application/json"}},
		{"Content-Disposition": {field}, "X-Id": {"1"}},
	}, actual)
}

// specialNames lists each name as parsed by Go's reader and by a WHATWG parser.
var specialNames = []struct{ name, inGo, inWHATWG string }{
	{"会議 録音 🎙", "会議 録音 🎙", "会議 録音 🎙"},
	{"a; b=c\t'100%' ", "a; b=c\t'100%' ", "a; b=c\t'100%' "},
	{`say "hi"`, "say %22hi%22", `say "hi"`},
	{`"; filename="x`, "%22; filename=%22x", `"; filename="x`},
	{"a\r\nX-Id: 1\r\n\r\n", "a%0D%0AX-Id: 1%0D%0A%0D%0A", "a\r\nX-Id: 1\r\n\r\n"},
	{`C:\dir\a`, `C:\dir\a`, `C:\dir\a`},
	{`a\"b`, `a\%22b`, `a\"b`},
	{`\\host\(1)\`, `\\host\(1)\`, `\\\host\\(1)\\`},
}

func TestSpecialCharactersInNamesAreEscaped(t *testing.T) {
	for _, tc := range specialNames {
		actual := encodeAndParse(t, multipart.Bytes(tc.name, []byte("x")))
		assert.Equal(t, []entry{{tc.inGo, tc.inGo, binary, "x"}}, actual)
	}
}

func TestNewDescribesInvalidPart(t *testing.T) {
	field := multipart.Field("f", "")
	oversizedPart := multipart.ReaderAt("f", bytes.NewReader(nil), math.MaxInt64)
	for _, tc := range []struct {
		part     multipart.Part
		expected string
	}{
		{multipart.Part{}, "the name is empty"},
		{multipart.Field("a\x00", ""), `part "a\x00": the name has the control character '\x00'`},
		{field.WithFilename("a\x7f"), "the file name has the control character"},
		{field.WithContentType("a/b\r\nX-Id: 1"), "has a control character"},
		{field.WithContentType(`音声/"wav\`), "is invalid"},
		{field.WithHeader("X Id", "1"), `header name "X Id" is invalid`},
		{field.WithHeader("X:", "1"), "is invalid"},
		{field.WithHeader("", "1"), "is invalid"},
		{field.WithHeader("X-Id", "1\n2"), "value of header X-Id has a control character"},
		{field.WithHeader("content-disposition", "inline"), "cannot be set"},
		{multipart.File("f", t.TempDir()), "is a directory"},
		{multipart.FS("f", fstest.MapFS{"p": {Mode: fs.ModeNamedPipe}}, "p"), "not a regular file"},
		{multipart.FS("f", nil, "p"), "file system is nil"},
		{multipart.ReaderAt("f", nil, 0), "reader is nil"},
		{multipart.ReaderAt("f", bytes.NewReader(nil), -1), "size -1 is negative"},
		{multipart.Reader("f", nil), "reader is nil"},
		{multipart.Opener("f", 0, nil), "open function is nil"},
		{newOpenerPart(-2, nil), "size -2 is negative"},
		{oversizedPart, "more than an int64 holds"},
	} {
		_, err := multipart.New(field, tc.part)
		require.ErrorContains(t, err, tc.expected)
	}

	_, err := multipart.New(multipart.File("f", filepath.Join(t.TempDir(), "gone.wav")))
	require.ErrorIs(t, err, fs.ErrNotExist)
	assert.ErrorContains(t, err, "gone.wav")
}

func TestLargeFormsStreamInConstantMemory(t *testing.T) {
	buf := make([]byte, 32<<10)
	measureReadAllocation := func(body *multipart.Body) uint64 {
		var readUsage resourceUsage
		readUsage.measure(func() {
			n, err := drainBody(openBody(t, body), buf)
			require.NoError(t, err)
			require.Equal(t, body.Len(), n)
		})
		return readUsage.bytes
	}

	t.Run("10000 parts", func(t *testing.T) {
		parts := make([]multipart.Part, 10_000)
		for i := range parts {
			parts[i] = multipart.Field("field", strings.Repeat("x", i%500))
		}
		assert.Less(t, measureReadAllocation(newBody(t, parts...)), uint64(64<<10))
	})
	t.Run("128 MiB file", func(t *testing.T) {
		if testing.Short() || runtime.GOOS == "windows" {
			t.Skip("reads a sparse file of 128 MiB")
		}
		path := writeFile(t, "sparse", nil)
		require.NoError(t, os.Truncate(path, 128<<20))
		assert.Less(t, measureReadAllocation(newBody(t, multipart.File("file", path))), uint64(64<<10))
	})
}

func TestAllocationsDoNotGrowWithTheNumberOfFields(t *testing.T) {
	countAllocations := func(s formInput) float64 {
		return testing.AllocsPerRun(5, func() {
			_, err := s.newRequest("http://localhost/")
			require.NoError(t, err)
		})
	}
	assert.InDelta(t, countAllocations(newFieldsInput(10)), countAllocations(newFieldsInput(10_000)), 2)
}
