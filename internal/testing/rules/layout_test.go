// Package rules holds the tests that look at the project as a whole.
package rules

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

const (
	module = "github.com/tsappliance/tsappliance/"
	root   = "../../.."
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// sourceFile has paths from the module's root.
type sourceFile struct {
	path, pkg string
	syntax    *ast.File
	positions *token.FileSet
}

func isTestSupport(pkg string) bool {
	top, _, _ := strings.Cut(pkg, "/")
	return slices.Contains([]string{"e2e", "tools", "bench", "bin", "deploy"}, top) || strings.HasPrefix(pkg, "internal/testing")
}

// productFiles parses the files that can be linked into the binary.
func productFiles(t *testing.T, dir string) (files []sourceFile) {
	positions := token.NewFileSet()
	must(t, fs.WalkDir(os.DirFS(dir), ".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && isTestSupport(path) {
			return fs.SkipDir
		}
		if err != nil || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		syntax, err := parser.ParseFile(positions, filepath.Join(dir, path), nil, parser.ParseComments)
		files = append(files, sourceFile{path, filepath.Dir(path), syntax, positions})
		return err
	}))
	if len(files) == 0 {
		t.Fatal("found no source files in", dir)
	}
	return files
}

func (f sourceFile) imports() (paths []string) {
	for _, spec := range f.syntax.Imports {
		paths = append(paths, strings.Trim(spec.Path.Value, `"`))
	}
	return paths
}

var packageRow = regexp.MustCompile("(?m)^\\| `([a-z/0-9]+)` \\|")

func TestImportsRunDownTheTableOfPackages(t *testing.T) {
	page, err := os.ReadFile(filepath.Join(root, "docs/architecture.md"))
	must(t, err)
	var order []string
	for _, row := range packageRow.FindAllStringSubmatch(string(page), -1) {
		order = append(order, row[1])
	}
	for _, file := range productFiles(t, root) {
		row := slices.Index(order, file.pkg)
		if row < 0 {
			t.Errorf("docs/architecture.md has no row for %s", file.pkg)
		}
		for _, imported := range file.imports() {
			own, isOwn := strings.CutPrefix(imported, module)
			host, _, _ := strings.Cut(imported, "/")
			if isOwn && slices.Index(order, own) <= row {
				t.Errorf("%s imports %s, which is not below it in docs/architecture.md", file.path, own)
			}
			if file.pkg == "internal/exposure" && (strings.Contains(host, ".") || host == "os") {
				t.Errorf("%s imports %s; the model uses the standard library only, and no I/O", file.path, imported)
			}
		}
	}
}

func TestOnlyTheCommandReadsTheEnvironmentOrExits(t *testing.T) {
	reserved := []string{"os.Getenv", "os.LookupEnv", "os.Environ", "os.Exit", "log.Fatal", "log.Fatalf"}
	for _, file := range productFiles(t, root) {
		for node := range ast.Preorder(file.syntax) {
			selector, ok := node.(*ast.SelectorExpr)
			if !ok || file.pkg == "cmd/tsappliance" {
				continue
			}
			if pkg, ok := selector.X.(*ast.Ident); ok && slices.Contains(reserved, pkg.Name+"."+selector.Sel.Name) {
				t.Errorf("%s uses %s.%s", file.path, pkg.Name, selector.Sel.Name)
			}
		}
	}
}

// upstreamInternals are the packages that make up a running node, and that tsnet does not offer.
var upstreamInternals = regexp.MustCompile(
	`^(unsafe|tailscale\.com/(wgengine|control|envknob|logtail|hostinfo|tsd|ipn/(ipnlocal|ipnext)|net/(tstun|netns|netmon|tsdial|dns))(/.*)?)$`)

func TestOnlyPackageUpstreamReachesIntoTsnet(t *testing.T) {
	for _, file := range productFiles(t, root) {
		// dev's tailnet is built from Tailscale's own test server.
		if file.pkg == "internal/tailnet/upstream" || file.pkg == "internal/dev/embedded" {
			continue
		}
		// The engines use unsafe for system calls, and files have a Sys too.
		nearTsnet := strings.HasPrefix(file.pkg, "internal/tailnet/")
		for _, imported := range file.imports() {
			if upstreamInternals.MatchString(imported) && (imported != "unsafe" || nearTsnet) {
				t.Errorf("%s imports %s", file.path, imported)
			}
		}
		for node := range ast.Preorder(file.syntax) {
			if selector, ok := node.(*ast.SelectorExpr); ok && nearTsnet && selector.Sel.Name == "Sys" {
				t.Errorf("%s uses Sys", file.positions.Position(node.Pos()))
			}
		}
	}
}

// A header may name a value for its condition, or keep the error that it tests. Anything else is an effect.
func TestNoHeaderHidesAnEffect(t *testing.T) {
	for _, file := range productFiles(t, root) {
		for node := range ast.Preorder(file.syntax) {
			var header ast.Stmt
			switch statement := node.(type) {
			case *ast.IfStmt:
				header = statement.Init
			case *ast.SwitchStmt:
				header = statement.Init
			}
			if header != nil && !declaresOrKeepsError(header) {
				t.Errorf("%s: put this statement on a line of its own", file.positions.Position(header.Pos()))
			}
		}
	}
}

func declaresOrKeepsError(header ast.Stmt) bool {
	assignment, ok := header.(*ast.AssignStmt)
	if !ok {
		return false
	}
	last, _ := assignment.Lhs[len(assignment.Lhs)-1].(*ast.Ident)
	return assignment.Tok == token.DEFINE || len(assignment.Rhs) == 1 && last != nil && last.Name == "err"
}
