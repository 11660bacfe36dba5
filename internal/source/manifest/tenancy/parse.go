package tenancy

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/source/manifest/decode"
)

// Parse reads YAML or JSON. Its error has the line of the first mistake, and the cure.
func Parse(data []byte) (*Settings, error) {
	s := new(Settings)
	err := decode.List(data, func(e entry, at decode.Value) error {
		field, err := e.tidy()
		if err != nil {
			return fmt.Errorf("line %d: %s: %w", at.Line(field), field, err)
		}
		s.entries = append(s.entries, e)
		return nil
	})
	if err != nil {
		return nil, err
	}
	return s, nil
}

// tidy checks the entry's values, and spells them as they are compared. It returns the field of the first mistake.
func (e *entry) tidy() (field string, err error) {
	switch {
	case e.Labels != nil && len(e.Labels) == 0:
		return "labels", exposure.Mistakef("there is no label").Cure("give one, as in {team: shop}, or remove the key")
	case len(e.Namespaces) == 0 && (e.Labels == nil || e.Namespaces != nil):
		return "namespaces", exposure.Mistakef("the entry chooses no namespace").Cure(`give namespaces or labels; ["*"] is every namespace`)
	case e.limits == limits{}:
		return "namespaces", exposure.Mistakef("the entry has no setting").Cure("add one, such as funnel: false, with no dash before it")
	case e.MaxApps != nil && *e.MaxApps < 0:
		return "maxApps", exposure.Mistakef("%d is below zero", *e.MaxApps).Cure("write 0 or more, or remove the key for no limit")
	}
	for _, key := range slices.Sorted(maps.Keys(e.Labels)) {
		e.Labels[key] = strings.TrimSpace(e.Labels[key])
		if validation.IsQualifiedName(key) != nil || validation.IsValidLabelValue(e.Labels[key]) != nil {
			return "labels", exposure.Mistakef("%q is not a label", key+": "+e.Labels[key]).Cure("write one such as {team: shop}")
		}
	}
	for _, list := range []struct {
		field string
		items *[]string
		read  func(string) (string, error)
	}{
		{"namespaces", &e.Namespaces, readNamespace}, {"names", e.Names, readName}, {"hosts", e.Hosts, readHost},
		{"vips", e.VIPs, readRange}, {"tags", e.Tags, readTag}, {"forwardTo", e.ForwardTo, readName},
	} {
		if list.items == nil {
			continue
		}
		for i, text := range *list.items {
			(*list.items)[i], err = list.read(strings.TrimSpace(text))
			if err != nil {
				return fmt.Sprintf("%s[%d]", list.field, i), err
			}
		}
	}
	return "", nil
}

// example turns a pattern into something that it matches.
var example = strings.NewReplacer(ownName, "x", "*", "x")

func readNamespace(text string) (string, error) {
	pattern := strings.ToLower(text)
	if validation.IsDNS1123Label(strings.ReplaceAll(pattern, "*", "x")) != nil {
		return "", exposure.Mistakef("%q is not a namespace", text).Cure("write one such as shop or team-*")
	}
	return pattern, nil
}

func readName(text string) (string, error) {
	pattern := strings.ToLower(text)
	if validation.IsDNS1123Label(example.Replace(pattern)) != nil {
		return "", exposure.Mistakef("%q is not a name", text).Cure("write one with no dots, such as shop, shop-* or %s-*", ownName)
	}
	return pattern, nil
}

func readHost(text string) (string, error) {
	pattern := strings.TrimSuffix(strings.ToLower(text), ".")
	if pattern == "*" {
		return pattern, nil
	}
	host, err := exposure.ParseRuleHost(strings.ReplaceAll(pattern, ownName, "x"))
	if err != nil {
		return "", exposure.Mistakef("%q is not a host", text).Cure("write one such as shop.example.com or *.%s.example.com", ownName)
	}
	if _, isTailnet := exposure.TailnetLabel(host); isTailnet {
		return "", exposure.Mistakef("%q is a name on the tailnet", text).Cure("put its first label under names")
	}
	return pattern, nil
}

func readRange(text string) (string, error) {
	if addr, err := netip.ParseAddr(text); err == nil {
		return netip.PrefixFrom(addr, addr.BitLen()).String(), nil
	}
	prefix, err := netip.ParsePrefix(text)
	if err != nil || prefix != prefix.Masked() {
		return "", exposure.Mistakef("%q is not an address or a range", text).Cure("write one such as 100.64.200.0/28")
	}
	return prefix.String(), nil
}

func readTag(text string) (string, error) {
	if text == "*" {
		return text, nil
	}
	tags, err := exposure.ParseTags(example.Replace(text))
	if err != nil || len(tags) != 1 || strings.ContainsAny(text, ",\n") {
		return "", exposure.Mistakef("%q is not a tag", text).Cure("write one such as tag:shop, tag:shop-* or tag:%s", ownName)
	}
	_, name, _ := strings.Cut(text, ":")
	return "tag:" + name, nil
}
