package manifest

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"

	"go.yaml.in/yaml/v3"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"

	"github.com/tsappliance/tsappliance/internal/files"
)

// choices holds the values of the types that have only a few.
var choices = map[reflect.Type][]string{
	reflect.TypeFor[corev1.Protocol]():       {"TCP", "UDP", "SCTP"},
	reflect.TypeFor[corev1.ServiceType]():    {"ClusterIP", "NodePort", "LoadBalancer", "ExternalName"},
	reflect.TypeFor[networkingv1.PathType](): {"Exact", "Prefix", "ImplementationSpecific"},
}

// spelt returns the one of names that text means, or else text without spaces around it.
func spelt(text string, names []string) string {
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

// tidy returns a copy of n with its aliases spelt out, and the keys and words spelt as
// t has them. It reports and leaves out a key that is unknown or repeated.
func tidy(n *yaml.Node, t reflect.Type, path string, invalid complaint) *yaml.Node {
	for t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	out := *cmp.Or(n.Alias, n)
	switch kind := t.Kind(); {
	case reflect.PointerTo(t).Implements(reflect.TypeFor[json.Unmarshaler]()):
	case kind == reflect.String && out.Tag == "!!str":
		out.Value = spelt(out.Value, choices[t])
	case kind == reflect.Slice && out.Kind == yaml.SequenceNode:
		out.Content = slices.Clone(out.Content)
		for i, item := range out.Content {
			out.Content[i] = tidy(item, t.Elem(), fmt.Sprintf("%s[%d]", path, i), invalid)
		}
	case (kind == reflect.Struct || kind == reflect.Map) && out.Kind == yaml.MappingNode:
		out.Content = tidyPairs(out.Content, t, path, invalid)
	}
	return &out
}

func tidyPairs(pairs []*yaml.Node, t reflect.Type, path string, invalid complaint) (out []*yaml.Node) {
	var s shape
	if t.Kind() == reflect.Struct {
		s = shapeOf(t)
	}
	lines := map[string]int{}
	for pair := range slices.Chunk(pairs, 2) {
		key, value := *pair[0], pair[1]
		key.Value = spelt(key.Value, s.names)
		field, inner := strings.TrimPrefix(path+"."+key.Value, "."), s.types[key.Value]
		switch first, repeated := lines[key.Value]; {
		case repeated:
			invalid(key.Line, field, fmt.Sprintf("the key is on line %d already", first), "keep one of the two")
			continue
		case key.Tag == "!!merge" && cmp.Or(value.Alias, value).Kind == yaml.SequenceNode:
			value = tidy(value, reflect.SliceOf(t), path, func(line int, _, message, cure string) { invalid(line, path, message, cure) })
		case key.Tag == "!!merge":
			value = tidy(value, t, path, invalid)
		case t.Kind() == reflect.Map, field == "status", field == "metadata.managedFields":
		case inner == nil:
			invalid(key.Line, field, "there is no such field", files.Suggest(key.Value, s.names))
			continue
		default:
			value = tidy(value, inner, field, invalid)
		}
		lines[key.Value] = key.Line
		out = append(out, &key, value)
	}
	return out
}
