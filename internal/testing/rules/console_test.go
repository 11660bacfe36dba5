package rules

import (
	"go/ast"
	"strings"
	"testing"
)

func TestCommandsPrintThroughTheConsolePackage(t *testing.T) {
	for _, file := range productFiles(t, root) {
		// The sample app writes to its HTTP clients.
		if file.pkg != "cmd/tsappliance" && file.pkg != "internal/dev" || file.path == "internal/dev/sample.go" {
			continue
		}
		for node := range ast.Preorder(file.syntax) {
			selector, ok := node.(*ast.SelectorExpr)
			if !ok {
				continue
			}
			prints := strings.HasPrefix(selector.Sel.Name, "Print") || strings.HasPrefix(selector.Sel.Name, "Fprint")
			if pkg, ok := selector.X.(*ast.Ident); ok && pkg.Name == "fmt" && prints {
				t.Errorf("%s: use console.Fprintf, which escapes control characters", file.positions.Position(node.Pos()))
			}
		}
	}
}
