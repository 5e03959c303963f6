package multipart_test

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/holdfast/holdfast/multipart"
)

const parseWithNode = `
const body = Buffer.concat(await process.stdin.toArray());
const headers = { "content-type": process.argv[1] };
const entries = [];
for (const [name, value] of await new Request("http://localhost/", { method: "POST", headers, body }).formData()) {
  const content = Buffer.from(await new Blob([value]).arrayBuffer()).toString("base64");
  entries.push({ name, filename: value.name, type: value.type, content });
}
console.log(JSON.stringify(entries));
`

func TestNodeParsesTheForm(t *testing.T) {
	node, err := exec.LookPath("node")
	if err != nil && os.Getenv("HOLDFAST_REQUIRE_PROGRAMS") == "" {
		t.Skip("node is not installed; this test checks the form with its Request.formData()")
	}
	require.NoError(t, err, "HOLDFAST_REQUIRE_PROGRAMS is set")

	parts, expected := newMixedForm(t)
	for _, tc := range specialNames {
		parts = append(parts, multipart.Bytes(tc.name, []byte("x")).WithHeader("X-Id", "1"))
		expected = append(expected, entry{tc.inWHATWG, tc.inWHATWG, binary, "x"})
	}
	body := newBody(t, parts...)

	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), node, "--input-type=module", "-e", parseWithNode, body.ContentType())
	cmd.Stdin, cmd.Stderr = bytes.NewReader(readAll(t, body)), &stderr
	out, err := cmd.Output()
	require.NoError(t, err, stderr.String())

	var parsed []struct {
		Name, Filename, Type string
		Content              []byte
	}
	require.NoError(t, json.Unmarshal(out, &parsed))
	var actual []entry
	for _, e := range parsed {
		actual = append(actual, entry{e.Name, e.Filename, e.Type, string(e.Content)})
	}
	assert.Equal(t, expected, actual)
}
