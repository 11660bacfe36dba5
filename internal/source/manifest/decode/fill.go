package decode

import (
	"cmp"
	"encoding/json"
	"errors"
	"reflect"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kjson "sigs.k8s.io/json"
)

// Fault is a mistake within one object.
type Fault struct {
	Line                 int
	Field, Message, Cure string
}

// Choices holds the values of the string types that have only a few. They are read in any case.
type Choices map[reflect.Type][]string

// Fault returns a fault on the line of field.
func (d Document) Fault(field, message, cure string) Fault {
	return Fault{d.Line(field), field, message, cure}
}

// Fill decodes as much of d as it can, and returns the first faults in the rest. It drops the
// status from d.
func (d Document) Fill(into metav1.Object, choices Choices) []Fault {
	d.prepare()
	return fill(d, into, tidier{choices: choices, isObject: true})
}

func fill[T any](d Document, into T, t tidier) []Fault {
	tidied := Document{Value: Value{t.tidy(d.node, reflect.TypeOf(into), "")}}

	var tree map[string]any // the Kubernetes types know only JSON
	yamlErr := tidied.node.Decode(&tree)
	if typeErr, ok := errors.AsType[*yaml.TypeError](yamlErr); ok {
		yamlErr = errors.New(typeErr.Errors[0])
	}
	delete(tree, "status")
	text, jsonErr := json.Marshal(tree)
	if err := cmp.Or(yamlErr, jsonErr); err != nil {
		t.report(d.Fault("", err.Error(), "correct the YAML there"))
	}
	if jsonErr != nil {
		return t.faults
	}
	if err := kjson.UnmarshalCaseSensitivePreserveInts(text, into); err != nil {
		t.report(d.Fault(tidied.describe(err)))
	}
	return t.faults
}

// prepare drops what only a server writes, and reads as text the values that
// people forget to quote.
func (d Document) prepare() {
	for _, written := range []Value{d.At("status"), d.At("metadata", "managedFields")} {
		*written.node = yaml.Node{Kind: yaml.ScalarNode, Tag: "!!null"}
	}
	for _, texts := range []Value{d.At("metadata", "annotations"), d.At("metadata", "labels")} {
		texts.quote()
	}
}

// quote makes text of each scalar in a list or a mapping.
func (v Value) quote() {
	for _, value := range v.node.Content {
		if value.Kind == yaml.ScalarNode && value.Tag != "!!merge" && value.Tag != "!!null" {
			value.Tag = "!!str"
		}
	}
}

// describe puts an error of the JSON decoder in the terms of the file.
func (d Document) describe(err error) (field, message, cure string) {
	mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err)
	if !ok {
		return "", err.Error(), "correct the value"
	}
	if embedded, rest, ok := strings.Cut(mismatch.Field, "."); ok && !d.Has(embedded) { // the decoder names it, and no file does
		mismatch.Field = rest
	}
	want := "a mapping"
	switch mismatch.Type.Kind() {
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
	_, value := d.locate(mismatch.Field)
	// Only a spec is quoted, because a Secret's values must not reach a log.
	if strings.HasPrefix(mismatch.Field, "spec") && value.node.Kind == yaml.ScalarNode && len(value.node.Value) < 100 {
		held = strconv.Quote(value.node.Value)
	}
	return mismatch.Field, "this field cannot hold " + held, "write " + want
}
