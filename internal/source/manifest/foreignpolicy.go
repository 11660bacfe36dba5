package manifest

import (
	"bytes"
	"encoding/json"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	gatewayv1 "sigs.k8s.io/gateway-api/apis/v1"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/files"
	"github.com/tsappliance/tsappliance/internal/source/manifest/decode"
)

// foreignPolicy is any object of another project that attaches to others, in the manner of the Gateway API.
type foreignPolicy struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              policySpec      `json:"spec"`
	Status            json.RawMessage `json:"status,omitempty"`
}

// policySpec keeps no value but the targets, since a policy may hold a credential.
type policySpec struct {
	targets []policyTarget
	// gatewayPods is the Gateway whose pods the field selector chooses, if any.
	gatewayPods string
	// fields are the paths of the other fields that are set, in lower case.
	fields []string
	// isBroken is set if the spec is no mapping, and hasBrokenTargets if there may be further targets.
	isBroken, hasBrokenTargets bool
}

// policyTarget is a reference, or without a Name, a selector. A field that is misspelt is left out, which widens it.
type policyTarget struct {
	Group, Kind, Namespace, Name, SectionName string
	metav1.LabelSelector
	Namespaces struct {
		From     gatewayv1.FromNamespaces
		Selector *metav1.LabelSelector
	}
}

// UnmarshalJSON never fails: a policy that is dropped would leave its targets open.
func (s *policySpec) UnmarshalJSON(text []byte) error {
	var fields map[string]json.RawMessage
	s.isBroken = json.Unmarshal(text, &fields) != nil
	for name, value := range fields {
		name = plainKey(name)
		switch files.Nearest(name, []string{"targetRef", "targetRefs", "targetSelectors", "selector"}, 2) {
		case "":
			s.noteFields(name, value)
		case "selector":
			s.readPodSelector(value)
		default:
			s.readTargets(value)
		}
	}
	return nil
}

// readTargets takes one target or a list of them.
func (s *policySpec) readTargets(text json.RawMessage) {
	if bytes.HasPrefix(text, []byte("{")) {
		text = slices.Concat([]byte("["), text, []byte("]"))
	}
	var targets []policyTarget
	if json.Unmarshal(text, &targets) != nil {
		s.hasBrokenTargets = true
	}
	s.targets = append(s.targets, targets...)
}

func (s *policySpec) readPodSelector(text json.RawMessage) {
	var selector metav1.LabelSelector
	s.hasBrokenTargets = s.hasBrokenTargets || json.Unmarshal(text, &selector) != nil
	for _, label := range []string{"istio.io/gateway-name", gatewayv1.GroupName + "/gateway-name"} {
		if name := selector.MatchLabels[label]; name != "" {
			s.gatewayPods = name
		}
	}
}

// noteFields goes only as deep as the table's words need. A field that switches something off is not set.
func (s *policySpec) noteFields(path string, value json.RawMessage) {
	const deepest = 3
	if slices.Contains([]string{"null", "false", `""`, "[]"}, string(value)) || strings.HasSuffix(path, ".disable") {
		return
	}
	var inner map[string]json.RawMessage
	if strings.Count(path, ".")+1 >= deepest || json.Unmarshal(value, &inner) != nil || len(inner) == 0 {
		s.fields = append(s.fields, path)
		return
	}
	for name, value := range inner {
		s.noteFields(path+"."+plainKey(name), value)
	}
}

// policyOf returns nil for a document that attaches to nothing. The kind is "" for one that is not in the table.
func policyOf(file string, doc decode.Document, kind kube.Kind) *Object {
	attaches := func(field string) bool { return doc.Has("spec", field) }
	if kind == "" && !slices.ContainsFunc([]string{"targetRef", "targetRefs", "targetSelectors"}, attaches) {
		return nil
	} else if kind == "" {
		kind = kube.Kind(printable(strings.ToLower(doc.Kind) + "." + apiGroup(doc.APIVersion)))
	}
	written := writtenRef(doc, kind)
	o := &Object{File: file, Ref: kube.Ref{Kind: kind, Namespace: printable(written.Namespace), Name: printable(written.Name)}, Value: new(foreignPolicy)}
	for _, f := range doc.Fill(o.Value, nil) {
		o.Invalid = append(o.Invalid, exposure.NewProblem(o.origin(f.Field), exposure.InvalidManifest, f.Message, f.Cure))
	}
	return o
}

// restricts reports whether a foreign policy may turn a caller away.
func restricts(o *Object) bool {
	kind, spec := foreignKinds[o.Kind], o.Value.(*foreignPolicy).Spec
	return kind != nil && (len(o.Invalid) > 0 || spec.isBroken || kind.restricts(spec.fields))
}

// isFor reports whether a target may be of a kind. It forgives a typo, since a policy that misses protects nothing.
func (target policyTarget) isFor(kind kube.Kind) bool {
	if isAnotherProjects(target.Group) && !strings.HasPrefix(target.Group, "gateway.networking.") {
		return false
	}
	return target.Kind == "" || files.Nearest(strings.TrimSpace(target.Kind), []string{kind.Info().Name}, 1) != ""
}
