package decode

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Value is a place in a document, as it is written. It may be empty.
type Value struct{ node *yaml.Node }

func valueOf(n *yaml.Node) Value { return Value{cmp.Or(n.Alias, n)} }

func isSequence(n *yaml.Node) bool { return n.Kind == yaml.SequenceNode }

// entry returns a key of a mapping, whatever its case, and its value. Both are empty if there is none.
func (v Value) entry(name string) (key *yaml.Node, value Value) {
	if v.node.Kind == yaml.MappingNode {
		for pair := range slices.Chunk(v.node.Content, 2) {
			if strings.EqualFold(strings.TrimSpace(pair[0].Value), name) {
				return pair[0], valueOf(pair[1])
			}
		}
	}
	empty := new(yaml.Node)
	return empty, Value{empty}
}

// At follows keys through mappings.
func (v Value) At(keys ...string) Value {
	for _, key := range keys {
		_, v = v.entry(key)
	}
	return v
}

// Has reports whether keys lead to a value, even a null.
func (v Value) Has(keys ...string) bool { return v.At(keys...).node.Kind != 0 }

// Text returns a scalar without the spaces around it, and "" for any other value.
func (v Value) Text() string { return strings.TrimSpace(v.node.Value) }

// Mentions reports whether any key or text within v holds one of words, which are in lower case.
func (v Value) Mentions(words ...string) bool {
	text := strings.ToLower(v.node.Value)
	return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(text, word) }) ||
		slices.ContainsFunc(v.node.Content, func(inner *yaml.Node) bool { return Value{inner}.Mentions(words...) })
}

// Line returns the line of a field such as spec.rules[0].host, or of as much of it as is written.
func (v Value) Line(field string) int {
	line, _ := v.locate(field)
	return line
}

func (v Value) locate(field string) (line int, found Value) {
	line = v.node.Line
	for step := range strings.FieldsFuncSeq(field, func(r rune) bool { return r == '.' || r == '[' || r == ']' }) {
		items := v.node.Content
		if i, err := strconv.Atoi(step); err == nil && isSequence(v.node) && i >= 0 && i < len(items) {
			line, v = items[i].Line, Value{items[i]}
			continue
		}
		if isSequence(v.node) && len(items) == 1 { // the JSON decoder's errors give no index
			v = Value{items[0]}
		}
		key, value := v.entry(step)
		if key.Kind == 0 {
			break
		}
		line, v = key.Line, value
	}
	return line, v
}
