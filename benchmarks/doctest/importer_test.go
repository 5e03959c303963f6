package doctest

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// sourceImporter type-checks the declarations of packages from source. Export data
// would require compiling every dependency, which takes minutes on an empty build cache.
type sourceImporter struct {
	fileSet  *token.FileSet
	packages map[string]*listedPackage // by import path
}

// listedPackage is one record of "go list -json".
type listedPackage struct {
	ImportPath, Dir string
	GoFiles         []string
	ImportMap       map[string]string // resolves the standard library's vendored imports

	checked *types.Package
}

// newSourceImporter returns an importer for importPaths and their dependencies.
func newSourceImporter(t *testing.T, fileSet *token.FileSet, importPaths []string) *sourceImporter {
	var stderr bytes.Buffer
	list := exec.Command("go", append([]string{"list", "-deps", "-json=ImportPath,Dir,GoFiles,ImportMap"}, importPaths...)...)
	list.Env, list.Stderr = append(os.Environ(), "CGO_ENABLED=0"), &stderr // cgo files need a C compiler
	output, err := list.Output()
	require.NoError(t, err, stderr.String())

	importer := &sourceImporter{fileSet, map[string]*listedPackage{}}
	for records := json.NewDecoder(bytes.NewReader(output)); records.More(); {
		var listed listedPackage
		require.NoError(t, records.Decode(&listed))
		importer.packages[listed.ImportPath] = &listed
	}
	importer.packages["unsafe"].checked = types.Unsafe
	return importer
}

func (s *sourceImporter) Import(importPath string) (*types.Package, error) {
	listed := s.packages[importPath]
	if listed == nil {
		return nil, fmt.Errorf("%s is not in implicitImports or a dependency of one", importPath)
	}
	if listed.checked != nil {
		return listed.checked, nil
	}
	var files []*ast.File
	for _, name := range listed.GoFiles {
		file, err := parser.ParseFile(s.fileSet, filepath.Join(listed.Dir, name), nil, parser.SkipObjectResolution)
		if err != nil {
			return nil, err
		}
		files = append(files, file)
	}
	config := types.Config{
		IgnoreFuncBodies: true,
		Importer:         importerFunc(func(path string) (*types.Package, error) { return s.Import(cmp.Or(listed.ImportMap[path], path)) }),
	}
	checked, err := config.Check(importPath, s.fileSet, files, nil)
	if err != nil {
		return nil, err
	}
	listed.checked = checked
	return checked, nil
}

type importerFunc func(importPath string) (*types.Package, error)

func (f importerFunc) Import(importPath string) (*types.Package, error) { return f(importPath) }
