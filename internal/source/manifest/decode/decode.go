// Package decode reads Kubernetes objects from YAML or JSON as people write it, within limits, and
// names the line of each fault. It knows no kind: the caller chooses the Go value that a document
// fills. It is pure.
package decode

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"sort"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/tailscale/hujson"
	"go.yaml.in/yaml/v3"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/files"
)

// Document is one object of a file, or one item of a List.
type Document struct {
	Value
	// Kind is as it is written, and never empty. APIVersion is in lower case.
	Kind, APIVersion string
}

// Each calls visit for every object in data, and stops at its first error. It fails if data
// cannot be told apart into objects.
func Each(data []byte, visit func(Document) error) error {
	return eachRoot(data, func(root Value) error { return unpack(root, Document{}, visit) })
}

func eachRoot(data []byte, visit func(Value) error) error {
	if err := checkValues(data); err != nil {
		return err
	}
	var total size
	parser := yaml.NewDecoder(bytes.NewReader(requoteJSON(data)))
	for {
		var root yaml.Node
		err := parser.Decode(&root)
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil && strings.Contains(err.Error(), "exceeded max depth"):
			return exposure.Mistakef("values are nested deeper than the limit of %d", maxDepth).Cure("flatten them")
		case err != nil && strings.HasSuffix(err.Error(), misplaced):
			return exposure.Mistakef("line %d: %s", firstMisplacedLine(data), misplaced).Cure("correct the YAML there; its indent may be wrong")
		case err != nil:
			return exposure.Mistakef("%s", strings.TrimPrefix(err.Error(), "yaml: ")).Cure("correct the YAML there")
		}
		if err := total.add(&root, 0); err != nil {
			return err
		}
		if err := visit(valueOf(root.Content[0])); err != nil {
			return err
		}
	}
}

// misplaced is the parser's word on a wrong indent, for which it names the line where the mapping began.
const misplaced = "did not find expected key"

// firstMisplacedLine returns how many lines it takes to get that error.
func firstMisplacedLine(data []byte) int {
	lines := slices.Collect(bytes.Lines(data))
	return sort.Search(len(lines), func(count int) bool {
		parser := yaml.NewDecoder(bytes.NewReader(bytes.Join(lines[:count], nil)))
		var err error
		for err == nil {
			err = parser.Decode(new(yaml.Node))
		}
		return strings.HasSuffix(err.Error(), misplaced)
	})
}

// requoteJSON writes the strings of a JSON text with Go's escapes, which YAML has too, and leaves every
// line in its place. The YAML parser reads all else of JSON, but neither \/ nor a surrogate pair.
func requoteJSON(data []byte) []byte {
	if !bytes.Contains(data, []byte(`\`)) || !json.Valid(data) || !utf8.Valid(data) {
		return data
	}
	root, _ := hujson.Parse(data) // it is valid
	for value := range root.All() {
		if literal, ok := value.Value.(hujson.Literal); ok && literal.Kind() == '"' {
			value.Value = hujson.Literal(strconv.Quote(literal.String()))
		}
	}
	return root.Pack()
}

// unpack visits one object, or the items of a List. Those of a typed List have no type of
// their own, and take that of inherited.
func unpack(v Value, inherited Document, visit func(Document) error) error {
	doc := Document{
		Value:      v,
		Kind:       cmp.Or(v.At("kind").Text(), inherited.Kind),
		APIVersion: cmp.Or(strings.ToLower(v.At("apiVersion").Text()), inherited.APIVersion),
	}
	itemKind, isList := strings.CutSuffix(strings.ToLower(doc.Kind), "list")
	items := v.At("items").node
	switch {
	case v.node.Tag == "!!null":
		return nil
	case doc.Kind == "" && v.node.Kind == yaml.MappingNode && !v.Has("metadata") && !v.Has("apiVersion"):
		return nil // a values.yaml, say
	case doc.Kind == "":
		return exposure.Mistakef("line %d: this is not a Kubernetes object", v.node.Line).
			Cure("give it an apiVersion and a kind")
	case doc.isBrokenList():
		return exposure.Mistakef("line %d: this looks like a List, and is not one", v.node.Line).
			Cure("write kind: List, with the objects in a list under items")
	case !isList || !isSequence(items):
		return visit(doc)
	}
	for _, item := range items.Content {
		if err := unpack(valueOf(item), Document{Kind: itemKind, APIVersion: doc.APIVersion}, visit); err != nil {
			return err
		}
	}
	return nil
}

// isBrokenList reports whether a typo hides the objects of a List.
func (d Document) isBrokenList() bool {
	items := d.At("items").node
	if !strings.EqualFold(d.Kind, "List") {
		return files.Nearest(d.Kind, []string{"List"}, 2) != "" && isSequence(items)
	}
	return items.Kind == yaml.MappingNode || !d.Has("items") && slices.ContainsFunc(d.node.Content, isSequence)
}
