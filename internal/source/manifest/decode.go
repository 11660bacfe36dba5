package manifest

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/manifest/decode"
)

// Decode reads YAML or JSON. It fails if the file cannot be told apart into
// objects. A fault within one object is in that object's Invalid.
func Decode(file string, data []byte) ([]*Object, error) {
	var objects []*Object
	err := decode.Each(data, func(doc decode.Document) error {
		if o := objectOf(file, doc); o != nil {
			objects = append(objects, o)
		}
		if len(objects) > maxObjects {
			return errTooManyObjects
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return objects, nil
}

// objectOf returns nil for a document that is no concern of ours.
func objectOf(file string, doc decode.Document) *Object {
	if kind := meantForeignKind(doc); kind != "" {
		return policyOf(file, doc, kind)
	}
	kindName := meantKind(doc)
	if kindName == "" {
		return otherKind(file, doc)
	}
	kind := kube.Kind(strings.ToLower(kindName))
	info := kind.Info()
	o := &Object{
		File: file, Role: Candidate, Value: readers[kind].create(), Ref: writtenRef(doc, kind),
		misspelt: !strings.EqualFold(doc.Kind, kindName), mentionsUs: mentionsUs(doc.Value),
	}
	faults := doc.Fill(o.Value, choices)
	if !slices.Contains(info.Versions, doc.APIVersion) {
		message := fmt.Sprintf("the version %q is not read", doc.APIVersion)
		faults = []decode.Fault{doc.Fault("apiVersion", message, "write it as "+info.Versions[0])} // any others follow from it
	}
	if o.misspelt {
		faults = append(faults, doc.Fault("kind", fmt.Sprintf("there is no kind %.60q", doc.Kind), "write "+kindName))
	}
	checkName := func(field string, name *string) {
		if validation.IsDNS1123Subdomain(*name) != nil {
			*name = strconv.Quote(*name) // it is printed from here on
			faults = append(faults, doc.Fault(field, *name+" is not a valid name", "use lower-case letters, digits, hyphens and dots"))
		}
	}
	checkName("metadata.name", &o.Name)
	checkName("metadata.namespace", &o.Namespace)
	if info.ClusterScoped {
		o.Namespace = ""
	}
	for _, f := range faults {
		message := fmt.Sprintf("line %d: %s", f.Line, f.Message)
		o.Invalid = append(o.Invalid, exposure.NewProblem(o.origin(f.Field), exposure.InvalidManifest, message, f.Cure))
	}
	return o
}

func writtenRef(doc decode.Document, kind kube.Kind) kube.Ref {
	metadata := doc.At("metadata")
	return kube.Ref{Kind: kind, Namespace: cmp.Or(metadata.At("namespace").Text(), metav1.NamespaceDefault), Name: metadata.At("name").Text()}
}
