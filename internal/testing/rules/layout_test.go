// Package rules holds the tests that look at the project as a whole.
package rules

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/tsappliance/tsappliance/"

// layer orders the packages. A package imports only from layers below its own,
// except in the lowest, whose packages may use each other.
func layer(pkg string) int {
	switch pkg {
	case "cmd/tsappliance":
		return 4
	case "internal/dev":
		return 3
	case "appliance":
		return 2
	case "dataplane", "dnat", "serve", "kubewatch", "internal/node":
		return 1
	}
	return 0
}

func isTestSupport(pkg string) bool {
	top, _, _ := strings.Cut(pkg, "/")
	return top == "e2e" || top == "tools" || top == "bench" || strings.HasPrefix(pkg, "internal/testing/")
}

func TestLayout(t *testing.T) {
	t.Chdir("../../..")
	checked := 0
	err := filepath.WalkDir(".", func(path string, _ fs.DirEntry, err error) error {
		pkg := filepath.ToSlash(filepath.Dir(path))
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") || isTestSupport(pkg) {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, 0)
		if err == nil {
			checked++
			checkImports(t, path, pkg, file)
			checkProcessUse(t, path, pkg, file)
		}
		return err
	})
	if err != nil || checked == 0 {
		t.Fatalf("checked %d files: %v", checked, err)
	}
}

func checkImports(t *testing.T, path, pkg string, file *ast.File) {
	for _, spec := range file.Imports {
		imported := strings.Trim(spec.Path.Value, `"`)
		own, isOwn := strings.CutPrefix(imported, module)
		host, _, _ := strings.Cut(imported, "/")
		switch {
		case pkg == "internal/exposure" && (strings.Contains(host, ".") || host == "os"):
			t.Errorf("%s imports %s; the model uses the standard library only, and no I/O", path, imported)
		case isOwn && (isTestSupport(own) || layer(own) > 0 && layer(own) >= layer(pkg)):
			t.Errorf("%s imports %s, which is not below it", path, own)
		}
	}
}

func checkProcessUse(t *testing.T, path, pkg string, file *ast.File) {
	reserved := []string{"os.Getenv", "os.LookupEnv", "os.Environ", "os.Exit", "log.Fatal", "log.Fatalf"}
	for node := range ast.Preorder(file) {
		if sel, ok := node.(*ast.SelectorExpr); ok && pkg != "cmd/tsappliance" {
			if x, ok := sel.X.(*ast.Ident); ok && slices.Contains(reserved, x.Name+"."+sel.Sel.Name) {
				t.Errorf("%s uses %s.%s; only the command reads the environment or exits", path, x.Name, sel.Sel.Name)
			}
		}
	}
}
