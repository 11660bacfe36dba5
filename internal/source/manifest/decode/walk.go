package decode

import (
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Roots calls visit for each document that is not empty, in a file that is no Kubernetes object.
func Roots(data []byte, visit func(Value) error) error {
	return eachRoot(data, func(root Value) error {
		if root.IsNull() {
			return nil
		}
		return visit(root)
	})
}

// Pair is a key of a mapping, in lower case, and its value.
type Pair struct {
	Key  string
	Line int
	Value
}

// IsNull reports whether no value is written.
func (v Value) IsNull() bool { return v.node.Tag == "!!null" }

// IsMapping reports whether v has keys, or could have.
func (v Value) IsMapping() bool { return v.node.Kind == yaml.MappingNode }

// Pairs returns those of a mapping in their order, and then those that it merges. It fails for a key that is written twice.
func (v Value) Pairs() (pairs []Pair, err error) {
	if !v.IsMapping() {
		return nil, Fault{Line: v.node.Line, Message: "this is not a mapping", Cure: "write it as KEY: VALUE, with a space after the colon"}.Err()
	}
	var merged []Value
	lines := map[string]int{}
	for written := range slices.Chunk(v.node.Content, 2) {
		pair := Pair{strings.ToLower(valueOf(written[0]).Text()), written[0].Line, valueOf(written[1])}
		if written[0].Tag == "!!merge" {
			merged = append(merged, pair.items()...)
			continue
		}
		if first, isRepeated := lines[pair.Key]; isRepeated {
			return nil, Fault{pair.Line, pair.Key, fmt.Sprintf("the key is on line %d already", first), "keep one of the two"}.Err()
		}
		lines[pair.Key] = pair.Line
		pairs = append(pairs, pair)
	}
	for _, other := range merged {
		more, err := other.Pairs()
		if err != nil {
			return nil, err
		}
		for _, pair := range more {
			if lines[pair.Key] == 0 {
				lines[pair.Key] = pair.Line
				pairs = append(pairs, pair)
			}
		}
	}
	return pairs, nil
}

// items takes any other value for a list of one.
func (v Value) items() (items []Value) {
	if !isSequence(v.node) {
		return []Value{v}
	}
	for _, item := range v.node.Content {
		items = append(items, valueOf(item))
	}
	return items
}

// Texts returns a scalar, or those of a list. It reports false if there is anything else.
func (v Value) Texts() (texts []string, ok bool) {
	for _, item := range v.items() {
		if item.node.Kind != yaml.ScalarNode || item.IsNull() {
			return nil, false
		}
		texts = append(texts, item.Text())
	}
	return texts, true
}
