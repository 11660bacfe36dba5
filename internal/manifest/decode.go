package manifest

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	kjson "sigs.k8s.io/json"

	"github.com/tsappliance/tsappliance/internal/exposure"
)

// complaint reports a fault in an object.
type complaint func(line int, field, message, cure string)

type kindInfo struct {
	// versions are read. Any other is refused by name, unless it is another project's.
	versions []string
	create   func() metav1.Object
}

var kinds = map[Kind]kindInfo{
	KindIngress:       {[]string{"networking.k8s.io/v1"}, func() metav1.Object { return new(networkingv1.Ingress) }},
	KindEndpointSlice: {[]string{"discovery.k8s.io/v1"}, func() metav1.Object { return new(discoveryv1.EndpointSlice) }},
	KindService:       {[]string{"v1"}, func() metav1.Object { return new(corev1.Service) }},
	KindSecret:        {[]string{"v1"}, func() metav1.Object { return new(corev1.Secret) }},
	KindConnector:     {[]string{"tsappliance.io/v1alpha1", "tailscale.com/v1alpha1"}, func() metav1.Object { return new(Connector) }},
}

// New returns an empty value of a kind.
func New(kind Kind) metav1.Object {
	if kind == KindOperatorConnector {
		kind = KindConnector
	}
	return kinds[kind].create()
}

// decoder reads the documents of one file.
type decoder struct {
	file    string
	objects []*Object
}

// Decode reads YAML or JSON. It fails if the file cannot be told apart into
// objects. A fault within one object is in that object's Invalid.
func Decode(file string, data []byte) ([]*Object, error) {
	d := &decoder{file: file}
	if err := checkValues(data); err != nil {
		return nil, err
	}
	var total size
	documents := yaml.NewDecoder(bytes.NewReader(plainEscapes(data)))
	for {
		var doc yaml.Node
		err := documents.Decode(&doc)
		if errors.Is(err, io.EOF) {
			return d.objects, nil
		} else if err != nil && strings.Contains(err.Error(), "exceeded max depth") {
			return nil, fmt.Errorf("values are nested deeper than the limit of %d; flatten them", maxDepth)
		} else if err != nil {
			return nil, fmt.Errorf("%s; correct the YAML there", strings.TrimPrefix(err.Error(), "yaml: "))
		}
		if err := total.add(&doc, 0); err != nil {
			return nil, err
		}
		if err := d.document(doc.Content[0], metav1.TypeMeta{}); err != nil {
			return nil, err
		}
	}
}

var jsonEscape = regexp.MustCompile(`(?i)\\(ud[89ab]..\\u....|.)`)

// plainEscapes rewrites the two escapes of JSON that the YAML parser lacks: that
// of a slash, and a surrogate pair.
func plainEscapes(data []byte) []byte {
	if !json.Valid(data) {
		return data
	}
	return jsonEscape.ReplaceAllFunc(data, func(escape []byte) []byte {
		var text string
		if len(escape) == 2 && escape[1] != '/' || json.Unmarshal(slices.Concat([]byte(`"`), escape, []byte(`"`)), &text) != nil {
			return escape
		}
		return []byte(text)
	})
}

func isKey(n *yaml.Node, key string) bool { return strings.EqualFold(strings.TrimSpace(n.Value), key) }

// child returns the value of a key of a mapping, or an empty node.
func child(n *yaml.Node, key string) *yaml.Node {
	for i := 0; n.Kind == yaml.MappingNode && i+1 < len(n.Content); i += 2 {
		if value := n.Content[i+1]; isKey(n.Content[i], key) {
			return cmp.Or(value.Alias, value)
		}
	}
	return new(yaml.Node)
}

// document reads one object or List. The items of a typed List have no type of
// their own, and get inherited.
func (d *decoder) document(n *yaml.Node, inherited metav1.TypeMeta) error {
	if n = cmp.Or(n.Alias, n); n.Tag == "!!null" {
		return nil
	} else if len(d.objects) > maxObjects {
		return errTooManyObjects
	}
	meta := metav1.TypeMeta{
		Kind:       cmp.Or(strings.TrimSpace(child(n, "kind").Value), inherited.Kind),
		APIVersion: cmp.Or(strings.ToLower(strings.TrimSpace(child(n, "apiVersion").Value)), inherited.APIVersion),
	}
	itemKind, isList := strings.CutSuffix(strings.ToLower(meta.Kind), "list")
	switch items := child(n, "items"); {
	case meta.Kind == "" && child(n, "metadata").Kind+child(n, "apiVersion").Kind == 0 && n.Kind == yaml.MappingNode:
		return nil // a values.yaml, say
	case meta.Kind == "":
		return fmt.Errorf("line %d: this is not a Kubernetes object; give it an apiVersion and a kind", n.Line)
	case isBrokenList(n, meta):
		return fmt.Errorf("line %d: this looks like a List, and is not one; write kind: List, with the objects in a list under items", n.Line)
	case isList && items.Kind == yaml.SequenceNode:
		for _, item := range items.Content {
			if err := d.document(item, metav1.TypeMeta{Kind: itemKind, APIVersion: meta.APIVersion}); err != nil {
				return err
			}
		}
		return nil
	}
	d.object(n, meta)
	return nil
}

func (d *decoder) object(n *yaml.Node, meta metav1.TypeMeta) {
	kindName := meantKind(n, meta)
	if kindName == "" {
		d.otherKind(n, meta)
		return
	}
	kind := Kind(strings.ToLower(kindName))
	info := kinds[kind]
	o := &Object{
		File: d.file, Role: Candidate, Value: info.create(), Ref: writtenRef(n, kind),
		misspelt: !strings.EqualFold(meta.Kind, kindName), mentionsUs: mentionsUs(n),
	}
	d.objects = append(d.objects, o)
	invalidAt := func(line int, field, message, cure string) {
		if len(o.Invalid) < maxComplaints {
			o.Invalid = append(o.Invalid, exposure.NewProblem(o.origin(field), exposure.InvalidManifest, fmt.Sprintf("line %d: %s", line, message), cure))
		}
	}
	invalid := func(field, message, cure string) { invalidAt(lineOf(n, field), field, message, cure) }
	prepare(n)
	fill(tidy(n, reflect.TypeOf(o.Value), "", invalidAt), o.Value, invalid)
	if !slices.Contains(info.versions, meta.APIVersion) {
		o.Invalid = nil // they follow from this
		invalid("apiVersion", fmt.Sprintf("the version %q is not read", meta.APIVersion), "write it as "+info.versions[0])
	}
	if o.misspelt {
		invalid("kind", fmt.Sprintf("there is no kind %.60q", meta.Kind), "write "+kindName)
	}
	checkName := func(field string, name *string) {
		if validation.IsDNS1123Subdomain(*name) != nil {
			*name = strconv.Quote(*name) // it is printed from here on
			invalid(field, *name+" is not a valid name", "use lower-case letters, digits, hyphens and dots")
		}
	}
	checkName("metadata.name", &o.Name)
	checkName("metadata.namespace", &o.Namespace)
}

func writtenRef(n *yaml.Node, kind Kind) Ref {
	text := func(key string) string { return strings.TrimSpace(child(child(n, "metadata"), key).Value) }
	return Ref{kind, cmp.Or(text("namespace"), metav1.NamespaceDefault), text("name")}
}

// prepare drops what only a server writes, and reads as text the values that
// people forget to quote.
func prepare(n *yaml.Node) {
	metadata := child(n, "metadata")
	for _, written := range []*yaml.Node{child(n, "status"), child(metadata, "managedFields")} {
		*written = yaml.Node{Kind: yaml.ScalarNode, Tag: "!!null"}
	}
	for _, texts := range []*yaml.Node{child(metadata, "annotations"), child(metadata, "labels")} {
		for _, value := range texts.Content {
			if value.Kind == yaml.ScalarNode && value.Tag != "!!merge" && value.Tag != "!!null" {
				value.Tag = "!!str"
			}
		}
	}
}

// fill decodes as much of n as it can.
func fill(n *yaml.Node, into metav1.Object, invalid func(field, message, cure string)) {
	var tree map[string]any // the Kubernetes types know only JSON
	err := n.Decode(&tree)
	if typeErr, ok := errors.AsType[*yaml.TypeError](err); ok {
		err = errors.New(typeErr.Errors[0])
	}
	delete(tree, "status")
	text, jsonErr := json.Marshal(tree)
	if err := cmp.Or(err, jsonErr); err != nil {
		invalid("", err.Error(), "correct the YAML there")
	}
	if err := kjson.UnmarshalCaseSensitivePreserveInts(text, into); err != nil && jsonErr == nil {
		invalid(describeTypeError(n, err))
	}
}

func describeTypeError(n *yaml.Node, err error) (field, message, cure string) {
	mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err)
	if !ok {
		return "", err.Error(), "correct the value"
	}
	want := "a mapping"
	switch kind := mismatch.Type.Kind(); kind {
	case reflect.String:
		want = "text, in quotes"
	case reflect.Bool:
		want = "true or false"
	case reflect.Int32, reflect.Int64:
		want = "a whole number, without quotes"
	case reflect.Slice:
		want = "a list"
	}
	held := "a YAML " + mismatch.Value
	// A Secret's values must not reach a log.
	if _, value := locate(n, mismatch.Field); value.Kind == yaml.ScalarNode && strings.HasPrefix(mismatch.Field, "spec") && len(value.Value) < 100 {
		held = strconv.Quote(value.Value)
	}
	return mismatch.Field, "this field cannot hold " + held, "write " + want
}

func lineOf(n *yaml.Node, path string) int {
	line, _ := locate(n, path)
	return line
}

// locate follows a path such as spec.rules[0].host as far as it leads.
func locate(n *yaml.Node, path string) (line int, value *yaml.Node) {
	line = n.Line
	for step := range strings.FieldsFuncSeq(path, func(r rune) bool { return r == '.' || r == '[' || r == ']' }) {
		if i, err := strconv.Atoi(step); err == nil && n.Kind == yaml.SequenceNode && i >= 0 && i < len(n.Content) {
			n = n.Content[i]
			line = n.Line
			continue
		}
		if n.Kind == yaml.SequenceNode && len(n.Content) == 1 {
			n = n.Content[0]
		}
		i := slices.IndexFunc(n.Content, func(key *yaml.Node) bool { return isKey(key, step) })
		if i < 0 {
			break
		}
		line, n = n.Content[i].Line, child(n, step)
	}
	return line, n
}
