package dataplane

import (
	"net/netip"
	"testing"
)

func TestNodesShareAPathOnlyWhileTheyReachTheClientTheSameWay(t *testing.T) {
	var shared Paths
	direct, relayed := netip.MustParseAddrPort("192.0.2.1:41641"), netip.MustParseAddrPort("127.3.3.40:1")
	way := direct
	one := shared.finder(func(netip.Addr) netip.AddrPort { return direct })
	other := shared.finder(func(netip.Addr) netip.AddrPort { return way })
	if one(client4) != other(client4) || one(client4) == one(client4.Next()) {
		t.Error("a path is to be that of one client, for all nodes")
	}
	way = relayed
	if one(client4) == other(client4) {
		t.Error("what the direct way can carry is taken for the relay's")
	}
}

func TestFewPathsAreKeptAndThoseInUseStay(t *testing.T) {
	var paths Paths
	find := paths.finder(nil)
	used := find(client4)
	for addr, i := netip.MustParseAddr("10.0.0.1"), 0; i < 3*maxPaths; addr, i = addr.Next(), i+1 {
		find(addr)
		if find(client4) != used {
			t.Fatalf("the path in use went after %d others", i)
		}
	}
	if kept := paths.known.Len(); kept != maxPaths {
		t.Errorf("%d are kept", kept)
	}
}
