package rules

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"go/ast"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

var release = flag.String("release", "", "add the surface of the checkout in this directory to testdata/released.txt")

const releasedFile = "testdata/released.txt"

// surface is all that users can write against, one line for each thing.
type surface map[string]bool

func (s surface) add(words ...string) { s[strings.Join(words, " ")] = true }

func TestReleasedSurfaceIsKept(t *testing.T) {
	text, err := os.ReadFile(releasedFile)
	must(t, err)
	released := surface{}
	for line := range strings.Lines(string(text)) {
		released.add(strings.TrimSpace(line))
	}
	if *release != "" {
		maps.Copy(released, surfaceOf(t, *release))
		must(t, os.WriteFile(releasedFile, []byte(strings.Join(slices.Sorted(maps.Keys(released)), "\n")+"\n"), 0o644))
	}
	if len(released) == 0 {
		t.Fatal(releasedFile, "is empty")
	}
	present := surfaceOf(t, root)
	for _, line := range slices.Sorted(maps.Keys(released)) {
		if !present[line] {
			t.Errorf("released, and now gone or changed: %s", line)
		}
	}
}

func surfaceOf(t *testing.T, dir string) surface {
	s := surface{}
	s.addStatus(t, dir)
	s.addCommands(t, dir)
	for _, file := range productFiles(t, dir) {
		s.addLiterals(file.syntax)
	}
	s.addYAML(t, "chart", filepath.Join(dir, "deploy/chart/values.yaml"))
	crds, err := filepath.Glob(filepath.Join(dir, "deploy/chart/crds/*.yaml"))
	must(t, err)
	for _, path := range crds {
		s.addYAML(t, "crd", path)
	}
	return s
}

func output(t *testing.T, dir, program string, args ...string) string {
	t.Helper()
	cmd := exec.Command(program, args...)
	var stderr bytes.Buffer
	cmd.Dir, cmd.Stderr, cmd.Env = dir, &stderr, append(os.Environ(), "CGO_ENABLED=0")
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, &stderr)
	}
	return string(out)
}

// addStatus reads the type of `tsappliance status -o json` from the compiler's export data.
func (s surface) addStatus(t *testing.T, dir string) {
	export := strings.TrimSpace(output(t, dir, "go", "list", "-export", "-f", "{{.Export}}", "./internal/exposure"))
	packages := importer.ForCompiler(token.NewFileSet(), "gc", func(string) (io.ReadCloser, error) { return os.Open(export) })
	model, err := packages.Import(module + "internal/exposure")
	must(t, err)
	s.addJSON("status", model.Scope().Lookup("Status").Type())
}

func (s surface) addJSON(path string, t types.Type) {
	switch under := t.Underlying().(type) {
	case *types.Slice:
		s.addJSON(path+"[]", under.Elem())
	case *types.Struct:
		for i := range under.NumFields() {
			tag := reflect.StructTag(under.Tag(i)).Get("json")
			name, _, _ := strings.Cut(tag, ",")
			if under.Field(i).Embedded() && tag == "" {
				s.addJSON(path, under.Field(i).Type())
			} else if name != "" {
				s.add("json", path+"."+tag)
				s.addJSON(path+"."+name, under.Field(i).Type())
			}
		}
	}
}

var flagInHelp = regexp.MustCompile(`(?m)^ +(?:(-\w), )?(--[a-z0-9-]+)`)

func (s surface) addCommands(t *testing.T, dir string) {
	binary := filepath.Join(t.TempDir(), "tsappliance")
	output(t, dir, "go", "build", "-o", binary, "./cmd/tsappliance")
	for _, command := range []string{"run", "dev", "check", "status", "debug", "forget", "cleanup", "migrate", "version"} {
		for _, found := range flagInHelp.FindAllStringSubmatch(output(t, dir, binary, command, "--help"), -1) {
			s.add("flag", command, found[2])
			if found[1] != "" {
				s.add("flag", command, found[1])
			}
		}
	}
	var report map[string]json.RawMessage
	must(t, json.Unmarshal([]byte(output(t, dir, binary, "check", "-f", "deploy/examples/service.yaml", "-o", "json", "--engine", "kernel")), &report))
	for field := range report {
		s.add("json", "check."+field)
	}
}

var literals = map[string]*regexp.Regexp{
	"metric":     regexp.MustCompile(`^tsappliance_[a-z_]+$`),
	"variable":   regexp.MustCompile(`^(TS|TSAPPLIANCE|POD)_[A-Z0-9_]+$`),
	"annotation": regexp.MustCompile(`^(tailscale\.com|tsappliance\.io|[a-z.]*kubernetes\.io)/[A-Za-z.-]+$`),
	"route":      regexp.MustCompile(`^(GET /\w+|/debug/pprof/\w*)$`),
}

func (s surface) addLiterals(file *ast.File) {
	for node := range ast.Preorder(file) {
		for kind, pattern := range literals {
			if text := textOf(node); pattern.MatchString(text) {
				s.add(kind, text)
			}
		}
		if call, ok := node.(*ast.CallExpr); ok {
			s.addLabels(call)
		}
	}
}

// addLabels takes the labels from a call that describes a metric.
func (s surface) addLabels(call *ast.CallExpr) {
	function, _ := call.Fun.(*ast.SelectorExpr)
	if function == nil || !strings.HasSuffix(function.Sel.Name, "Vec") && function.Sel.Name != "NewDesc" {
		return
	}
	words := []string{"labels"}
	for node := range ast.Preorder(call) {
		if text := textOf(node); text != "" && !strings.Contains(text, " ") {
			words = append(words, text)
		}
	}
	if len(words) > 2 {
		s.add(words...)
	}
}

func textOf(node ast.Node) string {
	literal, ok := node.(*ast.BasicLit)
	if !ok {
		return ""
	}
	text, _ := strconv.Unquote(literal.Value) // a number is no text
	return text
}

func (s surface) addYAML(t *testing.T, kind, path string) {
	text, err := os.ReadFile(path)
	must(t, err)
	var document yaml.Node
	must(t, yaml.Unmarshal(text, &document))
	s.addKeys(kind+" ", document.Content[0])
}

func (s surface) addKeys(path string, node *yaml.Node) {
	for i, child := range node.Content {
		switch {
		case node.Kind == yaml.SequenceNode:
			s.addKeys(fmt.Sprintf("%s[%d]", path, i), child)
		case i%2 == 1 && node.Content[i-1].Value != "description":
			key := path + "." + node.Content[i-1].Value
			s.add(key)
			s.addKeys(key, child)
		}
	}
}
