package tailnet

import (
	"fmt"
	"net/netip"

	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
)

// AddOfflinePeers adds devices that every node sees and none can reach, and returns their IPv4 addresses.
// Each has what control tells of a real one.
func (a *Admin) AddOfflinePeers(count int) (addrs []netip.Addr) {
	a.change(func() {
		if *a.nodes == nil {
			*a.nodes = map[key.NodePublic]*tailcfg.Node{}
		}
		for range count {
			peer := offlinePeer(len(*a.nodes))
			(*a.nodes)[peer.Key] = peer
			addrs = append(addrs, peer.Addresses[0].Addr())
		}
	})
	return addrs
}

func offlinePeer(number int) *tailcfg.Node {
	const firstID = 1 << 20 // above those that the control server gives out
	name := fmt.Sprintf("offline-%d", number)
	addrs := []netip.Prefix{
		netip.MustParsePrefix(fmt.Sprintf("100.99.%d.%d/32", number>>8, number&0xff)),
		netip.MustParsePrefix(fmt.Sprintf("fd7a:115c:a1e0::99:%x/128", number)),
	}
	host := tailcfg.Hostinfo{
		Hostname: name, OS: "linux",
		Services: []tailcfg.Service{{Proto: tailcfg.PeerAPI4, Port: 40000}, {Proto: tailcfg.PeerAPI6, Port: 40000}},
	}
	return &tailcfg.Node{
		ID: tailcfg.NodeID(firstID + number), StableID: tailcfg.StableNodeID(name), Name: name + "." + Domain + ".", User: firstID,
		Key: key.NewNode().Public(), Machine: key.NewMachine().Public(), DiscoKey: key.NewDisco().Public(),
		Addresses: addrs, AllowedIPs: addrs, HomeDERP: 1, Hostinfo: host.View(), Cap: tailcfg.CurrentCapabilityVersion,
		Endpoints:         []netip.AddrPort{netip.MustParseAddrPort("127.0.0.1:9"), netip.MustParseAddrPort("[::1]:9")},
		MachineAuthorized: true,
	}
}
