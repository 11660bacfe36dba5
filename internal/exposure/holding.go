package exposure

import (
	"cmp"
	"math"
	"slices"
	"strings"
)

// AssetKind says what an Asset is. Its values are part of the stored format.
type AssetKind string

const (
	// assetName is a name on the tailnet, of a node or of a Service.
	assetName AssetKind = "name"
	// assetAddress is a VIP or a route.
	assetAddress AssetKind = "address"
	// Only one object can have each of the next two, even within a namespace.
	assetService        AssetKind = "service"
	assetGatewayAddress AssetKind = "gateway-address"

	// assetDomain is a host that is no name on the tailnet, across all nodes and Services.
	assetDomain AssetKind = "domain"

	// The next three are at one address. A web port is divided by host, so any number of namespaces can have it.
	assetHost    AssetKind = "host"
	assetPort    AssetKind = "port"
	assetWebPort AssetKind = "web-port"

	// The next two are the right to choose the home node's name, and its tags.
	assetHomeName AssetKind = "home-name"
	assetHomeTags AssetKind = "home-tags"

	// assetNode is a place under the limit of nodes, and assetApp one on the home node under a namespace's limit of apps.
	assetNode AssetKind = "node"
	assetApp  AssetKind = "app"

	// assetRules has as its name the number of rules that a namespace is served. Its source divides those, and not the ledger.
	assetRules AssetKind = "rules"
)

// everyHost is the name of the Asset that covers all hosts of an address.
const everyHost = "**"

// Asset is something that objects may contend for.
type Asset struct {
	Kind AssetKind `json:"kind"`
	At   VIP       `json:"at,omitzero"`
	// Gateway is set for what routes contend for within one.
	Gateway string `json:"gateway,omitempty"`
	Name    string `json:"name,omitempty"`
}

// with returns another Asset of the same place.
func (a Asset) with(kind AssetKind, name string) Asset {
	a.Kind, a.Name = kind, name
	return a
}

// wider returns the Assets that cover this one.
func (a Asset) wider() (wider []Asset) {
	switch {
	case (a.Kind == assetHost || a.Kind == assetDomain) && a.Name != everyHost:
		wider = append(wider, a.with(a.Kind, everyHost))
		for domain := DomainOf(a.Name); domain != ""; domain = DomainOf(domain) {
			if wildcard := "*" + domain; wildcard != a.Name {
				wider = append(wider, a.with(a.Kind, wildcard))
			}
			if a.Kind == assetHost && a.Gateway == "" { // an Ingress's wildcard matches one label
				break
			}
		}
	case a.Kind == assetPort || a.Kind == assetWebPort:
		protocol, _, _ := strings.Cut(a.Name, "/")
		wider = append(wider, a.with(assetPort, protocol+"/0"))
	}
	return wider
}

// Holding says that an object, and with it its namespace, has an Asset.
type Holding struct {
	Asset
	Object string `json:"object"`
	InFile bool   `json:"inFile,omitempty"`
	// IsGuest is set if it has the Asset by the leave of one who holds a wider or a narrower one.
	IsGuest bool `json:"guest,omitempty"`
}

// owner is the namespace, or "" for the admin. Files have one author, except that namespaces divide their apps.
func (h Holding) owner() string {
	if h.InFile && h.Kind != assetName && h.Kind != assetNode && h.Kind != assetApp {
		return ""
	}
	return Origin{Object: h.Object}.Namespace()
}

// holder names the owner in a Problem, which another tenant may read.
func (h Holding) holder() string {
	if h.owner() == "" {
		return "the admin"
	}
	return "the namespace " + h.owner()
}

func (h Holding) isForOneObject() bool {
	return h.Kind == assetService || h.Kind == assetGatewayAddress
}

// seat is an Asset, and an object or an owner that may have it.
type seat struct {
	Asset
	who string
}

// bid asks for a Holding.
type bid struct {
	Holding
	// isWeak marks one that its object can do without. Among newcomers it comes last.
	isWeak bool
	// sharesWith has the namespaces that may have the Asset too.
	sharesWith []string

	// isKept marks one that is made for a holder which cannot speak for itself.
	isKept bool
	// isProvisional marks one that gets only what nobody else asks for, and is not stored. Its object serves nothing there.
	isProvisional bool
	// rank is the place of its owner's Holding in the stored order, or newcomer.
	rank int
}

const newcomer = math.MaxInt

// maxKept bounds the Holdings of one sort that are kept for the stalled objects of one owner. No object can ask for more.
const maxKept = 10_000

func (o Object) bid(asset Asset) bid {
	return bid{Holding: Holding{Asset: asset, Object: o.Origin.Object, InFile: o.isAdmins()}, sharesWith: o.SharesWith}
}

// ledger decides who has each Asset. The holder keeps it, and age settles a tie between newcomers.
type ledger struct {
	stored []Holding
	// isStalled reports whether an object may still want what it held, though it does not ask.
	isStalled func(object string) bool
	// isBroken has the objects that are there, and serve nothing. They keep what they had, and win nothing new.
	isBroken map[string]bool
	// ranks and objectRanks are the places in stored, by owner and by object.
	ranks, objectRanks map[seat]int

	// won has one bid for each owner, the holder's first. narrower has the Assets that are won under each wider one.
	won      map[Asset][]bid
	narrower map[Asset][]Asset
	guests   map[seat]int      // the places in won after the first, by owner
	leave    map[seat][]string // by owner
	lost     map[seat]Holding  // by object
	order    []bid
}

func newLedger(stored []Holding, isStalled func(object string) bool) *ledger {
	l := &ledger{
		stored: stored, isStalled: isStalled, ranks: make(map[seat]int, len(stored)), objectRanks: make(map[seat]int, len(stored)),
		won: make(map[Asset][]bid, len(stored)), narrower: map[Asset][]Asset{}, guests: map[seat]int{},
		leave: map[seat][]string{}, lost: map[seat]Holding{},
	}
	for i, h := range slices.Backward(stored) {
		l.ranks[seat{h.Asset, h.owner()}], l.objectRanks[seat{h.Asset, h.Object}] = i, i
	}
	return l
}

// ranked takes bids that are oldest first. It adds those of stalled holders, and puts all in order of precedence.
func (l *ledger) ranked(bids []bid, kinds ...AssetKind) []bid {
	kept := map[string]int{}
	for _, h := range l.stored {
		if slices.Contains(kinds, h.Kind) && l.isStalled(h.Object) && kept[h.owner()] < maxKept {
			kept[h.owner()]++
			bids = append(bids, bid{Holding: h, isKept: true, isWeak: true})
		}
	}
	for i, b := range bids {
		rank, isHeld := l.ranks[seat{b.Asset, b.owner()}]
		if !isHeld {
			rank = newcomer
		}
		bids[i].rank, bids[i].isProvisional = rank, b.isProvisional && !isHeld
	}
	isSuccessor := func(b bid) bool {
		rank, isOwn := l.objectRanks[seat{b.Asset, b.Object}]
		return !isOwn || rank != b.rank
	}
	slices.SortStableFunc(bids, func(a, b bid) int {
		if a.rank != b.rank || a.rank == newcomer {
			return cmp.Or(cmp.Compare(a.rank, b.rank), compareBools(a.isProvisional, b.isProvisional), compareBools(a.isWeak, b.isWeak))
		}
		return cmp.Or(compareBools(isSuccessor(a), isSuccessor(b)), compareBools(a.isWeak, b.isWeak))
	})
	return bids
}

// settle decides all the bids for some kinds of Asset.
func (l *ledger) settle(bids []bid, kinds ...AssetKind) {
	for i, b := range bids {
		bids[i].isProvisional = b.isProvisional || l.isBroken[b.Object]
		if len(b.sharesWith) > 0 {
			own := seat{b.Asset, b.owner()}
			l.leave[own] = append(l.leave[own], b.sharesWith...)
		}
	}
	l.order = slices.Grow(l.order, len(bids))
	for _, b := range l.ranked(bids, kinds...) {
		if rival, loses := l.rivalOf(&b); loses {
			l.lost[seat{b.Asset, b.Object}] = rival
		} else {
			l.win(b)
		}
	}
}

func (l *ledger) win(b bid) {
	if i := l.indexOf(b.Holding); i >= 0 {
		first := &l.won[b.Asset][i]
		first.isKept, first.isWeak = first.isKept && b.isKept, first.isWeak && b.isWeak
		return
	}
	if place := len(l.won[b.Asset]); place > 0 {
		l.guests[seat{b.Asset, b.owner()}] = place
	} else {
		for _, wider := range b.wider() {
			l.narrower[wider] = append(l.narrower[wider], b.Asset)
		}
	}
	l.won[b.Asset] = append(l.won[b.Asset], b)
	l.order = append(l.order, b)
}

func (l *ledger) indexOf(h Holding) int {
	if holder, isHeld := l.holderOf(h.Asset); isHeld && holder.owner() == h.owner() {
		return 0
	}
	if place, hasWon := l.guests[seat{h.Asset, h.owner()}]; hasWon {
		return place
	}
	return -1
}

// rivalOf returns a Holding that keeps the bid from winning. It notes in the bid whether that is a guest's.
func (l *ledger) rivalOf(b *bid) (_ Holding, found bool) {
	if holder, isHeld := l.holderOf(b.Asset); isHeld && b.isForOneObject() {
		return holder, holder.Object != b.Object
	}
	isAdmin := b.owner() == "" && slices.Contains([]AssetKind{assetAddress, assetDomain, assetHost, assetPort, assetWebPort}, b.Kind)
	if isAdmin || l.indexOf(b.Holding) >= 0 {
		return Holding{}, false
	}
	if others := l.won[b.Asset]; len(others) > 0 && b.Kind != assetWebPort && !l.admits(others[0], *b) {
		return others[0].Holding, true
	}
	if b.rank != newcomer && !l.stored[b.rank].IsGuest { // it has needed nobody's leave
		return Holding{}, false
	}
	b.IsGuest = false
	for _, asset := range l.overlapping(b.Asset) {
		for i, other := range l.won[asset] {
			hasASay := i == 0 || asset.Kind == assetWebPort
			if !hasASay || asset == b.Asset || other.owner() == b.owner() {
				continue
			}
			if !l.admits(other, *b) {
				return other.Holding, true
			}
			b.IsGuest = true
		}
	}
	return Holding{}, false
}

// overlapping returns the Assets whose holders could lose traffic to one of this Asset.
func (l *ledger) overlapping(a Asset) []Asset {
	all := append(a.wider(), l.narrower[a]...)
	switch a.Kind {
	case assetPort:
		return append(all, a.with(assetWebPort, a.Name))
	case assetWebPort:
		return append(all, a.with(assetPort, a.Name))
	}
	return all
}

// admits reports whether a holder lets another bid in. A stalled one goes on admitting those that it did.
func (l *ledger) admits(holder, b bid) bool {
	if holder.owner() == b.owner() || holder.isKept && b.rank != newcomer {
		return true
	}
	canBeShared := slices.Contains([]AssetKind{assetHost, assetDomain, assetName, assetAddress}, holder.Kind)
	leave := l.leave[seat{holder.Asset, holder.owner()}]
	return canBeShared && (slices.Contains(leave, b.owner()) || slices.Contains(leave, "*"))
}

func (l *ledger) holderOf(asset Asset) (_ Holding, isHeld bool) {
	if len(l.won[asset]) == 0 {
		return Holding{}, false
	}
	return l.won[asset][0].Holding, true
}

// has reports whether the object's owner has the Asset, as its holder or by the holder's leave.
func (l *ledger) has(o Object, asset Asset) bool { return l.indexOf(o.bid(asset).Holding) >= 0 }

// lostTo returns the Holding to which the object has lost its bid, if it has.
func (l *ledger) lostTo(o Object, asset Asset) (Holding, bool) {
	rival, lost := l.lost[seat{asset, o.Origin.Object}]
	return rival, lost
}

// holdings returns what is to be stored, with the longest held first.
func (l *ledger) holdings() []Holding {
	slices.SortStableFunc(l.order, func(a, b bid) int { return cmp.Compare(a.rank, b.rank) })
	holdings := make([]Holding, 0, len(l.order))
	for _, b := range l.order {
		if !b.isProvisional {
			holdings = append(holdings, b.Holding)
		}
	}
	return holdings
}
