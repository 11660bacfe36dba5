package decode

import (
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// Err returns the Fault as a user's mistake.
func (f Fault) Err() error {
	if f.Field == "" {
		return exposure.Mistakef("line %d: %s", f.Line, f.Message).Cure("%s", f.Cure)
	}
	return exposure.Mistakef("line %d: %s: %s", f.Line, f.Field, f.Message).Cure("%s", f.Cure)
}

// List reads a file that is a list of mappings, and no Kubernetes object. It calls visit for each, and stops at the first fault.
// A key with no value is one, since it would read as a key that was left out.
func List[T any](data []byte, visit func(entry T, at Value) error) error {
	found := false
	err := eachRoot(data, func(root Value) error {
		if root.node.Tag == "!!null" {
			return nil
		}
		if !isSequence(root.node) {
			return Fault{Line: root.node.Line, Message: "this is not a list", Cure: `begin each entry with "- "`}.Err()
		}
		found = true
		for _, item := range root.node.Content {
			entry, err := readEntry[T](valueOf(item))
			if err != nil {
				return err
			}
			if err := visit(entry, valueOf(item)); err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil && !found {
		return exposure.Mistakef("the file is empty").Cure("write [] if that is meant")
	}
	return err
}

func readEntry[T any](v Value) (entry T, err error) {
	if v.node.Kind != yaml.MappingNode {
		return entry, Fault{Line: v.node.Line, Message: "this entry is not a mapping", Cure: "write it as KEY: VALUE"}.Err()
	}
	for pair := range slices.Chunk(v.node.Content, 2) {
		valueOf(pair[1]).quote()
	}
	if faults := fill(Document{Value: v}, &entry, tidier{}); len(faults) > 0 {
		return entry, faults[0].Err()
	}
	if key := keyWithoutValue(v); key != nil {
		return entry, Fault{key.Line, key.Value, "it has no value", "give one, or [] for an empty list, or remove the key"}.Err()
	}
	return entry, nil
}

func keyWithoutValue(v Value) *yaml.Node {
	for i, inner := range v.node.Content {
		if v.node.Kind == yaml.MappingNode && i%2 == 1 && valueOf(inner).node.Tag == "!!null" {
			return v.node.Content[i-1]
		}
		if key := keyWithoutValue(valueOf(inner)); key != nil {
			return key
		}
	}
	return nil
}
