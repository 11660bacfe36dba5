package manifest

import (
	"slices"
	"strings"

	"github.com/tsappliance/tsappliance/internal/kube"
	"github.com/tsappliance/tsappliance/internal/source/files"
	"github.com/tsappliance/tsappliance/internal/source/manifest/decode"
)

// foreignKind is another project's policy that can restrict who is served by a Gateway or a route. None is enforced.
type foreignKind struct {
	// A kind that is made for access control restricts unless its spec has only harmless fields.
	harmless []string
	// Any other kind restricts only by a field with one of these words in its path.
	words []string
	// onServices is set if the gateway enforces a policy that targets a Service, and not a mesh behind the gateway.
	onServices bool
	// selectsPods is set if a policy without a target is for pods, which enforce it themselves.
	selectsPods bool
}

// foreignKinds has a row for each kind that package kube marks as a foreign policy.
var foreignKinds = map[kube.Kind]*foreignKind{
	"securitypolicy":        {harmless: []string{"cors", "mergetype"}},
	"clienttrafficpolicy":   {words: []string{"tls.clientvalidation"}},
	"envoyextensionpolicy":  {harmless: []string{"mergetype"}},
	"authorizationpolicy":   {selectsPods: true},
	"requestauthentication": {selectsPods: true},
	"wasmplugin":            {selectsPods: true},
	"authpolicy":            {},
	"oidcpolicy":            {},
	"trafficpolicy":         {words: []string{"extauth", "basicauth", "apikey", "oauth", "jwt", "rbac", "acl", "extproc", "csrf"}},
	"agentgatewaypolicy": {onServices: true,
		words: []string{"authentication", "authorization", "extauth", "extproc", "csrf"}},
	"gcpbackendpolicy": {onServices: true,
		words: []string{"iap.enabled", "securitypolicy"}},
	"gcpauthzpolicy":      {},
	"iamauthpolicy":       {},
	"accesscontrolpolicy": {},
	"gatewaypolicy":       {},
}

// meantForeignKind returns the kind of policy that a document is, or is meant to be, or else "".
func meantForeignKind(doc decode.Document) kube.Kind {
	group := apiGroup(doc.APIVersion)
	for _, info := range kube.Kinds() {
		inGroup := !strings.Contains(group, ".") || files.Nearest(group, []string{apiGroup(info.Versions[0])}, 3) != ""
		if info.IsForeignPolicy && inGroup && files.Nearest(doc.Kind, []string{info.Name, info.Plural}, 2) != "" {
			return info.Kind
		}
	}
	return ""
}

// restricts reports whether a policy with these fields may turn a caller away.
func (k *foreignKind) restricts(fields []string) bool {
	if k.words != nil {
		return slices.ContainsFunc(fields, func(path string) bool {
			return slices.ContainsFunc(k.words, func(word string) bool { return strings.Contains(path, word) })
		})
	}
	return k.harmless == nil || slices.ContainsFunc(fields, func(path string) bool {
		first, _, _ := strings.Cut(path, ".")
		return !slices.Contains(k.harmless, first)
	})
}
