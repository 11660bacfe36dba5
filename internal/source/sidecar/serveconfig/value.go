package serveconfig

import (
	"bytes"
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/tailscale/hujson"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/files"
)

// These bound the time and memory that a file can cost. docs/sidecar.md states them.
const (
	maxBytes = 1 << 20
	maxDepth = 100
	// maxProblems is where a file stops being worth more of them.
	maxProblems = 100
)

// reader keeps the Problems of one file.
type reader struct {
	file     string
	data     []byte
	problems []exposure.Problem
}

// value is a place in the file. Its node is nil if nothing is there.
type value struct {
	*reader
	node *hujson.Value
	path string
}

// parse takes comments and trailing commas. A file with no value is an empty config.
func (r *reader) parse() (value, error) {
	if len(r.data) > maxBytes {
		return value{}, exposure.Mistakef("the file exceeds the limit of %d MiB", maxBytes>>20).Cure("serve long texts with Path")
	} else if nesting(r.data) > maxDepth {
		return value{}, exposure.Mistakef("values are nested deeper than the limit of %d", maxDepth).Cure("flatten them")
	}
	root, err := hujson.Parse(append(slices.Clip(r.data), '\n')) // a comment needs its line's end
	if err == nil && root.Value.Kind() != '{' && root.Value.Kind() != 'n' {
		return value{}, exposure.Mistakef("the file is not a JSON object").Cure("start it with {")
	} else if err == nil {
		return value{r, &root, ""}, nil
	} else if _, blankErr := hujson.Parse(append(slices.Clip(r.data), "\n0"...)); blankErr == nil {
		return value{reader: r}, nil
	}
	if bytes.Contains(r.data, []byte("apiVersion:")) {
		return value{}, exposure.Mistakef("this is a Kubernetes manifest, not a serve config").Cure("give it to -f")
	}
	return value{}, exposure.Mistakef("%s", strings.TrimPrefix(err.Error(), "hujson: ")).Cure("correct the JSON there")
}

// nesting measures what the parser would recurse through. hujson has no limit of its own, and
// encoding/json, which has one, cannot skip comments.
func nesting(data []byte) (deepest int) {
	for depth, i := 0, 0; i < len(data); i++ {
		skipTo := func(end string) {
			if n := bytes.Index(data[i+2:], []byte(end)); n >= 0 {
				i += 1 + n + len(end)
			} else {
				i = len(data)
			}
		}
		switch c := data[i]; {
		case c == '{' || c == '[':
			depth++
			deepest = max(deepest, depth)
		case c == '}' || c == ']':
			depth--
		case bytes.HasPrefix(data[i:], []byte("//")):
			skipTo("\n")
		case bytes.HasPrefix(data[i:], []byte("/*")):
			skipTo("*/")
		case c == '"':
			for i++; i < len(data) && data[i] != '"'; i++ {
				if data[i] == '\\' {
					i++
				}
			}
		}
	}
	return deepest
}

func (v value) origin() exposure.Origin { return exposure.Origin{File: v.file, Field: v.path} }

func (v value) absent() bool { return v.node == nil || v.node.Value.Kind() == 'n' }

func (v value) line() int {
	return 1 + bytes.Count(v.data[:min(v.node.StartOffset, len(v.data))], []byte("\n"))
}

func (v value) report(reason exposure.Reason, message, cure string) {
	if len(v.problems) < maxProblems {
		v.problems = append(v.problems, exposure.NewProblem(v.origin(), reason, fmt.Sprintf("line %d: %s", v.line(), message), cure))
	}
}

func (v value) invalid(message, cure string) { v.report(exposure.InvalidManifest, message, cure) }

// fail reports the error of one of exposure's parsers, and whether there was one.
func (v value) fail(err error) bool {
	if err != nil {
		p := exposure.ProblemFrom(v.origin(), exposure.InvalidManifest, err)
		v.invalid(p.Message, p.Cure)
	}
	return err != nil
}

// is reports whether there is a value of one of the kinds, and complains of any other.
func (v value) is(kinds, want string) bool {
	if v.absent() {
		return false
	} else if strings.IndexByte(kinds, byte(v.node.Value.Kind())) >= 0 {
		return true
	}
	v.invalid(fmt.Sprintf("this cannot hold %.60s", strings.Join(strings.Fields(string(v.data[v.node.StartOffset:v.node.EndOffset])), " ")), "write "+want)
	return false
}

func (v value) text() string {
	if !v.is(`"`, "text, in quotes") {
		return ""
	}
	return v.node.Value.(hujson.Literal).String()
}

func (v value) isTrue() bool {
	return v.is("tf", "true or false, without quotes") && v.node.Value.Kind() == 't'
}

func (v value) number() int64 {
	if !v.is("0", "a number, without quotes") {
		return 0
	}
	return v.node.Value.(hujson.Literal).Int()
}

func (v value) items() (items []value) {
	if v.is("[", "a list") {
		elements := v.node.Value.(*hujson.Array).Elements
		for i := range elements {
			items = append(items, value{v.reader, &elements[i], fmt.Sprintf("%s[%d]", v.path, i)})
		}
	}
	return items
}

// members yields each key, as plain spells it, with its value. Of two with one key, the
// last counts, as it does for stock Tailscale.
func (v value) members(plain func(string) string) iter.Seq2[string, value] {
	return func(yield func(string, value) bool) {
		if !v.is("{", "an object") {
			return
		}
		all, last := v.node.Value.(*hujson.Object).Members, map[string]int{}
		keys := make([]string, len(all))
		for i := range all {
			keys[i] = plain(strings.TrimSpace(all[i].Name.Value.(hujson.Literal).String()))
			last[keys[i]] = i
		}
		for i, key := range keys {
			member := value{v.reader, &all[i].Value, strings.TrimPrefix(fmt.Sprintf("%s.%.100s", v.path, key), ".")}
			if last[key] != i && len(v.problems) < maxProblems {
				member.invalid(fmt.Sprintf("the key is on line %d too", value{v.reader, &all[last[key]].Value, ""}.line()), "keep one of the two")
			} else if last[key] == i && !yield(key, member) {
				return
			}
		}
	}
}

// fields returns a way to the members of an object that has only the known ones.
func (v value) fields(known ...string) func(string) value {
	found := map[string]value{}
	for key, member := range v.members(func(key string) string {
		if i := slices.IndexFunc(known, func(name string) bool { return strings.EqualFold(name, key) }); i >= 0 {
			return known[i]
		}
		return key
	}) {
		found[key] = member
		if !slices.Contains(known, key) {
			member.invalid("there is no such field", files.Suggest(key, known))
		}
	}
	return func(name string) value { return value{v.reader, found[name].node, found[name].path} }
}
