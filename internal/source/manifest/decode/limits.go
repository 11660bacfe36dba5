package decode

import (
	"bytes"
	"regexp"

	"go.yaml.in/yaml/v3"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// These bound the time and memory that a file can cost. docs/manifests.md states them.
const (
	maxDepth = 100
	// maxValues bounds one document, and four times as many bound a file with its aliases spelt out.
	maxValues = 400_000
	// maxKeys bounds one mapping, whose keys the parser compares pair by pair.
	maxKeys     = 2_000
	maxExpanded = 32 << 20
	maxFaults   = 20 // of one object
)

var separator = regexp.MustCompile(`^---[ \t\r\n]`)

// valueMarks are what can start a value. A dash needs a space or one of YAML's line ends after it.
var valueMarks = []string{",", "[", "{", ":", "?", "- ", "-\t", "-\r", "-\n", "-\u0085", "-\u2028", "-\u2029"}

// checkValues bounds the values of each document by counting their marks. The parser has no such
// limit and shows no tokens: it builds a whole document, at some 300 bytes a value, before anything
// else can look. A limit on a document's bytes would either allow gigabytes or refuse long texts.
func checkValues(data []byte) error {
	line, values := 0, 0
	for text := range bytes.Lines(data) {
		line++
		if separator.Match(text) {
			values = 0
		}
		for _, mark := range valueMarks {
			values += bytes.Count(text, []byte(mark))
		}
		if values > maxValues {
			return exposure.Mistakef("line %d: the document has more values than the limit of %d", line, maxValues).
				Cure("split it into several")
		}
	}
	return nil
}

// size adds up the documents of a file, with their aliases spelt out. The parser's own guard against
// aliases acts only when it fills a Go value, and only on one object at a time.
type size struct{ values, bytes int }

func (s *size) add(n *yaml.Node, depth int) error {
	s.values, s.bytes = s.values+1, s.bytes+len(n.Value)
	switch {
	case depth > maxDepth:
		return exposure.Mistakef("line %d: values are nested deeper than the limit of %d", n.Line, maxDepth).
			Cure("flatten them, and let no anchor hold its own alias")
	case s.values > 4*maxValues || s.bytes > maxExpanded:
		return exposure.Mistakef("line %d: with its aliases spelt out, the file passes the limit of %d values or %d MiB", n.Line, 4*maxValues, maxExpanded>>20).
			Cure("split it, or use fewer aliases")
	case n.Kind == yaml.MappingNode && len(n.Content) > 2*maxKeys:
		return exposure.Mistakef("line %d: the mapping has more keys than the limit of %d", n.Line, maxKeys).Cure("split it")
	case n.Alias != nil:
		return s.add(n.Alias, depth+1)
	}
	for _, inner := range n.Content {
		if err := s.add(inner, depth+1); err != nil {
			return err
		}
	}
	return nil
}
