package decode

import (
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"

	"go.yaml.in/yaml/v3"

	"github.com/tsappliance/tsappliance/internal/source/files"
)

// Spelt returns the one of names that text means, or else text without spaces around it.
func Spelt(text string, names []string) string {
	text = strings.TrimSpace(text)
	if i := slices.IndexFunc(names, func(name string) bool { return strings.EqualFold(name, text) }); i >= 0 {
		return names[i]
	}
	return text
}

// shape is the fields of a struct, as JSON names them.
type shape struct {
	names []string
	types map[string]reflect.Type
}

var shapes sync.Map // reflect.Type to shape

func shapeOf(t reflect.Type) shape {
	if known, ok := shapes.Load(t); ok {
		return known.(shape)
	}
	s := shape{types: map[string]reflect.Type{}}
	for field := range t.Fields() {
		if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); name != "" {
			s.types[name] = field.Type
		} else if field.Anonymous {
			maps.Copy(s.types, shapeOf(field.Type).types)
		}
	}
	s.names = slices.Sorted(maps.Keys(s.types))
	shapes.Store(t, s)
	return s
}

// tidier does what no YAML or JSON decoder does: it reads keys and choices in any case, and reports
// every unknown or repeated key with its line.
type tidier struct {
	choices Choices
	// isObject passes over the fields that only an API server writes.
	isObject bool
	faults   []Fault
}

func (t *tidier) report(fault Fault) {
	if len(t.faults) < maxFaults {
		t.faults = append(t.faults, fault)
	}
}

// tidy returns a copy of n with its aliases spelt out, and the keys and words spelt as
// typ has them. It leaves out the keys that it reports.
func (t *tidier) tidy(n *yaml.Node, typ reflect.Type, path string) *yaml.Node {
	for typ.Kind() == reflect.Pointer {
		typ = typ.Elem()
	}
	out, kind := *valueOf(n).node, typ.Kind()
	switch {
	case reflect.PointerTo(typ).Implements(reflect.TypeFor[json.Unmarshaler]()):
	case kind == reflect.String && out.Tag == "!!str":
		out.Value = Spelt(out.Value, t.choices[typ])
	case kind == reflect.Slice && out.Kind == yaml.SequenceNode:
		out.Content = slices.Clone(out.Content)
		for i, item := range out.Content {
			out.Content[i] = t.tidy(item, typ.Elem(), fmt.Sprintf("%s[%d]", path, i))
		}
	case (kind == reflect.Struct || kind == reflect.Map) && out.Kind == yaml.MappingNode:
		out.Content = t.tidyPairs(out.Content, typ, path)
	}
	return &out
}

func (t *tidier) tidyPairs(pairs []*yaml.Node, typ reflect.Type, path string) (out []*yaml.Node) {
	var s shape
	if typ.Kind() == reflect.Struct {
		s = shapeOf(typ)
	}
	lines := map[string]int{}
	for pair := range slices.Chunk(pairs, 2) {
		key, value := *pair[0], pair[1]
		key.Value = Spelt(key.Value, s.names)
		field, inner := strings.TrimPrefix(path+"."+key.Value, "."), s.types[key.Value]
		first, repeated := lines[key.Value]
		switch {
		case repeated:
			t.report(Fault{key.Line, field, fmt.Sprintf("the key is on line %d already", first), "keep one of the two"})
			continue
		case key.Tag == "!!merge":
			value = t.tidyMerged(value, typ, path)
		case typ.Kind() == reflect.Map, t.isObject && (field == "status" || field == "metadata.managedFields"):
		case inner == nil:
			t.report(Fault{key.Line, field, "there is no such field", files.Suggest(key.Value, s.names)})
			continue
		default:
			value = t.tidy(value, inner, field)
		}
		lines[key.Value] = key.Line
		out = append(out, &key, value)
	}
	return out
}

// tidyMerged tidies the value of a << key, which is a mapping or a list of them.
func (t *tidier) tidyMerged(n *yaml.Node, typ reflect.Type, path string) *yaml.Node {
	out := t.tidy(n, typ, path)
	if isSequence(out) {
		out.Content = slices.Clone(out.Content)
		for i, item := range out.Content {
			out.Content[i] = t.tidy(item, typ, path)
		}
	}
	return out
}
