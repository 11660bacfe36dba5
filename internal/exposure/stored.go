package exposure

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
)

// Stored is what earlier assignments have settled. With it, a restart or another replica decides the same.
type Stored struct {
	Holders
	// Nodes has the identities of apps, by ID.
	Nodes map[string]StoredNode
}

// Holders says who has what. Its JSON form is a stored format.
type Holders struct {
	// Holdings has the longest held first.
	Holdings []Holding `json:"holdings"`
	// HomeNames are the home node's hostname and FQDN, once it has joined.
	HomeNames []string `json:"homeNames,omitempty"`
}

// Equal reports whether both say the same.
func (h Holders) Equal(other Holders) bool {
	return slices.Equal(h.Holdings, other.Holdings) && slices.Equal(h.HomeNames, other.HomeNames)
}

// Rules returns how many each of the larger namespaces was last served. It is never nil.
func (h Holders) Rules() map[string]int {
	rules := map[string]int{}
	for _, holding := range slices.Backward(h.Holdings) {
		if holding.Kind == assetRules {
			rules[holding.owner()], _ = strconv.Atoi(holding.Name) // one that is no number holds none
		}
	}
	return rules
}

// ruleHoldings returns those that are to be stored next. A view that lacks some objects takes no rules from their namespaces.
func (h Holders) ruleHoldings(inventory Inventory) (holdings []Holding) {
	rules := h.Rules()
	if inventory.Rules != nil && !inventory.IsPartial {
		clear(rules)
	}
	maps.Copy(rules, inventory.Rules)
	for _, namespace := range slices.Sorted(maps.Keys(rules)) {
		holdings = append(holdings, Holding{Asset: Asset{Kind: assetRules, Name: strconv.Itoa(rules[namespace])}, Object: "all/" + namespace + "/*"})
	}
	return holdings
}

// The limits keep the Holders within one Secret, beside a node's state.
const maxEncoded, maxDecoded = 128 << 10, 32 << 20

// Encode returns gzipped JSON. While that is too long, it leaves out the newer half of the Holdings of the owner that has most.
func (h Holders) Encode() (data []byte, isWhole bool) {
	for isWhole = true; ; isWhole = false {
		var packed bytes.Buffer
		w := gzip.NewWriter(&packed)
		_ = json.NewEncoder(w).Encode(h) // it always encodes, and a Buffer takes any write
		_ = w.Close()
		if packed.Len() <= maxEncoded {
			return packed.Bytes(), isWhole
		}
		h.Holdings = halveLargest(h.Holdings)
	}
}

func halveLargest(holdings []Holding) []Holding {
	counts := map[string]int{}
	for _, h := range holdings {
		counts[h.owner()]++
	}
	largest := slices.MaxFunc(slices.Sorted(maps.Keys(counts)), func(a, b string) int { return counts[a] - counts[b] })
	room := counts[largest] / 2
	return slices.DeleteFunc(slices.Clone(holdings), func(h Holding) bool {
		if h.owner() != largest {
			return false
		}
		room--
		return room < 0
	})
}

// DecodeHolders reads what Encode wrote. No data stand for no Holders.
func DecodeHolders(data []byte) (h Holders, err error) {
	if len(data) == 0 {
		return h, nil
	}
	r, err := gzip.NewReader(bytes.NewReader(data))
	if err == nil {
		err = json.NewDecoder(io.LimitReader(r, maxDecoded)).Decode(&h)
	}
	if err != nil {
		return Holders{}, err
	}
	return h, nil
}

// StoredNode says whose an identity is. Its JSON form is a stored format.
type StoredNode struct {
	FQDN string `json:"fqdn,omitempty"`
	// Name and Tags are those that it last asked for. Format 2 has neither, and a node that has given up its name has no Name.
	Name string   `json:"name,omitempty"`
	Tags []string `json:"tags,omitempty"`
	// GivenTags are those that it last had on the tailnet. They are nil if that is not known.
	GivenTags []string `json:"givenTags,omitzero"`
	// FormerTags are those that it asks for no longer, and still has.
	FormerTags []string `json:"formerTags,omitempty"`
	// Alias is set if its objects ask for a name that was another node's, and Name is what control made of that.
	Alias string `json:"alias,omitempty"`
	// Objects are those that it last served, the holder first, as far as they fit. With none, its ID is its one object.
	Objects []string `json:"objects,omitempty"`
}

// Joined returns the node with the name and the tags that control has given it.
func (n StoredNode) Joined(fqdn string, tags []string) StoredNode {
	n.FQDN, n.GivenTags = fqdn, append([]string{}, TagSet(tags)...)
	n.FormerTags = tagsWhere(n.FormerTags, func(tag string) bool { return slices.Contains(tags, tag) })
	return n
}

// ObjectsOf returns the objects of the node that has this ID.
func (n StoredNode) ObjectsOf(id string) []string {
	if len(n.Objects) == 0 {
		return []string{id}
	}
	return n.Objects
}

// namespace is that of its last holder.
func (n StoredNode) namespace(id string) string {
	return Origin{Object: n.ObjectsOf(id)[0]}.Namespace()
}

// Label returns the name that control has given it, or "".
func (n StoredNode) Label() string {
	label, _, _ := strings.Cut(n.FQDN, ".")
	return label
}

// IsFor reports whether the Holding is a stored node's name, or its place.
func (h Holding) IsFor(id string, n StoredNode) bool {
	isOwn := slices.Contains(n.ObjectsOf(id), h.Object)
	isName := h.Kind == assetName && (h.Name == n.name() || h.Name == n.Label())
	return h.Asset == Asset{Kind: assetNode, Name: id} || isName && isOwn
}
