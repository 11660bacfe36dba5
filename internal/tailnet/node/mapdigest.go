package node

import (
	"crypto/sha256"
	"encoding/json"

	"tailscale.com/tailcfg"
	"tailscale.com/types/netmap"
)

type digest = [sha256.Size]byte

// mapDigester sums up the parts of a network map that decide who may do what, and where the relays are.
// It leaves out what changes whenever a node restarts, roams or sleeps.
type mapDigester struct {
	// nodes has those of the last map. tsnet replaces a node and never changes one, so most are not encoded again.
	nodes map[tailcfg.NodeView]digest
}

func (d *mapDigester) sum(nm *netmap.NetworkMap) digest {
	all := sha256.New()
	_ = json.NewEncoder(all).Encode([]any{ // all of it has been JSON
		nm.PacketFilterRules, nm.UserProfiles, nm.DNS, nm.DERPMap, nm.TKAEnabled, nm.TKAHead,
	})
	nodes := make(map[tailcfg.NodeView]digest, len(nm.Peers)+1)
	for _, node := range append([]tailcfg.NodeView{nm.SelfNode}, nm.Peers...) {
		sum, known := d.nodes[node]
		if !known {
			sum = sumOfNode(node)
		}
		nodes[node] = sum
		all.Write(sum[:])
	}
	d.nodes = nodes
	return digest(all.Sum(nil))
}

func sumOfNode(view tailcfg.NodeView) digest {
	var fleeting tailcfg.Node
	node := view.AsStruct()
	node.Endpoints, node.DiscoKey, node.HomeDERP = fleeting.Endpoints, fleeting.DiscoKey, fleeting.HomeDERP
	node.LegacyDERPString = fleeting.LegacyDERPString //nolint:staticcheck // headscale still sends it
	node.Online, node.LastSeen = fleeting.Online, fleeting.LastSeen
	node.Hostinfo, node.Cap = fleeting.Hostinfo, fleeting.Cap
	text, _ := json.Marshal(node) // it has been JSON
	return sha256.Sum256(text)
}
