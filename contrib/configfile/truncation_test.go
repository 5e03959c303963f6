package configfile

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The file is truncated at every offset, after an edit of a value near its start.
func TestEveryTruncationOfAnEditedFileIsDetected(t *testing.T) {
	t.Parallel()
	every, err := os.ReadFile("testdata/every.yaml")
	require.NoError(t, err)
	const shortFile = "timeouts:\n  connect: 2s\nbulkhead:\n  max_queue: 1500\n"
	for name, tc := range map[string]struct {
		old, edited string
		state       writeState
	}{
		"in place":           {string(every), string(every), writeState{}},
		"ending in a number": {shortFile, shortFile, writeState{}},
		"marked and longer":  {"preset: rpc\n...\n", shortFile + "...", writeState{}},
		"marked, renamed":    {"preset: rpc\n...\n", shortFile + "...", writeState{isReplaced: true}},
		"JSON":               {"{}", `{"timeouts": {"connect": "2s"}, "resume": "off"}`, writeState{}},
	} {
		t.Run(name, func(t *testing.T) {
			activeDoc, err := parseDocument("", []byte(tc.old))
			require.NoError(t, err)
			edited := []byte(strings.Replace(tc.edited, "2s", "3s", 1))
			for size := range len(edited) + 1 {
				doc, err := parseDocument("", edited[:size])
				isAccepted := err == nil && doc.detectTruncation(activeDoc, tc.state) == ""
				if isAccepted {
					_, err = decode(doc, nil)
					isAccepted = err == nil
				}
				assert.Equal(t, size == len(edited), isAccepted, "%q", edited[:size])
			}
		})
	}
}

func TestOrdinaryEditsInPlaceAreAccepted(t *testing.T) {
	const old = "preset: rpc\nretry:\n  max_attempts: 2\n"
	for name, tc := range map[string][2]string{
		"a setting added last":      {old, old + "resume: off\n"},
		"an earlier one removed":    {old, "retry:\n  max_attempts: 2\n"},
		"reordered and respelled":   {old, "retry:\n  maxAttempts: 2\npreset: rpc\n"},
		"the last section disabled": {old, "preset: rpc\nretry: off\n"},
		"the last removed, marked":  {old, "preset: rpc\r\n... # end\r\n\r\n"},
		"never a last newline":      {"preset: rpc", "preset: upload"},
		"from marked YAML to JSON":  {old + "...\n", "{}"},
	} {
		activeDoc, err := parseDocument("", []byte(tc[0]))
		require.NoError(t, err)
		doc, err := parseDocument("", []byte(tc[1]))
		require.NoError(t, err)
		assert.Empty(t, doc.detectTruncation(activeDoc, writeState{}), name)
	}
}
