package exposure

import (
	"fmt"
	"slices"
)

// placed is an Object, and the addresses that it gets. With no VIP, those are its node's.
type placed struct {
	Object
	vips []VIP
}

func (o placed) isOnService() bool { return len(o.vips) > 0 && o.vips[0].Service != "" }

// addressBook hands out the addresses that only one object may have.
type addressBook struct {
	Placement
	// holders has the exclusive object of each address. The zero VIP is the home node's own.
	holders map[VIP]string
	// reserved has the address from the pool that each object keeps.
	reserved map[string]VIP
	// inUse holds the VIPs of the objects that have been placed.
	inUse    map[VIP]bool
	services map[ServiceName]Origin
}

// newAddressBook keeps for each exclusive object what it has, before any gets a new address.
func newAddressBook(p Placement, objects []Object, last map[string][]VIP) *addressBook {
	b := &addressBook{
		Placement: p, holders: map[VIP]string{}, reserved: map[string]VIP{}, inUse: map[VIP]bool{}, services: map[ServiceName]Origin{},
	}
	var unrecorded []string
	for _, o := range objects {
		switch name := o.Origin.Object; {
		case o.Address.Exclusive && len(o.Address.VIPs) > 0:
			b.reserve(name, o.Address.VIPs...)
		case p.UsesPool(o.Address) && p.VIPPool.Contains(o.Address.Recorded):
			b.reserve(name, VIP{Addr: o.Address.Recorded})
		case p.UsesPool(o.Address):
			unrecorded = append(unrecorded, name)
		}
	}
	for _, name := range unrecorded {
		b.reserve(name, last[name]...)
	}
	return b
}

func (b *addressBook) reserve(object string, vips ...VIP) {
	for _, vip := range vips {
		if b.holders[vip] == "" && vip.Addr.IsValid() {
			b.holders[vip], b.reserved[object] = object, vip
		}
	}
}

// place makes the Address of an object that cannot have it Unusable, and puts that Problem first.
func (b *addressBook) place(o Object) placed {
	vips, problem := b.find(o)
	if problem != nil {
		o.Address = Address{Unusable: true}
		o.Problems = slices.Concat([]Problem{*problem}, o.Problems)
	}
	for _, vip := range vips {
		b.inUse[vip] = true
	}
	return placed{o, vips}
}

func (b *addressBook) find(o Object) ([]VIP, *Problem) {
	switch asked := o.Address; {
	case asked.Service != nil:
		return b.takeService(o)
	case asked.Unusable:
		return nil, nil
	case asked.Exclusive && len(asked.VIPs) > 0:
		return b.takeNamed(o)
	case len(asked.VIPs) > 0 || b.GivesNode(o):
		return asked.VIPs, nil
	case b.UsesPool(asked):
		return b.takeFromPool(o)
	case asked.Exclusive:
		return b.takeHome(o)
	}
	return b.VIPs, nil
}

func (b *addressBook) takeService(o Object) ([]VIP, *Problem) {
	name := o.Address.Service.Name
	if first, taken := b.services[name]; taken && name != "" {
		return nil, new(NewProblem(o.Address.Origin, IdentityConflict,
			fmt.Sprintf("%s is already the Service of %s", name, first), "give each object a name of its own"))
	}
	b.services[name] = o.Origin
	return []VIP{{Service: name}}, nil
}

func (b *addressBook) takeNamed(o Object) ([]VIP, *Problem) {
	for _, vip := range o.Address.VIPs {
		if holder := b.holders[vip]; holder != "" && holder != o.Origin.Object {
			return nil, new(NewProblem(o.Address.Origin, InvalidGateway, fmt.Sprintf("%s is the address of %s", vip, holder), "choose another"))
		}
		b.holders[vip] = o.Origin.Object
	}
	return o.Address.VIPs, nil
}

func (b *addressBook) takeFromPool(o Object) ([]VIP, *Problem) {
	if vip := b.reserved[o.Origin.Object]; b.VIPPool.Contains(vip.Addr) {
		return []VIP{vip}, nil
	}
	addr := b.VIPPool.Addr()
	if b.VIPPool.Bits() < addr.BitLen()-1 {
		addr = addr.Next() // the first stands for the network, to many people
	}
	for ; b.VIPPool.Contains(addr); addr = addr.Next() {
		vip := VIP{Addr: addr}
		if b.holders[vip] != "" || b.inUse[vip] || slices.Contains(b.VIPs, vip) {
			continue
		}
		if _, unusable := ParseVIPs(addr.String()); unusable == nil {
			b.holders[vip] = o.Origin.Object
			return []VIP{vip}, nil
		}
	}
	return nil, new(NewProblem(o.Address.Origin, InvalidGateway, fmt.Sprintf("every address of %s is taken", b.VIPPool), "widen --vip-pool"))
}

func (b *addressBook) takeHome(o Object) ([]VIP, *Problem) {
	if holder := b.holders[VIP{}]; holder != "" {
		return nil, new(NewProblem(o.Address.Origin, InvalidGateway, holder+" has the appliance's own address",
			"give it one with spec.addresses, --vip-pool, --node-per-object or --proxy-group"))
	}
	b.holders[VIP{}] = o.Origin.Object
	return b.VIPs, nil
}
