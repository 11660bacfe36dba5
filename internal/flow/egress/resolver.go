package egress

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/tsappliance/tsappliance/internal/exposure"
	"github.com/tsappliance/tsappliance/internal/flow/backend"
	"github.com/tsappliance/tsappliance/internal/flow/dial"
	"github.com/tsappliance/tsappliance/internal/flow/limit"
)

// A resolver is asked again after askAgainAfter, and given up after askTimeout.
const askAgainAfter, askTimeout = time.Second, 3 * time.Second

// ownClient is the client in whose name the node asks a resolver.
var ownClient = dial.Client{Owner: limit.Owner{Peer: netip.IPv6Loopback()}}

// ResolversFor returns those of the longest suffix of name that the tailnet has a say in. name is
// in lower case, with no final dot.
func ResolversFor(dns exposure.TailnetDNS, name string) (resolvers []netip.AddrPort, isTailnets bool) {
	for found := true; found; _, name, found = strings.Cut(name, ".") {
		if resolvers, routed := dns.Routes[name]; routed || name == dns.Domain {
			return resolvers, true
		}
	}
	return nil, false
}

// lookUp tries MagicDNS, then split DNS, then the host's own resolver. It returns an address or an error.
func (s *Server) lookUp(ctx context.Context, host exposure.Host) ([]netip.Addr, error) {
	name := strings.TrimSuffix(host.Name, ".")
	if name == "" {
		return []netip.Addr{host.Addr}, nil
	}
	if addrs := s.opts.Tailnet.AddrsOf(name); len(addrs) > 0 {
		return addrs, nil
	}
	ctx, cancel := context.WithTimeout(ctx, s.opts.Dialer.Timeout)
	defer cancel()
	var addrs []netip.Addr
	var err error
	if resolvers, isTailnets := ResolversFor(s.opts.Tailnet.DNS(), name); isTailnets {
		addrs, err = s.askForAddrs(ctx, resolvers, name)
	} else {
		addrs, err = backend.SystemLookup(ctx, "ip", host.Name)
	}
	for i := range addrs {
		addrs[i] = addrs[i].Unmap()
	}
	slices.SortStableFunc(addrs, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
	if dnsErr, ok := errors.AsType[*net.DNSError](err); err != nil && (!ok || !dnsErr.IsNotFound) {
		return nil, fmt.Errorf("%w: %w", dial.ErrNoName, err)
	} else if len(addrs) == 0 {
		return nil, dial.ErrNoName
	}
	return addrs, nil
}

// askForAddrs asks for IPv6 only if there is no IPv4.
func (s *Server) askForAddrs(ctx context.Context, resolvers []netip.AddrPort, name string) (addrs []netip.Addr, err error) {
	asked, err := dnsmessage.NewName(name + ".")
	for _, kind := range []dnsmessage.Type{dnsmessage.TypeA, dnsmessage.TypeAAAA} {
		if err != nil || len(addrs) > 0 || len(resolvers) == 0 {
			break
		}
		query := dnsmessage.Message{
			Header:    dnsmessage.Header{ID: uint16(rand.Uint32()), RecursionDesired: true},
			Questions: []dnsmessage.Question{{Name: asked, Type: kind, Class: dnsmessage.ClassINET}},
		}
		raw, _ := query.Pack() // a name that cannot be packed gets no answer
		raw, err = s.ask(ctx, resolvers, raw, s.tailnetWays())
		addrs = addrsIn(raw)
	}
	return addrs, err
}

func addrsIn(raw []byte) (addrs []netip.Addr) {
	var answer dnsmessage.Message
	_ = answer.Unpack(raw) // what cannot be read has no address
	for _, record := range answer.Answers {
		switch body := record.Body.(type) {
		case *dnsmessage.AResource:
			addrs = append(addrs, netip.AddrFrom4(body.A))
		case *dnsmessage.AAAAResource:
			addrs = append(addrs, netip.AddrFrom16(body.AAAA))
		}
	}
	return addrs
}

// Resolver answers a host's questions as the tailnet says, and leaves the rest to the resolvers that the host had.
func (s *Server) Resolver(hosts []netip.AddrPort) Answerer {
	return func(ctx context.Context, q Question) []byte {
		if addrs := s.opts.Tailnet.AddrsOf(q.name); len(addrs) > 0 && strings.Contains(q.name, ".") {
			return q.replyWith(addrs)
		}
		if name, err := dnsmessage.NewName(s.opts.Tailnet.NameOf(reversed(q.name)) + "."); err == nil && name.Length > 1 && q.kind == dnsmessage.TypePTR {
			return q.reply(dnsmessage.RCodeSuccess, false, &dnsmessage.PTRResource{PTR: name})
		}
		dns, ways := s.opts.Tailnet.DNS(), s.tailnetWays()
		resolvers, isTailnets := ResolversFor(dns, q.name)
		switch {
		case isTailnets && len(resolvers) == 0:
			return q.replyWith(nil)
		case isTailnets:
		case len(dns.Resolvers) > 0:
			resolvers = dns.Resolvers
		default:
			resolvers, ways = hosts, s.hostWays()
		}
		answer, err := s.ask(ctx, resolvers, q.raw, ways)
		if err != nil {
			return q.reply(dnsmessage.RCodeServerFailure, false)
		}
		return answer
	}
}

// reversed returns the IPv4 address of a name under in-addr.arpa, or the zero Addr.
func reversed(name string) netip.Addr {
	digits, isReverse := strings.CutSuffix(name, ".in-addr.arpa")
	addr, _ := netip.ParseAddr(digits)
	if !isReverse || !addr.Is4() {
		return netip.Addr{}
	}
	b := addr.As4()
	return netip.AddrFrom4([4]byte{b[3], b[2], b[1], b[0]})
}

// ways are how a resolver is reached.
type ways struct {
	udp func(netip.AddrPort, dial.Receiver) (dial.Session, error)
	tcp func(context.Context, netip.AddrPort) (dial.Call, error)
}

func (s *Server) tailnetWays() ways {
	return ways{
		func(to netip.AddrPort, r dial.Receiver) (dial.Session, error) { return s.dialUDP(ownClient, to, r) },
		func(ctx context.Context, to netip.AddrPort) (dial.Call, error) {
			return s.dialTCP(ctx, ownClient, s.opts.Memory, to)
		},
	}
}

func (s *Server) hostWays() ways {
	return ways{
		func(to netip.AddrPort, r dial.Receiver) (dial.Session, error) {
			return s.dialDirectUDP(ownClient, to, r)
		},
		func(ctx context.Context, to netip.AddrPort) (dial.Call, error) {
			return s.dialDirectTCP(ctx, s.opts.Memory, to)
		},
	}
}

// ask returns the answer of the first resolver that gives one.
func (s *Server) ask(ctx context.Context, resolvers []netip.AddrPort, query []byte, by ways) (answer []byte, err error) {
	const flagsAt, truncated = 2, 2
	err = errors.New("there is no resolver")
	for _, resolver := range resolvers {
		limited, cancel := context.WithTimeout(ctx, askTimeout)
		answer, err = askByDatagram(limited, by, resolver, query)
		if err == nil && answer[flagsAt]&truncated != 0 {
			answer, err = askByStream(limited, by, resolver, query)
		}
		cancel()
		if err == nil {
			break
		}
	}
	return answer, err
}

// answers takes those that have the ID of one query.
type answers struct {
	query []byte
	got   chan []byte
}

func (answers) Ended() {}

func (a answers) Receive(datagram []byte) {
	const idSize, headerSize = 2, 12
	if len(datagram) < headerSize || len(a.query) < headerSize || !slices.Equal(datagram[:idSize], a.query[:idSize]) {
		return
	}
	select {
	case a.got <- slices.Clone(datagram):
	default:
	}
}

func askByDatagram(ctx context.Context, by ways, resolver netip.AddrPort, query []byte) ([]byte, error) {
	receiver := answers{query, make(chan []byte, 1)}
	session, err := by.udp(resolver, receiver)
	if err != nil {
		return nil, err
	}
	defer session.Close()
	for {
		session.Send(query)
		select {
		case answer := <-receiver.got:
			return answer, nil
		case <-time.After(askAgainAfter):
		case <-ctx.Done():
			return nil, fmt.Errorf("the resolver %s does not answer", resolver)
		}
	}
}

func askByStream(ctx context.Context, by ways, resolver netip.AddrPort, query []byte) ([]byte, error) {
	call, err := by.tcp(ctx, resolver)
	if err != nil {
		return nil, err
	}
	conn := call.Conn()
	defer conn.Close()
	deadline, _ := ctx.Deadline()
	if err := errors.Join(conn.SetDeadline(deadline), writeMessage(conn, query)); err != nil {
		return nil, err
	}
	return readMessage(conn)
}
