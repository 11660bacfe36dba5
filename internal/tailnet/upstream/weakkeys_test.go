package upstream

import (
	"bytes"
	"crypto/ecdh"
	"crypto/rand"
	"math"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"testing"
	"time"

	"tailscale.com/disco"
	"tailscale.com/ipn/ipnstate"
	"tailscale.com/net/packet"
	"tailscale.com/tailcfg"
	"tailscale.com/types/key"
	"tailscale.com/wgengine/magicsock"
)

// discoPeer sends disco messages of the test's making, as one node to another.
type discoPeer struct {
	t        *testing.T
	from, to *magicsock.Conn
	node     *tailcfg.Node // the receiver
	secret   key.DiscoShared
	// socket stands for a peer relay.
	socket *net.UDPConn
}

func newDiscoPeer(t *testing.T, from, to *magicsock.Conn, node *tailcfg.Node) *discoPeer {
	socket, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = socket.Close() }) // it has nothing to flush
	keys := privateField(reflect.ValueOf(from).Elem(), "discoAtomic").Addr().Interface()
	private := keys.(interface{ Private() key.DiscoPrivate }).Private()
	return &discoPeer{t, from, to, node, private.Shared(to.DiscoPublicKey()), socket}
}

func (p *discoPeer) addr() netip.AddrPort { return p.socket.LocalAddr().(*net.UDPAddr).AddrPort() }

func (p *discoPeer) seal(sender key.DiscoPublic, message []byte) []byte {
	return slices.Concat([]byte(disco.Magic), sender.AppendTo(nil), p.secret.Seal(message))
}

func (p *discoPeer) sendByDERP(message []byte) {
	if _, err := p.from.SendDERPPacketTo(p.node.Key, p.node.HomeDERP, p.seal(p.from.DiscoPublicKey(), message)); err != nil {
		p.t.Fatal(err)
	}
}

// sendByUDP sends message bare, as through a relay, and as from a relay, each under weak keys too.
func (p *discoPeer) sendByUDP(message []byte) {
	headers := [][]byte{nil}
	for _, control := range []bool{false, true} {
		geneve := packet.GeneveHeader{Protocol: packet.GeneveProtocolDisco, Control: control}
		geneve.VNI.Set(1)
		header := make([]byte, packet.GeneveFixedHeaderLength)
		if err := geneve.Encode(header); err != nil {
			p.t.Fatal(err)
		}
		headers = append(headers, header)
	}
	to := netip.AddrPortFrom(p.addr().Addr(), p.to.LocalPort())
	for _, header := range headers {
		for _, sender := range []key.DiscoPublic{{}, weakKeys[2], p.from.DiscoPublicKey()} {
			if _, err := p.socket.WriteToUDPAddrPort(slices.Concat(header, p.seal(sender, message)), to); err != nil {
				p.t.Fatal(err)
			}
		}
	}
}

func (p *discoPeer) relayWith(server key.DiscoPublic) disco.UDPRelayEndpoint {
	return disco.UDPRelayEndpoint{
		ServerDisco: server, LamportID: 1, VNI: 1, BindLifetime: time.Millisecond, AddrPorts: []netip.AddrPort{p.addr()},
	}
}

// awaitHandshake names a good relay, and waits until the node greets it.
func (p *discoPeer) awaitHandshake() {
	p.t.Helper()
	server := key.NewDisco()
	secret, relay := server.Shared(p.to.DiscoPublicKey()), p.relayWith(server.Public())
	relay.BindLifetime = time.Second
	const boxAt = packet.GeneveFixedHeaderLength + len(disco.Magic) + key.DiscoPublicRawLen
	buffer := make([]byte, 2048)
	awaitCondition(p.t, "the node begins a handshake with a good relay", func() bool {
		p.sendByDERP((&disco.CallMeMaybeVia{UDPRelayEndpoint: relay}).AppendMarshal(nil))
		err := p.socket.SetReadDeadline(time.Now().Add(200 * time.Millisecond))
		for err == nil {
			var size int
			size, err = p.socket.Read(buffer)
			if size > boxAt {
				if message, ok := secret.Open(buffer[boxAt:size]); ok {
					return message[0] == byte(disco.TypeBindUDPRelayEndpoint)
				}
			}
		}
		return false
	})
}

// oddMessages name no address but the test's own socket and relay.
func (p *discoPeer) oddMessages() (messages [][]byte) {
	derp := []netip.AddrPort{
		netip.AddrPortFrom(tailcfg.DerpMagicIPAddr, 0), netip.AddrPortFrom(tailcfg.DerpMagicIPAddr, math.MaxUint16),
		netip.AddrPortFrom(tailcfg.DerpMagicIPAddr, uint16(p.node.HomeDERP)),
	}
	odd := []disco.Message{
		&disco.Ping{}, &disco.Pong{}, &disco.CallMeMaybe{}, &disco.CallMeMaybe{MyNumber: derp},
		&disco.BindUDPRelayEndpoint{}, &disco.BindUDPRelayEndpointChallenge{}, &disco.BindUDPRelayEndpointAnswer{},
		&disco.AllocateUDPRelayEndpointRequest{ClientDisco: [2]key.DiscoPublic{p.from.DiscoPublicKey()}},
	}
	for _, server := range append(slices.Clone(weakKeys), p.from.DiscoPublicKey(), p.to.DiscoPublicKey()) {
		plain, extreme := p.relayWith(server), p.relayWith(server)
		extreme.LamportID, extreme.VNI, extreme.BindLifetime = math.MaxUint64, math.MaxUint32, math.MinInt64
		extreme.AddrPorts = append(extreme.AddrPorts, derp...)
		odd = append(odd, &disco.CallMeMaybeVia{UDPRelayEndpoint: plain}, &disco.CallMeMaybeVia{UDPRelayEndpoint: extreme},
			&disco.AllocateUDPRelayEndpointResponse{UDPRelayEndpoint: plain})
	}
	for _, message := range odd {
		whole := message.AppendMarshal(nil)
		newer := bytes.Clone(whole)
		newer[1]++ // the version
		messages = append(messages, whole, newer, whole[:len(whole)-1], whole[:disco.MessageHeaderLen])
	}
	return append(messages, nil, []byte{math.MaxUint8, 0})
}

// Without the guard, this ends the test's process.
func TestNoDiscoMessageEndsTheProcess(t *testing.T) {
	t.Parallel()
	n, network := startNode(t, Hooks{})
	plain, err := network.Join(t.Context(), "plain")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := plain.Close(); err != nil {
			t.Error(err)
		}
	})
	awaitCondition(t, "the node has a relay", func() bool { return network.Node("pinned").HomeDERP != 0 })
	ours, theirs := n.backend.MagicConn(), plain.Server.Sys().MagicSock.Get()
	// A node with no device of ours, as in dev and in a logout, is guarded too.
	for name, conns := range map[string][2]*magicsock.Conn{"pinned": {theirs, ours}, "plain": {ours, theirs}} {
		t.Run(name, func(t *testing.T) {
			peer := newDiscoPeer(t, conns[0], conns[1], network.Node(name))
			peer.awaitHandshake()
			for _, message := range peer.oddMessages() {
				peer.sendByDERP(message)
				peer.sendByUDP(message)
				peer.awaitHandshake()
			}
		})
	}
}

// Without the guard, this too ends the test's process.
func TestNoKeyOfAPeersOwnEndsTheProcess(t *testing.T) {
	t.Parallel()
	n, network := startNode(t, Hooks{})
	inner := &n.Internals
	conn := inner.backend.MagicConn()
	network.Control.AddFakeNode()
	peers := network.Control.AllNodes()
	peer := peers[slices.IndexFunc(peers, func(p *tailcfg.Node) bool { return p.Key != inner.Self().Key() })]
	peer.HomeDERP, peer.Hostinfo = 1, new(tailcfg.Hostinfo).View()
	// Each comes twice, since tsnet forgets the keys that no peer has any more.
	for _, weak := range slices.Concat(weakKeys[1:], weakKeys[1:]) {
		peer.DiscoKey = weak
		network.Control.UpdateNode(peer)
		awaitCondition(t, "the node has heard of the key from control", func() bool {
			return slices.ContainsFunc(inner.OnlinePeers(), func(p tailcfg.NodeView) bool { return p.DiscoKey() == weak })
		})
		inner.backend.Status() // waits for tsnet to finish with that map
		conn.Ping(peer.View(), new(ipnstate.PingResult), 0, func(*ipnstate.PingResult) {})
		for _, throughTunnel := range weakKeys {
			conn.HandleDiscoKeyAdvertisement(peer.View(), packet.TSMPDiscoKeyAdvertisement{Key: throughTunnel})
		}
	}
	secrets := privateField(reflect.ValueOf(conn).Elem(), "discoInfo")
	mu := privateField(reflect.ValueOf(conn).Elem(), "mu").Addr().Interface().(sync.Locker)
	mu.Lock()
	defer mu.Unlock()
	for _, weak := range weakKeys {
		if !secrets.MapIndex(reflect.ValueOf(weak)).IsValid() {
			t.Errorf("tsnet has forgotten %v", weak)
		}
	}
}

func TestTheWeakKeysAreTheFourteenThatGiveNoSecret(t *testing.T) {
	private, err := ecdh.X25519().GenerateKey(rand.Reader)
	if err != nil {
		t.Fatal(err)
	}
	refused := map[key.DiscoPublic]bool{}
	for _, weak := range weakKeys {
		public, err := ecdh.X25519().NewPublicKey(weak.AppendTo(nil))
		if err != nil {
			t.Fatal(err)
		}
		if _, err := private.ECDH(public); err != nil {
			refused[weak] = true
		}
	}
	if len(refused) != 14 {
		t.Errorf("only these give no secret: %v", refused)
	}
}

func TestTheGuardAgainstWeakKeysFailsOnOtherInternals(t *testing.T) {
	type manager struct{ discoInfoMu int }
	for _, conn := range []any{&struct{}{}, &struct{ relayManager manager }{manager{discoInfoMu: 1}}} {
		if reserveWeakKeys(reflect.ValueOf(conn).Elem()) == nil {
			t.Errorf("%T counts as guarded", conn)
		}
	}
}
